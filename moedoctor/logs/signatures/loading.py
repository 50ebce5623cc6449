"""Faults that show when a shared library is loaded."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_LIBRARY, NO_REFERENCE, NO_SYMBOL, UNDECLARED

# The symbol's own namespace counts: a project's function also has torch's types among its arguments.
_OF_TORCH = r"_Z(?:[A-Z]{1,4}|(?:N?K?St|\d+TH)\w*?N)(?:2at|3c10|4c10d|5torch|6caffe2|8pybind11)"
_TORCH_LIBRARY = r"lib(c10|torch|torch_cpu|torch_python)\.so"
_BUILT_FOR = r"(?:was|were) built for: PyTorch (?P<built_for>[\w.+]{1,30}) with CUDA \S{1,9} \(you have"
_NOT_IN_TORCH = "Built against another torch: the installed one has no {name}"
_DAMAGED = tuple(
    rf"(?<![\w./+-])(?P<name>[\w./+-]{{1,250}}\.so[\d.]{{0,12}})(?P<damage>:) {damage}"
    for damage in (
        "file too short",
        "object file has no",
        "cannot read file data",
        "ELF load command",
        r"unsupported version \d+ of Ver",
    )
)


def _caught(finding_id: str, *wordings: str, name: str | None = None, says: str | None = None) -> Signature:
    return Signature(finding_id, *wordings, name=name, says=says, may_be_harmless=True)


SIGNATURES = (
    Signature("abi.torch-mismatch", *NO_LIBRARY, name=_TORCH_LIBRARY, needs="torch_loaded", says=_NOT_IN_TORCH),
    # Without torch, libc10 is missed first. An old Python may have a torch before 1.5, which lacks this one.
    Signature("abi.torch-mismatch", *NO_LIBRARY, name=r"libtorch_cpu\.so", needs="old_python", says=_NOT_IN_TORCH),
    _caught("loader.torch-not-imported", *NO_LIBRARY, name=_TORCH_LIBRARY),
    Signature("loader.torch-not-imported", *NO_SYMBOL, name="THPVariableClass", may_be_harmless=True),
    _caught(
        "abi.torch-mismatch",
        *NO_LIBRARY,
        name=r"(.*/)?lib((torch_cuda_(cu|cpp)|caffe2\w*)\.so|torch\.so\.1)",
        says="Built against an older torch, which had {name}",
    ),
    _caught(
        "torch.cpu-only",
        *NO_LIBRARY,
        name=r"(.*/)?lib(c10|torch)_cuda\.so",
        says="The extension needs {name}, which only a CUDA build of torch has",
    ),
    _caught("driver.missing", *NO_LIBRARY, name=r"lib(cuda|nvidia-ml)\.so\.1", says="The driver's {name} is not found"),
    Signature(
        "extension.not-built",
        *NO_LIBRARY,
        name=r".*(torch_extensions|torchinductor|cached_ops).*|.*/(?!lib)[^/]+\.so|.*/(build|bitsandbytes)/.*\.so",
        role="symptom",
        says="The module {name} was not built",
    ),
    _caught(
        "loader.library-missing",
        r"Library not loaded: (?!.{0,500}?Reason: Incompatible library version)",
        r"Could not find any NVRTC library",
        r"nvrtc: error: failed to (?:load builtins|open nvrtc-builtins)",
    ),
    _caught(
        "loader.wrong-library",
        r"/torch/(?:lib/lib(?:torch|c10|shm)\w{0,12}|_C(?:\.[\w-]{1,40})?)\.so(?:\.1)?: undefined symbol: _Z\w{0,6}"
        r"(?:2at|3c10"
        r"|5torch|6caffe2|\dTH)",
        says="torch's own library does not fit another of its libraries: two copies of torch are mixed",
    ),
    _caught(
        "loader.wrong-library",
        r"(?<!\w)(?:lib|/lib)(?:cu(?!da\.so)|nv)\w{1,30}\.so[\d.]{0,9}: undefined symbol: "
        r"(?!nccl|__cudaRegisterFatBinary\b)",
        r"version '(?:OPENSSL|LIBFFI|ZLIB|GCC|OMP|NCURSES\w{0,9}|libcud\w{1,30})_[\w.]{1,20}' not found",
        r"LD_LIBRARY_PATH contains incompatible version of cudnn",
        r"Python version mismatch: module was compiled for",
        r"Reason: Incompatible library version",
    ),
    _caught("loader.library-missing", *NO_LIBRARY, says="The loader does not find {name}"),
    Signature(
        "loader.library-missing",
        r"(?P<name>lib(?:cu(?!da\.)|nv(?!idia)|nccl)[\w.-]{1,60}) => not found",
        role="hint",
        says="The loader does not find {name}",
    ),
    Signature(
        "loader.library-missing",
        r"CUDA Setup failed despite (?:GPU|CUDA) being available",
        r"CUDA SETUP: Setup Failed",
        role="symptom",
        says="bitsandbytes does not find a library for this CUDA",
    ),
    _caught(
        "loader.libstdcxx-too-old",
        r"version '?(?P<name>(?:GLIBCXX|CXXABI)_[\d.]{1,9})'? not (?:found|defined)",
        says="The libstdc++ that loads has no {name}",
    ),
    _caught(
        "loader.glibc-too-old",
        r"version(?<!weak version) '?(?P<name>GLIBC_(?:[\d.]{1,9}|ABI_\w{1,20}))'? not (?:found|defined)",
        r"ELF file (?:OS ABI|ABI version) invalid",
        says="The system's glibc has no {name}",
    ),
    _caught(
        "loader.glibc-too-old",
        *NO_SYMBOL,
        *UNDECLARED,
        name=r"__libc_single_threaded|__isoc23_\w+|aligned_alloc|timespec_get|memfd_create|getentropy|getrandom",
        says="The system's glibc has no {name}",
    ),
    Signature(
        "torch.cpu-only",
        *NO_SYMBOL,
        name=r"_ZNK?(2at|3c10)4cuda\w+",
        needs="cpu_torch",
        may_be_harmless=True,
        says="The extension needs torch's CUDA functions, and this torch is a CPU-only build",
    ),
    _caught(
        "abi.cxx11-mismatch",
        *NO_SYMBOL,
        # Both ABIs have strings in many names, so only a function that every torch has tells the ABI from the release.
        name=rf"{_OF_TORCH}\w*(5ErrorC|torchCheckFail|torchInternalAssertFail|parseSchema|fromQualString|7LibraryC)"
        rf"\w*(Ss|__cxx11)\w*|{_OF_TORCH}(?!\w*(?<!St)7variant)\w*(B5cxx11|__cxx11)\w*",
    ),
    Signature("abi.cxx11-mismatch", *NO_REFERENCE, name=r"(c10|at|torch)::.*(__cxx11|abi:cxx11|std::string).*"),
    _caught(
        "abi.torch-mismatch",
        *NO_SYMBOL,
        name=rf"{_OF_TORCH}\w*|(_ZN?K?\d+)?THP?[A-Z]\w+|FLAGS_caffe2\w+|(aoti_)?torch_\w+|at|c10d?|torch",
    ),
    _caught(
        "abi.torch-mismatch",
        r"operator torchvision::\w{1,30} does not exist",
        r"Couldn't load custom C\+\+ ops",
        r"Expected PyTorch version [\d.]{3,8} but found version",
        r"object has no attribute nms:",
        r"referenced unknown base type '(?:c10d?|at|torch)::",
    ),
    Signature("torch.cpu-only", _BUILT_FOR, needs="cpu_torch", may_be_harmless=True),
    _caught("abi.torch-mismatch", _BUILT_FOR, says="Built against torch {built_for}, which is not the installed one"),
    Signature(
        "abi.torch-mismatch", r"Skipping import of cpp extensions due to incompatible torch version", role="hint"
    ),
    _caught(
        "loader.libstdcxx-too-old",
        *NO_SYMBOL,
        name=r"_Z(T[VTIS])?N?K?(S[tsbodia]|\d+__gnu_|10__cxxabi)\w+|_Zd[al]Pv\w+|__cxa_\w+",
        says="The libstdc++ that loads has no {name}",
    ),
    _caught("abi.cxx11-mismatch", *NO_SYMBOL, name=r"_Z\w+B5cxx11\w*"),
    _caught(
        "driver.too-old",
        *NO_SYMBOL,
        name=r"cu(TensorMap|Library|Multicast|Green|GetProcAddress|LaunchKernelEx|Kernel[GS]et)\w*|nvml[A-Z]\w+",
        says="The driver's library has no {name}: it is too old, or the module was linked without it",
    ),
    _caught("driver.too-old", r"libcuda\.so(?:\.1)?: undefined symbol: cu\w{1,80}"),
    _caught(
        "loader.wrong-library",
        *NO_SYMBOL,
        name=r"(?!__cudaRegister(FatBinary$|LinkedBinary))_*(nvJitLink|cublas|cudnn|cusparse|cusolver|cupti|cufft"
        r"|nvrtc|nvshmem|cuda[A-Z])\w*|_ZN?\w*cudnn\w*"
        r"|free_gemm_select",
        says="A CUDA library of another version was loaded: it has no {name}",
    ),
    _caught(
        "loader.wrong-library",
        r"CUDA driver is a stub library",
        r"/stubs/lib[\w-]{1,30}\.so[\d.]{0,6}: ",
        r"cudaErrorStubLibrary",
        r"CUDA_ERROR_STUB_LIBRARY",
        r"version '(?:lib\w{1,30}\.so[\d.]{0,9}|GOMP_[\d.]+)' not found",
        r"cuDNN version incompatibility",
        r"CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
        r"\.so[\d.]{0,12}: (?:invalid ELF header|wrong ELF class)",
    ),
    _caught("torch.import-failed", *_DAMAGED, name=r".*lib(torch|c10).*", says="torch's {name} is damaged"),
    _caught("loader.wrong-library", *_DAMAGED, says="{name} is damaged, or is not a library"),
    _caught("loader.wrong-library", *NO_SYMBOL, name=r"_?Py[A-Z_]\w+", says="The module was built for another Python"),
    _caught("loader.wrong-library", r"module was compiled for Python [\d.]{3,5}, but the interpreter version is"),
    Signature("loader.libstdcxx-too-old", *NO_REFERENCE, name=r".*@+(GLIBCXX_3\.4\.[23]\d|CXXABI_1\.3\.1\d)"),
    Signature("loader.glibc-too-old", *NO_REFERENCE, name=r".*@+GLIBC_2\.(1[3-9]|[234]\d)"),
    Signature(
        "link.library-missing",
        *NO_SYMBOL,
        # torch loads the other CUDA libraries for its extensions, but not these.
        name=r"curand[A-Z]\w+|cu(Ctx|Module|Init|Link|Occupancy|Func|Stream|Pointer|Driver|GetError|Device|Mem[A-Z]"
        r"|LaunchKernel)\w*"
        r"|__cudaRegister(FatBinary|LinkedBinary\w+)|__kmpc_\w+|GOMP_\w+",
        says="The module was linked without the library that has {name}",
    ),
    Signature(
        "link.library-missing",
        *NO_REFERENCE,
        name=r"(cu|cuda|cublas|cusparse|curand|cufft|cudnn|nvrtc)[A-Z]\w+(@.*)?|__cuda\w+",
        says="The link lacks the CUDA library, or the release of it, that has {name}",
    ),
    Signature("torch.import-failed", *NO_SYMBOL, name=r"iJIT_\w+", says="This torch does not fit the installed MKL"),
    Signature(
        "torch.import-failed",
        r"/libtorch_cpu\.so: undefined symbol: (?P<name>(?:cblas|mkl|vsl|vm[sd]|[sdcz]ge)\w{1,60})",
        r"MKL (?:FATAL )?ERROR: (?:\S{1,250} undefined symbol|Cannot load)",
        r"OMP: Error #15: Initializing",
        says="torch does not fit the installed MKL or OpenMP",
    ),
    Signature(
        "toolkit.too-new",
        r"hidden symbol '(?P<stub>_Z\w{1,300}?I\w{1,300}E\w{0,300})' isn't defined",
        says="CUDA 13 hides the stubs of __global__ templates, so one file cannot launch those of another",
    ),
    Signature(
        "link.symbol-undefined",
        *NO_SYMBOL,
        *NO_REFERENCE,
        role="symptom",
        may_be_harmless=True,
        says="Nothing that is linked or loaded defines {name}",
    ),
)

"""Faults of the CUDA toolkit."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_HEADER, NO_MEMBER, NO_PROGRAM, NO_SYMBOL, UNDECLARED

_CUDA = r"(?P<cuda>\d{1,2}\.\d)"
_TORCH_CUDA = r"(?P<torch_cuda>\d{1,2}\.\d)"
_NOT_IN_TOOLKIT = "The toolkit has no {name}: it is older than the source needs"
# What Thrust and CUB gained during CUDA 11 and 12. Any other name that they lack was more likely dropped.
_LATE_IN_CCCL = (
    r"(?P<name>par_nosync|(?:make_)?zip_function|universal_(?:vector|allocator|ptr)|\w{0,5}tabulate_output_iterator"
    r"|\w{0,5}transform_input_output_iterator|Subtract(?:Left|Right)\w{0,11}|FutureValue"
    r"|\w{0,20}(?:Scan|Sum|Unique)ByKey|Device(?:Merge(?:Sort)?|SegmentedSort|AdjacentDifference|Memcpy|Copy|For"
    r"|Transform|TopK)|Block(?:MergeSort|RunLengthDecode)|Warp(?:MergeSort|Exchange|Load|Store))"
)

SIGNATURES = (
    Signature("toolkit.missing", *NO_PROGRAM, name=r"nvcc(\.exe)?", says="There is no nvcc on PATH"),
    Signature("toolkit.bad-home", *NO_PROGRAM, name=r".*[/\\]nvcc(\.exe)?", says="There is no nvcc at {name}"),
    Signature(
        "toolkit.bad-home",
        r"-isystem (?=:)(?P<name>:/[^\s']{1,200})/include\b",
        says="CUDA_HOME begins with a colon: {name}",
    ),
    Signature("torch.cpu-only", r"CUDA_HOME environment variable is not set", needs="cpu_torch"),
    Signature(
        "toolkit.missing",
        r"CUDA_HOME environment variable is not set",
        r"CUDA_HOME(?<!if CUDA_HOME)(?<! or CUDA_HOME) (?:does not exist|is not set|is None|not found)",
        r"No CMAKE_CUDA_COMPILER could be found",
        r"Failed to find nvcc",
        r"Could not find '?nvcc(?! executable in path specified)",
        r"(?:Error|Exception): [^:]{0,60}nvcc'? (?:binary |compiler )?(?:was |is |could )?not (?:be )?"
        r"(?:found|located)",
        r"Cannot find (?:CUDA_HOME|nvcc|the CUDA (?:toolkit|compiler))",
        r"CUDA was not found on the system",
        r"CMake Error.{0,200}?(?P<quote>Could NOT find CUDA(?:Toolkit)? \(missing(?!: CUDA_CUDART\w{0,8}\)))",
        r"Specify CUDA_TOOLKIT_ROOT_DIR",
        r"uses CUDA but I cannot find the CUDA libraries",
        r"No CUDA toolset found",
        r"name 'bare_metal_version' is not defined",
        r"/bin/nvcc['\],].{0,200}?(?P<quote>TypeError: unsupported operand type\(s\) for \+: 'NoneType')",
        r"CUDA_HOME, '(?:bin|include|lib).{0,500}?"
        r"(?P<quote>TypeError: expected str, bytes or os\.PathLike object, not NoneType)",
        r"nvcc binary could not be located",
        r"KeyError: 'CUDA_(?:HOME|PATH)'",
        r"assert (?:\w{1,30}\.)?CUDA_HOME\b.{0,60}? (?P<quote>AssertionError)",
        r"CUDA_TOOLKIT_ROOT_DIR not found or specified",
        r"unknown file type '\.cu'",
        r"Could not find cuda on this system",
        may_be_harmless=True,
    ),
    Signature("toolkit.missing", r"was requested, but nvcc was not found", role="hint"),
    Signature(
        "toolkit.bad-home",
        r"Could not find nvcc executable in path specified by",
        r"Couldn't find CUDA library root",
        r"Failed to extract nvcc implicit link line",
        r"Error: \[Errno 2\] No such file or directory: '\S{0,250}cuda[^\s'/]{0,9}/version\.txt'",
        r"(?:Permission denied|Not a directory): '(?P<name>\S{1,250}/bin/nvcc/bin/nvcc)'",
        r"Could not find (?:the )?compiler (?:set|specified) in (?:the )?environment variable CUDACXX",
    ),
    Signature(
        "toolkit.inconsistent",
        r"Unsupported \.version (?P<written>[\d.]{1,6}); current version is '(?P<known>[\d.]{1,6})'",
        says="The compiler wrote PTX {written}, but its ptxas knows only {known}",
    ),
    Signature(
        "toolkit.inconsistent",
        *NO_PROGRAM,
        name=r"(.*/)?(cicc|ptxas|cudafe\+\+|fatbinary|nvlink|bin2c)",
        says="nvcc does not find its own {name}",
    ),
    Signature(
        "toolkit.inconsistent",
        r"CUDA compiler and CUDA toolkit headers are incompatible",
        r"FindCUDA says CUDA version is .{0,150}?but the CUDA headers say",
        r"Found two conflicting CUDA (?:installs|versions)",
        r"The version of CUB in your include path is not compatible",
        r"Input file '\S{1,250}' newer than toolkit",
        r"macro '__cudaLaunch' (?:passed|requires) \d arguments",
        r"Path to libdevice library not specified",
        r"Unable to find cuda_runtime\.h in",
        r"'__cuda(?:Launch|P\w{2,3}CallConfiguration|Register\w{1,30})\w{0,9}' was not declared",
        r"ABI version '\d+' is incompatible with target ABI version",
        r"Version mismatch for device code binary",
        r"which is greater than version on link line",
        r"libdevice not found at",
        r"libnvrtc-builtins\S{1,20} is corrupted",
        r"PTX \.version [\d.]{3,4} does not support \.target",
        r"namespace 'thrust::cub' has no member",
    ),
    Signature(
        "toolkit.inconsistent",
        r"Couldn't determine version from header",
        role="symptom",
        says="A program that includes only cuda.h does not build or run",
    ),
    Signature(
        "toolkit.inconsistent",
        r"include[/\\](?:cuda_\w{1,30}|cu[a-z]{3,6}\w{0,12})\.h(?:pp)?\(\d+\): error: (?:no instance of overloaded"
        r" function "
        r"'[^']{1,99}' matches the specified type|declaration is incompatible|class '\w{1,40}' has no member"
        r"|identifier '(?:NV_|cu|CU|__nv_))",
        role="symptom",
        says="The toolkit's headers do not agree with each other: most likely two versions are mixed",
    ),
    Signature("torch.cpu-only", r"version that was used to compile ?PyTorch \(None\)"),
    Signature(
        "extension.degraded",
        r"PyTorch has CUDA version [\d.]{3,5} and \S{1,40} has CUDA version (?:0\.0|-1)",
        says="The extension was built without its GPU code",
    ),
    Signature(
        "toolkit.torch-mismatch",
        rf"detected CUDA version \({_CUDA}\) mismatches the version that was used to compile ?PyTorch \({_TORCH_CUDA}",
        rf"Installed CUDA version {_CUDA} does not match the version torch was compiled with {_TORCH_CUDA},? unable",
        r"does not match the version used to compile Pytorch binaries(?:\. Pytorch binaries were compiled with Cuda "
        rf"{_TORCH_CUDA})?",
        r"detected CUDA version \(%s\) mismatches",
        r"detected CUDA version \([\d.]{3,8}\) mismatches(?! the version that was used to compile ?PyTorch"
        r" \((?:\d{1,2}\.\d|None))",
        r"were compiled with different CUDA (?:major )?versions(?!.{0,120}? has CUDA version (?:0\.0|-1))",
        says="The toolkit is CUDA {cuda}, but torch was built with CUDA {torch_cuda}",
    ),
    Signature("toolkit.torch-mismatch", *NO_SYMBOL, name=r"__cuda(P\w+CallConfiguration|RegisterFatBinaryEnd)"),
    Signature(
        "toolkit.too-old",
        *NO_HEADER,
        name=r"cuda_(bf16|fp[468]|pipeline|awbarrier)\.h|cooperative_groups/\w+\.h",
        says=_NOT_IN_TOOLKIT,
    ),
    Signature(
        "toolkit.too-new",
        *NO_HEADER,
        name=r"math_functions\.hpp|(.*/)?texture_fetch_functions\.h|thrust/system/cuda/(experimental/|detail/cub/).+",
        says="The toolkit no longer has {name}",
    ),
    Signature(
        "toolkit.headers-missing",
        *NO_HEADER,
        name=r"(?!c10/|ATen/|torch/)(.*/)?(cuda(_\w+|\w*Typedefs|E?GL|Profiler)?|cu(blas|sparse|solver|rand|fft|dnn"
        r"|pti|file|tensor"
        r"|Complex)\w*"
        r"|nv(rtc|ml|ToolsExt|jpeg|JitLink)\w*|(driver|vector|library|builtin)_types|device_launch_parameters"
        r"|device_(atomic_|double_)?functions|host_(config|defines)|math_constants|(vector|driver)_functions"
        r"|sm_\d\d_\w+|(texture|surface|device)_types|nvPTXCompiler|cooperative_groups|mma|npp\w*)\.h(pp)?|(crt|nv"
        r"|cuda|cub|thrust|nvtx3)/(?!vision).+",
        says="The CUDA header {name} is not found",
    ),
    Signature(
        "toolkit.headers-missing",
        *NO_HEADER,
        name=r"(.*/)?(nvshmem\w*|gdrapi|NvInfer\w*|nvcomp\w*|cudss|nvcuvid)\.h(pp)?|(infiniband|rdma)/.+",
        says="The header {name} is not found: it belongs to a library that is installed beside the toolkit",
    ),
    Signature(
        "toolkit.headers-missing",
        r"CMake Error.{0,200}?(?P<quote>Could NOT find CUDNN)",
        r"uses cuDNN but I cannot find the cuDNN libraries",
        r"Could not find CUDNN_INCLUDE\w{0,9} using the following",
    ),
    Signature("toolkit.headers-missing", r"The environment variable 'CUB_HOME' was not found", role="hint"),
    Signature(
        "toolkit.too-new",
        *UNDECLARED,
        name=r"texture|textureReference|cuda(Un)?[bB]indTexture\w*|tex[123]D(fetch)?|cusparse[SDCZ](csr|gemm|hyb)\w+"
        r"|surface(Reference)?|cudaBindSurface\w+|cusparse[SDCZ](axpyi|gthr|sctr|doti|dense2|csc2)\w*"
        r"|cusparseSolveAnalysisInfo_t|CUSPARSE_(COO|CSR)M[MV]_ALG\d|cudaThread(Synchronize|Exit)"
        r"|CUFFT_(INCOMPLETE_PARAMETER_LIST|PARSE_ERROR|LICENSE_ERROR)"
        r"|cusparseHybMat_t|csr\w+2Info_t|CUSPARSE_\w+_ALG_DEFAULT|__(shfl(_up|_down|_xor)?|ballot|any|all)",
        says="The toolkit no longer has {name}",
    ),
    Signature(
        "toolkit.too-new",
        r"(?P<name>texture) is not a template",
        r"cudaPointerAttributes'(?: \{aka '[^']{1,99}'\})? has no member (?:named )?'(?:memoryType|isManaged)",
        r"'texture' does not name a type",
        r"is not supported starting from PTX ISA version",
        r"Deprecated feature: '[^']{1,99}' not supported as of PTX version",
        r"PTX contains unsupported call to cudaDeviceSynchronize",
        r"function\('cudaDeviceSynchronize'\) from a __(?:global|device)__ function",
        r"__CUDACC_VER__ is no longer supported",
        r"too few arguments (?:in function call .{0,120}?|to function '\w+ )cuCtxCreate",
        r"no suitable constructor exists to convert from 'int' to 'cudaMemLocation'",
        r"cudaDeviceProp'(?: \{aka '[^']{1,99}'\})? has no member (?:named )?'(?:clockRate|memoryClockRate|computeMode"
        r"|deviceOverlap|kernelExecTimeoutEnabled|cooperativeMultiDeviceLaunch|singleToDoublePrecisionPerfRatio)",
        r"cub(?:::[^']{0,200})?' has no member '(?P<cccl>FlagHeads|FlagTails|Max|Min|Sum|Equality|ArgMax"
        r"|\w+InputIterator|LaneId|WarpId|Debug|CTA_SYNC)'",
        r"thrust(?:::\w{1,60})?' has no member '(?P<cccl>unary_function|binary_function|identity)'",
        r"Instruction '(?:shfl|vote)' without '\.sync' is not supported",
    ),
    Signature(
        "toolkit.too-old",
        *UNDECLARED,
        name=r"CUDA_[RC]_(16BF|8F|4F)\w*|_*nv_(bfloat16|fp[468])\w*|__bfloat162float|__float2bfloat16(_r[nzdu])?"
        r"|CUBLAS(LT)?_[A-Z]\w+|cublas(ComputeType_t|Lt\w+)|CUtensorMap\w*|CU_[A-Z]+_\w+|(PFN_)?cuTensorMap\w+"
        r"|cuda(MallocAsync|FreeAsync|MemPool\w+|Launch(Attribute|Config|KernelEx)\w*|GetDriverEntryPoint\w*|Graph\w+"
        r"|DevAttr\w+|FuncAttribute[A-Z]\w+|StreamCapture\w+|GridDependencySynchronize|TriggerProgrammatic\w+)"
        r"|__(u?short_as_half|half_as_u?short|h(max|min)2?(_nan)?)|__grid_constant__|__cvta_generic_to_shared"
        r"|cusparseSp[A-Z]\w+",
        says=_NOT_IN_TOOLKIT,
    ),
    Signature(
        "toolkit.too-new",
        r"\.cuh?\(\d+\): error: identifier '(?P<name>(?:FLT|DBL)_(?:MAX|MIN|EPSILON))' is undefined",
        role="symptom",
        says="The source uses {name} without <cfloat>, which older toolkits' headers included for it",
    ),
    Signature(
        "toolkit.too-old",
        rf"(?:thrust|cub)\b[^']{{0,200}}' has no member (?:named )?'{_LATE_IN_CCCL}'",
        rf"'{_LATE_IN_CCCL}' is not a member of '(?:thrust|cub)\b",
        r"namespace 'cuda' has no member '(?P<name>maximum|minimum|ceil_div|proclaim_\w{1,30}|ptx|\w{1,30}_iterator)'",
        says=_NOT_IN_TOOLKIT,
    ),
    Signature(
        "toolkit.too-new",
        *NO_MEMBER,
        name=r"(thrust|cub)(::.*)?",
        role="symptom",
        says="This toolkit's {name} has no {member}: the source was written for another, most likely an older one",
    ),
    Signature(
        "toolkit.too-old",
        *UNDECLARED,
        name=r"(?!.*(CHECK|CALL|ASSERT))CU(FFT|SPARSE|SOLVER|RAND|DNN|PTI)_\w+|cudaError[A-Z]\w+|cudnn[A-Z]\w+_v\d",
        role="symptom",
        says="This toolkit has no {name}: the source was written for another, most likely a newer one",
    ),
    # Any other name of CUDA's own. The basic ones are unknown only where an #include is missing.
    Signature(
        "toolkit.too-old",
        *UNDECLARED,
        name=r"(?!.*(?i:check|call|assert|safe)|\w*(Handle|Stream|Error|Event|Status)_t$|cuda(Malloc|Free|Memcpy"
        r"(?!Batch|Attr|Src|Flag)"
        r"|Memset|Success"
        r"|[GS]et(Device|Last|Error)|DeviceSync|StreamSync))(cuda|cublas|cusparse|cusolver|cudnn|nvrtc|nvml)[A-Z]\w{5,}"
        r"|cu(Mem|Stream|Graph|Library|Kernel|Launch|Multicast|Green|Device|Func|Checkpoint|Logs)[A-Z]\w+"
        r"|CU(mem|launch|multicast|graph[A-Z]|dev[A-Z]|ctx[A-Z]|green|checkpoint|library|kernel)\w*"
        r"|CUDA_ERROR_\w+|NVML_\w+|__(hadd|hmul|hsub)2?_rn|__nv_cvt_\w+|__(ld|st)(c[agsv]|wb|wt)",
        role="symptom",
        says="This toolkit has no {name}: the source was written for another, most likely a newer one",
    ),
    Signature(
        "toolkit.too-old",
        *NO_MEMBER,
        name=r"(nvcuda::)?wmma.*|cooperative_groups.*|cuda::(ptx|std|device).*|.*DriverAPI",
    ),
    Signature(
        "toolkit.too-old",
        r"only supported on CUDA (?P<needed>\d\d(?:\.\d)?)(?![\d.]\d)",
        r"(?:Error|Exception)\b.{0,120}?requires (?:at least )?CUDA (?:toolkit )?(?:version )?(?:>=? ?)?"
        r"(?P<needed>\d\d(?:\.\d)?)",
        r"(?:Error|Exception)\b.{0,120}?CUDA (?P<needed>\d\d(?:\.\d)?) or (?:higher|newer|later|above) is required",
        r"Could NOT find CUDA(?:Toolkit)?: Found unsuitable version",
        r"nvcc fatal ?: Value 'c\+\+(?P<standard>14|17|20|23)' is not defined for option 'std'",
        r"requires the language dialect 'CUDA(?P<standard>\d\d)'",
        r"nvcc fatal ?: Unknown option '-{0,2}(?:threads|t|generate-dependencies-with-compile|compress-mode|MD"
        r"|split-compile|static-global-template-stub|diag-suppress|forward-unknown-to-host-compiler"
        r"|device-entity-has-hidden-visibility|Ofast-compile|dopt|display-error-number)\b",
        r"requires PTX ISA \.version [\d.]{1,6} or later",
        r"; error ?: Unknown modifier '\.",
        r"Not a name of any known instruction: '",
        r"Unsupported Toolkit for SM\d{2,3}",
        r"nvrtc: error: unrecognized option --(?:std|device-|dopt|minimal|pch|split-|Ofast)",
        r"Value '(?:all|all-major|native)' is not defined for option",
        r"ptx, line \d+; fatal ?: Parsing error near ':'",
        r"CUDA (?P<needed>\d\d(?:\.\d)?) or (?:higher|newer|later|above) is required (?:to build|for compute)",
        says="The source needs CUDA {needed} or later",
    ),
    Signature(
        "toolkit.glibc-conflict",
        r"exception specification is incompatible with that of previous function '(?P<name>(?:cospi|sinpi|rsqrt)f?)'",
        r"mathcalls\.h[:(].{0,120}?exception specifi",
        r"declaration of '\w{1,9} (?P<name>(?:cospi|sinpi"
        r"|rsqrt)f?)\(\w{1,9}\)[^']{0,30}' has a different exception spec",
        r"bits/math-vector\.h\(\d+\): error: identifier '__\w+' is undefined",
    ),
    Signature(
        "toolkit.glibc-conflict",
        r"/include/(?:[\w-]{1,30}/)?(?:bits/\S{1,40}|std(?:io|lib)\.h|string\.h|wchar\.h)\(\d+\): error: "
        r"(?:attribute|linkage specification|invalid argument to attribute|more than one instance)",
        says="nvcc cannot read this glibc's headers",
    ),
)

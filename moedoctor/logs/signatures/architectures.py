"""Faults in the choice of GPUs to build for."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import UNDECLARED
from moedoctor.logs.wording import ANYWHERE_IN_MESSAGE

_ARCH = r"(?P<arch>\w{1,20})"
_GPU = (
    r"(?:(?:NVIDIA|the|an?|GPUs?|with|exact|datacenter|supported|devices?) ){0,3}[('\[]{0,2}(?:sm[_ ]?\d{2,3}|gfx\d"
    r"|(?:compute|CUDA|device) capability|compute \d|Volta|Turing|Ampere|Ada\b|Hopper|Blackwell|[ABH][12]00)"
)

SIGNATURES = (
    Signature(
        "arch.unsupported",
        r"Unsupported gpu architecture '(?P<misspelt>\w{1,20}(?:\+|\.\d)[\w+]{0,20})",
        says="{misspelt} is not how nvcc names an architecture",
    ),
    Signature(
        "arch.unsupported",
        rf"Unsupported gpu architecture '(?!compute_'){_ARCH}(?![\w+]|\.\d)",
        rf"Value '{_ARCH}' is not defined for option 'gpu-(?:name|architecture|code)'",
        r"'(?P<arch>sm_\w{2,4})' is not a recognized processor for this target",
        rf"Unsupported \.target '{_ARCH}'",
        rf"fatal ?: Arch '{_ARCH}' not supported",
        says="This toolkit does not know {arch}",
    ),
    Signature(
        "arch.unsupported",
        r"Unknown CUDA arch \((?P<arch>[^)]{0,60})\) or GPU not supported",
        says="This torch does not accept the architecture {arch}",
    ),
    Signature(
        "arch.unsupported",
        r"Incompatible code generation requested",
        r"SM version specified by \.target is higher than default",
        r"CMAKE_CUDA_ARCHITECTURES: \S{1,99} is not one of the following",
        r"Option '\S{1,60}' not supported for gpu architecture '\w{1,20}'(?!,)",
        r"is not supported starting sm_\d{2,3} and later architectures",
        r"Unsupported instruction '\S{1,60}' used when compiling for",
        r"LLVM ERROR: Cannot select: intrinsic %llvm\.nvvm",
        r"One of GPU archs of .{1,200}? is invalid or not supported",
        r"None of the CUDA architectures in .{1,200}? is supported",
    ),
    Signature(
        "arch.unsupported",
        r"(?:CUBLAS|CUDNN|CUSPARSE|CUSOLVER)_STATUS_(?:NOT_SUPPORTED_)?ARCH_MISMATCH",
        r"is not supported for the current GPU\. Minimum capability",
        r"too old to be supported by the triton GPU compiler",
        r"Expected \(?is_sm\d\w{1,3} .{0,80}?to be true, but got false",
        r"type \w{1,20} not supported in this architecture",
        r"data type is not supported on CUDA arch <",
        r"Current CUDA Device does not support bfloat16",
        r"support begins with sm\d{2,3} capable devices",
        r"requires NVIDIA SM\d{2,3}\+",
        r"computeCapability not supported",
        says="The code needs a newer GPU than this one",
    ),
    Signature(
        "arch.unsupported",
        r"but your GPU has capability \(\d+, \d\) \(too (?:old|new)\)",
        role="symptom",
        says="None of the project's kernels serves this GPU",
    ),
    Signature(
        "arch.unsupported",
        r"invalid value for --(?P<nvrtc>gpu)-architecture",
        says="This NVRTC does not know the architecture",
    ),
    Signature(
        "arch.unsupported",
        r"requires \.target (?P<lowest>sm_\d{2,3}a?) or higher",
        r"conversion (?:function )?from '(?:const )?_*nv_bfloat162?'(?: \(aka '\w{1,20}'\))? to '(?:const )?__half2?'",
        r"Bfloat16 is only supported on GPUs with compute capability",
        r"overloaded function 'atomicAdd' matches the argument list argument types are: \((?:double|_*half2?"
        r"|__nv_bfloat162?|c10::Half) \*, (?:const )?(?:double|_*half2?|__nv_bfloat162?|c10::Half)\)",
        r"not supported on \.target '(?P<target>sm_\w{2,4})'",
        r"cannot be compiled for architecture '(?P<target>sm_\w{2,4})'",
        r"cannot be compiled to (?:future|different SM-family) architecture",
        r"error: [^:]{0,80}(?:is only|are only|is) (?:allowed|supported|available) (?:for|on) (?:architecture )?"
        r"(?P<lowest>(?:sm|compute)_\d{2,3}a?)",
        r"not supported (?:for architectures lower than|on arch <) (?P<lowest>(?:sm|compute)_\d{2,3})",
        r"not supported on (?:this|pre-\w{1,12}) architecture",
        r"error: [^:]{0,80} for this GPU architecture",
        r"function 'atomicCAS' matches the argument list argument types are: \(unsigned short",
        r"#error [^:]{0,80}requires (?P<lowest>sm_\d{2,3}a?)",
        r"(?:CUDA atomics|synchronization primitives) are only supported for (?P<lowest>sm_\d\d)",
        r"Triton only supports devices of CUDA Capability >= ",
        says="The code needs a newer GPU than the oldest that it was built for",
    ),
    Signature(
        "arch.unsupported",
        *UNDECLARED,
        name=r"make_bfloat162|__\w*(bfloat162(bfloat|float2)|2bfloat162)\w*|__(h(add|sub|mul|fma|neg|div)2?(_relu|_sat)?"
        r"|dp[24]a\w*|h(ge|gt|le|lt|eq|ne|abs|exp)2?|nanosleep|reduce_\w+_sync|match_\w+_sync|ldg)"
        r"|h2?(exp|log|r?sqrt|sin|cos|rcp)(2|10)?|atomic[A-Z]\w+_(system|block)|__bfloat1622float2",
        says="{name} does not exist on the oldest GPU that the code was built for",
    ),
    # A project's own words for a GPU that it has no kernel for.
    Signature(
        "arch.unsupported",
        rf"{ANYWHERE_IN_MESSAGE}\b(?P<refusal>Unsupported) (?:CUDA |GPU |device |SM |compute )?"
        r"(?:arch(?:itecture)?\b(?!:? '?(?:x86|aarch|arm|\w+For[a-z]))|GPU\b|SM\b|capability)",
        rf"{ANYWHERE_IN_MESSAGE}\b(?P<refusal>only) "
        rf"(?:supports?|(?:supported |runs |available |works )?(?:on|for)) {_GPU}",
        rf"{ANYWHERE_IN_MESSAGE}\b(?P<refusal>require)s? {_GPU}",
        rf"{ANYWHERE_IN_MESSAGE}\b(?P<refusal>not) (?:yet )?(?:support|(?:supported|implemented|available) (?:on|for)) "
        rf"(?:{_GPU}|(?:this|the current|your) (?:GPU|architecture))",
        rf"{ANYWHERE_IN_MESSAGE}\b(?P<refusal>sm)_?\d{{2,3}}[af]? (?:is )?not (?:yet |currently )?supported",
        rf"{ANYWHERE_IN_MESSAGE}\b(?P<refusal>expects) arch to be (?:one of|in) ",
        r"No supported CUDA architectures found for (?P<refusal>major) versions",
        r"out of resource: (?P<refusal>shared) memory, Required: \d+, Hardware limit",
        role="symptom",
        may_be_harmless=True,
        says="The project has no kernel for this GPU",
    ),
    Signature(
        "arch.unsupported",
        r"CUDA error \(\S{0,250}?(?P<family>hopper|blackwell|sm_?\d{2,3})\S{0,99}\): invalid argument",
        role="symptom",
        says="A kernel for {family} fails to launch, as it does on a GPU of another family",
    ),
    Signature(
        "toolkit.too-old",
        r"SM \d{1,2}\.\w requires CUDA >= (?P<needed>\d\d\.\d)",
        says="The nvcc that compiles at run time is too old for this GPU, which needs CUDA {needed}",
    ),
    Signature(
        "build.no-arch",
        r"_get_cuda_arch_flags.{0,900}?(?P<quote>IndexError: list index out of range)",
        r"arch_list\[-1\] \+= '\+PTX'.{0,300}?(?P<quote>IndexError)",
        r"CUDA_ARCHITECTURES is empty for target",
        r"arch_bin wasn't set for some reason",
        r"Error: No (?:GPUs found|target compute capabilities|supported CUDA architectures found(?! for major))",
        r"(?:Error|Exception): [^:]{0,150}(?:set|specify) (?:the )?(?:environment variable )?'?TORCH_CUDA_ARCH_LIST",
        r"CUDA_ARCHITECTURES is set to 'native', but no (?:NVIDIA )?GPU was detected",
        r"CMAKE_CUDA_ARCHITECTURES must be non-empty",
        r"_get_cuda_arch_flags.{0,900}?(?P<quote>Found no NVIDIA driver|No CUDA GPUs are available)",
        r"Unsupported gpu architecture 'compute_'",
    ),
    Signature(
        "build.no-arch",
        r"in get_device_(?:capability|properties) .{0,900}?(?P<quote>Found no NVIDIA driver"
        r"|No CUDA GPUs are available)",
        needs="setup_failed",
        says="The project's setup.py asks the GPU what to build for, and there is none",
    ),
)

"""What projects' own checks raise. Each words it differently, so these match a subject and what is said of it."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import FOUND
from moedoctor.logs.wording import ANYWHERE_IN_MESSAGE, RAISED

_AT_ONCE = r"(?:Error|Exception|\(message\)): (?:The )?'?"
_ABSENT = (
    r"'?(?: (?:is|are|was|were|could|can|does|seems|to))* (?:(?:can)?not (?:be |seem to be )?"
    r"(?:found|located|installed|set|defined|detected|exist|in (?:the |your )?\$?PATH)\b|missing\b)"
)
_SOUGHT = r"(?:could ?n[o']t|can ?n[o']t|can't|unable to|failed to|did not) (?:find|locate|detect) (?:the |a |any )?'?"
_VERSION = r"v?(?P<needed>\d{1,2}(?:\.\d{1,2})?)(?!\d)[.\d]{0,6}"
_OR_LATER = r"(?:\+| (?:and|or) (?:above|later|newer|higher|greater|up))"
_NEEDS = (
    r"(?:requires?|needs?|only supports?|supports only|supported (?:on|with|for)|(?:upgrade|update) to|use|install)"
)
_NO_CUDA = rf"{RAISED}(?:torch\.)?CUDA(?: is)? (?:not availab|unavailable)"
_NOT_A_REQUIREMENT = r"(?! (?:was|is) not)(?![\w. ]{0,12}\(from)"  # pip's words for a package that it cannot get.
_WANTS_TORCH = (
    rf"{RAISED}(?:(?:first|must|need to) install (?:Py)?torch\b|install (?:Py)?torch (?:first|before|prior))",
    rf"{RAISED}(?:needs (?:Py)?torch to (?:build|install)|requires (?:Py)?torch to be installed)",
    r"Some build dependencies for \S{1,250} are missing: 'torch\b",
    r"Error: Unable to import torch",
    r"Unable to pre-compile ops without torch installed",
)
_SUBJECT = (
    r"(?P<name>nvcc(?<!/nvcc)|CUDA(?:_HOME|_PATH|_ROOT|HOME| (?:toolkit|compiler|installation|path|home|root))|ninja"
    r"|nccl(?:\.h| headers?| core)|(?:host|C|C\+\+|MSVC|supported) compiler|(?:Py)?torch)"
)
_MISSING = (
    rf"{RAISED}{_SUBJECT}(?: binary| compiler| executable| environment variable)?{_ABSENT}",
    rf"{RAISED}{_SOUGHT}{_SUBJECT}(?![\w./-]\w)",
    rf"{RAISED}{_SUBJECT}'? is required to (?:build|install)",
)
_TOOL = r"(?P<name>CUDA|nvcc|(?:Py)?torch|gcc|g\+\+|NCCL)(?: toolkit| compiler)?(?: version)?"
_OUTDATED = (
    rf"{RAISED}{_NEEDS} (?:a )?{_TOOL} ?>=? ?{_VERSION}{_NOT_A_REQUIREMENT}{FOUND}",
    rf"{RAISED}{_NEEDS} {_TOOL} {_VERSION}{_OR_LATER}{FOUND}",
    rf"{ANYWHERE_IN_MESSAGE}(?:at least|upgrade) {_TOOL} (?:to at least )?{_VERSION}",
    rf"{RAISED}{_TOOL} ?(?:>=? ?)?{_VERSION}{_OR_LATER}? (?:is )?(?:required|needed)",
    rf"{RAISED}{_TOOL} (?:must|should|needs to|has to) be (?:>=? ?|at least |(?:greater|newer) than ){_VERSION}",
)
_TORCH = r"(?i:(py)?torch)"

SIGNATURES = (
    Signature(
        "toolkit.missing",
        *_MISSING,
        name=r"(?i:nvcc|cuda.*)",
        may_be_harmless=True,
    ),
    Signature(
        "toolkit.missing",
        rf"{_AT_ONCE}CUDA{_ABSENT}",
        rf"{RAISED}(?:set|specify|define) (?:the )?(?:environment variable )?\$?CUDA_(?:HOME|PATH)\b",
        r"\(USE_CUDA=1\) but cannot be found",
        r"Could neither find NVCC",
        r"CMAKE_CUDA_COMPILER not set, after EnableLanguage",
        r"Failed to detect a default CUDA architecture\. Compiler output: Call Stack",
        may_be_harmless=True,
    ),
    Signature(
        "toolkit.too-old",
        *_OUTDATED,
        name=r"(?i:cuda|nvcc)",
        says="The source needs CUDA {needed} or later",
        may_be_harmless=True,
    ),
    Signature(
        "torch.too-old",
        *_OUTDATED,
        name=_TORCH,
        says="The project needs torch {needed} or later",
        may_be_harmless=True,
    ),
    Signature("compiler.too-old", *_OUTDATED, name=r"(?i:gcc|g\+\+)", may_be_harmless=True),
    Signature("nccl.version", *_OUTDATED, name=r"(?i:nccl)", may_be_harmless=True),
    Signature("nccl.headers-missing", *_MISSING, name=r"(?i:nccl.*)", may_be_harmless=True),
    Signature("compiler.missing", *_MISSING, name=r"(?i:.* compiler)", may_be_harmless=True),
    Signature(
        "compiler.missing",
        r"No supported gcc/g\+\+ host compiler found",
        r"MSVC is required to load",
        r"Unable to find vcvarsall\.bat",
        r"Could not find MSVC/GCC/CLANG installation",
        r"Could not locate a supported Microsoft Visual C\+\+ installation",
        r"CMAKE_C(?:XX)?_COMPILER not set, after EnableLanguage",
        r"Could not find compiler set in environment variable CUDAHOSTCXX",
        r"Failed to preprocess host compiler properties",
        may_be_harmless=True,
    ),
    Signature("ninja.missing", *_MISSING, name=r"(?i:ninja)"),
    Signature("ninja.missing", r"due to ninja not being installed"),
    Signature("build.isolation", *_MISSING, name=_TORCH, needs="isolated"),
    Signature("build.isolation", *_WANTS_TORCH, needs="isolated"),
    Signature("torch.missing", *_MISSING, name=_TORCH, may_be_harmless=True),
    Signature("torch.missing", *_WANTS_TORCH, may_be_harmless=True),
    Signature(
        "torch.cpu-only",
        rf"{RAISED}(?:Py)?torch (?:is |was )?(?:not (?:built|compiled) with|(?:built|compiled) without"
        r"|does not have|has no) CUDA",
        r"Cannot (?:initialize CUDA|get CUDA generator|get device for CUDA) without ATen_cuda library",
        r"Cannot retrie?ve the CUDA version in the PyTorch binary",
    ),
    Signature(
        "toolkit.torch-mismatch",
        rf"{RAISED}(?:CUDA|nvcc) version (?:\S{{1,12}} )?(?:does not match|mismatch\w{{0,2}}|differs|is different)"
        r"(?! the version)[^:!]{0,40}?torch",
        may_be_harmless=True,
    ),
    Signature("platform.unsupported", rf"{RAISED}(?:Windows|macOS) is not (?:yet |currently )?supported"),
    Signature("torch.cpu-only", _NO_CUDA, needs="cpu_torch"),
    Signature(
        "driver.no-gpu",
        _NO_CUDA,
        role="symptom",
        may_be_harmless=True,
        says="torch sees no GPU: none is visible here, or torch is a CPU-only build",
    ),
    Signature(
        "abi.torch-mismatch",
        r"ops were compiled and installed with a different version",
        may_be_harmless=True,
    ),
    Signature(
        "arch.unsupported",
        rf"{RAISED}(?:compute|CUDA) capability (?:\S{{1,12}} ){{0,3}}(?:is not supported|is too (?:low|old)"
        r"|or (?:higher|above|greater|newer)|is required)",
        r"no compute capabilities remaining after filtering",
    ),
    Signature(
        "extension.not-built",
        rf"{RAISED}kernels (?:could not be loaded|not found)",
        r"kernels configured but not properly installed",
        r"Could not load any common_ops library",
        r"Need to compile C\+\+ extensions to (?:use|get)",
        r"Error: Extension [\w.]{1,60} has not been built",
        rf"{RAISED}Please (?:compile|build) (?:\S{{1,40}} ){{0,3}}(?:CUDA|C\+\+) (?:op|extension|kernel)",
        r"Please (?:compile|build) the (?:CUDA|C\+\+) (?:op|extension|kernel)s? first",
        rf"{RAISED}(?:CUDA|C\+\+|compiled|custom|native|fused) (?:extension|kernel|op|module|binary)s? (?:\S{{1,40}}"
        rf" )?"
        r"(?:is |are |was |were |has |have )?not (?:been )?(?:available|built|compiled|installed|found)",
        role="symptom",
    ),
)

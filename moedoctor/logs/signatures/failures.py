"""Signs that something failed, whatever the cause."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_HEADER, NO_LIBRARY, NO_LINK_LIBRARY, NO_REFERENCE
from moedoctor.logs.text import NOT_PROSE

# In place of a finding's id: the program's own failure, a build's happy end, and what only looks like a failure.
PROGRAM_ERROR = "program"
SUCCESS = "success"
NOISE = "noise"
_LINKER_FAILED = r"error: ld returned"

# These come before all other signatures.
EXCEPTIONS = (
    Signature(NOISE, *NO_LINK_LIBRARY, *NO_HEADER, name=r"aio|cufile|libaio\.h"),
    Signature(NOISE, *NO_LIBRARY, name=r"(.*/)?libnccl-(net|tuner|profiler|env|gin)\b.*"),  # NCCL's optional plug-ins.
    Signature(NOISE, _LINKER_FAILED, *NO_REFERENCE, needs="probing"),
)

_EXCEPTION_ENDINGS = ("Unavailable", "Missing", "NotFound", "Failed", "Conflict")
_SOURCE = r"(?<![^\s'])(?P<name>[^\s']{1,250}?)"
COMPILE_ERROR = (
    rf"{_SOURCE}(?::\d+){{1,2}}: error: (?<=\d: error: )",
    rf"{_SOURCE}\(\d+(?:,\d+)?\) ?: error(?<=[) ]: error)(?: #?C?\d+(?:-D)?)?: ",
)
# An error inside a library's header says nothing about who is to blame.
IN_LIBRARY = Signature(
    "log.unrecognised",
    *COMPILE_ERROR,
    name=r"(/usr/(include|lib)|.*(/include/bits/|[/\\]torch[/\\]+(lib/)?include|/include/c\+\+|/sysroot/|/lib/gcc/"
    r"|include[/\\](c10|ATen|pybind11)[/\\]|/targets/|MSVC|(?i:cuda)[-/\\]?v?[\d.]*[/\\]+(bin/\.\./)?include"
    r"|/nvidia/)).*|.*\.py|.*meson\.build",
    role="symptom",
    says="A compile error of no known kind",
)
BUILD_ENDS = (r"ninja: build stopped", r"error: command '?\S{1,250} failed")
"""After these, the same build prints no more compile errors."""
_FAILED = (
    r"\.\.\. Failed!",
    r"CalledProcessError",
    r"Error compiling ",
    r"errors? detected in the compilation",
    r"Traceback \(most recent call last\)",
    r"(?<![\w'(])(?<!except )(?<!raise )AssertionError(?![\w:'(,)])",
    r"returned non-zero exit status",
    r"\.py', line \d+, in <module> ",
)
_FAILED_OR_CAUGHT = (
    r"\.py', line \d+, in \w",
    r"(?:failed|finished|terminated|exited) with (?:exit |error |return )?(?:code|status):? -?[1-9]",
    r"returned a non-zero code",
    r"(?:Build|Compilation|Installation|Import|load|launch|initialization|check|download|Command) failed\b",
    r"(?<![\w-])Failed to (?:build|compile|import|install|load|initialize|start) ",
)
_LEVELS = tuple(
    rf"(?<![\w=.'/-])(?=(?P<name>\w+)){level}(?=[] |])(?! ?:|\S* (?:pip's|ld\.so))"
    for level in ("error", "failed", "fatal")
)
VAGUE = (*_FAILED, *_FAILED_OR_CAUGHT, *_LEVELS)
"""These are the first error only where the log has no other."""

SIGNATURES = (
    Signature(SUCCESS, r"Successfully (?:installed|built) (?P<name>\S{1,99})", r"Finished processing dependencies for"),
    Signature(
        PROGRAM_ERROR,
        r"(?:CUDA|HIP)(?: error:)? out of memory",
        r"OutOfMemoryError",
        r"CUBLAS_STATUS_ALLOC_FAILED",
        r"shapes cannot be multiplied",
        r"The (?:expanded )?size of (?:the )?tensor (?:a )?\(\d+\) must match",
        r"Sizes of tensors must match",
        r"is invalid for input of size",
        r"(?:size|shape) mismatch(?:,|:| for)",
        r"Expected input batch_size",
        r"Given groups=\d+, weight of size",
        r"stack expects each tensor to be equal size",
        r"Dimension out of range",
        r"view size is not compatible with input tensor",
        r"Expected (?:all|\d\S{0,9}) .{0,40}?input.{0,40}?but got",
        r"Target size \(.{0,60}?must be the same as input size",
        r"Trying to backward through the graph a second time",
        r"modified by an inplace operation",
        r"does not require grad and does not have a grad_fn",
        r"(?:expected|found) (?:scalar type|dtype) \w{1,12} but (?:found|expected)",
        r"expected target dtype to be ",
        r"is not on the expected device ",
        r"mat1 and mat2 must have the same dtype",
        r"Input type \([\w.:]{1,40}\) and (?:weight|bias) type",
        r"index \S{1,20} is out of bounds for (?:dimension|axis)",
        r"Error\(s\) in loading state_dict",
        r"Expected all tensors to be on the same device",
        r"device-side assert triggered",
    ),
    # Checks of the environment run at import or say what they want. These are checks of a function's arguments.
    Signature(
        PROGRAM_ERROR,
        r"line \d+, in (?!\w*(?:cuda|version|init|load|build|compile|check|find|get_|setup|main))\w{1,99} "
        r"(?:assert .{0,200}?(?:% ?\d|shape|size\(|dim\(|contiguous).{0,200}?)?(?P<quote>AssertionError)(?![\w:])",
        unless="building",
    ),
    IN_LIBRARY,
    Signature(
        "log.unrecognised", *NO_HEADER, role="symptom", says="The header {name} is not found, for no known reason"
    ),
    Signature("build.source-error", *COMPILE_ERROR, role="symptom", says="{name} does not compile"),
    Signature(
        "build.source-error",
        r"Entry function '\S{1,900}' uses too much",
        role="symptom",
        says="A kernel needs more memory than its target has",
    ),
    Signature(
        "build.stopped",
        *BUILD_ENDS,
        r"Error (?:compiling objects for|building) extension",
        r"Command '\['\S{0,200}(?:ninja|cmake|make|nvcc|gcc|\+\+)'.{0,900}?returned non-zero exit status",
        r"Ninja build failed",
        r"error: (?:subprocess-exited-with-error|metadata-generation-failed|legacy-install-failure)",
        _LINKER_FAILED,
        r"ERROR: (?:Failed building|Could not build wheels|Failed to build|Command errored out|failed to solve)",
        r"did not run successfully",
        r"failed with error code \d{1,3} in ",
        r"make(?:\[\d\])?: \*\*\* ",
        r"Configuring incomplete, errors occurred",
        r"The build backend returned an error",
        r"Failed to (?:download and )?build '[\w.-]{1,80}(?:==| @ |')",
        r"FAILED: (?:\[code=\d+\] )?\S{1,250}\.(?:o|obj|so)\b",
        role="symptom",
    ),
    Signature(
        "log.unrecognised",
        r"(?<![\w.])[\w.]{1,80}(?<!CalledProcess)(?<!ChildFailed)(?<!dl)Error: (?<=\wError: )(?!HTTP Error 404)",
        r"(?<![\w.])(?<!following )[\w.]{0,80}Exception: ",
        *(rf"(?<![\w.])\w{{1,40}}\.[\w.]{{1,80}}{ending}: " for ending in _EXCEPTION_ENDINGS),
        r"Assertion '.{1,300}?' failed",
        r"error while loading shared libraries: ",
        rf"(?<![\w-])error{NOT_PROSE} ?: (?!pip's dependency resolver|ld returned|libaio|ld\.so: object)",
        r"(?:(?:nvcc|ptxas|nvlink|fatbinary|line \d+;) |(?<![\w-])(?=fatal :))fatal ?: ",
        r"multiple definition of ",
        r"ninja: fatal: ",
        r"THCudaCheck FAIL ",
        r"CMake Error(?: (?:at|in) \S{1,250}(?: \(\w{1,60}\))?: \S{1,99})?",  # Its message is on the next line.
        r"Error response from daemon: ",
        r"error (?:LNK|MSB)\d{4}: ",
        r"NCCL (?:error|failure) (?:at|in) ",
        r"CUDA (?:error|failure) (?:\(|(?:at|in) \S{1,250}:\d|\d)",
        r"(?<![\w-])fatal: (?!not a git repository|No names found|no tag exactly|detected dubious)",
        r"Assertion (?:failed|error)\b",
        r": non-zero status: \d",
        r"(?:Caught|with|received|by) <?signals?[ .](?:SIG)?(?:[46789]|11|SEGV|ABRT|KILL|BUS|ILL)\b",
        r"Windows fatal exception",
        r"Memory access fault by GPU",
        r"cannot import name '",
        r"Segmentation fault",
        r"Illegal instruction",
        r"failed \(exitcode: -?\d",
        r"\(core dumped\)",
        r"terminate called ",
        r"sh: \d+: \S{1,250}: not found",
        r": command not found",
        role="hint",
        may_be_harmless=True,
    ),
    # The shell writes it with a capital, and people without.
    Signature(
        "log.unrecognised", r"(?<!\S)(?<!was )(?<!got )(?<!says )(?=(?P<name>K))Killed(?!\S)", name="K", role="hint"
    ),
    # Loggers and test runners write these in capitals, and people do not.
    Signature(
        "log.unrecognised",
        *_LEVELS,
        name="ERROR|FAILED|FATAL",
        role="hint",
    ),
    Signature("log.unrecognised", *_FAILED, role="hint"),
    Signature("log.unrecognised", *_FAILED_OR_CAUGHT, role="hint", may_be_harmless=True),
)

"""Faults of MSVC, of Windows' loader and of its paths."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_ATTRIBUTE

_DLL_FAILED = r"DLL load failed(?: while importing (?P<module>\w{1,60}))?: "
_NOT_TORCHS = r"(?!.{0,200}?torch[/\\]+lib[/\\])"

SIGNATURES = (
    Signature(
        "fs.path-too-long",
        r": (?P<git>Filename) too long",
        r"does not have Windows Long Path support enabled",
        r"\[WinError 206\]",
        r"Cannot open compiler generated file: '': Invalid argument",
        r"No such file or directory: '(?=[^']{245})(?:[a-z]:\\|build\\)",
    ),
    Signature(
        "compiler.missing",
        r"VC environment is activated but (?P<variable>DISTUTILS_USE_SDK) is not set",
        says="torch refuses Visual Studio's prompt unless DISTUTILS_USE_SDK is set",
    ),
    Signature(
        "compiler.missing",
        r"LNK1112: module machine type 'x\d\d' conflicts with target machine type",
        says="The 32-bit MSVC is in use, and the build needs the 64-bit one",
    ),
    Signature(
        "compiler.known-bug",
        r"(?P<bug>compiled_autograd)\.h\(\d+\): error C2872: 'std'",
        r"fatal error (?P<bug>C1001): ",
        says="MSVC fails on valid code",
    ),
    Signature(
        "python.headers-missing",
        r"_embedd?ed\\+Include'\]' returned non-zero",
        role="symptom",
        says="A just-in-time compile fails under an embedded Python, which comes without headers and libraries",
    ),
    Signature(
        "platform.unsupported",
        *NO_ATTRIBUTE,
        name=r"os|signal|socket",
        member=r"fork|setsid|killpg|get[eu]*[ug]id|uname|sched_\w+|SIG[A-Z]+\d?|AF_UNIX",
        says="Python has no {name}.{member} on this system",
    ),
    Signature(
        "loader.library-missing",
        _DLL_FAILED
        + r"(?:The specified module could not be|Das angegebene Modul|Le module|No se puede enc|\?{4,9}(?!\?))",
        r"Could not find module '[^']{1,250}' \(or one of its dependencies\)",
        rf"Error: \[WinError 126\] {_NOT_TORCHS}",
        r"Could not (?:locate|load library) (?P<name>\w{1,60}\.dll)",
        may_be_harmless=True,
        says="Windows does not find a DLL that {module} needs",
    ),
    # In a language that is not known here. Nearly always, it says that a DLL is not found.
    Signature(
        "loader.library-missing",
        r"DLL load failed while importing (?P<module>\w{1,60})(?!\w|: (?:The |A dynamic|%1|Access|An App))",
        role="symptom",
        may_be_harmless=True,
        says="Windows cannot load {module} or a DLL that it needs",
    ),
    Signature(
        "abi.torch-mismatch",
        r"DLL load failed while importing (?P<module>_C\w{0,30}|_[a-z]{1,30}|\w{0,60}_(?:cuda|ext|sm\d+)): "
        r"The specified procedure could not be",
        rf"Error: \[WinError 127\] {_NOT_TORCHS}",
        may_be_harmless=True,
    ),
    Signature(
        "loader.wrong-library",
        _DLL_FAILED + r"A dynamic link library \(DLL\) (?P<runtime>initialization) routine failed",
        may_be_harmless=True,
        says="A DLL fails to start, as it does when an old Visual C++ runtime is loaded",
    ),
    Signature(
        "loader.wrong-library",
        r"%1 is not a valid Win32 application",
        may_be_harmless=True,
        says="A file is for another system or processor, or is damaged",
    ),
)

"""Faults in getting a package: no release fits, the download fails, or what comes is the wrong thing or incomplete."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_HEADER

_REQUIREMENT = r"(?P<name>[\w.-]{1,80})(?P<wanted>[^\s']{0,80})"
_SOURCE_FILE = r"(?P<name>[^\s']{1,250}\.(?:c|cc|cpp|cu|hip|pyx))"
_HAS_NO_RELEASE = r"(?:has no wheels with a matching|was not found in the|depends on Python)"
_NO_SOURCE = "The project's sources lack {name}"

SIGNATURES = (
    Signature(
        "install.wrong-wheel",
        r"(?<!\S)(?P<name>\S{1,250}\.whl) is not a supported wheel on this platform",
        r"dependency is incompatible with the current platform(?:: (?P<name>\S{1,250}\.whl))?",
        says="{name} is for another Python, system or processor",
    ),
    Signature(
        "install.wrong-wheel",
        r"ERROR: (?P<renamed>Invalid) wheel filename",
        r"\.whl is not a (?P<renamed>valid) wheel filename",
        says="The wheel's file was renamed, and its name no longer says what it is for",
    ),
    Signature(
        "install.download-failed",
        r"fatal: unable to access '(?P<url>\S{1,250})': (?!The requested URL returned error: 40[13])",
        r"error: RPC failed; ",
        r"Failed to clone repository: '(?P<url>\S{1,250})'",
        r"fatal: clone of '(?P<url>\S{1,250})' into submodule path",
        r"Each download failed!",
        r"pip\._vendor\.\S{1,60}(?:Timeout|Protocol|SSL|Connection|Proxy)Error: ",
        r"Could not install packages due to an \w{1,20}Error: (?:HTTPS?ConnectionPool"
        r"|\('Connection|Missing dependencies for SOCKS)",
        r"HTTP error \d{3} while getting (?P<url>\S{1,250})",
        r"THESE PACKAGES DO NOT MATCH THE HASHES",
        r"ERROR: Wheel '\S{1,80}' located at \S{1,250} is invalid",
        r"Failed to (?:download|fetch):? .{1,500}?"
        r"(?:Request failed after|error sending request|HTTP status|network timeout)",
        r"CondaHTTPError: HTTP \d",
        may_be_harmless=True,
    ),
    # Many a setup.py looks for a prebuilt wheel, and compiles when there is none.
    Signature(
        "install.download-failed",
        r"(?:error|Error): <urlopen error ",
        r"(?:error|Error|Disconnected): Remote end closed connection without response",
        r"error: (?:\[Errno 1(?:04|10)\] Connection|The read operation timed out|HTTP Error [45]\d\d)",
        r"urllib\.error\.HTTPError: HTTP Error [45]\d\d",
        needs="downloading",
        unless="from_source",
        role="symptom",
        says="The build could not download a file that it needs",
    ),
    Signature(
        "install.download-failed",
        r"Retrying \(Retry\(total=0, .{0,80}?after connection broken by",
        r"Could not fetch URL (?P<url>\S{1,250}): ",
        needs="empty_index",
        role="hint",
        says="pip could not reach the index",
    ),
    Signature(
        "install.failed",
        r"error: \[Errno 18\] (?P<link>Invalid) cross-device link",
        says="The build cannot move its wheel from one file system to another",
    ),
    Signature(
        "install.not-found",
        rf"Could not find a version that satisfies the requirement {_REQUIREMENT}",
        rf"No matching distribution found for {_REQUIREMENT}",
        rf"Because {_REQUIREMENT} {_HAS_NO_RELEASE}",
        rf"Because there is no version of {_REQUIREMENT}",
        rf"Distribution '{_REQUIREMENT}[^']{{0,250}}' can't be installed because",
        r"Package '(?P<name>[\w.-]{1,80})' requires a different (?P<interpreter>Python)",
        role="symptom",
        says="No release of {name} fits the requirement, this Python and this system",
    ),
    Signature(
        "install.not-found",
        rf"No solution found when resolving(?!.{{0,200}}?Because \S{{1,160}} {_HAS_NO_RELEASE})",
        r"does not include a compatible wheel for the current platform",
        r"PackagesNotFoundError: ",
        role="symptom",
    ),
    Signature(
        "install.not-found",
        r"because these package versions have (?P<conflict>conflicting) dependencies",
        r"ERROR: (?P<conflict>Resolution)Impossible",
        role="symptom",
        says="The requirements contradict each other, so no set of releases fits",
    ),
    Signature(
        "build.source-missing",
        rf"ninja: error: '{_SOURCE_FILE}', needed by",
        rf"(?:cc1plus|cc1|gcc|\+\+): (?:fatal )?error: {_SOURCE_FILE}: No such file",
        r"Cannot find source file: (?P<name>\S{1,250})",
        r"(?<!\S)(?P<name>\S{1,250}) does not (?:appear to )?contain (?:a )?CMakeLists\.txt",
        r"add_subdirectory given source '(?P<name>\S{1,250})' which is not an existing directory",
        says=_NO_SOURCE,
    ),
    Signature(
        "build.source-missing",
        r"FileNotFoundError: \[Errno 2\] No such file or directory: '(?P<name>[^\s']{0,200}(?:requirements[\w/-]{0,30}"
        r"\.txt|README\.\w{2,3}|version\.(?:txt|py)|VERSION))'",
        needs="setup_failed",
        role="symptom",
        says=_NO_SOURCE,
    ),
    Signature(
        "build.source-missing",
        *NO_HEADER,
        name=r"(cutlass|cute|glm|ck|ck_tile|\S*(third_?party|3rdparty|external))/.+",
        says="The header {name} is not found: projects keep that library in a git submodule",
    ),
    Signature(
        "build.source-missing",
        *NO_HEADER,
        name=r"(?!c10/|ATen/|cub/|THC/).+\.cuh|\.\./.+",
        needs="from_archive",
        role="symptom",
        says=_NO_SOURCE,
    ),
    Signature(
        "build.source-missing",
        r"(?:Error|\(message\)): [^:]{0,200}git submodule update",
        role="symptom",
    ),
)

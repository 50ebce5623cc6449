"""Messages that many faults share. The group `name` says what was not found, and that decides the fault."""

PATH = r"[^\s':]{1,250}"
_WORD = r"(?P<name>[\w:]{1,120})"
_HEADER = r"(?P<name>[\w./+-]{1,200})"
_PROGRAM = r"(?P<name>[^\s']{1,250}?)"
_LIBRARY = r"(?P<name>[\w./+-]{1,250}\.so[\w.]{0,20})"
NUMBER = r"\d{1,4}(?:\.\d{1,4}){0,3}"
# A project's check may go on to say what it found, which can be too new rather than too old.
FOUND = r"(?:[^!:]{0,60}?(?:found|got|detected|you have)(?: [a-z]{1,12}){0,3}:? v?(?P<found>\d{1,2}\.\d{1,2}))?"

# The names that projects give to their compiled modules.
NOT_A_MODULE = r"(?!(?:is|has|use|no|get|set|check|load|init|num|n|to)_|(?:typing|mypy)_extensions)"
COMPILED = (
    rf"(?:.*\.)?{NOT_A_MODULE}(?:_C\w*|_ext|_backend|csrc|\w+_C|_?cuda_\w+|\w+Cuda\w*|\w+_lib|cpu_ada\w+"
    r"|\w*_(?:cuda|CUDA|cpp|ext|kernels?|ops|gpu|backend|plugin)(?:_\w+)?|\w*_(?:cu|cc|cpu|op|extensions|cython"
    r"|pybind|native)"
    r"|cython_\w+"
    r"|MultiScaleDeformableAttention|dropout_layer_norm)|.*\._C\..*"
)

NO_HEADER = (
    rf"fatal error: {_HEADER}(?:: No such file|:? ?\?|: (?:Datei|Aucun|No existe|Arquivo|File o|Nie ma|Filen))",
    rf"fatal error: '{_HEADER}' file not found",
    rf"cannot open source file '{_HEADER}'",
    rf"could not open source file '{_HEADER}'",
    rf"error C1083: [^:]{{1,60}}: '{_HEADER}'",
    rf"include file '{_HEADER}' not found",
    rf"you need to install a library that provides '{_HEADER}'",
    rf"erreur fatale ?: {_HEADER} ?: Aucun",
    rf"Fehler: {_HEADER}: Datei",
    r"(?<![\w./+-])(?<!fatal error: )(?<!cat: )(?<!grep: )(?P<name>[\w./+-]{1,200}\.h(?:pp)?): No such file",
)
UNDECLARED = (
    rf"identifier '{_WORD}' is undefined",
    rf"error: '{_WORD}' was not declared in this scope",
    rf"error: '{_WORD}' (?:does not name a type|has not been declared|undeclared)",
    rf"use of undeclared identifier '{_WORD}'",
    rf"unknown type name '{_WORD}'",
    rf"error: implicit declaration of function '{_WORD}'",
    rf"'{_WORD}': undeclared identifier",
    rf"'{_WORD}': identifier not found",
    rf"the global scope has no '{_WORD}'",
    rf"error: '::{_WORD}' has not been declared",
)
_OWNER = r"(?:const )?(?:class |struct )?(?:using \w{1,40} = (?:class |struct )?)?(?P<name>[\w:]{1,120})[^']{0,200}"
NO_MEMBER = (
    rf"(?:class|namespace|enum) '{_OWNER}' has no member '(?P<member>\w{{1,80}})'",
    rf"error: '{_OWNER}'(?: \{{aka '[^']{{1,99}}'\}})? has no member named '(?P<member>\w{{1,80}})'",
    rf"'(?P<member>\w{{1,80}})':? is not a member of '{_OWNER}'",
    rf"'(?P<member>\w{{1,80}})' in namespace '{_OWNER}' does not name a",
    rf"no (?:member|type|template) named '(?P<member>\w{{1,80}})' in (?:namespace )?'{_OWNER}'",
)
NOT_IN_STD = (
    rf"namespace 'std' has no member '{_WORD}'",
    rf"'{_WORD}':? (?:in namespace|is not a member of) 'std'",
    rf"no (?:template|type|member) named '{_WORD}' in namespace 'std'",
    rf"'std::{_WORD}' has not been declared",
)
NO_PROGRAM = (
    rf"sh: (?:(?:line )?\d+: )?{_PROGRAM}: No such file or directory",
    r"(?<![^\s'])(?<!type: )(?P<name>[^\s']{1,250}): not found",
    r"(?<![^\s'])(?P<name>[^\s']{1,250}): command not found",
    rf"No such file or directory: '{_PROGRAM}'",
    rf"Not a directory: '{_PROGRAM}'",
    rf"unable to execute '{_PROGRAM}': No such file",
    rf"command '{_PROGRAM}' failed: (?:No such file|None)",
    rf"make(?:\[\d\])?: {_PROGRAM}: No such file or directory",
    rf"Command '(?:\['(?:which|where)', '|which ){_PROGRAM}(?:'\])?' returned non-zero",
    rf"Command '{_PROGRAM}' not found",
    rf"'{_PROGRAM}' is not recognized as an internal or external command",
    r"(?<![^\s'])(?P<name>[^\s']{1,250}): No such file or directory nvcc fatal",
    rf"nvcc not found at '{_PROGRAM}'",
    rf"cannot execute '{_PROGRAM}': exec",
    rf"sh: (?:(?:line )?\d+: )?{_PROGRAM}: Not a directory",
    rf"collect2: fatal error: cannot find '{_PROGRAM}'",
    r"Unable to run (?P<name>[^\s',]{1,250}/nvcc),",
    r"Error: Cannot find (?P<name>ptxas)\b",
    r"Error: (?P<name>/[^\s']{0,250}/nvcc) (?:does not exist|(?:was |is )?not found)",
)
NO_LIBRARY = (
    rf"(?<![\w./+-]){_LIBRARY}: cannot open shared object file(?!: Permission denied)",
    rf"(?<![\w./+-]){_LIBRARY}\S{{0,9}} not found in the system path",
    rf"failed to open {_LIBRARY}",
    rf"Unable to load any of \{{{_LIBRARY}",
    rf"(?<![\w./+-]){_LIBRARY}: \?\?\?\?",  # Each character that is not ASCII reads as a question mark.
    rf"(?<![\w./+-]){_LIBRARY}: Kann die Shared-Object-Datei nicht",
    rf"(?<![\w./+-]){_LIBRARY} ?: (?:Ne peut |impossible d')ouvrir le fichier",
    rf"Error loading shared library {_LIBRARY}: No such file",
    rf"Could not load library {_LIBRARY}(?<!\.)\. (?:Error|Please)(?!: \S{{1,250}} (?:undefined|version))",
    rf"Error: (?:Could not find )?{_LIBRARY} not found",
    rf"No {_LIBRARY} found!",
)
NO_SYMBOL = (
    r"undefined symbol: (?<!ld: error: undefined symbol: )['*]{0,2}(?P<name>\w{1,900})",
    r"symbol not found in flat namespace [('_]{2}(?P<name>\w{1,900})",
    r"Symbol not found: _(?P<name>\w{1,900})",
    r"symbol (?P<name>\w{1,250}),? version \S{1,60} not defined in file",
)
NO_LINK_LIBRARY = (
    r"cannot find -l(?P<name>:?[\w+.-]{1,80})",
    r"unable to find library -l(?P<name>[\w+.-]{1,80})",
    r"LNK1(?:104|181): [^']{1,60}'(?P<name>[\w.-]{1,80})\.lib'",
    r"ld: (?:\?{3,12}|ne peut (?:pas )?trouver|no se puede encontrar) -l(?P<name>[\w+.-]{1,80})",
    r"ld: library '(?P<name>[\w+.-]{1,80})' not found",
    r"library that provides a shared library for '(?P<name>[\w+.-]{1,80})'",
)
NO_REFERENCE = (
    r"undefined reference to '(?P<name>[^']{1,500})'",
    r"ld: error: undefined symbol: (?P<name>\S{1,500})",
    r"error LNK20(?:01|19): unresolved external symbol (?:__imp_)?(?P<name>'[^']{1,500}'|\S{1,500})",
)
NO_MODULE = (
    r"No module named '?(?P<name>\w[\w.]{0,200}(?<!\.))",
    r"depends on '(?P<name>[\w.-]{1,80})', but doesn't declare it as a build dependency",
)
NO_IMPORT = (r"cannot import name '(?P<name>\w{1,100})'",)
# A module that lies outside the installed packages is the program's own, and does not count.
NO_IMPORT_FROM = (
    r"cannot import name '(?P<member>\w{1,100})' from '(?P<name>[\w.]{1,200})'"
    r"(?! \((?![^)]{0,300}?(?:-packages|\.egg|[/\\]lib[/\\])))",
)
NO_ATTRIBUTE = (r"(?<!initialized )module '(?P<name>[\w.]{1,99})' has no attribute '(?P<member>\w{1,80})'",)

"""Faults of the host compiler."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_HEADER, NO_PROGRAM, NOT_IN_STD, NUMBER, UNDECLARED

_INSTALLED = r"installed version of (?P<compiler>\S{1,250}) \((?P<gcc>\d{1,2})[\d.]{0,8}\) is"
_BY_CUDA = r"required version by CUDA (?P<cuda>\d{1,2}\.\d)"
_BY_NVCC = r"\(\d+\): error(?: #\d+)?: "
_NEEDS_STANDARD = (
    r"C\+\+(?P<standard>\d\d) or later compatible compiler is required",
    r"You need C\+\+(?P<standard>\d\d) to compile",
    r"error.{0,30}?requires at least C\+\+ ?(?P<standard>\d\d)",
    r"requires compiler and library support for the ISO C\+\+ 20(?P<standard>\d\d)",
    r"error: [^:]{0,150}only available with '?-std=c\+\+(?P<standard>\d\d)",
    r"is only available from C\+\+(?P<standard>\d\d) onwards",
    r"#error '?[\w.+ ]{1,40} requires C\+\+(?P<standard>\d\d)",
    r"#error '?C\+\+(?P<standard>\d\d) (?:or \w{1,9} )?(?:support )?(?:is )?required",
    r"note: (?:C\+\+\d\d )?'\w{1,20}' only available with '?-std=c\+\+(?P<standard>\d\d)",
    r"error(?: #\d+)?: [^:]{0,100}(?:is|are) a C\+\+(?P<standard>\d\d) feature",
    r"error(?: #\d+)?: C\+\+(?P<standard>\d\d)-style [^:]{1,80} nonstandard in this mode",
    r"error C\d{4}: [^:]{0,80}require at least '/std:c\+\+(?P<standard>\d\d)",
    r"requires (?:at least|compiler flag) '/std:c\+\+(?P<standard>\d\d)",
)

SIGNATURES = (
    Signature(
        "compiler.missing",
        *NO_PROGRAM,
        name=r"(?!\w+/cc$)(.*[/\\])?([\w.]+-)*(gcc|[gc]\+\+|cc|clang(\+\+)?|cl)(-[\d.]+)?(\.exe)?",
        says="The compiler {name} is not found",
    ),
    Signature(
        "compiler.missing",
        *NO_PROGRAM,
        name=r"(.*/)?([\w.]+-)*(as|ld)(-[\d.]+)?",
        says="The compiler does not find the program `{name}` of binutils",
    ),
    Signature(
        "compiler.missing",
        r"(?:cannot execute|error trying to exec) 'cc1(?:plus)?'(?!: \w{1,12}: Cannot allocate)",
        r"No CMAKE_C(?:XX)?_COMPILER could be found",
        r"cannot find S?crt(?:[1in]|beginS?)\.o",
        r"The CMAKE_C(?:XX)?_COMPILER: \S{1,250} is not a full path",
        r"Could not find (?:the )?compiler (?:set|specified) in (?:the )?environment variable C(?:C|XX)\b",
        r"Failed to find C compiler",
        r"No working C\+\+ compiler found",
        r"Cannot find compiler 'cl\.exe' in PATH",
        r"Microsoft Visual C\+\+ [\d.]{2,5} (?:or greater )?is required",
        r"Compiler: \S{1,40} is not found",
        r"running build_ext (?:(?!running ).){0,600}?(?P<quote>error: \[WinError 2\])",
        r"nvcc fatal ?: (?:Unsupported host compiler|Host compiler targets unsupported OS)",
        r"Microsoft Visual Studio configuration file '\S{1,40}' could not be found",
        r"cannot read spec file",
        r"xcrun: error: invalid active developer path",
        r"cannot find /(?:usr/)?lib\S{0,30}/lib(?:c|m|mvec|pthread)(?:_nonshared)?\.(?:so|a)\b",
    ),
    Signature(
        "compiler.missing",
        r"Unsupported (?P<compiler>NVHPC) compiler found",
        r"(?P<compiler>nvc|nvc\+\+|pgcc|pgc\+\+)-Error-Unknown switch",
        says="CC or CXX names NVIDIA's HPC compiler, and the build needs gcc",
    ),
    Signature("compiler.missing", r"Error checking compiler version for \S{1,99}: \[\w+ 2\]", role="hint"),
    Signature(
        "compiler.missing",
        *NO_HEADER,
        name=r"cstd\w+|c(math|assert|limits|string|float)|iostream|string|vector|new|memory|algorithm|type_traits"
        r"|utility|atomic"
        r"|(std(io|lib|def|arg|int|bool)|limits|features|assert|math|string|corecrt|crtdefs|basetsd|omp|crypt|io)\.h"
        r"|(bits|asm|gnu)/[\w+-]+\.h|sys/(cdefs|types)\.h|linux/(limits|errno)\.h",
        says="The compiler does not find its own standard header {name}",
    ),
    Signature(
        "compiler.too-new",
        r"unsupported GNU version! gcc (?:versions later than|(?=\d))? ?(?P<newest_gcc>\d{1,2})?",
        says="The host compiler is too new: this nvcc takes gcc up to {newest_gcc}",
    ),
    Signature(
        "compiler.too-new",
        rf"{_INSTALLED} greater than the maximum {_BY_CUDA}",
        says="{compiler} {gcc} is too new for CUDA {cuda}",
    ),
    Signature(
        "compiler.too-new",
        r"unsupported (?:Grace |HOS )?(?P<compiler>clang|Microsoft Visual Studio) version",
        r"of the host compiler \('(?P<compiler>[\w ]{1,20})'\) is not supported",
        r"STL1002: Unexpected (?P<compiler>compiler) version, expected CUDA",
        r"-- unsupported (?P<compiler>ICC|xlC|pgc\+\+|nvc\+\+) (?:configuration|version)",
    ),
    Signature(
        "compiler.too-new",
        *UNDECLARED,
        name=r"_Float(32|64|128)x?|__is_(array|\w*reference|member_\w+|function|object|convertible|nothrow_\w+|pointer)"
        r"|__(remove|add)_\w+|__type_pack_element|__builtin_(dynamic_object_size|operator_new)|__reference_\w+"
        r"|__is_(same|const|volatile|\w*bounded_array|invocable|scoped_enum|layout_\w+)|__decay|__array_rank|__bf16",
        says="nvcc cannot read this compiler's headers: it does not know {name}",
    ),
    Signature(
        "compiler.too-new",
        rf"/c\+\+/\S{{1,99}}{_BY_NVCC}(?:type name is not allowed|expected an? |identifier '(?!noexcept|nullptr"
        rf"|decltype|constexpr)|user-defined literal"
        r"|invalid (?:type|combination)|attribute |this declaration|argument list for class template|function call is)",
        rf"/lib/gcc/\S{{1,99}}/include/\w{{1,40}}\.h{_BY_NVCC}",
        role="symptom",
        says="nvcc cannot read this compiler's standard library",
    ),
    Signature(
        "compiler.too-new",
        *NOT_IN_STD,
        r"'(?:std::)?(?P<name>\w{1,12}_t)' is defined in header '<cstdint>'",
        name=r"u?int(8|16|32|64|ptr)_t",
        role="symptom",
        says="The source uses {name} without <cstdint>, which gcc's other headers no longer include from gcc 13 on",
    ),
    Signature(
        "build.source-error",
        *UNDECLARED,
        name=r"u?int(8|16|32|64|ptr)_t",
        role="symptom",
        says="The source uses {name} without <cstdint>",
    ),
    Signature(
        "build.source-error",
        r"identifier '(?P<math_constant>M_(?:PI|E|LOG2E|LOG10E|LN2|SQRT\w{1,3}|2_SQRTPI))' is undefined",
        role="symptom",
        says="The source uses {math_constant}, which this compiler does not define by default",
    ),
    Signature(
        "compiler.too-new",
        *NOT_IN_STD,
        name="numeric_limits",
        role="symptom",
        says="The source uses {name} without <limits>, which gcc's other headers no longer include from gcc 11 on",
    ),
    Signature(
        "compiler.too-new",
        r"\[-W(?P<name>template-body)\]",
        role="symptom",
        says="gcc 15 checks templates that are never used, and this source has a fault in one",
    ),
    Signature(
        "compiler.too-old",
        rf"{_INSTALLED} less than the minimum {_BY_CUDA}",
        says="{compiler} {gcc} is too old for CUDA {cuda}",
    ),
    Signature(
        "compiler.too-old",
        r"too old version of (?:GCC|Clang|MSVC)\.(?: We need GCC (?P<oldest_gcc>\d{1,2}))?",
        r"(?:Error|Exception)\b.{0,100}?GCC[- ](?:version )?(?:>=? ?)?(?P<oldest_gcc>\d{1,2})[\d.]{0,5} "
        r"(?:or (?:later|newer|higher|above) )?is required",
        r"unrecognized command.line option '-std=(?:c|gnu)\+\+(?P<standard>\d\w)'",
        r"requires the language dialect 'CXX(?P<standard>\d\d)'",
        r"invalid static_cast from type 'const torch::OrderedDict",
        r"Error: no such instruction: ",
        r"unrecognized command.line option '-(?:mavx512\w*|mamx-\w+|mavxvnni|fno-plt|ffile-prefix-map\S*"
        r"|fcf-protection\S*|fstack-clash-protection|fdiagnostics-color\S*)'",
        r"bad value \(?'[\w-]{1,30}'\)? for '-m(?:arch|tune)=' switch",
        r"/include/c\+\+/[45](?:\.[\d.]{1,4})?/\S{1,60}: error: (?!#error)",
        r"The compiler feature 'cxx_std_(?P<standard>\d\d)' is not known to",
        r"Neither (?:#include )?<filesystem> nor",
        r"sorry, unimplemented: ",
        r"initial declarations are only allowed in C99",
        r"undefined reference to 'std::filesystem::",
        r"error: '_mm(?:256|512)_\w{1,40}' was not declared in this scope",
    ),
    Signature(
        "compiler.too-old",
        r"(?P<binutil>as): unrecognized option '--(?:gdwarf-5|compress-debug)",
        r"(?P<binutil>unable) to initialize decompress status for section",
        r"unknown type \[0x13\] section '\.(?P<binutil>relr)\.dyn'",
        says="The assembler or the linker is older than the compiler and the libraries need",
    ),
    Signature(
        "compiler.too-old",
        *NO_HEADER,
        name=r"filesystem|optional|variant|string_view|any|charconv|span|concepts|bit|compare|ranges|version|format"
        r"|source_location|numbers|stdatomic\.h",
        says="The host compiler is too old to have <{name}>",
    ),
    Signature(
        "compiler.too-old",
        *_NEEDS_STANDARD,
        needs="modern_flag",
        says="The host compiler is too old for C++{standard}, so nvcc dropped the flag",
    ),
    Signature(
        "compiler.too-old",
        rf"Your compiler \(\S{{1,99}} {NUMBER}\) may be ABI-incompatible",
        r"-std=c\+\+(?P<standard>\d\d) flag is not supported with the configured host compiler",
        r"constexpr non-static member function will not be implicitly 'const' in C\+\+14",
        r"(?:Thrust|CUB) requires (?:at least )?(?:MSVC|GCC|Clang) [\d.]{1,6}",
        role="hint",
    ),
    Signature(
        "compiler.cxx-standard", *_NEEDS_STANDARD, says="The code needs C++{standard}, and was compiled as older"
    ),
    Signature(
        "compiler.cxx-standard",
        *NOT_IN_STD,
        name=r"(?!u?int|s?size_t|ptrdiff_t)\w+_[tv]|make_(unique|optional|from_tuple)|(make_)?(index|integer)_sequence"
        r"|optional|nullopt|variant|monostate|visit|get_if|holds_alternative|any(_cast)?|(basic_)?string_view|byte"
        r"|in_place\w*|invoke\w*|apply|clamp|gcd|lcm|filesystem|as_const|launder|(con|dis)junction|negation"
        r"|bool_constant|scoped_lock|shared_mutex|is_invocable\w*|span|bit_(cast|ceil|floor|width)|ranges|views"
        r"|source_location|same_as|integral|floating_point|remove_cvref|type_identity|strong_ordering|numbers",
        says="The code uses std::{name}, and was compiled as a C++ that lacks it",
    ),
    Signature(
        "compiler.cxx-standard",
        r"ISO C\+\+17 does not allow (?:dynamic exception|'register')",
        r"/c\+\+/\S{1,99}\(\d+\): error: '\w{1,60}' is not a function or static data member",
        r"Value 'gnu\+\+\d\w' is not defined for option 'std'",
        r"error: expected [^|]{1,99}\| [^|]{0,60}?std::\w{1,40}_v<",
        r"identifier '(?:nullptr|noexcept|constexpr|decltype|concept|consteval)' is undefined",
        r"basic_string<[^']{1,200}'\}? has no member (?:named )?'(?:starts|ends)_with'",
        r"error: 'auto' parameter not permitted in this context",
        # torch's own headers only take these over from std, so they lack them only where std does.
        r"torch/include/(?:c10|ATen|torch)/\S{1,99}: error: (?:identifier |namespace 'c10' has no member )?"
        r"'(?:std_string_type|optional|nullopt(?:_t)?|make_optional|string_view|in_place(?:_t)?|variant|monostate"
        r"|(?:con|dis)junction|negation|bool_constant|void_t|invoke_result(?:_t)?)'(?! is deprecated)",
    ),
    Signature(
        "compiler.known-bug",
        r"parameter packs not expanded with '\.\.\.'.{0,700}?_ArgTypes",
        r"std_function\.h:\d+(?::\d+)?: error: parameter packs not expanded",
        says="nvcc before 11.7 cannot read gcc 11's std_function.h",
    ),
    Signature(
        "compiler.known-bug",
        r"(?P<bug>cast)\.h:\d+(?::\d+)?: error: expected template-name before '<'",
        says="nvcc 12.0 to 12.2 with gcc 12 cannot read this torch's pybind11",
    ),
    Signature(
        "compiler.known-bug",
        r"(?P<bug>boxing)\.h:\d+(?::\d+)?: error: expected primary-expression before '>'",
        says="nvcc 12.4 and 12.5 with gcc 13 cannot read the headers of torch before 2.4",
    ),
    Signature(
        "compiler.known-bug",
        r"(?P<bug>chrono):\d+(?::\d+)?: internal compiler error",
        says="gcc 10.3 crashes on <chrono> under nvcc",
    ),
    Signature(
        "compiler.known-bug",
        r"identifier '__builtin_(?P<bug>ia32)_\w{1,60}' is undefined",
        says="This nvcc cannot read this gcc's immintrin.h",
    ),
    Signature(
        "compiler.known-bug",
        r"internal compiler error: (?P<bug>Segmentation fault|in \w{1,60}, at)",
        r"/c\+\+/6[\d.]{0,4}/(?P<bug>tuple):\d+:\d+: error: (?:mismatched argument pack|wrong number of template)",
        r"nvcc error ?: '(?P<bug>cicc|cudafe\+\+|ptxas)' died (?:due to signal (?:11|6)\b|with status 0xC0000(?:005"
        r"|409))",
        r"Internal Compiler Error \((?P<bug>codegen)\)",
        r"clang (?P<bug>frontend) command failed (?:with exit code 139|due to signal)",
        r"(?P<bug>Segmentation) fault(?: \(core dumped\))? (?:ninja: build stopped|\[\d+/\d+\] \S{0,250}nvcc)",
        says="The compiler itself fails on valid code",
    ),
    Signature(
        "compiler.known-bug",
        r"cast\.h\(\d+\): error: too few arguments for template template parameter '(?P<bug>Tuple)'",
        r"(?P<bug>torch)[/\\]include[/\\]\S{1,99} error: (?:a member with an in-class initializer"
        r"|member '[^']{1,99}' may not)",
        r"(?P<bug>List_inl)\.h:\d+:\d+: error: need 'typename' before",
        r"You changed the size of (?P<bug>TensorImpl)",
        r"shared_ptr_base\.h\(\d+\): error: more than one instance of overloaded function '\S{0,9}"
        r"(?P<bug>__to_address)",
        role="symptom",
        says="This nvcc and this host compiler cannot read a library's valid header",
    ),
)

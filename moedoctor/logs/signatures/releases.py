"""Installed packages whose releases do not fit each other."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_ATTRIBUTE, NO_IMPORT_FROM, NO_MODULE
from moedoctor.logs.wording import ANYWHERE_IN_MESSAGE, RAISED

_ID = "python.version-conflict"
# A program's own folders have these names, and what they lack says nothing about releases.
_OWN_FOLDER = r"(?:__main__|src|lib|libs|utils?|tools|models?|modules|core|common|configs?|data|dataset|tests?|app)"
_PACKAGE = rf"(?!(?:torch|{_OWN_FOLDER})(?:\.|$))[\w.]+"
_STANDARD_LIBRARY = (
    r"(?:ast|asyncio|collections|contextlib|dataclasses|datetime|enum|fractions|functools|importlib|inspect|itertools"
    r"|math|pkgutil|platform|time|types|typing)(?:\..*)?"
)
_NAME = r"'?(?P<name>[a-z][\w-]{1,40})'?"
_NOT_A_PACKAGE = (
    r"(?i:(?:py)?torch|cuda\w*|nvcc|gcc|nccl|cudnn|cmake|driver|glibc|rocm|capability|sm_?\d*|arch\w*|size|dim\w*"
    r"|length|ndim|toolkit|compiler|ptx|isa|linux|version|gpu|nvidia|backend|via|with|your|code|config\w*|the|an?|to|of|it|this|that|is|be|and|or)"
)
_VERSION = r"v?(?P<needed>\d{1,4}\.\d{1,3}[\w.]{0,12}(?<!\.))"
_REQUIREMENT = (
    r"(?P<wanted>(?:[<>=!~]=|[<>]) ?\d+\.\d[\w.]{0,12}(?<!\.)(?:, ?(?:[<>!]=|[<>]) ?\d[\w.]{0,12}(?<!\.)){0,3})"
)
_LACKS = "The installed {name} has no {member}: it is too old or too new for the code that uses it"

SIGNATURES = (
    Signature(
        _ID,
        *NO_IMPORT_FROM,
        *NO_ATTRIBUTE,
        name=_STANDARD_LIBRARY,
        role="symptom",
        may_be_harmless=True,
        says="This Python's {name} has no {member}: a package was written for another release of Python",
    ),
    Signature(
        _ID,
        r"(?P<syntax>unsupported) operand type\(s\) for \|: "
        r"'(?:type|_?\w{0,20}(?:Meta|Alias)|types\.GenericAlias)' and",
        r"'(?P<syntax>type|ABCMeta)' object is not subscriptable",
        role="symptom",
        says="The code uses annotations that need a newer Python",
    ),
    Signature(
        _ID,
        *NO_IMPORT_FROM,
        *NO_ATTRIBUTE,
        name=rf"(?!(?:os|sys|signal|socket)$){_PACKAGE}",
        member=r"(?!(pytorch|torch|cuda|ops|_C)$).+",  # A package drops such a part when it fails to load.
        role="symptom",
        may_be_harmless=True,
        says=_LACKS,
    ),
    Signature(
        _ID,
        *NO_MODULE,
        name=rf"(?!google\.|nvidia\.|.*\._?version$)(?=\w+\.){_PACKAGE}",
        role="symptom",
        may_be_harmless=True,
        says="The installed package has no module {name}: it is too old or too new for the code that uses it",
    ),
    Signature(
        _ID,
        r"(?<![\w.])(?P<function>[\w.<>]{1,99})\(\) got an unexpected keyword argument",
        r"(?<![\w.])(?P<function>\w{1,99})\(\): incompatible function arguments",
        unless="program",
        role="symptom",
        may_be_harmless=True,
        says="{function}() takes other arguments than its caller gives: the two are probably of different releases",
    ),
    Signature(
        _ID,
        r"TypeError: (?P<function>[\w.<>]{1,99})\(\) (?:missing \d+ required|takes (?:from \d+ to )?\d+ positional)",
        needs="library",
        role="symptom",
        says="{function}() takes other arguments than its caller gives: the two are probably of different releases",
    ),
    Signature(
        _ID,
        r"Error: (?!aten::)(?P<function>[\w:]{1,140})\(\) (?:expected at most \d|is missing value for argument)",
        role="symptom",
        says="The compiled {function}() takes other arguments than its Python half gives: their releases differ",
    ),
    Signature(
        _ID,
        r"(?P<syntax>SyntaxError): (?:invalid syntax|future feature)",
        needs="library",
        role="symptom",
        says="This Python cannot read an installed package, which was written for another release of Python",
    ),
    # A package's own check. Those of CUDA, torch and the compiler are in checks.py.
    Signature(
        _ID,
        rf"{ANYWHERE_IN_MESSAGE}\b(?:requires|(?<!you\s)require|needs?|install|(?:upgrade|downgrade|update) to) "
        rf"{_NAME}(?: version)? ?'?{_REQUIREMENT}(?![\w. ]{{0,12}}\(from)",
        rf"{RAISED}{_NAME} ?{_REQUIREMENT}'? is required",
        rf"{ANYWHERE_IN_MESSAGE}\b(?:requires?|needs?|install) {_NAME} (?:version )?{_VERSION}'?"
        r"(?:\+| or (?:higher|later|newer|above))",
        rf"{RAISED}{_NAME} is installed with version \S{{1,30}} which is less than "
        rf"the minimum required version {_VERSION}",
        rf"{RAISED}{_NAME}==\S{{1,30}} is used but incompatible",
        rf"{RAISED}{_NAME} version (?:= )?\(?\d\S{{1,30}} "
        r"(?:does not match|is (?:not |in)compatible|is not supported|is too )",
        rf"{RAISED}(?:incompatible|unsupported|latest|newer) version of {_NAME}",
        rf"{ANYWHERE_IN_MESSAGE}\b(?:please|try) (?:upgrad|updat|downgrad)(?:e|ing) (?:your |the )?"
        rf"(?:(?:it:?|via|with|using|by running) '?(?:uv )?pip install (?:-\S+ )*)?{_NAME}",
        rf"{ANYWHERE_IN_MESSAGE}your version of {_NAME} is (?:out of date|too old)",
        name=rf"(?!{_NOT_A_PACKAGE}$).+",
        role="symptom",
        may_be_harmless=True,
        says="The installed {name} is not a release that the code accepts",
    ),
    Signature(
        _ID,
        r"compiled using (?P<name>NumPy) 1\.x cannot be run in NumPy 2",
        r"ValueError: (?P<name>\w{1,40})[\w.]{1,60} size changed, may indicate binary incompatibility",
        r"Error: (?P<name>numpy)\.core\.multiarray failed to import",
        r"RuntimeError: (?P<name>Numpy) is not available",
        may_be_harmless=True,
        role="symptom",
        says="A compiled module was built for another release of {name}",
    ),
    Signature(
        _ID,
        r"VersionConflict: \((?P<name>[\w-]{1,60}) ",
        r"into a Python object \(type not registered yet",
        r"Descriptors can ?not be created directly",
        r"is already used by a (?P<name>Transformers) config",
        r"but (?P<name>Transformers) does not recognize this architecture",
        r"Compatibility with (?P<name>CMake) < [\d.]{3,5} has been removed",
        r"configuration error: 'project\.(?P<license>license)[\w-]{0,6}' must be",
        r"AttributeError: Cannot set attribute '\w{1,60}' directly\. Use ",
        r"(?:Attribute|Import)Error: [^:]{1,120}? (?:was|has been) (?:re)?moved (?:in|from|to) ",
        role="symptom",
        may_be_harmless=True,
    ),
    Signature(
        _ID,
        r"generic_type: type '(?P<twice>\w{1,80})' is already registered",
        r"cannot initialize type '(?P<twice>\w{1,80})': an object with that name is already defined",
        r"Tried to register an operator \((?P<twice>[\w:]{1,99})",
        r"Only a single TORCH_LIBRARY can be used to register the namespace (?P<twice>\w{1,60})",
        role="symptom",
        says="{twice} is registered twice: two copies or releases of a compiled module are loaded",
    ),
)

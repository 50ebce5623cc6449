"""The command lines that a CMake project would run with its default options. CMake itself is never started."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from moedoctor.probes.project.build_files.cmake_conditions import decide, is_off
from moedoctor.probes.project.build_files.words import (
    GPU_SWITCH,
    UNKNOWN,
    Command,
    Word,
    assigned,
    splice,
    text_of,
    under,
)
from moedoctor.probes.project.preprocessor import Branches, Truth, both, negation
from moedoctor.system.files import read_source, real

Variables = dict[str, list[Word]]

_TOKEN = re.compile(r"""(?s)#\[(=*)\[.*?\]\1\]|#[^\n]*|[()]|(?:"(?:\\.|[^"\\])*"|\\.|[^\s()#"\\])+""")
_REFERENCE = re.compile(r"(\$(?:ENV)?\{[\w.+-]*\})")
_MAKES_TARGET = re.compile(r"(\w+_)?add_(library|executable|module)|\w*extension\w*")
_OTHER_PLATFORM = re.compile(r"(^|_)(WIN32|MSVC|MINGW|CYGWIN|APPLE|ANDROID|IOS|ROCM|HIP|XPU|MUSA)(_|$)")
_CUDA_LIBRARY = re.compile(r"cuda|cudart\w*|cu(blas|sparse|solver|rand|fft|dnn)\w*|nccl|nvrtc|nvToolsExt")
_CUDA_VERSIONS = ("CUDA_VERSION", "CUDA_VERSION_STRING", "CUDAToolkit_VERSION", "CMAKE_CUDA_COMPILER_VERSION")
_TOOLKIT_VARIABLES = ("CMAKE_CUDA_COMPILER", "CUDA_TOOLKIT_ROOT_DIR", "CUDAToolkit_ROOT")
_FLAG_VARIABLES = {"CXX": ("CMAKE_CXX_FLAGS",), "CUDA": ("CMAKE_CUDA_FLAGS", "CUDA_NVCC_FLAGS")}
_PROPERTIES = ("CXX_STANDARD", "CUDA_STANDARD", "CUDA_ARCHITECTURES")
_OPTIONS = "(options)"  # Kept as a variable, since subfolders inherit them in the same way.
_PREFIXES = {
    "compile_options": "",
    "definitions": "",
    "compile_definitions": "-D",
    "include_directories": "-I",
    "link_directories": "-L",
    "link_options": "",
    "link_libraries": "-l",
    "sources": "",
}
_KEYWORDS = ("PUBLIC", "PRIVATE", "INTERFACE", "SYSTEM", "BEFORE", "AFTER")


@dataclass
class _Target:
    folder: Path
    state: Truth
    variables: Variables
    """Its folder's, whose flags count as they are at the end of that folder."""
    properties: Variables
    words: list[Word] = field(default_factory=list)


def read_cmake(
    path: Path, readable: Collection[Path], cuda: Version | None, env: Mapping[str, str], driver: str = ""
) -> list[Command]:
    """Subfolders are followed if their file is in `readable`. `driver` is the text of what starts CMake, such as a
    setup.py: an option that it names may have any value.
    """
    known = {"UNIX": "1", "LINUX": "1", "CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SOURCE_DIR": str(path.parent)}
    for name in _CUDA_VERSIONS if cuda else ():
        assert cuda
        version = str(cuda) if name.startswith(("CMAKE", "CUDAToolkit")) else f"{cuda.major}.{cuda.minor}"
        known |= {name: version, f"{name}_MAJOR": str(cuda.major), f"{name}_MINOR": str(cuda.minor)}
    reader = _Reader(readable, env, set(re.findall(r"\w+", driver.replace("-D", " "))))
    reader.read_folder(path, {name: [Word(text)] for name, text in known.items()}, True)
    return list(reader.commands())


class _Reader:
    def __init__(self, readable: Collection[Path], env: Mapping[str, str], given: Collection[str]) -> None:
        self.readable, self.env, self.given = readable, env, given
        self.targets: dict[str, _Target] = {}
        self.seen: set[Path] = set()
        self.configuring: list[Command] = []
        self.variables: Variables = {}
        self.parent: Variables = {}
        self.folder = Path()

    def read_folder(self, path: Path, inherited: Variables, state: Truth) -> None:
        outer = self.variables, self.parent, self.folder
        self.variables, self.parent, self.folder = dict(inherited), inherited, path.parent
        self.variables["CMAKE_CURRENT_SOURCE_DIR"] = [Word(str(path.parent))]
        self.variables.setdefault("PROJECT_SOURCE_DIR", [Word(str(path.parent))])
        self.read_file(path, state)
        self.variables, self.parent, self.folder = outer

    def read_file(self, path: Path, reached: Truth) -> None:
        if path in self.seen or path not in self.readable:
            return
        self.seen.add(path)
        branches = Branches()
        for name, arguments in _calls(path):
            self.variables["CMAKE_CURRENT_LIST_DIR"] = [Word(str(path.parent))]
            if name == "if":
                branches.open(self.condition(arguments))
            elif name in ("elseif", "else"):
                branches.otherwise(name == "else" or self.condition(arguments))
            elif name in ("foreach", "while", "function", "macro"):
                branches.open(None)
            elif name in ("endif", "endforeach", "endwhile", "endfunction", "endmacro"):
                branches.close()
            elif name == "return":
                reached = both(reached, negation(branches.state))
            elif (state := both(reached, branches.state)) is not False:
                self.call(name, [word for argument in arguments for word in self.expand(argument)], state)

    def condition(self, arguments: Sequence[Word]) -> Truth:
        return decide(
            [each.text for each in arguments],
            lambda text: text_of(self.expand(Word(text))),
            lambda name: text_of(self.value(name)),
        )

    def value(self, name: str) -> list[Word]:
        return self.variables.get(name, [] if _OTHER_PLATFORM.search(name) else [Word(UNKNOWN)])

    def expand(self, argument: Word) -> list[Word]:
        def piece(text: str) -> str | list[Word]:
            if not _REFERENCE.fullmatch(text):
                return re.sub(r'\\\n|\\?["\\]', "", text).replace(";", " ").replace("${", UNKNOWN)
            name = text.partition("{")[2][:-1]
            return [Word(self.env.get(name, ""))] if text.startswith("$ENV") else self.value(name)

        words = splice(map(piece, _REFERENCE.split(argument.text)), argument)
        # What a generator expression holds may be for one language or configuration only.
        if "$<" not in argument.text:
            return words
        inner = [replace(word, text=re.sub(r"^\$<.*:|>+$", "", word.text)) for word in words]
        return under(bool(re.match(r'"?\$<\$<COMPILE_LANGUAGE:(CUDA|CXX)>:[^$]*$', argument.text)), inner)

    def assign(self, name: str, words: Sequence[Word], state: Truth, scope: Variables | None = None) -> None:
        scope = self.variables if scope is None else scope
        scope[name] = assigned(scope.get(name, []), words, state) or ([] if state else [Word(UNKNOWN)])

    def call(self, name: str, words: list[Word], state: Truth) -> None:
        texts = [word.text for word in words]
        match name, texts:
            case "option", [variable, *_]:
                is_last = len(words) > 1 and (is_off(texts[-1]) or texts[-1].upper() in ("ON", "TRUE", "1", UNKNOWN))
                self.offer(variable, words[-1:] if is_last else [], state)
            case "set", [variable, *rest] if "CACHE" in rest and "FORCE" not in rest:
                self.offer(variable, words[1 : texts.index("CACHE")], state)
            case "set", [variable, *_, "PARENT_SCOPE"]:
                self.assign(variable, words[1:-1], state, self.parent)
            case "set" | "unset", [variable, *rest]:
                self.assign(variable, words[1 : texts.index("CACHE") if "CACHE" in rest else None], state)
            case "list" | "string", ["APPEND" | "PREPEND", variable, *_]:
                self.assign(variable, [*self.variables.get(variable, []), *words[2:]], state)
            case "file", ["GLOB" | "GLOB_RECURSE", variable, *_]:
                self.assign(variable, words[2:], state)
            case "list", ["REMOVE_ITEM" | "FILTER", variable, *_]:
                self.assign(variable, under(None, self.value(variable)), state)
            case "add_subdirectory", [folder, *_] if UNKNOWN not in folder:
                self.read_folder(real(self.folder / folder / "CMakeLists.txt"), self.variables, state)
            case "include", [file, *_] if UNKNOWN not in file:
                self.read_file(real(self.folder / file), state)
            case "project" | "enable_language" | "find_package", [first, *_]:
                self.configure(name, first, "CUDA" in texts or first in ("CUDAToolkit", "Torch"), state)
            case "set_target_properties" | "set_property", _:
                self.set_properties(words, state)
            case "target_compile_features", [target, *_] if target in self.targets:
                # These only raise the standard, for whatever links to the target too.
                self.targets[target].words += under(None, [replace(words[0], text=f"-std=c++{UNKNOWN}")])
            case _, [target, *_] if name.startswith("target_") and name[7:] in _PREFIXES:
                if target in self.targets:
                    self.targets[target].words += under(state, _flags(name[7:], words[1:]))
            case _ if name.removeprefix("add_") in _PREFIXES:
                added = _flags(name.removeprefix("add_"), words)
                self.assign(_OPTIONS, [*self.variables.get(_OPTIONS, []), *added], state)
            case _, [target, *_] if _MAKES_TARGET.fullmatch(name):
                properties = {each: self.variables.get(f"CMAKE_{each}", []) for each in _PROPERTIES}
                is_optional = "EXCLUDE_FROM_ALL" in texts
                key = target if target not in self.targets else f"{target}{UNKNOWN}{len(self.targets)}"
                self.targets[key] = _Target(self.folder, state and not is_optional, self.variables, properties, words)
            case _ if name not in ("message", "mark_as_advanced"):
                # Any other command may write to a variable that it is given by name.
                for variable in self.variables.keys() & set(texts):
                    self.assign(variable, [Word(UNKNOWN)], None)

    def offer(self, variable: str, default: list[Word], state: Truth) -> None:
        """An option, which the user may set."""
        if variable in self.given or (GPU_SWITCH.fullmatch(variable) and is_off(text_of(default) or "")):
            self.variables[variable] = [Word(UNKNOWN)]
        elif variable not in self.variables:
            self.assign(variable, default, state)

    def configure(self, command: str, subject: str, tries_nvcc: bool, state: Truth) -> None:
        if command == "project":
            self.variables |= {"PROJECT_NAME": [Word(subject)], "PROJECT_SOURCE_DIR": [Word(str(self.folder))]}
        if tries_nvcc:
            words = [word for name in _TOOLKIT_VARIABLES for word in self.variables.get(name, [])]
            words = [replace(word, text=word.text.rstrip("/") + "/bin" * ("/bin" not in word.text)) for word in words]
            words += _gencodes(self.variables.get("CMAKE_CUDA_ARCHITECTURES", [])) if command != "find_package" else []
            self.configuring.append(Command(self.folder, tuple(under(state, words))))
        if subject == "Torch":
            # torch's package puts its own architectures in place of CMake's.
            self.assign("CMAKE_CUDA_ARCHITECTURES", [Word("native")], state)

    def set_properties(self, words: list[Word], state: Truth) -> None:
        values: Variables = defaultdict(list)
        key = "targets"
        for word in words:
            if re.fullmatch("[A-Z]+_[A-Z_]+", word.text):
                key = word.text
            else:
                values[key].append(word)
        for target in filter(None, (self.targets.get(word.text) for word in values["targets"])):
            target.words += under(state, values["COMPILE_FLAGS"])
            for name in values.keys() & set(_PROPERTIES):
                self.assign(name, values[name], state, target.properties)

    def commands(self) -> Iterator[Command]:
        yield from self.configuring
        for target in self.targets.values():
            own = [*target.variables.get(_OPTIONS, []), *target.words]
            own = [word for word in own if word.text.removeprefix("-l") not in self.targets]
            for language, names in _FLAG_VARIABLES.items():
                if language == "CUDA" and not any(word.text.endswith(".cu") for word in own):
                    continue
                words = [word for name in names for word in target.variables.get(name, [])]
                standards = target.properties[f"{language}_STANDARD"]
                words += [replace(word, text=f"-std=c++{word.text}") for word in standards]
                words += _gencodes(target.properties["CUDA_ARCHITECTURES"]) if language == "CUDA" else []
                foreign = (".cpp", ".cc", ".cxx", ".c") if language == "CUDA" else (".cu",)
                words += [word for word in own if not word.text.endswith(foreign)]
                if any(re.search(r"\.c(u|pp|c|xx)?$|\0", word.text) for word in words):
                    yield Command(target.folder, tuple(under(target.state, words)))


def _calls(path: Path) -> Iterator[tuple[str, list[Word]]]:
    source = read_source(path)
    name, depth, line, position = "", 0, 1, 0
    arguments: list[Word] = []
    for token in _TOKEN.finditer(source):
        line, position = line + source.count("\n", position, token.start()), token.start()
        text = token[0]
        if text.startswith("#"):
            continue
        if text == ")" and depth == 1:
            yield name, arguments
            arguments = []
        elif depth:
            arguments.append(Word(text, path, line))
        elif text != "(":
            name = text.lower()
        depth = max(depth + (text == "(") - (text == ")"), 0)
    if depth:
        raise ValueError(f"{name}( is never closed")


def _flags(kind: str, words: Sequence[Word]) -> list[Word]:
    """A bare name to link may be a target from any package, so only CUDA's own are taken for libraries."""
    flags = []
    for word in words:
        text = word.text.removeprefix("CUDA::").removeprefix("SHELL:")
        if text.startswith("-") or (kind == "link_libraries" and "/" in text):
            flags.append(replace(word, text=text))
        elif text not in _KEYWORDS and (kind != "link_libraries" or _CUDA_LIBRARY.fullmatch(text)):
            flags.append(replace(word, text=_PREFIXES[kind] + text))
    return flags


def _gencodes(architectures: Sequence[Word]) -> list[Word]:
    def flag(text: str) -> str:
        if not (parts := re.fullmatch(r"([0-9]+[af]?)(-real|-virtual)?", text)):
            return "-arch=native"
        kinds = {"-real": ["sm"], "-virtual": ["compute"], None: ["sm", "compute"]}[parts[2]]
        return f"-gencode=arch=compute_{parts[1]},code=[{','.join(f'{kind}_{parts[1]}' for kind in kinds)}]"

    return [replace(word, text=flag(word.text)) for word in architectures]

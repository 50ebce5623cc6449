"""What a source tree needs in order to build, from its text alone. `scan_sources` is the entry point."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from moedoctor.catalog.features import CUDA_HEADER, FEATURES, TORCH_HEADER
from moedoctor.probes import build_files
from moedoctor.probes.build_files.words import UNKNOWN, Command, Word
from moedoctor.probes.build_scripts import Literal, read_literals
from moedoctor.probes.cpp_extension import header_folder
from moedoctor.probes.files import matching, read_source, read_text, real
from moedoctor.probes.preprocessor import Macros, live_lines, nccl_code

MOST_FILES = 200_000

_MOST_HELPER_SCRIPTS = 5
_UNITS = (".cu", ".cpp", ".cc", ".cxx", ".c")
_HEADERS = (".h", ".hpp", ".cuh", ".hxx", ".inl", ".inc")
_NEVER_READ = re.compile(r"\..*|build|dist|__pycache__|node_modules|site-packages|.*\.egg-info")
_NOT_ITS_OWN = re.compile(r"(?i)tests?|examples?|benchmarks?|docs?|third[_-]?party|3rdparty|externals?|vendor|cutlass")
_BUILDS = re.compile(r"cpp_extension|(CUDA|Cpp)Extension|\bnvcc|-std=|/usr/local/cuda|\.cu['\"]")
_MAKES_FILES = re.compile(
    r"(?i)\.pyx|swig|(generate|gen_|codegen)\w*\(|write(_text)?\(|(check_call|subprocess\.(run|call)|os\.system)\("
    r"|(copy\w*|symlink|extractall)\("
)
_INCLUDE = re.compile(r"""\s*#\s*include\s*[<"]([^>"]+)[>"]""")
_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
_FEATURE = re.compile("|".join(rf"(?P<f{index}>\b(?:{each.pattern})\b)" for index, each in enumerate(FEATURES)))
_CUDA_PATH = re.compile(r"(?:^|(?<=[\"'=:(])|(?<=-[IL])|(?<=\s))/usr/local/cuda(-[0-9.]+)?(/[\w./+-]*)?(?![\w*-])")
_STANDARD = re.compile(r"(?<![\w-])--?std[= ](?:c|gnu)\+\+([0-9][0-9a-z])\b")
_ABI = re.compile(r"-D_GLIBCXX_USE_CXX11_ABI=([01])\b")
_ARCH_FLAG = re.compile(r"(?:^|\s)(?:--?(?:gencode|generate-code|gpu-architecture|gpu-code|code)\b|-{0,2}arch[= ])")
_UNSET_IN_TORCH = dict.fromkeys(("TORCH_STABLE_ONLY", "TORCH_TARGET_VERSION"))
_DRAFTS = {"0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "98": 3}
_OTHER_PLATFORM_FILE = re.compile(r"(?i)(^|[_/.])(hip|rocm|xpu|npu|sycl|mps|musa)([_/.]|$)")


class TooLarge(ValueError):
    pass


@dataclass(frozen=True)
class Use:
    name: str
    where: str
    """A file, relative to the root, and a line."""
    certain: bool = True
    """False below a condition that cannot be decided."""
    default_of: str | None = None
    """The environment variable that would take its place."""


@dataclass(frozen=True)
class Needs:
    """Except for the standards, each name stands once, at its first certain use."""

    units: tuple[Path, ...] = ()
    """The files that are compiled."""
    cuda_headers: tuple[Use, ...] = ()
    """With NCCL's, and with those that the torch headers in use include."""
    torch_headers: tuple[Use, ...] = ()
    libraries: tuple[Use, ...] = ()
    """As `-l` takes them."""
    features: tuple[Use, ...] = ()
    """Each name is a product and a title from the catalog: "CUDA bfloat16"."""
    standards: tuple[Use, ...] = ()
    """The -std that wins in each list of flags, as in "17"."""
    abi_flags: tuple[Use, ...] = ()
    cuda_paths: tuple[Use, ...] = ()
    """Hard-coded paths into /usr/local/cuda."""
    include_dirs: tuple[Path, ...] = ()
    lib_dirs: tuple[Path, ...] = ()
    names_archs: bool = False
    """Whether it passes architectures to nvcc itself, so that torch adds none."""
    archs: tuple[Use, ...] = ()
    """The code that it asks for, as in "sm_80" and "compute_80"; "any" where the build works some out."""
    unread: tuple[str, ...] = ()
    """Build scripts that could not be parsed."""
    submodule_headers: tuple[Use, ...] = ()
    """Those that begin with the name of an empty git submodule, as "cutlass/cutlass.h" does."""
    absent_units: tuple[Use, ...] = ()
    """Sources that setup.py lists, and that are nowhere in the tree."""
    kernels_are_optional: bool = False
    """It has a build for the CPU, to which it adds .cu files after a look at the machine."""

    @property
    def has_kernels(self) -> bool:
        return any(unit.suffix == ".cu" for unit in self.units)

    @property
    def uses_cuda(self) -> bool:
        return self.has_kernels or any(use.certain for use in self.cuda_headers)

    @property
    def requires_cuda(self) -> bool:
        return (self.has_kernels and not self.kernels_are_optional) or any(use.certain for use in self.cuda_headers)


def version_macros(cuda: Version | None, torch: Version | None, nccl: Version | None) -> dict[str, int | None]:
    macros: dict[str, int | None] = {"__linux__": 1}
    if cuda:
        macros |= dict.fromkeys(("CUDA_VERSION", "CUDART_VERSION"), cuda.major * 1000 + cuda.minor * 10)
        macros |= {"__CUDACC_VER_MAJOR__": cuda.major, "__CUDACC_VER_MINOR__": cuda.minor}
    if torch:
        macros |= {"TORCH_VERSION_MAJOR": torch.major, "TORCH_VERSION_MINOR": torch.minor}
    if nccl:
        macros |= {"NCCL_MAJOR": nccl.major, "NCCL_MINOR": nccl.minor}
        macros["NCCL_VERSION_CODE"] = nccl_code(nccl.major, nccl.minor, nccl.micro)
    return macros


def scan_sources(
    root: Path, *, macros: Macros | None = None, torch: Path | None = None, env: Mapping[str, str] = os.environ
) -> Needs:
    """`macros` come from `version_macros`. With `torch`, its package's folder, its CUDA headers are followed too.

    Raises TooLarge for a tree of more than MOST_FILES files.
    """
    root = real(root)
    scan = _Scan(root, macros or version_macros(None, None, None), torch)
    scripts = [path for path in scan.own_files if _is_script(path, root)]
    # A project with a builder for each of its operators compiles one only when it is used.
    is_on_demand = sum(path.name != "setup.py" for path in scripts) > _MOST_HELPER_SCRIPTS
    for path in scripts:
        scan.read_script(path, env, is_optional=is_on_demand and path.name != "setup.py")
    scan.read_build_files(env)
    scan.read_code()
    return scan.needs()


def _is_script(path: Path, root: Path) -> bool:
    if path.suffix != ".py" or _OTHER_PLATFORM_FILE.search(path.relative_to(root).as_posix()):
        return False
    if path.name == "setup.py":
        # A second one further down builds another package.
        return path.parent == root or not os.path.isfile(root / "setup.py")
    return bool(_BUILDS.search(read_text(path)))


class _Scan:
    def __init__(self, root: Path, macros: Macros, torch: Path | None) -> None:
        self.root, self.macros, self.torch = root, dict(macros), torch
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        files = list(_walk(root))
        for path in files:
            self.by_name[path.name].append(path)
        self.own_files = dict.fromkeys(path for path in files if not self._is_foreign(path))
        self.uses: dict[str, dict[str, Use]] = defaultdict(dict)
        self.folders: dict[str, list[Path]] = defaultdict(list)
        self.named_units: dict[Path, bool] = {}
        self.units: list[Path] = []
        self.seen: set[tuple[Path, bool]] = set()
        self.defined_here: set[str] = set()
        self.standards: list[Use] = []
        self.nvcc_standards: list[Use] = []
        self.flags_for_torch: list[tuple[list[Path], list[Use], list[Use]]] = []
        self.includes: dict[Path, set[Path]] = defaultdict(set)
        self.torch_users: set[Path] = set()
        self.unread: list[str] = []
        self.names_archs = False
        self.empty_submodules = _empty_submodules(root)

    def note(self, kind: str, name: str, where: str, certain: bool, default_of: str | None = None) -> None:
        earlier = self.uses[kind].get(name)
        if earlier is None or (certain and not earlier.certain):
            self.uses[kind][name] = Use(name, where, certain, default_of)

    def read_script(self, path: Path, env: Mapping[str, str], *, is_optional: bool) -> None:
        text, relative = read_text(path), path.relative_to(self.root).as_posix()
        try:
            literals = read_literals(path.read_bytes(), env)
        except (SyntaxError, ValueError, RecursionError, OSError) as error:
            self.unread.append(f"{relative}: {error}")
            return
        standards: dict[int, tuple[int, Literal]] = {}
        # torch's standard and ABI do not bind a package that is built without it.
        is_torchs = path.name != "setup.py" or bool(re.search("(?i)torch|(CUDA|Cpp)Extension", text))
        lists_whole_sources = path.name == "setup.py" and not _MAKES_FILES.search(text)
        for literal in literals:
            where, words = f"{relative}:{literal.line}", literal.text
            # A script that asks for CUDA_HOME keeps the usual path only as its last resort.
            is_passed_on = literal.role in ("include_dir", "library_dir", "library", "macro")
            if not literal.is_fallback and (is_passed_on or not re.search("CUDA_(HOME|PATH)", text)):
                self._read_cuda_path(words, where, literal.is_likely)
            if is_optional:
                literal = replace(literal, certain=False, is_likely=False)
            self._read_flag(literal, path, where)
            self._read_units(literal, path)
            if literal.role == "source" and literal.is_likely and lists_whole_sources and self._is_absent(words):
                self.note("absent_unit", words, where, True)
            if literal.role == "arch_list":
                self._read_arch_list(words, where, literal.certain and not literal.is_fallback)
            # Other scripts are builders, which choose among their flags in ways that cannot be read.
            self._read_archs(words, where, literal.certain and not literal.is_fallback and path.name == "setup.py")
            if is_torchs and (abi := _ABI.search(words)):
                self.note("abi", abi[1], where, literal.certain)
            if is_torchs and (standard := _standard(words)):
                standards[literal.group] = standard, literal
        for standard, literal in standards.values():
            uses = self.nvcc_standards if literal.role == "nvcc_flag" else self.standards
            uses.append(Use(str(standard), f"{relative}:{literal.line}", literal.certain))

    def _is_absent(self, source: str) -> bool:
        """By its name alone, which may be only the end of one."""
        is_path = source.endswith(_UNITS) and re.fullmatch(r"[\w-][\w./-]*", source)
        ending = Path(source).name
        return bool(is_path) and not (self.root / source).exists() and not any(n.endswith(ending) for n in self.by_name)

    def _read_arch_list(self, text: str, where: str, certain: bool) -> None:
        """The value that the script gives to TORCH_CUDA_ARCH_LIST."""
        entries = re.findall(r"\b([0-9]+)\.([0-9]a?)(\+PTX)?", text)
        for major, minor, with_ptx in entries:
            for kind in ("sm", "compute") if with_ptx else ("sm",):
                self.note("arch", f"{kind}_{major}{minor}", where, certain)
        self.names_archs |= bool(entries)

    def read_build_files(self, env: Mapping[str, str]) -> None:
        files = {path for path in self.own_files if build_files.is_build_file(path.name)}
        major, minor = (self.macros.get(f"__CUDACC_VER_{part}__") for part in ("MAJOR", "MINOR"))
        cuda = Version(f"{major}.{minor}") if major else None
        for entry in build_files.entry_points(self.root, files):
            try:
                commands = build_files.read_commands(self.root, entry, files, cuda, env)
            except (ValueError, RecursionError) as error:
                self.unread.append(f"{entry.relative_to(self.root)}: {error}")
                continue
            for command in commands:
                self._read_command(command, entry)

    def _read_command(self, command: Command, entry: Path) -> None:
        def place(word: Word) -> str:
            return f"{word.file.relative_to(self.root)}:{word.line}" if word.file else str(entry.relative_to(self.root))

        script = command.folder / entry.name
        named = [word for word in command.words if word.text.endswith(_UNITS) and UNKNOWN not in word.text]
        units = [path for word in named for path in self._read_units(_literal(word), script)]
        if named and not units:
            return  # It builds a test or an example.
        # A library may well be in a folder that only the build can work out.
        looks_elsewhere = any(word.text.startswith("-L") and UNKNOWN in word.text for word in command.words)
        standards: list[Use] = []
        abi_flags: list[Use] = []
        for word in _joined(command.words):
            where, text = place(word), word.text
            self._read_archs(text, where, word.certain)
            if "std=" in text and (UNKNOWN in text or _standard(text)):
                standards = _overridden(standards, Use(str(_standard(text) or ""), where, word.certain))
            if "_GLIBCXX_USE_CXX11_ABI" in text:
                abi_flags = _overridden(abi_flags, Use("".join(_ABI.findall(text)), where, word.certain))
            if word.file and (path := _CUDA_PATH.search(text)):
                self.note("cuda_path", path[0].rstrip("/"), where, word.certain, word.default_of)
            if UNKNOWN not in text:
                is_doubtful = looks_elsewhere and text.startswith("-l") and not re.match("-l(cu|nv)", text)
                self._read_flag(_literal(replace(word, certain=word.certain and not is_doubtful)), script, where)
        if all(use.name for use in (*standards, *abi_flags)):
            self.flags_for_torch.append((units, standards, abi_flags))

    def _read_archs(self, text: str, where: str, certain: bool) -> None:
        if _ARCH_FLAG.search(text) and not re.search(r"\b[a-z]{2,} [a-z]{2,} ", text):
            codes = re.findall(r"(?<!arch=)\b(?:sm|compute)_[0-9]+[af]?\b", text)
            # -arch=sm_80 alone stands for that code and its PTX.
            for number in re.findall(r"-(?:arch|gpu-architecture)[= ](?:sm|compute)_([0-9]+[af]?)\b", text):
                codes += [f"sm_{number}", f"compute_{number}"]
            for code in codes:
                self.note("arch", code, where, certain)
            if not codes and not re.fullmatch("--?(gencode|generate-code)", text):
                self.note("arch", "any", where, False)

    def _read_flag(self, literal: Literal, script: Path, where: str) -> None:
        text = literal.text
        if literal.role == "library" and re.fullmatch(r"[\w.+-]+", text):
            self.note("library", text, where, literal.is_likely)
        elif re.fullmatch(r"-l[\w.+:-]+", text) and not re.fullmatch("-l(ineinfo|ine-info|to.*)", text):
            self.note("library", text[2:], where, literal.is_likely)
        elif literal.role in ("include_dir", "library_dir") or re.match("-[IL].", text):
            kind = literal.role if literal.role in ("include_dir", "library_dir") else text[:2]
            self.folders["include" if kind in ("include_dir", "-I") else "lib"].append(
                script.parent / re.sub("^-[IL]", "", text)
            )
        elif literal.role == "macro" and text.isidentifier() and literal.is_likely:
            self.macros.setdefault(text, 1)
        elif literal.is_likely and (definition := re.fullmatch(r"-D(\w+)(?:=([0-9]{1,9}))?", text)):
            self.macros.setdefault(definition[1], int(definition[2] or 1))
        self.names_archs |= bool(re.match(r"--?(gencode|generate-code|arch|gpu-architecture)\b", text))

    def _read_units(self, literal: Literal, script: Path) -> list[Path]:
        text = literal.text.removeprefix(f"{script.parent}/")
        if not text.endswith(_UNITS) or " " in text.removeprefix(str(self.root)):
            return []
        if "*" in text:
            below = (path for path in self.own_files if path.is_relative_to(script.parent))
            named = [path for path in below if path.match(text.replace("**/", "").lstrip("./") or "*")]
        else:
            named = [path for path in self._project_files(text, script) if path in self.own_files]
        for path in named:
            self.named_units[path] = self.named_units.get(path) or literal.is_likely
        return named

    def _read_cuda_path(self, text: str, where: str, certain: bool) -> None:
        # A sentence that mentions the path is a message.
        if (path := _CUDA_PATH.search(text)) and not re.search(r"\b[a-z]{2,} [a-z]{2,} ", text):
            self.note("cuda_path", path[0].rstrip("/"), where, certain)

    def read_code(self) -> None:
        """Start from the files that the scripts name, or from all if they name none."""
        every = [path for path in self.own_files if path.suffix in _UNITS]
        every = [path for path in every if not _OTHER_PLATFORM_FILE.search(path.relative_to(self.root).as_posix())]
        starts = self.named_units or dict.fromkeys(every, True)
        self.units = [*starts]
        pending = [*reversed(starts.items())]
        while pending:
            path, certain = pending.pop()
            if (path, True) not in self.seen and (path, certain) not in self.seen:
                self.seen.add((path, certain))
                included = list(self._read_unit(path, certain))
                self.includes[path].update(each for each, sure in included if sure == certain)
                pending += included
        # torch's standard and ABI bind only what includes its headers.
        while users := {path for path, inner in self.includes.items() if inner & self.torch_users} - self.torch_users:
            self.torch_users |= users
        if any(path.suffix == ".cu" for path in self.torch_users):
            self.standards += self.nvcc_standards
        for units, standards, abi_flags in self.flags_for_torch:
            if self.torch_users.intersection(units):
                self.standards += [use for use in standards if use not in self.standards]
                for use in abi_flags:
                    self.note("abi", use.name, use.where, use.certain)

    def _read_unit(self, path: Path, reached: bool) -> Iterator[tuple[Path, bool]]:
        """Yields the project's files that it includes."""
        text, relative = read_source(path), path.relative_to(self.root).as_posix()
        asks_for_home = bool(re.search(r'"CUDA_(HOME|PATH)"', text))
        optional = re.findall(r"""__has_include\s*\(\s*[<"]([^>"]+)""", text)
        properties = set(re.findall(r"\bcudaDeviceProp[\s*&]+(\w+)", text))
        for number, line, certain in live_lines(text, self.macros):
            where, certain = f"{relative}:{number}", certain and reached
            code = line
            if include := _INCLUDE.match(line):
                name = include[1]
                if inside := self._project_files(name, path):
                    yield from ((each, certain) for each in inside[:1] if each in self.own_files)
                    continue
                if name in optional and not certain:
                    continue
                if "/" in name and name.partition("/")[0].lower() in self.empty_submodules:
                    self.note("submodule_header", name, where, certain)
                elif TORCH_HEADER.fullmatch(name):
                    self.note("torch_header", name, where, certain)
                    self.torch_users |= {path} if certain == reached else set()
                    self._follow_torch(name, f"{where}, through {name}", certain)
                elif CUDA_HEADER.fullmatch(name) and ("<" in line or not name.startswith("cuda/")):
                    self.note("cuda_header", name, where, certain)
            elif '"' in line:
                code = _STRING.sub("", line)
                for string in [] if asks_for_home else _STRING.findall(line):
                    self._read_cuda_path(string, where, certain)
            declared = re.match(r"\s*(?:#\s*define|using|struct)\s+(\w+)|\s*typedef\b.*?(\w+)\s*;", code)
            # The catalog knows a cudaDeviceProp by a name like this one.
            code = re.sub(rf"\b(?:{'|'.join(properties)})(?=\.|->)", "properties", code) if properties else code
            for found in _FEATURE.finditer(code):
                feature = FEATURES[int(str(found.lastgroup)[1:])]
                name = f"{feature.product} {feature.title}"
                self.note("feature", name, f"{where}, {re.sub('^properties[.>-]+', '', found[0])}", certain)
                if (declared and found[0] in declared.groups()) or self.by_name.get(feature.vendored_as or ""):
                    self.defined_here.add(name)

    def _follow_torch(self, name: str, where: str, certain: bool) -> None:
        if not (self.torch and certain and re.search("(?i)cuda|nccl|cudnn", name)):
            return
        path = header_folder(self.torch) / name
        if (path, True) in self.seen:
            return
        self.seen.add((path, True))
        for _, line, sure in live_lines(read_text(path), {**_UNSET_IN_TORCH, **self.macros}):
            if sure and (include := _INCLUDE.match(line)):
                if CUDA_HEADER.fullmatch(include[1]):
                    self.note("cuda_header", include[1], where, True)
                else:
                    self._follow_torch(include[1], where, True)

    def _project_files(self, name: str, beside: Path) -> list[Path]:
        """The files that `name` may mean, the one next to `beside` first."""
        near = Path(os.path.normpath(beside.parent / name))
        candidates = self.by_name.get(near.name, [])
        tail = "/" + re.sub(r"^(\.*/)+", "", name)
        return [near] if near in candidates else [path for path in candidates if path.as_posix().endswith(tail)]

    def _is_foreign(self, path: Path) -> bool:
        return any(map(_NOT_ITS_OWN.fullmatch, path.relative_to(self.root).parts[:-1]))

    def needs(self) -> Needs:
        def listed(kind: str, without: Iterable[str] = ()) -> tuple[Use, ...]:
            return tuple(use for name, use in self.uses[kind].items() if name not in without)

        always = {path.suffix for path, is_likely in self.named_units.items() if is_likely}
        return Needs(
            units=tuple(self.units),
            cuda_headers=listed("cuda_header"),
            torch_headers=listed("torch_header"),
            libraries=listed("library"),
            features=listed("feature", without=self.defined_here),
            standards=tuple(self.standards),
            abi_flags=listed("abi"),
            cuda_paths=listed("cuda_path"),
            include_dirs=_existing(self.folders["include"]),
            lib_dirs=_existing(self.folders["lib"]),
            names_archs=self.names_archs,
            archs=listed("arch"),
            unread=tuple(self.unread),
            submodule_headers=listed("submodule_header"),
            absent_units=listed("absent_unit"),
            kernels_are_optional=bool(always) and ".cu" not in always,
        )


def _empty_submodules(root: Path) -> set[str]:
    """Their names, unless the build fetches them itself."""
    scripts = read_text(root / "setup.py") + read_text(root / "CMakeLists.txt")
    if re.search(r"submodule\W+update", scripts) and os.path.exists(root / ".git"):
        return set()
    paths = re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", read_text(root / ".gitmodules"))
    return {Path(path).name.lower() for path in paths if not matching(root / path, "*")}


def _standard(text: str) -> int | None:
    found = _STANDARD.findall(text)
    return (_DRAFTS.get(found[-1]) or int(re.sub(r"\D", "6", found[-1]))) if found else None


def _literal(word: Word) -> Literal:
    return Literal(word.text, word.line, word.certain, is_likely=word.certain)


def _joined(words: Sequence[Word]) -> Iterator[Word]:
    """A flag and the value after it become one word."""
    joints = {"-I": "-I", "-isystem": "-I", "-L": "-L", "-l": "-l", "-D": "-D", "-arch": "-arch=", "-std": "-std="}
    for before, word in zip([Word(""), *words], words, strict=False):
        if word.text not in joints:
            yield replace(word, text=joints.get(before.text, "") + word.text)


def _overridden(earlier: Sequence[Use], last: Use) -> list[Use]:
    """The last flag wins, if it is there at all."""
    return [last] if last.certain else [*(replace(use, certain=False) for use in earlier), last]


def _existing(folders: Sequence[Path]) -> tuple[Path, ...]:
    return tuple(filter(os.path.isdir, dict.fromkeys(folders)))


def _walk(root: Path) -> Iterator[Path]:
    count = 0
    for folder, subfolders, names in os.walk(root):
        is_environment = folder != str(root) and ("pyvenv.cfg" in names or "conda-meta" in subfolders)
        subfolders[:] = [] if is_environment else sorted(name for name in subfolders if not _NEVER_READ.fullmatch(name))
        if (count := count + len(names)) > MOST_FILES:
            raise TooLarge(f"{root} holds more than {MOST_FILES:,} files")
        wanted = (
            name for name in names if name.endswith((".py", *_UNITS, *_HEADERS)) or build_files.is_build_file(name)
        )
        paths = (Path(folder, name) for name in sorted(wanted))
        yield from filter(os.path.isfile, paths)

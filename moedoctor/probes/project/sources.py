"""What a source tree needs in order to build, from its text alone. `scan_sources` is the entry point."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from moedoctor.catalog.features import CUDA_HEADER, FEATURES, TORCH_HEADER
from moedoctor.probes.machine.cpp_extension import header_folder
from moedoctor.probes.project import build_files
from moedoctor.probes.project.build_files.words import UNKNOWN, Command, Word
from moedoctor.probes.project.build_scripts import Literal, read_literals
from moedoctor.probes.project.needs import STABLE_TORCH_HEADERS, Needs, Use
from moedoctor.probes.project.preprocessor import Macros, live_lines, nccl_code
from moedoctor.probes.project.source_tree import UNITS, SourceTree
from moedoctor.system.files import read_source, read_text, real

_MOST_HELPER_SCRIPTS = 5
_BUILDS = re.compile(r"cpp_extension|(CUDA|Cpp)Extension|\bnvcc|-std=|/usr/local/cuda|\.cu['\"]")
# Such a script makes sources of its own, or takes them from outside the tree.
_HAS_OTHER_SOURCES = re.compile(
    r"(?i)\.pyx|swig|(generate|gen_|codegen)\w*\(|write(_text)?\(|(check_call|subprocess\.(run|call)|os\.system)\("
    r"|(copy\w*|symlink|extractall)\(|\.\.[/'\"]|parent\.parent|parents\[|dirname\(os\.path\.dirname"
)
_INCLUDE = re.compile(r"""\s*#\s*include\s*[<"]([^>"]+)[>"]""")
_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
_FEATURE = re.compile("|".join(rf"(?P<f{index}>\b(?:{each.pattern})\b)" for index, each in enumerate(FEATURES)))
_CUDA_PATH = re.compile(r"(?:^|(?<=[\"'=:(])|(?<=-[IL])|(?<=\s))/usr/local/cuda(-[0-9.]+)?(/[\w./+-]*)?(?![\w*-])")
_STANDARD = re.compile(r"(?<![\w-])--?std[= ](?:c|gnu)\+\+([0-9][0-9a-z])\b")
_ABI = re.compile(r"-D_GLIBCXX_USE_CXX11_ABI=([01])\b")
_ARCH_FLAG = re.compile(r"(?:^|\s)(?:--?(?:gencode|generate-code|gpu-architecture|gpu-code|code)\b|-{0,2}arch[= ])")
_ARCH_LOOKALIKE = re.compile(r"(?!--?(gencode|generate-code|arch|gpu-architecture)\b)-.*arch")
_UNSET_IN_TORCH = dict.fromkeys(("TORCH_STABLE_ONLY", "TORCH_TARGET_VERSION"))
_DRAFTS = {"0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "98": 3}
_OTHER_PLATFORM_FILE = re.compile(r"(?i)(^|[_/.])(hip|rocm|xpu|npu|sycl|mps|musa)([_/.]|$)")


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

    Raises TooLarge, as SourceTree does.
    """
    root = real(root)
    scan = _Scan(root, macros or version_macros(None, None, None), torch)
    scripts = [path for path in scan.tree.own_files if _is_script(path, root)]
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
        self.tree = SourceTree(root)
        self.uses: dict[str, dict[str, Use]] = defaultdict(dict)
        self.folders: dict[str, list[Path]] = defaultdict(list)
        self.located: dict[str, set[str]] = defaultdict(set)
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
        lists_whole_sources = path.name == "setup.py" and not _HAS_OTHER_SOURCES.search(text)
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
            if literal.role == "source" and literal.is_likely and lists_whole_sources and self.tree.lacks(words):
                self.note("absent_unit", words, where, True)
            # Other scripts are builders, which choose among their flags in ways that cannot be read.
            read_archs = self._read_arch_list if literal.role == "arch_list" else self._read_archs
            read_archs(words, where, literal.certain and not literal.is_fallback and path.name == "setup.py")
            if is_torchs and literal.role == "nvcc_flag" and _ARCH_LOOKALIKE.match(words):
                self.note("arch_lookalike", words, where, literal.certain)
            if is_torchs and (abi := _ABI.search(words)):
                self.note("abi", abi[1], where, literal.certain)
            if is_torchs and (standard := _standard(words)):
                standards[literal.group] = standard, literal
        for standard, literal in standards.values():
            uses = self.nvcc_standards if literal.role == "nvcc_flag" else self.standards
            uses.append(Use(str(standard), f"{relative}:{literal.line}", literal.certain))

    def _read_arch_list(self, text: str, where: str, certain: bool) -> None:
        """The value that the script gives to TORCH_CUDA_ARCH_LIST."""
        entries = re.findall(r"\b([0-9]+)\.([0-9]a?)(\+PTX)?", text)
        for major, minor, with_ptx in entries:
            for kind in ("sm", "compute") if with_ptx else ("sm",):
                self.note("arch", f"{kind}_{major}{minor}", where, certain)
        self.names_archs |= bool(entries)

    def read_build_files(self, env: Mapping[str, str]) -> None:
        files = {path for path in self.tree.own_files if build_files.is_build_file(path.name)}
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
        named = [word for word in command.words if word.text.endswith(UNITS) and UNKNOWN not in word.text]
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
        if literal.role in ("computed_include_dir", "computed_library_dir"):
            self.located[literal.role].update(re.findall("[a-z]+", text.lower()))
        elif literal.role == "library" and re.fullmatch(r"[\w.+-]+", text):
            self.note("library", text, where, literal.is_likely)
        elif literal.is_whole and re.fullmatch(r"-l(?!(ineinfo|ine-info|to.*)$)[\w.+:-]+", text):
            self.note("library", text[2:], where, literal.is_likely)
        elif literal.role in ("include_dir", "library_dir") or re.match("-[IL].", text):
            kind = literal.role if literal.role in ("include_dir", "library_dir") else text[:2]
            # What comes before a part such as "/include" is most often the script's own folder.
            folder = re.sub("^-[IL]" if literal.is_whole else "^(-[IL]|/)", "", text)
            self.folders["include" if kind in ("include_dir", "-I") else "lib"].append(script.parent / folder)
        elif literal.role == "macro" and text.isidentifier() and literal.is_likely:
            self.macros.setdefault(text, 1)
        elif literal.is_likely and (definition := re.fullmatch(r"-D(\w+)(?:=([0-9]{1,9}))?", text)):
            self.macros.setdefault(definition[1], int(definition[2] or 1))
        self.names_archs |= bool(re.match(r"--?(gencode|generate-code|arch|gpu-architecture)\b", text))

    def _read_units(self, literal: Literal, script: Path) -> list[Path]:
        text = literal.text.removeprefix(f"{script.parent}/")
        if not text.endswith(UNITS) or " " in text.removeprefix(str(self.root)):
            return []
        if "*" in text:
            below = (path for path in self.tree.own_files if path.is_relative_to(script.parent))
            named = [path for path in below if path.match(text.replace("**/", "").lstrip("./") or "*")]
        else:
            named = [path for path in self.tree.meant_by(text, script) if path in self.tree.own_files]
        for path in named:
            self.named_units[path] = self.named_units.get(path) or literal.is_likely
        return named

    def _read_cuda_path(self, text: str, where: str, certain: bool) -> None:
        # A sentence that mentions the path is a message.
        if (path := _CUDA_PATH.search(text)) and not re.search(r"\b[a-z]{2,} [a-z]{2,} ", text):
            self.note("cuda_path", path[0].rstrip("/"), where, certain)

    def read_code(self) -> None:
        """Start from the files that the scripts name, or from all if they name none."""
        every = [path for path in self.tree.own_files if path.suffix in UNITS]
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
                self.standards += standards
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
                if inside := self.tree.meant_by(name, path):
                    yield from ((each, certain) for each in inside[:1] if each in self.tree.own_files)
                    continue
                if name in optional and not certain:
                    continue
                if "/" in name and name.partition("/")[0].lower() in self.tree.empty_submodules:
                    self.note("submodule_header", name, where, certain)
                elif TORCH_HEADER.fullmatch(name):
                    self.note("torch_header", name, where, certain)
                    if certain == reached and not name.startswith(STABLE_TORCH_HEADERS):
                        self.torch_users.add(path)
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
                if (declared and found[0] in declared.groups()) or self.tree.by_name.get(feature.vendored_as or ""):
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

    def needs(self) -> Needs:
        def listed(kind: str, without: Iterable[str] = ()) -> tuple[Use, ...]:
            return tuple(use for name, use in self.uses[kind].items() if name not in without)

        def unless_located(kind: str, role: str) -> tuple[Use, ...]:
            """A script that works out a folder from `nccl_root` may well find NCCL there. CUDA_HOME is known."""
            products = tuple(word for word in self.located[role] if len(word) > 3 and not word.startswith("cuda"))
            return tuple(
                replace(use, certain=False) if use.name.removeprefix(":lib").startswith(products) else use
                for use in listed(kind)
            )

        always = {path.suffix for path, is_likely in self.named_units.items() if is_likely}
        return Needs(
            units=tuple(self.units),
            cuda_headers=unless_located("cuda_header", "computed_include_dir"),
            torch_headers=listed("torch_header"),
            libraries=unless_located("library", "computed_library_dir"),
            features=listed("feature", without=self.defined_here),
            standards=tuple(dict.fromkeys(self.standards)),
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
            arch_lookalikes=() if self.uses["arch"] else listed("arch_lookalike"),
        )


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

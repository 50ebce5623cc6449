"""Read a source tree's needs from the literals of its Python build scripts and from the includes of its code."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from moedoctor.catalog.features import CUDA_HEADER, FEATURES, TORCH_HEADER
from moedoctor.probes.machine.cpp_extension import header_folder
from moedoctor.probes.project.build_scripts import FOLDER_ROLES, Literal, read_literals
from moedoctor.probes.project.needs import STABLE_TORCH_HEADERS, Needs, Use
from moedoctor.probes.project.preprocessor import LONGEST_LINE, Macros, live_lines, nccl_code
from moedoctor.probes.project.source_tree import OTHER_BUILD_FILES, UNITS, SourceTree, empty_submodules
from moedoctor.system.files import read_source, read_text, real

MOST_SECONDS = 6.0
_LARGEST_SCRIPT = 1 << 18
_MOST_HELPER_SCRIPTS = 5
_BUILDS = re.compile(r"cpp_extension|(CUDA|Cpp)Extension|\bnvcc|-std=|/usr/local/cuda|\.cu['\"]")
_STARTS_OTHER_BUILD = re.compile(r"""(?i)["'](c?make|meson)["' ]|skbuild|CMake(Extension|Build)""")
# Such a script makes sources of its own, or takes them from outside the tree.
_HAS_OTHER_SOURCES = re.compile(r"(?i)\.pyx|swig|generate|codegen|write|subprocess|os\.system|shutil|\.\./|parent")
_INCLUDE = re.compile(r"""\s*#\s*include\s*[<"]([^>"]+)[>"]""")
_STRING = re.compile(r'"(?:\\.|[^"\\])*"?')
_FEATURE = re.compile("|".join(rf"(?P<f{index}>\b(?:{each.pattern})\b)" for index, each in enumerate(FEATURES)))
_CUDA_PATH = re.compile(r"(?:^|(?<=[\"'=:(])|(?<=-[IL])|(?<=\s))/usr/local/cuda(-[0-9.]+)?(/[\w./+-]*)?(?![\w*-])")
_SENTENCE = re.compile(r"\b[a-z]{2,} [a-z]{2,} ")
_STANDARD = re.compile(r"(?<![\w-])--?std[= ](?:c|gnu)\+\+([0-9][0-9a-z])\b")
_DRAFTS = {"0x": "11", "1y": "14", "1z": "17", "2a": "20", "2b": "23", "2c": "26", "98": "3"}
_ABI = re.compile(r"-D_GLIBCXX_USE_CXX11_ABI=([01])\b")
_ARCH_FLAG = re.compile(r"(?:^|\s)(?:--?(?:gencode|generate-code|gpu-architecture|gpu-code|code)\b|-{0,2}arch[= ])")
_UNSET_IN_TORCH = dict.fromkeys(("TORCH_STABLE_ONLY", "TORCH_TARGET_VERSION"))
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
    """Read the tree at `root` for at most MOST_SECONDS of processor time. Raises TooLarge, as SourceTree does.

    Args:
        macros: from `version_macros`, to decide `#if`.
        torch: the package's folder, so that includes are followed into torch's CUDA headers.
    """
    scan = _Scan(real(root), macros or version_macros(None, None, None), torch)
    with contextlib.suppress(TimeoutError):
        scan.read_scripts(env)
        scan.read_code()
    return scan.needs()


class _Scan:
    def __init__(self, root: Path, macros: Macros, torch: Path | None) -> None:
        self.root, self.macros, self.torch = root, dict(macros), torch
        self.tree = SourceTree(root)
        self.deadline = time.thread_time() + MOST_SECONDS
        self.files = {path: name for path, name in self.tree.own_files.items() if not _OTHER_PLATFORM_FILE.search(name)}
        self.setup = read_text(root / "setup.py")
        fetches = re.search(r"submodule\W+update", self.setup) and os.path.exists(root / ".git")
        self.submodules = set() if fetches else {Path(path).name.lower() for path in empty_submodules(root)}
        self.uses: dict[str, dict[str, Use]] = defaultdict(dict)
        self.folders: dict[str, list[Path]] = defaultdict(list)
        self.located: dict[str, set[str]] = defaultdict(set)
        """The words in the names from which scripts work out folders."""
        self.units: dict[Path, bool] = {}
        """Whether each is certain to be compiled."""
        self.names_units = False
        self.standards: dict[tuple[Path, int], tuple[Use, bool]] = {}
        """For each list of flags, its last -std, and whether the list is nvcc's."""
        self.seen: set[tuple[Path, bool, bool]] = set()
        self.includes: dict[Path, set[Path]] = defaultdict(set)
        self.torch_users: set[Path] = set()
        self.defined_here: set[str] = set()
        self.unread: list[str] = []

    def note(self, kind: str, name: str, where: str, certain: bool) -> None:
        earlier = self.uses[kind].get(name)
        if earlier is None or (certain and not earlier.certain):
            self.uses[kind][name] = Use(name, where, certain)

    def keep_time(self) -> None:
        if time.thread_time() > self.deadline:
            self.unread.append(f"Reading stopped after {MOST_SECONDS:g} s, before the end of the tree")
            raise TimeoutError

    def read_scripts(self, env: Mapping[str, str]) -> None:
        scripts = []
        for path, name in self.files.items():
            self.keep_time()
            # A second setup.py further down builds another package.
            is_setup = path.name == "setup.py" and (name == "setup.py" or not self.setup)
            if is_setup or (path.suffix == ".py" and path.name != "setup.py" and _BUILDS.search(read_text(path))):
                scripts.append(path)
        # A project with a builder for each of its operators compiles one only when it is used.
        is_on_demand = sum(path.name != "setup.py" for path in scripts) > _MOST_HELPER_SCRIPTS
        for path in scripts:
            try:
                if path.stat().st_size > _LARGEST_SCRIPT:
                    raise ValueError(f"it is larger than {_LARGEST_SCRIPT >> 10} KiB")
                self._read_script(path, env, is_optional=is_on_demand and path.name != "setup.py")
            except TimeoutError:
                raise
            except (SyntaxError, ValueError, RecursionError, MemoryError, OSError) as error:
                self.unread.append(f"{self.files[path]}: {str(error) or 'it is nested too deeply'}")

    def _read_script(self, path: Path, env: Mapping[str, str], *, is_optional: bool) -> None:
        text = read_text(path)
        lists_whole_sources = path.name == "setup.py" and not _HAS_OTHER_SOURCES.search(text)
        # A script that asks for CUDA_HOME keeps the usual path only as its last resort.
        asks_for_home = re.search("CUDA_(HOME|PATH)", text)
        for literal in read_literals(path.read_bytes(), env):
            self.keep_time()
            words, where = literal.text, f"{self.files[path]}:{literal.line}"
            if len(words) > LONGEST_LINE or "\0" in words or _SENTENCE.search(words):
                continue
            if not literal.is_fallback and (literal.role in (*FOLDER_ROLES.values(), "macro") or not asks_for_home):
                self._read_cuda_path(words, where, literal.certain)
            literal = replace(literal, certain=literal.certain and not is_optional and not literal.is_fallback)
            if literal.role == "source" and literal.certain and lists_whole_sources and self.tree.lacks(words):
                self.note("absent_unit", words, where, True)
            self._read_units(literal, path)
            self._read_flag(literal, path, where)
            self._read_archs(literal, where)

    def _read_units(self, literal: Literal, script: Path) -> None:
        if not literal.text.endswith(UNITS) or " " in literal.text:
            return
        if "*" in literal.text:
            pattern = literal.text.replace("**/", "").lstrip("./")
            named = [path for path in self.files if path.is_relative_to(script.parent) and path.match(pattern)]
        else:
            named = [path for path in self.tree.meant_by(literal.text, script) if path in self.tree.own_files]
        for path in named:
            self.units[path] = self.units.get(path) or literal.certain

    def _read_flag(self, literal: Literal, script: Path, where: str) -> None:
        text, role = literal.text, literal.role or ""
        if role.startswith("computed_"):
            self.located[role].update(re.findall("[a-z]+", text.lower()))
        elif role == "library" and re.fullmatch(r"[\w.+-]+", text):
            self.note("library", text, where, literal.certain)
        elif literal.is_whole and re.fullmatch(r"-l(?!(ineinfo|ine-info|to.*)$)[\w.+:-]+", text):
            self.note("library", text[2:], where, literal.certain)
        elif kind := role if role in FOLDER_ROLES.values() else FOLDER_ROLES.get(text[:2]):
            # What comes before a part such as "/include" is most often the script's own folder.
            self.folders[kind].append(script.parent / re.sub("^-[IL]" if literal.is_whole else "^(-[IL]|/)", "", text))
        elif role == "macro" and text.isidentifier() and literal.certain:
            self.macros.setdefault(text, 1)
        elif literal.certain and (definition := re.fullmatch(r"-D(\w+)(?:=([0-9]{1,9}))?", text)):
            self.macros.setdefault(definition[1], int(definition[2] or 1))
        if abi := _ABI.search(text):
            self.note("abi", abi[1], where, literal.certain)
        for standard in _STANDARD.findall(text):
            if (name := _DRAFTS.get(standard, standard)).isdecimal():
                self.standards[script, literal.group] = Use(name, where, literal.certain), role == "nvcc_flag"

    def _read_archs(self, literal: Literal, where: str) -> None:
        text, codes = literal.text, []
        if literal.role == "arch_list":
            for major, minor, with_ptx in re.findall(r"\b([0-9]{1,2})\.([0-9]a?)(\+PTX)?", text):
                codes += [f"{kind}_{major}{minor}" for kind in ("sm", "compute")[: 1 + bool(with_ptx)]]
        elif _ARCH_FLAG.search(text):
            codes = re.findall(r"(?<!arch=)\b(?:sm|compute)_[0-9]{2,3}[af]?\b", text)
            # -arch=sm_80 alone stands for that code and its PTX.
            for number in re.findall(r"-(?:arch|gpu-architecture)[= ](?:sm|compute)_([0-9]{2,3}[af]?)\b", text):
                codes += [f"sm_{number}", f"compute_{number}"]
            if not codes and not re.fullmatch("--?(gencode|generate-code)", text):
                self.note("arch", "any", where, False)
        elif literal.role == "nvcc_flag" and re.match("-.*arch", text):
            self.note("arch_lookalike", text, where, literal.certain)
        for code in codes:
            self.note("arch", code, where, literal.certain)

    def _read_cuda_path(self, text: str, where: str, certain: bool) -> None:
        if (path := _CUDA_PATH.search(text)) and not _SENTENCE.search(text):
            self.note("cuda_path", path[0].rstrip("/"), where, certain)

    def read_code(self) -> None:
        """Start from the files that the scripts name. If they name none, any file may or may not be compiled."""
        self.names_units = bool(self.units)
        self.units = self.units or {path: False for path in self.files if path.suffix in UNITS}
        pending = [(path, certain, True) for path, certain in reversed(self.units.items())]
        while pending:
            if (visit := pending.pop()) not in self.seen and (visit[0], True, True) not in self.seen:
                self.seen.add(visit)
                pending += self._read_unit(*visit)

    def _read_unit(self, path: Path, is_compiled: bool, is_reached: bool) -> Iterator[tuple[Path, bool, bool]]:
        """Yield these arguments for each file of the project that `path` includes.

        `is_compiled` tells whether the unit is certain to be compiled, `is_reached` whether it then includes `path`.
        """
        text = read_source(path)
        asks_for_home = bool(re.search(r'"CUDA_(HOME|PATH)"', text))
        optional = set(re.findall(r"""__has_include\s*\(\s*[<"]([^>"]+)""", text))
        properties = "|".join(sorted(set(re.findall(r"\bcudaDeviceProp[\s*&]+(\w+)", text)))[:20])
        for number, line, is_live in live_lines(text, self.macros):
            self.keep_time()
            where, is_live = f"{self.tree.own_files[path]}:{number}", is_live and is_reached
            certain = is_live and is_compiled
            if include := _INCLUDE.match(line):
                if inside := self.tree.meant_by(include[1], path):
                    if inside[0] in self.tree.own_files:
                        self.includes[inside[0]].update([path] if is_live else [])
                        yield inside[0], is_compiled, is_live
                    continue
                if is_live or include[1] not in optional:
                    self._read_include(include[1], line, where, certain)
                if is_live and TORCH_HEADER.fullmatch(include[1]) and not include[1].startswith(STABLE_TORCH_HEADERS):
                    self.torch_users.add(path)
            elif '"' in line:
                for string in [] if asks_for_home else _STRING.findall(line):
                    self._read_cuda_path(string, where, certain)
                line = _STRING.sub("", line)
            # The catalog knows a cudaDeviceProp by a name like this one.
            line = re.sub(rf"\b(?:{properties})(?=\.|->)", "properties", line) if properties else line
            for found in _FEATURE.finditer(line):
                feature = FEATURES[int(str(found.lastgroup)[1:])]
                name = f"{feature.product} {feature.title}"
                if is_live:
                    self.note("feature", name, f"{where}, {re.sub('^properties[.>-]+', '', found[0])}", certain)
                word = re.escape(found[0])
                is_declared = re.match(rf"\s*((#\s*define|using|struct)\s+{word}\b|typedef\b.*\b{word}\s*;)", line)
                if is_declared or self.tree.by_name.get(feature.vendored_as or ""):
                    self.defined_here.add(name)

    def _read_include(self, name: str, line: str, where: str, certain: bool) -> None:
        if "/" in name and name.partition("/")[0].lower() in self.submodules:
            self.note("submodule_header", name, where, certain)
        elif TORCH_HEADER.fullmatch(name):
            self.note("torch_header", name, where, certain)
            self._follow_torch(name, f"{where}, through {name}", certain)
        elif CUDA_HEADER.fullmatch(name) and ("<" in line or not name.startswith("cuda/")):
            self.note("cuda_header", name, where, certain)

    def _follow_torch(self, name: str, where: str, certain: bool) -> None:
        if not (self.torch and re.search("(?i)cuda|nccl|cudnn", name)):
            return
        path = header_folder(self.torch) / name
        if (path, certain, True) in self.seen:
            return
        self.seen.add((path, certain, True))
        for _, line, is_live in live_lines(read_text(path), {**_UNSET_IN_TORCH, **self.macros}):
            if is_live and (include := _INCLUDE.match(line)):
                if CUDA_HEADER.fullmatch(include[1]):
                    self.note("cuda_header", include[1], where, certain)
                else:
                    self._follow_torch(include[1], where, certain)

    def needs(self) -> Needs:
        def listed(kind: str) -> tuple[Use, ...]:
            return tuple(self.uses[kind].values())

        def unless_located(kind: str, role: str) -> tuple[Use, ...]:
            """A script that works out a folder from `nccl_root` may well find NCCL there. CUDA_HOME is known."""
            products = tuple(word for word in self.located[role] if len(word) > 3 and not word.startswith("cuda"))
            return tuple(
                replace(use, certain=False) if use.name.removeprefix(":lib").startswith(products) else use
                for use in listed(kind)
            )

        # torch's standard and ABI bind only what includes its headers.
        users, pending = set(), [*self.torch_users]
        while pending:
            if (path := pending.pop()) not in users:
                users.add(path)
                pending += self.includes[path]
        binds_nvcc = any(path.suffix == ".cu" for path in users)
        standards = (use for use, is_nvccs in self.standards.values() if users and (binds_nvcc or not is_nvccs))
        has_kernels = any(certain and path.suffix == ".cu" for path, certain in self.units.items())
        is_setups_own = re.search(r"Extension\(|ext_modules", self.setup) and not _STARTS_OTHER_BUILD.search(self.setup)
        other_files = (
            () if is_setups_own else tuple(name for path, name in self.files.items() if path.name in OTHER_BUILD_FILES)
        )
        return Needs(
            units=tuple(self.units),
            has_build=bool(self.names_units or is_setups_own or other_files),
            requires_cuda=has_kernels or any(use.certain for use in listed("cuda_header")),
            cuda_headers=unless_located("cuda_header", "computed_include_dir"),
            torch_headers=listed("torch_header"),
            submodule_headers=listed("submodule_header"),
            features=tuple(use for use in listed("feature") if use.name not in self.defined_here),
            libraries=unless_located("library", "computed_library_dir"),
            standards=tuple(standards),
            abi_flags=listed("abi") if users else (),
            cuda_paths=listed("cuda_path"),
            include_dirs=_existing(self.folders["include_dir"]),
            lib_dirs=_existing(self.folders["library_dir"]),
            archs=listed("arch"),
            arch_lookalikes=() if self.uses["arch"] else listed("arch_lookalike"),
            absent_units=listed("absent_unit"),
            unread=tuple(self.unread),
            other_build_files=other_files,
        )


def _existing(folders: Sequence[Path]) -> tuple[Path, ...]:
    return tuple(filter(os.path.isdir, dict.fromkeys(folders)))

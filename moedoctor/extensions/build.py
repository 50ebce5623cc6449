"""Build a copy of a project into a wheel, behind the wrapper, and make the repairs that need the whole build again."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from moedoctor.extensions.backend import Backend
from moedoctor.extensions.cmake import needed_cmake
from moedoctor.extensions.mirror import fetch_submodules, mirror
from moedoctor.extensions.obtain import Tree
from moedoctor.extensions.packages import Pip
from moedoctor.extensions.plan import Plan
from moedoctor.extensions.wrapper.folder import compiler_cache, wrapped
from moedoctor.extensions.wrapper.records import SETTINGS_VARIABLE, Record, Settings, read_records
from moedoctor.findings import first_few
from moedoctor.probes.machine.cpp_extension import header_folder
from moedoctor.system.files import read_source, real
from moedoctor.system.progress import Reporter
from moedoctor.system.redaction import hidden_values, redact
from moedoctor.system.trees import walk

_STEP = re.compile(r"\s*\[([0-9]+)/([0-9]+)\] (.*)")
_DOWNLOAD_FAILED = re.compile(r"URLError|HTTPError|ConnectionError|RemoteDisconnected|TimeoutError|socket\.\w+:")
# The variable that makes a setup.py compile, and the value that it is compared with.
_FROM_SOURCE = re.compile(
    r"""["'](\w*(?:FORCE_BUILD|FORCE_COMPILE|FROM_SOURCE|NO_PREBUILT|SKIP_DOWNLOAD)\w*)["']"""
    r"""(?:.*?[!=]= *["']((?i:true|on|yes)))?"""
)
_HIDDEN_KERNEL = re.compile(r"static-global-template-stub|hidden symbol|symbols that nothing defines\n.*<")
_VISIBLE_KERNELS = ["-static-global-template-stub=false", "-device-entity-has-hidden-visibility=false"]


@dataclass(frozen=True)
class Repair:
    kind: str
    summary: str
    files: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.summary} ({first_few(self.files, 3)})" if self.files else self.summary


class Build:
    """One project in its work folder, which the caller has locked. Raises BuildFailed and TooLarge."""

    def __init__(self, tree: Tree, work: Path, plan: Plan, pip: Pip, reporter: Reporter, *, repair: bool) -> None:
        self._plan, self._reporter, self._work = plan, reporter, real(work)
        self._copy, self._records = self._work / "source", self._work / "records"
        self.project, self.log = self._copy / tree.inner, work / "build.log"
        self.output = ""
        """Of the last run."""
        self._records.mkdir(exist_ok=True)
        self._tree = tree
        self._mirror()
        self.warnings = [*fetch_submodules(tree.root, self._copy)]
        programs, self._env = wrapped(plan, plan.variables.applied())
        builder = plan.torch.cpp_extension
        self._settings = Settings(
            copy=str(self._copy),
            records=str(self._records),
            programs=str(programs),
            repairs=repair,
            jobs=int(self._env["MAX_JOBS"]),
            torch_headers=str(header_folder(plan.torch.path)),
            torch_standard=(builder and builder.standard) or 17,
            cuda_include=str(plan.cuda_home / "include") if plan.cuda_home else "",
            targets=[arch.removeprefix("sm_") for arch in plan.targets.for_nvcc],
            nvcc_archs=[int(arch.removeprefix("sm_").rstrip("af")) for arch in plan.nvcc_archs],
            only_targets=plan.targets.are_asked,
            nvcc_flags=_VISIBLE_KERNELS if (self._records / "visible-kernels").exists() else [],
            launcher=compiler_cache(),
        )
        self.backend = Backend(self.project, plan.python, pip, self._work)
        self.backend.get_tools(self._variables(), reporter)
        self._cmake = read_source(self._records / "cmake")
        if self._cmake:
            self.backend.add_tools([self._cmake], reporter)
        self.log.write_text("")

    @property
    def records(self) -> list[Record]:
        return [*read_records(self._records)]

    @property
    def repairs(self) -> list[Repair]:
        """All that went into the objects as they are now, also in earlier runs."""
        files = defaultdict(set)
        for record in self.records:
            for kind, summary in record.repairs:
                files[kind, summary].add(os.path.relpath(record.source, self._copy))
        repairs = [Repair(*repair, tuple(sorted(names))) for repair, names in sorted(files.items())]
        if self._settings.nvcc_flags:
            repairs.append(Repair("hidden-kernels", "Made kernels visible to other files, as they were before CUDA 13"))
        if self._cmake:
            repairs.append(Repair("cmake", f"Built with {self._cmake} from the package index"))
        if self.backend.refuses_wheels:
            repairs.append(Repair("prebuilt", "Built from source, as the prebuilt wheel could not be downloaded"))
        return repairs

    def run(self) -> Path | None:
        """Return the wheel, or None if the build failed. The log is written line by line, so it can be followed."""
        self._reporter.note("log", str(self.log))
        self._reporter.working("Building the wheel")
        with self.log.open("a", encoding="utf-8", errors="replace", buffering=1) as log:

            def on_line(line: str) -> None:
                print(line := redact(line), file=log)
                if step := _STEP.match(line):
                    source = re.search(r"([^/\s]+\.c[a-z]*)'? -o ", step[3])
                    self._reporter.progress(
                        source[1] if source else step[3].rpartition("/")[2][:60], int(step[1]), int(step[2])
                    )

            try:
                wheel, outcome = self.backend.build_wheel(self._variables(), on_line)
            finally:
                self._delete_files_with_secrets()
        self.output = outcome.output
        return wheel

    def repair(self, symptoms: str) -> bool:
        """Prepare another run, if the output or these further symptoms call for one."""
        is_repaired = self._settings.repairs and (
            self._skip_download() or self._show_kernels(symptoms) or self._get_cmake()
        )
        if is_repaired:
            self._mirror()
        return is_repaired

    def _skip_download(self) -> bool:
        if _DOWNLOAD_FAILED.search(self.output) and not self.backend.refuses_wheels:
            setup = read_source(self.project / "setup.py")
            if (switches := _FROM_SOURCE.findall(setup)) or ".whl" in setup:
                self._env |= {name: value or "1" for name, value in switches}
                self.backend.refuses_wheels = True
                return True
        return False

    def _show_kernels(self, symptoms: str) -> bool:
        toolkit, objects = self._plan.toolkit, [each.file for each in self.records if each.by_nvcc]
        hides_kernels = toolkit and toolkit.version and toolkit.version.major >= 13 and not self._settings.nvcc_flags
        if hides_kernels and objects and _HIDDEN_KERNEL.search(self.output + symptoms):
            self._settings = replace(self._settings, nvcc_flags=_VISIBLE_KERNELS)
            for file in filter(lambda file: Path(file).is_relative_to(self._copy), objects):
                os.unlink(file)
            (self._records / "visible-kernels").touch()
            return True
        return False

    def _get_cmake(self) -> bool:
        wanted = not self._cmake and needed_cmake(self.output, self.project)
        if not (wanted and self.backend.add_tools([wanted], self._reporter)):
            return False
        self._cmake = wanted
        (self._records / "cmake").write_text(wanted)
        for cache in self.project.glob("build/temp.*/**/CMakeCache.txt"):  # It holds the other CMake's choices.
            cache.unlink()
        return True

    def _mirror(self) -> None:
        # An edit is kept only if the build then succeeded.
        records = self.records if any(self._work.glob("wheel/*.whl")) else []
        edited = {each.file: each.original for each in records if each.edited}
        mirror(self._tree.root, self._copy, self._tree.inner, edited)

    def _variables(self) -> dict[str, str]:
        return {**self._env, SETTINGS_VARIABLE: self._settings.to_json(), "NINJA_STATUS": "[%f/%t] "}

    def _delete_files_with_secrets(self) -> None:
        """Build systems write their commands into files, with the values of the user's flags."""
        flags = {name: value for name, value in self._env.items() if name.endswith(("FLAGS", "_ARGS"))}
        if secrets := [*map(os.fsencode, hidden_values(flags))]:
            for path in (path for path in walk(self._copy) if path.is_file() and not path.is_symlink()):
                with contextlib.suppress(ValueError), path.open("rb") as file:  # An empty file cannot be mapped.
                    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    if any(content.find(secret) >= 0 for secret in secrets):
                        path.unlink()

"""Run one command of a build in the place of the real program."""

from __future__ import annotations

import itertools
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NoReturn

from moedoctor.extensions.wrapper import architectures
from moedoctor.extensions.wrapper.architectures import Entry
from moedoctor.extensions.wrapper.records import SETTINGS_VARIABLE, Record, Settings
from moedoctor.extensions.wrapper.renames import rename
from moedoctor.extensions.wrapper.repairs import MISSING_HEADER, moved_header, repair

_SOURCES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_ONLY_PREPROCESS = "MOEDOCTOR_PREPROCESS"
_MOST_ATTEMPTS = 8
# A build system learns from the failure of these, so they must not be made to pass.
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|CompilerId|meson-private|conftest")
_FOR_ONE_ARCHITECTURE = re.compile(r"--?(E|M|MM|preprocess|ptx|cubin|optix-ir)")
_WRITES = re.compile(r"-c|-dc|--compile|-MM?D|--generate-dependencies-with-compile")
_NAMES_OUTPUT = ("-o", "-MF", "-MT", "-MQ", "--dependency-output")


def main() -> NoReturn:
    """The arguments are "nvcc", "host" or "ninja", then the real program, then its own arguments."""
    role, program, *arguments = sys.argv[1:]
    settings = Settings(**json.loads(os.environ[SETTINGS_VARIABLE]))
    if role == "ninja":
        _compile_doomed_file_first(program, arguments, settings)
        os.execv(program, [program, *arguments])
    # nvcc starts the host compiler, and a script in a compiler's place may look for the next one on PATH.
    del os.environ[SETTINGS_VARIABLE]
    os.environ["PATH"] = ":".join(entry for entry in os.get_exec_path() if entry != settings.programs)
    command = _Command(program, arguments, role == "nvcc", settings)
    if os.environ.get(_ONLY_PREPROCESS):
        sys.exit(command.lacks_a_header())
    if "-" in arguments or not (command.source or command.output):
        os.execv(program, [program, *arguments])
    done = command.run()
    sys.stdout.buffer.write(done.stdout)
    sys.stderr.buffer.write(done.stderr)
    if done.returncode < 0:
        print(f"{os.path.basename(program)} died due to signal {-done.returncode}", file=sys.stderr)
    sys.exit(done.returncode if done.returncode >= 0 else 128 - done.returncode)


@dataclass
class _Command:
    program: str
    arguments: list[str]
    is_nvcc: bool
    settings: Settings
    repairs: list[list[str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        pairs = list(zip(["", *self.arguments], self.arguments, strict=False))
        self.source = next((word for flag, word in pairs if word.endswith(_SOURCES) and flag != "-o"), "")
        self.output = next((word for flag, word in pairs if flag in ("-o", "--output-file")), "")
        self.is_probe = bool(_PROBE.search(f"{os.getcwd()} {self.source} {self.output}"))

    def run(self) -> subprocess.CompletedProcess[bytes]:
        listed, added = self._take_architectures() if self.is_nvcc and self.settings.repairs else ([], [])
        done, refusal = self._run_repairing(architectures.with_targets(listed, added, self.settings)), ""
        names = ", ".join(f"sm_{target}" for target in added)
        if done.returncode and added and listed:
            # The source may be written for the GPUs that it lists. The audit then says what is missing, and why.
            as_listed = self._run_repairing(listed)
            if not as_listed.returncode:
                error = next(iter(re.findall(r"(?m)^.*\berror\b.*", _errors(done))), "it does not compile")
                done, added, refusal = as_listed, [], f"{names}: {error[:300]}"
        if added:
            summary = f"Compiled for {names}, which the project's list of architectures lacks"
            self.repairs.append(["architecture", summary])
        if not done.returncode and not self.is_probe:
            output = os.path.abspath(self.output or os.path.splitext(os.path.basename(self.source))[0] + ".o")
            source = os.path.abspath(self.source or output)
            Record(output, source, self.is_nvcc, self.repairs, refusal).write(self.settings.records)
        return done

    def lacks_a_header(self) -> bool:
        """Only preprocess, which takes a small part of the time."""
        words = architectures.split(self.arguments)[0]
        pairs = zip(["", *words], words, strict=False)
        kept = [word for flag, word in pairs if not {flag, word} & {*_NAMES_OUTPUT} and not _WRITES.fullmatch(word)]
        errors = _errors(self._start([*kept, "-M", "-o", os.devnull]))
        return bool(MISSING_HEADER.search(errors)) and not any(moved_header(kept, errors, self.settings))

    def _take_architectures(self) -> tuple[list[Entry], list[str]]:
        """Take the list out of the arguments. Return what nvcc knows of it, and the targets that it lacks."""
        others, entries = architectures.split(self.arguments)
        kept, unknown = architectures.without_unknown(entries, self.settings)
        self.arguments = [*others, *self.settings.nvcc_flags]
        if unknown:
            names = ", ".join(f"sm_{number}" for number in unknown)
            self.repairs.append(["architecture", f"Left out {names}, which this nvcc cannot compile for"])
        makes_gpu_code = self.source.endswith(".cu") or bool({"cu", "-dlink", "--device-link"} & set(others))
        is_for_one = any(map(_FOR_ONE_ARCHITECTURE.fullmatch, others))
        return kept, architectures.lacking(kept, self.settings) if makes_gpu_code and not is_for_one else []

    def _run_repairing(self, entries: list[Entry]) -> subprocess.CompletedProcess[bytes]:
        more = [word for entry in entries for word in entry.words]
        for _ in range(_MOST_ATTEMPTS):
            started, done = time.time(), self._start([*self.arguments, *more])
            if not done.returncode or self.is_probe or not self.settings.repairs:
                break
            errors = _errors(done)
            if found := repair(self.arguments, errors, self.settings):
                self.arguments = found.arguments
                self.repairs.append([found.kind, found.summary])
            # A removed name often stands beside a missing include, and each attempt is slow.
            is_in_the_code = not found or found.kind == "missing-include"
            if not (is_in_the_code and rename(errors, started, self.settings)) and not found:
                break
        return done

    def _start(self, arguments: list[str]) -> subprocess.CompletedProcess[bytes]:
        # A cache must see the repaired command, so it stands behind the wrapper.
        launcher = [self.settings.launcher] if self.settings.launcher and "-c" in arguments else []
        command, env = [*launcher, self.program, *arguments], {**os.environ, "LC_ALL": "C"}
        return subprocess.run(command, env=env, capture_output=True, close_fds=False)


def _errors(done: subprocess.CompletedProcess[bytes]) -> str:
    return re.sub(r"\x1b\[[0-9;]*[mK]", "", os.fsdecode(done.stderr + done.stdout))


def _compile_doomed_file_first(ninja: str, arguments: list[str], settings: Settings) -> None:
    """Preprocess all that ninja is about to compile. If a file lacks a header, build that one first.

    The build then fails in seconds and not after all the other files. Only the real build decides: ninja may well
    generate that header.
    """
    if {"--version", "-t", "-n", "-h", "--help"} & set(arguments) or _PROBE.search(os.getcwd()):
        return
    place = [word for pair in itertools.pairwise(arguments) if pair[0] in ("-C", "-f") for word in pair]
    planned = os.fsdecode(subprocess.run([ninja, "-n", "-v", *arguments], capture_output=True).stdout)
    listed = os.fsdecode(subprocess.run([ninja, *place, "-t", "compdb"], capture_output=True).stdout)
    try:
        steps = [step for step in json.loads(listed) if step["file"].endswith(_SOURCES) and "output" in step]
    except ValueError:
        return
    starts = re.compile(rf"['\"]?{re.escape(settings.programs)}/[^&;|]*")
    steps = [step for step in steps if starts.fullmatch(step["command"]) and step["command"] in planned]

    def lacks_a_header(step: dict[str, str]) -> bool:
        env = {**os.environ, _ONLY_PREPROCESS: "1"}
        return subprocess.run(step["command"], shell=True, cwd=step["directory"], env=env).returncode == 1

    with ThreadPoolExecutor(settings.jobs) as pool:
        verdicts = zip(steps, pool.map(lacks_a_header, steps if steps[1:] else []), strict=False)
        doomed = next((step["output"] for step, is_doomed in verdicts if is_doomed), None)
        pool.shutdown(cancel_futures=True)
    if doomed and (status := subprocess.run([ninja, *place, "-v", doomed]).returncode):
        sys.exit(status)

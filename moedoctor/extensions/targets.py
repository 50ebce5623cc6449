"""The architectures of an extension, spelt as TORCH_CUDA_ARCH_LIST wants them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from moedoctor.findings import Finding, Fix
from moedoctor.probes.machine.driver import Driver
from moedoctor.probes.machine.python import Torch
from moedoctor.store import arch_capability, arch_name
from moedoctor.system import archs
from moedoctor.toolchain.failure import BuildFailed

NAME_ANOTHER = Fix("Name an older architecture with --arch: later GPUs run its PTX.")
_ASKED, _DEFAULT = "as asked", "the default, with no GPU or arch list to go by"


@dataclass(frozen=True)
class Targets:
    names: tuple[str, ...]
    """As in "8.0" and "9.0a", oldest first."""
    reason: str

    @property
    def are_asked(self) -> bool:
        return self.reason == _ASKED

    @property
    def is_default(self) -> bool:
        return self.reason == _DEFAULT

    @property
    def for_cmake(self) -> str:
        """As CUDAARCHS wants them, where a bare number means machine code and PTX."""
        names = (name.replace(".", "") for name in self.arch_list.split(";"))
        return ";".join(name.removesuffix("+PTX") if "+" in name else f"{name}-real" for name in names)

    @property
    def arch_list(self) -> str:
        """With PTX for the newest that has no suffix, so that later GPUs can run the code."""
        portable = [name for name in self.names if name[-1].isdigit()][-1:]
        return ";".join(f"{name}+PTX" if name in portable else name for name in self.names)

    @property
    def for_nvcc(self) -> tuple[str, ...]:
        return tuple(f"sm_{name.replace('.', '')}" for name in self.names)

    @property
    def sms(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(map(_number, self.names)))


def spell(word: str) -> tuple[str, ...]:
    """Unlike moecore's own build, this keeps the suffix of sm_90a. Raises ValueError."""
    bare = word.lower().removesuffix("+ptx")
    suffix = bare[-1] if bare[-2:-1].isdigit() and bare[-1] in "af" else ""
    return tuple("{}.{}".format(*arch_capability(arch)) + suffix for arch in archs.parse(word))


def choose_targets(requested: Sequence[str], driver: Driver, torch: Torch) -> Targets:
    """What was asked for, else TORCH_CUDA_ARCH_LIST as torch would, else the GPUs present, else the defaults."""
    listed = [word for word in archs.split_list(os.environ.get("TORCH_CUDA_ARCH_LIST", "")) if word.lower() != "native"]
    sources = (
        (requested, _ASKED),
        (listed, "TORCH_CUDA_ARCH_LIST"),
        ([arch_name(gpu.capability) for gpu in driver.gpus], "the GPUs present"),
        (archs.DEFAULT_ARCHS, _DEFAULT),
    )
    words, reason = next(source for source in sources if source[0])
    try:
        names = sorted({name for word in words for name in spell(word)}, key=lambda name: (_number(name), name))
    except ValueError as error:
        fix = Fix("Correct it, or name the architectures with --arch.")
        summary = "TORCH_CUDA_ARCH_LIST cannot be read"
        raise BuildFailed(Finding("arch.unsupported", "error", summary, (str(error),), (fix,))) from error
    known = torch.cpp_extension.arch_names if torch.cpp_extension else ()
    if unknown := [name for name in names if known and name not in known]:
        summary = f"torch {torch.version} cannot build for {', '.join(unknown)} ({reason})"
        evidence = (f"It knows {', '.join(known)}.",)
        raise BuildFailed(Finding("arch.unsupported", "error", summary, evidence, (NAME_ANOTHER,)))
    return Targets(tuple(names), reason)


def _number(name: str) -> int:
    return int(name.rstrip("af").replace(".", ""))

"""Which GPU architectures to build for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moedoctor.findings import Finding, Fix
from moedoctor.store import OLDEST_CAPABILITY, arch_capability, arch_name

DEFAULT_ARCHS = ("sm_80", "sm_90")

_SPELLING = re.compile(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)[af]?")
# The family names that torch accepts in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "kepler": (35,),
    "maxwell": (50, 52),
    "pascal": (60, 61),
    "volta": (70,),
    "turing": (75,),
    "ampere": (80, 86),
    "ampere+tegra": (87,),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 120),
    "blackwell+tegra": (110,),
}


@dataclass(frozen=True)
class ArchChoice:
    archs: tuple[str, ...]
    reason: str
    findings: tuple[Finding, ...] = ()


def split_list(text: str) -> list[str]:
    return re.findall(r"""[^\s;,"']+""", text)


def parse(word: str) -> tuple[str, ...]:
    """`sm_90`, `90`, `9.0a`, `9.0+PTX` and `Hopper` all give sm_90: the build decides on suffixes and PTX itself."""
    bare = word.lower().removesuffix("+ptx")
    if bare in _FAMILIES:
        return tuple(f"sm_{number}" for number in _FAMILIES[bare])
    match = _SPELLING.fullmatch(bare)
    if not match or int(match[1]) < 3:
        raise ValueError(f"{word!r} is not a GPU architecture; write it as sm_80, 8.0 or 80")
    return (f"sm_{match[1]}{match[2]}",)


def parse_all(lists: Iterable[str]) -> tuple[str, ...]:
    """Every architecture that these lists name, each once and in order. Raises ValueError."""
    return in_order(arch for each in lists for word in split_list(each) for arch in parse(word))


def in_order(archs: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(archs), key=arch_capability))


def choose(requested: Sequence[str], gpus: Sequence[tuple[int, int]], torch_arch_list: str) -> ArchChoice:
    """What was asked for, else the GPUs present, else TORCH_CUDA_ARCH_LIST, else the defaults."""
    if requested:
        refusals = tuple(
            Finding("arch.unsupported", "error", _why_too_old(arch), fixes=(_PORTABLE_PATH,))
            for arch in in_order(requested)
            if _is_too_old(arch)
        )
        return ArchChoice(in_order(requested), "as asked", refusals)

    findings: list[Finding] = []

    def usable(archs: Iterable[str], origin: str) -> tuple[str, ...]:
        archs = in_order(archs)
        for arch in filter(_is_too_old, archs):
            summary = f"Skipped {arch}, from {origin}"
            findings.append(Finding("arch.unsupported", "warning", summary, (_why_too_old(arch),), (_PORTABLE_PATH,)))
        return tuple(arch for arch in archs if not _is_too_old(arch))

    if archs := usable(map(arch_name, gpus), "the GPUs present"):
        return ArchChoice(archs, "the GPUs present", tuple(findings))
    listed: list[str] = []
    for word in split_list(torch_arch_list):
        try:
            listed += () if word.lower() == "native" else parse(word)
        except ValueError as error:
            summary = "Skipped an entry of TORCH_CUDA_ARCH_LIST"
            findings.append(Finding("arch.unsupported", "warning", summary, (str(error),)))
    if archs := usable(listed, "TORCH_CUDA_ARCH_LIST"):
        return ArchChoice(archs, "TORCH_CUDA_ARCH_LIST", tuple(findings))
    return ArchChoice(DEFAULT_ARCHS, "the default, with no GPU or arch list to go by", tuple(findings))


_PORTABLE_PATH = Fix("On that GPU moecore runs its portable torch path, which needs no build.")


def _is_too_old(arch: str) -> bool:
    return arch_capability(arch) < OLDEST_CAPABILITY


def _why_too_old(arch: str) -> str:
    return f"The kernels need {arch_name(OLDEST_CAPABILITY)} or later, so they cannot be built for {arch}"

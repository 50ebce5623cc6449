"""Pairs of nvcc and gcc that are inside the documented range and still fail."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

_specifier = functools.cache(SpecifierSet)


@dataclass(frozen=True)
class KnownBug:
    nvcc: str
    gcc: str
    symptom: str
    source: str
    cured_by: str
    signature: str | None = None
    """Its error, where the trial compile would meet it. The others need torch's own headers."""
    torch: str = ""
    pybind11_before: tuple[int, int] | None = None
    finding_id: str = "compiler.known-bug"

    def affects(self, nvcc: Version, gcc: Version, torch: Version | None, pybind11: tuple[int, int] | None) -> bool:
        if self.pybind11_before and not (pybind11 and pybind11 < self.pybind11_before):
            return False
        if self.torch and not (torch and torch.base_version in _specifier(self.torch)):
            return False
        return nvcc in _specifier(self.nvcc) and gcc in _specifier(self.gcc)


KNOWN_BUGS = (
    KnownBug(
        ">=11.5,<11.7",
        ">=11.2,<12",
        "std_function.h: parameter packs not expanded",
        "NVIDIA/nccl#650",
        "CUDA 11.7 or later",
        r"std_function\.h.*parameter packs not expanded",
    ),
    KnownBug(
        "==11.*",
        "==10.3.*",
        "chrono: internal compiler error",
        "GCC bug 100102",
        "gcc 10.4 or later",
        r"chrono.*internal compiler",
    ),
    KnownBug(
        ">=10.1,<11.2",
        "<6",
        "cloneable.h: invalid static_cast",
        "NVIDIA/apex#805",
        "gcc 7 or later",
        torch=">=1.5,<1.12",
        finding_id="compiler.too-old",
    ),
    KnownBug(
        ">=12.0,<12.3",
        "==12.*",
        "cast.h: expected template-name",
        "pybind/pybind11#4606",
        "CUDA 12.3 or later, or a torch that bundles pybind11 2.12",
        None,
        "",
        (2, 12),
    ),
    KnownBug(
        ">=12.4,<12.6",
        "==13.*",
        "boxing.h: expected primary-expression",
        "pytorch/pytorch#122169",
        "torch 2.4 or later",
        None,
        "<2.4",
    ),
)

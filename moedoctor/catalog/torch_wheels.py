"""The CUDA wheels of torch that PyTorch has published for Linux.

Sources: RELEASE.md and .ci/manywheel/build_cuda.sh in pytorch/pytorch, https://pytorch.org/get-started/previous-versions/
and the wheels' metadata on PyPI. From 2.15 on, only PyPI's own variant is listed.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from packaging.version import Version

# The last patch of each release: its first and last Python 3, and its CUDA variants, of which PyPI's comes first.
_RELEASES = {
    "1.8.1": (6, 9, "10.2 11.1"),
    "1.9.1": (6, 9, "10.2 11.1"),
    "1.10.2": (6, 9, "10.2 11.1 11.3"),
    "1.11.0": (7, 10, "10.2 11.3"),
    "1.12.1": (7, 10, "10.2 11.3 11.6"),
    "1.13.1": (7, 10, "11.7 11.6"),
    "2.0.1": (8, 11, "11.7 11.8"),
    "2.1.2": (8, 11, "12.1 11.8"),
    "2.2.2": (8, 12, "12.1 11.8"),
    "2.3.1": (8, 12, "12.1 11.8"),
    "2.4.1": (8, 12, "12.1 11.8 12.4"),
    "2.5.1": (9, 13, "12.4 11.8 12.1"),
    "2.6.0": (9, 13, "12.4 11.8 12.6"),
    "2.7.1": (9, 13, "12.6 11.8 12.8"),
    "2.8.0": (9, 13, "12.8 12.6 12.9"),
    "2.9.1": (10, 14, "12.8 12.6 13.0"),
    "2.10.0": (10, 14, "12.8 12.6 13.0"),
    "2.11.0": (10, 14, "13.0 12.6 12.8"),
    "2.12.1": (10, 14, "13.0 12.6 13.2"),
    "2.13.0": (10, 15, "13.0 12.6 13.2"),
    "2.14.1": (10, 15, "13.0 12.6 13.2"),
    "2.15.0": (11, 15, "13.2"),
    "2.16.0": (11, 15, "13.2"),
}
RELEASES = [Version(number).release[:2] for number in _RELEASES]


@dataclass(frozen=True)
class TorchWheel:
    version: Version
    cuda: Version
    pythons: range
    """The minor versions of Python 3 that it exists for."""
    archs: tuple[str, ...]
    on_pypi: bool

    @property
    def glibc(self) -> Version:
        is_recent = self.version >= Version("2.7") or self.cuda >= Version("12.6")
        return Version("2.28" if is_recent else "2.17")

    @property
    def standard(self) -> int:
        """The -std that it compiles extensions with."""
        return 20 if self.version >= Version("2.12") else 17 if self.version.major >= 2 else 14


@functools.cache
def torch_wheels(processor: str = "x86_64") -> tuple[TorchWheel, ...]:
    wheels = []
    for number, (first, last, variants) in _RELEASES.items():
        for index, cuda in enumerate(map(Version, variants.split())):
            version = Version(number)
            if sms := _gpus(version.release[:2], cuda.release, processor):
                # On Arm, PyPI's torch had no CUDA before 2.11.
                on_pypi = not index and (processor == "x86_64" or version >= Version("2.11"))
                archs = tuple(f"sm_{sm}" for sm in sms)
                wheels.append(TorchWheel(version, cuda, range(first, last + 1), archs, on_pypi))
    return tuple(wheels)


def published_wheel(version: Version, cuda: Version, processor: str = "x86_64") -> TorchWheel | None:
    wheels = torch_wheels(processor)
    return next((each for each in wheels if (each.version.release[:2], each.cuda) == (version.release[:2], cuda)), None)


def _gpus(torch: tuple[int, ...], cuda: tuple[int, ...], processor: str) -> tuple[int, ...]:
    """The GPUs that a variant has native code for. It is empty where there is no wheel for this processor."""
    blackwell = (100, 120) if cuda >= (12, 8) else ()
    if processor != "x86_64":
        exists = processor == "aarch64" and torch >= (2, 9)
        return (80, 90, *blackwell, *((110,) if cuda >= (13, 0) else ())) if exists else ()
    if blackwell:
        has_volta = cuda < (13, 0) and (2, 8) <= torch <= (2, 10)
        return (*((70,) if has_volta else ()), 75, 80, 86, 90, *blackwell)
    ampere_and_hopper = (80, 86, 90) if cuda >= (11, 8) else (80, 86) if cuda >= (11, 0) else ()
    return (*((37,) if cuda < (12, 0) else ()), 50, 60, 70, 75, *ampere_and_hopper)

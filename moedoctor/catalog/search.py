"""The one search for the smallest change after which the judge finds no conflict.

From small to large, a change is: another compiler, another toolkit, torch's build for another CUDA, another release of
torch, and last what only a person can provide, which is a newer driver, another Python or a newer system.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from moedoctor.catalog.compatibility import NEWEST_COMPILERS, toolkit_to_fetch
from moedoctor.catalog.judge import HostCompiler, Part, Setup, judge
from moedoctor.catalog.torch_wheels import RELEASES, TorchWheel, torch_wheels

GCC_MAJORS = range(7, 16)
"""Those that conda-forge and Linux distributions offer."""

_TOOLKITS = tuple(map(Version, NEWEST_COMPILERS))
# Each series is offered at its last release, which has the fewest bugs.
_GCCS = tuple(HostCompiler("gcc", Version(f"{major}.4")) for major in GCC_MAJORS)
_BY_PERSON: tuple[tuple[Part, ...], ...] = (
    *((), ("driver",), ("python",), ("glibc",)),
    *(("driver", "python"), ("driver", "glibc"), ("python", "glibc"), ("driver", "python", "glibc")),
)


@dataclass(frozen=True)
class Change:
    """The new parts. One that stays as it is, is None or empty."""

    after: Setup
    torch: TorchWheel | None = None
    toolkit: Version | None = None
    compiler: HostCompiler | None = None
    """One of those at hand."""
    gcc_majors: tuple[int, ...] = ()
    """Where no compiler at hand will do: the releases of gcc that would."""
    by_person: tuple[Part, ...] = ()
    """What a person has to provide first. `after` holds the least version of each."""


@dataclass(frozen=True)
class Options:
    replace: tuple[Part, ...] = ()
    """Parts that must change, because they are absent or broken in a way that the judge cannot see."""
    keep: tuple[Part, ...] = ()
    toolkits: tuple[Version, ...] = ()
    compilers: tuple[HostCompiler, ...] = ()
    """These two are at hand, best first, and are taken before anything is downloaded."""


@functools.lru_cache(maxsize=64)
def smallest_change(setup: Setup, options: Options | None = None) -> Change | None:
    """None if no published torch can work here, whatever else is changed."""
    options = options or Options()
    size = functools.partial(_size, setup, options)
    for by_person in _BY_PERSON:
        if any(getattr(setup, part) is None or part in options.keep for part in by_person):
            continue
        best = None
        if "torch" not in options.replace and set(by_person) <= {"driver"}:
            best = _with_toolchain(Change(_provided(setup, by_person), by_person=by_person), options)
        # A toolchain only adds to the size of a change, so the search can stop at the first torch that is too far.
        for start in () if best or "torch" in options.keep else sorted(_other_torches(setup, by_person), key=size):
            if best and size(best) < size(start):
                break
            best = min(filter(None, (best, _with_toolchain(start, options))), key=size, default=None)
        if best:
            return best
    return None


def _other_torches(setup: Setup, by_person: tuple[Part, ...]) -> Iterator[Change]:
    for wheel in torch_wheels(setup.processor):
        python, glibc = setup.python, setup.glibc
        if python and "python" in by_person:
            python = Version(f"3.{min(max(python.minor, wheel.pythons[0]), wheel.pythons[-1])}")
        if glibc and "glibc" in by_person:
            glibc = max(glibc, wheel.glibc)
        if (python and python.minor not in wheel.pythons) or (glibc and glibc < wheel.glibc):
            continue
        after = replace(setup, python=python, glibc=glibc, torch=wheel.version, torch_cuda=wheel.cuda)
        after = replace(after, torch_archs=wheel.archs, standard=wheel.standard, torch_refuses=(), pybind11=None)
        yield Change(_provided(after, by_person), wheel, by_person=by_person)


def _provided(setup: Setup, by_person: tuple[Part, ...]) -> Setup:
    """The setup with the oldest driver that runs its torch, if the driver is to be upgraded."""
    cuda = setup.torch_cuda or setup.toolkit
    if not ("driver" in by_person and setup.driver and cuda):
        return setup
    return replace(setup, driver=max(setup.driver, Version(f"{cuda.major}.{0 if cuda.major > 10 else cuda.minor}")))


def _with_toolchain(change: Change, options: Options) -> Change | None:
    """Complete a choice of torch with the first toolkit, and then the first compiler, that fit it."""
    setup = change.after
    if judge(replace(setup, toolkit=None, compiler=None, cxx=None)):
        return None
    for toolkit in _toolkits(setup, options):
        after = replace(setup, toolkit=toolkit, newest_compilers=(None, None)) if toolkit else setup
        if judge(replace(after, compiler=None, cxx=None)):
            continue
        if "compiler" not in options.replace and not judge(after):
            return replace(change, after=after, toolkit=toolkit)
        if "compiler" in options.keep:
            continue
        for compiler in options.compilers:
            if not judge(mended := replace(after, compiler=compiler, cxx=compiler)):
                return replace(change, after=mended, toolkit=toolkit, compiler=compiler)
        if fitting := [gcc for gcc in _GCCS if not judge(replace(after, compiler=gcc, cxx=gcc))]:
            after = replace(after, compiler=fitting[-1], cxx=fitting[-1])
            return replace(change, after=after, toolkit=toolkit, gcc_majors=tuple(gcc.version.major for gcc in fitting))
    return None


def _toolkits(setup: Setup, options: Options) -> Iterator[Version | None]:
    """The candidates, nearest to torch's CUDA first. None stands for the present one."""
    if "toolkit" not in options.replace:
        yield None
    if "toolkit" in options.keep:
        return
    wanted = setup.torch_cuda or setup.driver or setup.toolkit or Version("13.0")

    def distance(toolkit: Version) -> tuple[int, int]:
        majors = abs(toolkit.major - wanted.major)
        return majors, -toolkit.minor if majors else abs(toolkit.minor - wanted.minor)

    yield from sorted(options.toolkits, key=distance) if setup.torch_cuda else options.toolkits
    yield from filter(None, [toolkit_to_fetch(wanted, setup.gpus, setup.glibc)])
    yield from sorted((each for each in _TOOLKITS if not setup.torch_cuda or each.major == wanted.major), key=distance)


def _size(setup: Setup, options: Options, change: Change) -> tuple[Any, ...]:
    """Orders the changes that replace torch, among those that ask the same parts of a person."""
    if not (wheel := change.torch):
        return ()
    after = change.after
    # Other packages are built for the installed release. With none installed, the newest is the one to be near.
    present = sum(each < setup.torch.release[:2] for each in RELEASES) if setup.torch else len(RELEASES)
    is_ahead = bool(after.driver and wheel.cuda > after.driver)
    return (
        after.driver if "driver" in change.by_person else None,
        abs(after.python.minor - setup.python.minor) if after.python and setup.python else 0,
        bool(change.toolkit and change.toolkit not in options.toolkits and change.toolkit.major < 12),
        abs(RELEASES.index(wheel.version.release[:2]) - present),
        bool(change.toolkit),
        bool(change.compiler or change.gcc_majors),
        -RELEASES.index(wheel.version.release[:2]),
        is_ahead,  # Such a torch runs, but the driver cannot load the PTX that it compiles at run time.
        not wheel.on_pypi,
        wheel.cuda.release if is_ahead else tuple(-number for number in wheel.cuda.release),
    )

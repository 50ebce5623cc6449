"""Which function advises on which finding of a log, and what the log's values say about its machine."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

from packaging.version import Version

from moedoctor.actions import Action
from moedoctor.catalog.explanations import EXPLANATIONS
from moedoctor.catalog.features import FEATURES, Feature
from moedoctor.catalog.judge import HostCompiler, Setup
from moedoctor.catalog.torch_wheels import published_wheel
from moedoctor.findings import Fix

Values = Mapping[str, str]
"""The log's circumstances and versions, overlaid with the named groups of the wording that matched."""
Adviser = Callable[[Values], Iterable[Fix]]

_ADVISERS: dict[tuple[str, str | None], Adviser] = {}


def advice(finding_id: str, values: Values) -> tuple[Fix, ...]:
    """Return the fixes of the adviser for the log's system, or else of the general one, if there is any."""
    systems = (*(system for system in ("rocm", "windows") if system in values), None)
    advisers = (_ADVISERS.get((finding_id, system)) for system in systems)
    return next((tuple(adviser(values)) for adviser in advisers if adviser), ())


def advises(*finding_ids: str, on: str | None = None) -> Callable[[Adviser], Adviser]:
    """`on` limits the adviser to logs from "windows" or from "rocm"."""

    def register(adviser: Adviser) -> Adviser:
        _ADVISERS.update({(finding_id, on): adviser for finding_id in finding_ids})
        return adviser

    return register


def general_remedy(finding_id: str, *actions: Action) -> Fix:
    return Fix(EXPLANATIONS[finding_id].remedy, *actions)


def setup_from_log(values: Values) -> Setup:
    """The machine that wrote the log, for the judge."""
    python, torch, torch_cuda, toolkit = (
        Version(values[key]) if key in values else None for key in ("python", "torch", "torch_cuda", "cuda")
    )
    gcc = HostCompiler("gcc", Version(values["gcc"])) if "gcc" in values else None
    wheel = published_wheel(torch, torch_cuda) if torch and torch_cuda else None
    # CUDA writes 12.4 as 12040.
    driver = Version("{}.{}".format(*divmod(int(values["driver"]) // 10, 100))) if "driver" in values else None
    gpus = (int(values["gpu"]),) if values.get("gpu", "").isdecimal() else ()
    archs, standard = (wheel.archs, wheel.standard) if wheel else ((), None)
    return Setup(python, torch, torch_cuda, archs, toolkit, gcc, gcc, driver, gpus, standard=standard)


def feature_named(name: str) -> Feature | None:
    return next((feature for feature in FEATURES if re.fullmatch(feature.pattern, name)), None)


def cuda_pin(values: Values) -> tuple[str, ...]:
    """The package that holds conda to the log's toolkit."""
    return (f"cuda-version={values['cuda']}",) if "cuda" in values else ()

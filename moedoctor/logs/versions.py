"""Causes that no line states, but that the log's versions show."""

from __future__ import annotations

from collections.abc import Mapping

from packaging.version import Version

from moedoctor.catalog.compatibility import (
    GCC_FOR_STANDARD,
    GCC_FOR_STANDARD_MACRO,
)
from moedoctor.catalog.judge import judge
from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.failures import IN_LIBRARY
from moedoctor.remedies.from_log import setup_from_log

_TOO_NEW = {
    "toolkit.too-old": Signature("toolkit.too-new", says="CUDA {found} is newer than the project accepts"),
    "torch.too-old": Signature("torch.api-removed", says="torch {found} is newer than the project accepts"),
}


def refine(signature: Signature, values: Mapping[str, str]) -> Signature:
    """What lies behind the first cause, given the log's versions and the wording's groups."""
    if signature is IN_LIBRARY:
        return _conflict(values) or signature
    if "stub" in values and ("rocm" in values or Version(values.get("cuda", "13")).major < 13):
        return Signature("link.symbol-undefined", says="Nothing that is linked defines {stub}")
    if signature.id in _TOO_NEW and "found" in values and Version(values["found"]) >= Version(values["needed"]):
        return _TOO_NEW[signature.id]
    if signature.id == "compiler.cxx-standard" and (standard := values.get("standard")):
        gcc = int(values.get("gcc", 0))
        if standard == "11" and gcc < 6:
            return Signature("compiler.too-old", says="The code needs C++11, which gcc has by default from 6 on")
        if standard <= values.get("cxx_standard", "") and 0 < gcc < GCC_FOR_STANDARD_MACRO.get(standard, 0):
            return Signature("compiler.too-old", says="C++{cxx_standard} was asked for, but gcc {gcc} lacks it")
    return signature


def _conflict(versions: Mapping[str, str]) -> Signature | None:
    """A pair that is known not to work, and so accounts for an error inside a library's own headers."""
    gcc, standard = int(versions.get("gcc", 0)), int(versions.get("cxx_standard", 17))
    setup = setup_from_log(versions)
    ids = {conflict.id for conflict in judge(setup) if not conflict.bug}
    if "compiler.too-new" in ids:
        return Signature("compiler.too-new", says="A library's header fails, and gcc {gcc} is too new for CUDA {cuda}")
    if "compiler.too-old" in ids:
        user = "torch {torch}" if setup.torch else "CUDA {cuda}"
        return Signature("compiler.too-old", says="A library's header fails, and gcc {gcc} is too old for " + user)
    if 0 < gcc < GCC_FOR_STANDARD.get(versions.get("cxx_standard", "14"), 0):
        return Signature("compiler.too-old", says="A library's header fails, and gcc {gcc} lacks the C++ that it needs")
    if setup.torch and setup.torch >= Version("2.1") and standard < 17:
        says = "A library's header fails, and torch {torch} needs a later standard than C++{cxx_standard}"
        return Signature("compiler.cxx-standard", says=says)
    if "toolkit.torch-mismatch" in ids:
        says = "A library's header fails; the toolkit is CUDA {cuda}, but torch was built with CUDA {torch_cuda}"
        return Signature("toolkit.torch-mismatch", says=says)
    return None

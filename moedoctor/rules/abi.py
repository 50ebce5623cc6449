"""The two layouts of libstdc++'s std::string."""

from __future__ import annotations

import re
from collections.abc import Iterator

from moedoctor.catalog.variables import FLAG_VARIABLES
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix
from moedoctor.remedies.shell import set_flags

# It may stand inside -Xcompiler or a comma-separated list. With no value, -D defines 1.
_DEFINITION = re.compile(r"((?:-D\s*|--define-macro[= ]\s*|,)_GLIBCXX_USE_CXX11_ABI)(?:=([0-9]+))?(?![\w=])")


def string_abi_flags(facts: Facts) -> Iterator[Finding]:
    if facts.torch_cxx11_abi is None:
        return
    wanted = int(facts.torch_cxx11_abi)
    wrong = {
        name: flags
        for name in FLAG_VARIABLES
        if (flags := facts.variables.get(name)) and _abi_set_by(flags) not in (None, wanted)
    }
    if wrong:
        corrected = (set_flags(facts, name, _DEFINITION.sub(rf"\1={wanted}", flags)) for name, flags in wrong.items())
        yield Finding(
            "abi.cxx11-mismatch",
            "error",
            f"_GLIBCXX_USE_CXX11_ABI is {1 - wanted} in {' and '.join(wrong)}, but torch was built with {wanted}",
            (
                *(f"{name}={flags}" for name, flags in wrong.items()),
                "An extension built with this flag fails at import, with an undefined symbol.",
            ),
            (Fix("Use torch's value, then rebuild from a clean build folder.", *corrected),),
        )


def _abi_set_by(flags: str) -> int | None:
    values = [int(int(value or 1) != 0) for _, value in _DEFINITION.findall(flags)]
    return values[-1] if values else None

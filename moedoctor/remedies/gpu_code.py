"""Setting TORCH_CUDA_ARCH_LIST, which names the GPUs that an extension is built for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from moedoctor.actions import SetVariable
from moedoctor.findings import Fix
from moedoctor.remedies.from_log import Values, advises
from moedoctor.system import archs

if TYPE_CHECKING:
    from moedoctor.facts import Facts

VARIABLE = "TORCH_CUDA_ARCH_LIST"


def arch_list(*entries: str) -> SetVariable:
    return SetVariable(VARIABLE, ";".join(dict.fromkeys(entries)))


def dotted(sm: int) -> str:
    return f"{sm // 10}.{sm % 10}"


def intended_entries(facts: Facts) -> list[str]:
    """The user's list in torch's spelling, with each entry's "a" or "f" and its "+PTX" kept."""
    entries: list[str] = []
    for word in archs.split_list(facts.variables.get(VARIABLE, "")):
        bare = word.lower().removesuffix("+ptx")
        suffix = (bare[-1] if bare[-2:-1].isdigit() and bare[-1] in "af" else "") + "+PTX" * (bare != word.lower())
        with contextlib.suppress(ValueError):
            entries += [dotted(int(arch.removeprefix("sm_"))) + suffix for arch in archs.parse(word)]
    return entries


def name_gpus(facts: Facts, entries: list[str]) -> Fix:
    """List those of `entries` that both torch and nvcc accept, or else something that runs on the GPUs."""
    extension, known = facts.torch.cpp_extension if facts.torch else None, facts.extension_tools.nvcc_archs

    def is_usable(entry: str) -> bool:
        bare = entry.removesuffix("+PTX")
        suits_torch = not (extension and extension.arch_names) or bare in extension.arch_names
        return suits_torch and (not known or f"sm_{bare.replace('.', '')}" in known)

    # Where a suffix is refused, the plain architecture is the nearest thing.
    nearest = (entry if is_usable(entry) else entry.replace("a", "").replace("f", "") for entry in entries)
    usable = list(filter(is_usable, nearest))
    if not usable and facts.target_sms:
        # A GPU that is newer than the toolkit runs the PTX of the newest one that the toolkit knows.
        older = [dotted(sm) for sm in range(min(facts.target_sms), 29, -1) if is_usable(dotted(sm))]
        usable = [f"{entry}+PTX" for entry in older[:1]]
    usable = usable or list(filter(is_usable, ("8.0", "9.0"))) or ["7.5"]
    return Fix("Name the GPUs that will run the code.", arch_list(*usable))


@advises("build.no-arch")
def _any_gpu(values: Values) -> Iterator[Fix]:
    yield Fix("Name the GPUs that will run the code; 8.0 is an A100.", arch_list("8.0+PTX"))

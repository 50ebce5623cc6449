"""For each subject, the actions that cure its findings, from whatever is known.

Functions that take `Facts` serve `check`. Those marked `@advises` serve `explain`, and know only what a log says. Where
the cure is another torch, toolkit, compiler or driver, both go through `versions.py`, and so give the same advice.
`explain` must start at once and on every system, so the probes are imported here for their types only.
"""

from moedoctor.findings import Fix
from moedoctor.remedies import building, gpu_code, libraries, packages, releases, versions  # noqa: F401  For @advises.
from moedoctor.remedies.from_log import Values, advice, general_remedy, setup_from_log
from moedoctor.remedies.other_systems import for_windows

__all__ = ["fixes_for"]


def fixes_for(finding_id: str, values: Values) -> tuple[Fix, ...]:
    """The most exact fixes that a log allows. Where it says too little, that is the catalog's general remedy."""
    exact = advice(finding_id, values)
    if "windows" in values or finding_id == "fs.path-too-long":
        exact = tuple(for_windows(exact, values))
    fixes = exact or (general_remedy(finding_id),)
    if finding_id.startswith(("driver.", "fs.", "log.")):
        return fixes
    stand_in = next((name for name in ("tutel", "fmoe") if name in values), "")
    return *fixes, *packages.run_on_moecore(stand_in, setup_from_log(values).torch)

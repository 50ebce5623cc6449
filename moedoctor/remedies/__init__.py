"""For each subject, the actions that cure its findings, from whatever is known.

Functions that take `Facts` serve `check`. Those marked `@advises` serve `explain`, and know only what a log says. Where
the cure is another torch, toolkit, compiler or driver, both go through `versions.py`, and so give the same advice.
`explain` must start at once and on every system, so the probes are imported here for their types only.
"""

from moedoctor.remedies import building, gpu_code, libraries, packages, versions  # noqa: F401  They register advisers.
from moedoctor.remedies.from_log import fixes_for

__all__ = ["fixes_for"]

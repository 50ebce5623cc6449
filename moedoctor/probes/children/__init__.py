"""Scripts that run in a child interpreter, where a crash or a hang cannot take the doctor with it.

Each defines `main(*arguments)`, which returns something that JSON can hold. Those that examine another Python use
only its standard library, and syntax that Python 3.7 accepts.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moedoctor.system.process import TOOL_TIMEOUT, Outcome, run

_MARKER = "moedoctor-answer:"

# The working directory leaves sys.path first: a json.py lying there must not break the probe.
_BOOTSTRAP = f"""import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json, os, runpy
answer = runpy.run_path(sys.argv[1])["main"](*sys.argv[2:])
os.write(1, ("\\n{_MARKER}" + json.dumps(answer) + "\\n").encode())
os._exit(0)
"""


def ask(
    python: str | Path,
    script: str,
    *arguments: str,
    timeout: float = TOOL_TIMEOUT,
    env: Mapping[str, str] | None = None,
) -> tuple[Any | None, Outcome]:
    """Run `script`.py of this package in `python`. The answer is None if the child gave none."""
    path = Path(__file__).with_name(f"{script}.py")
    outcome = run([python, "-c", _BOOTSTRAP, path, *arguments], timeout=timeout, env=env)
    # Imported code may print anything, so the answer is marked.
    _, marker, answer = outcome.stdout.rpartition(_MARKER)
    try:
        return (json.loads(answer.partition("\n")[0]) if marker and outcome.ok else None), outcome
    except ValueError:
        return None, outcome

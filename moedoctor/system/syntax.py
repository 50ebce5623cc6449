"""Parse Python from any thread."""

from __future__ import annotations

import ast
import threading
from typing import Any

# In some releases of Python 3.11, two threads in ast.parse share one count of its depth, and raise SystemError.
_one_at_a_time = threading.Lock()


def parse_python(source: str | bytes, mode: str = "exec") -> Any:
    with _one_at_a_time:
        return ast.parse(source, mode=mode)

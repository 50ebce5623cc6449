"""Run `pip download`, and stop it before it runs any of the code that it has unpacked.

pip has no option for that. The first argument is where to move the unpacked folder; the rest are pip's.
"""

from __future__ import annotations

import os
import runpy
import shutil
import subprocess
import sys
from typing import Any


def main(destination: str) -> None:
    start = subprocess.Popen.__init__

    def stop_in_a_project(*arguments: Any, **keywords: Any) -> None:
        folder = keywords.get("cwd")
        if folder and any(os.path.exists(os.path.join(folder, name)) for name in ("setup.py", "pyproject.toml")):
            shutil.move(folder, destination)
            os._exit(0)
        start(*arguments, **keywords)

    subprocess.Popen.__init__ = stop_in_a_project  # type: ignore[method-assign]
    runpy.run_module("pip", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    main(sys.argv.pop(1))

"""Run a program that was written for Tutel or FastMoE on moecore, unchanged.

usage: python -m moecore.compat SCRIPT [ARG ...]
       python -m moecore.compat -m MODULE [ARG ...]
       torchrun [OPTION ...] -m moecore.compat SCRIPT [ARG ...]
"""

from __future__ import annotations

import os
import runpy
import sys

from moecore.compat.names import IMPORTABLE, install


def main(arguments: list[str]) -> int:
    # torch.distributed.launch puts this in front, and it is meant for the script.
    launchers = arguments[:1] if arguments and arguments[0].startswith(("--local-rank=", "--local_rank=")) else []
    arguments = arguments[len(launchers) :]
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    is_module = arguments[:1] == ["-m"]
    target, *rest = arguments[is_module:] or [""]
    if not target or not (is_module or os.path.exists(target)):
        print(f"Error: there is no file {target!r}" if target else __doc__, file=sys.stderr)
        return 2

    if not is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(target))  # As `python SCRIPT` has it.
    install()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (IMPORTABLE, os.getenv("PYTHONPATH"))))
    sys.argv = [target, *launchers, *rest]
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

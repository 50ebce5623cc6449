"""The entry point of the `moedoctor` command, and of `python -m moedoctor`."""

import gc
import os
import sys


def main() -> None:
    """Prepare the process before anything slow is imported, and run the command line."""
    gc.set_threshold(100_000)  # Nearly all that a command allocates lives until it ends.
    try:
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            if getattr(sys, name) is None:  # It is closed, and the next file to be opened would take its place.
                os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
                setattr(sys, name, os.fdopen(number, "w" if number else "r"))
        from moedoctor import cli

        cli.main(prog_name="moedoctor")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    # `python -m` puts the working directory first, where a project may have a module named like one of ours.
    here = os.path.realpath(".") if os.path.exists("./.") else None
    if sys.path[0] == here != os.path.dirname(os.path.dirname(os.path.realpath(__file__))):
        del sys.path[0]
    main()

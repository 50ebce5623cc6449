"""The `moedoctor` command. Subcommand NAME is the attribute `command` of the module `moedoctor.cli.NAME`.

Exit status: 0 for no error finding, 1 for at least one, 2 for a wrong call or a tool that could not run.
"""

from __future__ import annotations

import importlib
import signal
import sys
import traceback
from types import FrameType
from typing import Any

import click

from moedoctor import __version__

# The summaries stand here so that `--help` need not import any command.
COMMANDS = {
    "check": "Diagnose this machine's Python, torch, CUDA and compilers.",
    "fix": "Cure what check finds, and prove that it works.",
    "build": "Build moecore's CUDA kernels.",
    "selftest": "Compare each of moecore's back ends with a reference.",
    "explain": "Name the root cause in a build or import log.",
    "rules": "List the findings, or explain one.",
    "install": "Build and install another project's PyTorch extension.",
    "wheel": "Build such an extension into a wheel that other machines can install.",
    "run": "Run a command that compiles extensions, with a toolchain that works.",
    "env": "Print that toolchain as shell exports.",
    "store": "List what moedoctor keeps, or remove what nothing needs.",
}


class CannotRun(click.ClickException):
    """The command could not do its job at all, which is not a verdict on the machine."""

    exit_code = 2

    def format_message(self) -> str:
        from moedoctor.cli.output import printable

        return printable(self.message)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        # nohup starts a command with SIGHUP ignored, which must stay so.
        stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
        heard = [number for number in stops if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, _exit_on_signal) for number in heard}
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except OSError as error:
            raise CannotRun(str(error)) from error
        except Exception as error:
            # Python's own status for a traceback is 1, which would read as "the machine has an error".
            traceback.print_exc()
            raise CannotRun("moedoctor itself failed. Please report the traceback above.") from error
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    """Unwind rather than die, so that child processes are stopped and half-written files removed."""
    sys.exit(128 + number)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="moedoctor")
def main() -> None:
    """Find the true cause of a broken CUDA extension, and build moecore's kernels."""
    from moedoctor.system.journal import recover

    for sentence in recover():
        from moedoctor.cli.output import say

        say(sentence, stderr=True)

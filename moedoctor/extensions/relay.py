"""Run a command as if nothing stood between it and the user, while keeping its output to explain a failure."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import subprocess
import termios
import threading
import tty
from collections.abc import Mapping, Sequence

_PASSED_ON = {getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM")}
_KEPT_BYTES = 4 << 20
_PR_SET_PDEATHSIG = 1
_SENT_BY_KERNEL = 0x80
# More than a pipe holds, so that all is passed on but the endless output of a process that was left running.
_READS_AFTER_EXIT = 64


def relay(command: Sequence[str], env: Mapping[str, str]) -> tuple[int, str]:
    """The exit status, negative for a signal, and the output's start and end. Raises OSError if it cannot start."""
    prctl = ctypes.CDLL(None).prctl
    kept, exited = bytearray(), threading.Event()
    # Where both streams go to one place, one channel keeps their order.
    channels = {number: _channel(number) for number in ((1,) if os.path.sameopenfile(1, 2) else (1, 2))}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        stdout, stderr = channels[1][1], channels.get(2, channels[1])[1]
        # Descriptors that the user's shell opened for the command stay open.
        child = subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr, preexec_fn=prepare, close_fds=False)
        pumps = []
        for number, (source, childs_end) in channels.items():
            os.close(childs_end)
            pumps.append(threading.Thread(target=_pump, args=(source, number, kept, exited)))
            pumps[-1].start()
        while child.poll() is None:
            received = signal.sigtimedwait(_PASSED_ON, 0.05)
            # The terminal sends Ctrl-C and Ctrl-\ to the command as well, which must not get them twice.
            if received and (received.si_code != _SENT_BY_KERNEL or received.si_signo == signal.SIGHUP):
                child.send_signal(received.si_signo)
        exited.set()
        for pump in pumps:
            pump.join()
        while signal.sigtimedwait(_PASSED_ON, 0):
            pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child.returncode, kept.decode(errors="replace")


def _channel(number: int) -> tuple[int, int]:
    """A terminal where the user has one, so that colours, progress bars and line buffering stay."""
    if not os.isatty(number):
        return os.pipe()
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(number, termios.TIOCGWINSZ, bytes(8)))
    return ours, theirs


def _pump(source: int, target: int, kept: bytearray, exited: threading.Event) -> None:
    reads_left = _READS_AFTER_EXIT
    # A closed terminal reads as an error. A closed target closes the source, so the command sees its broken pipe.
    with contextlib.suppress(OSError), open(source, "rb", 0) as reader, open(target, "wb", closefd=False) as writer:
        while reads_left:
            is_over = exited.is_set()
            if not select.select([reader], [], [], 0.05)[0]:
                if is_over:
                    return
                continue
            if not (chunk := reader.read(1 << 16)):
                return
            kept.extend(chunk)
            if len(kept) > 3 * _KEPT_BYTES:
                del kept[_KEPT_BYTES:-_KEPT_BYTES]
            writer.write(chunk)
            writer.flush()
            reads_left -= is_over

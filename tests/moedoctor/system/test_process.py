import time
from pathlib import Path

import pytest

from moedoctor.system.process import run, threads


def is_gone(pid):
    for _ in range(500):
        try:
            if Path(f"/proc/{int(pid)}/stat").read_text().split()[2] == "Z":
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.01)
    return False


def test_status_and_both_streams_come_back():
    outcome = run(["sh", "-c", r"printf 'out\377'; echo err >&2; exit 3"])
    assert (outcome.status, outcome.stdout, outcome.stderr) == (3, "out\ufffd", "err\n")
    assert outcome.ending() == "exited with status 3: err"


def test_a_program_that_cannot_start_or_crashes_is_an_outcome(tmp_path):
    assert run([tmp_path / "absent"]).failure == "could not start (No such file or directory)"
    assert run(["sh", "-c", "kill -TERM $$"]).failure == "was killed by SIGTERM"


@pytest.mark.parametrize("script", ["sleep 60 & echo $!; wait", "sleep 60 >&- 2>&- & echo $!; exec >&- 2>&-; wait"])
def test_the_time_limit_stops_grandchildren_too(script):
    outcome = run(["sh", "-c", script], timeout=0.5)
    assert outcome.timed_out and outcome.status is None
    assert is_gone(outcome.stdout)


def test_a_grandchild_that_holds_the_pipe_does_not_hold_up_the_answer():
    outcome = run(["sh", "-c", "sleep 60 & echo $!"], timeout=30)
    assert outcome.ok and is_gone(outcome.stdout)


def test_a_flood_keeps_its_start_and_its_end():
    outcome = run(["sh", "-c", "echo first; head -c 20000000 /dev/zero; echo last"])
    assert outcome.stdout.startswith("first\n") and outcome.stdout.endswith("last\n")
    assert len(outcome.stdout) == 2 << 20


def test_an_interrupt_stops_the_children_of_other_threads():
    with pytest.raises(KeyboardInterrupt), threads() as pool:
        sleeper = pool.submit(run, ["sleep", "20"], timeout=60)
        while not sleeper.running():
            time.sleep(0.01)
        raise KeyboardInterrupt
    assert sleeper.result().status is None
    assert run(["true"]).ok

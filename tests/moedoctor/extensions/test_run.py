import os
import signal
import subprocess

import pytest
import torch


def test_a_build_at_first_use_finds_the_wheels_headers(user):
    project = user.project("first_use")
    done = user.doctor("run", "--", "sh", "-c", 'cd "$0" && python use.py', project)
    assert done.returncode == 0, done.stderr
    answer, path = done.stdout.split()
    assert int(answer) >= 12
    assert path.startswith(f"{user.store}/extensions/jit/torch{torch.__version__}")


def test_streams_and_status_pass_through_and_a_failure_is_explained(user):
    script = "cat; echo '#include <cudnn_absent.h>' | $CXX -x c++ -c - -o /dev/null || exit 7"
    done = user.doctor("run", "--", "sh", "-c", script, input="[bold]in\n")
    assert (done.returncode, done.stdout) == (7, "[bold]in\n")
    assert done.stderr.index("fatal error: cudnn_absent.h") < done.stderr.index("error [")


def test_a_command_that_is_absent_gives_the_shells_status(user):
    assert user.doctor("run", "--", "no-such-command").returncode == 127


@pytest.mark.parametrize(("trap", "status"), [("trap 'exit 9' TERM;", 9), ("", 128 + signal.SIGTERM)])
def test_signals_reach_the_command(user, trap, status):
    command = user.command("run", "--", "sh", "-c", f"{trap} echo ready; while :; do sleep 0.1; done")
    with subprocess.Popen(command, env=user.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as doctor:
        assert doctor.stdout.readline() == b"ready\n"
        doctor.terminate()
        assert doctor.wait(20) == status


def test_the_command_keeps_the_terminal(user):
    ours, theirs = os.openpty()
    done = subprocess.run(user.command("run", "--", "test", "-t", "1"), env=user.env, stdout=theirs)
    os.close(ours), os.close(theirs)
    assert done.returncode == 0


def test_it_plans_for_the_python_that_it_runs(user):
    (user.site / "torch").mkdir()
    (user.site / "torch/__init__.py").touch()
    (user.site / "torch/version.py").write_text("__version__ = '1.5.0'\ncuda = '9.2'\n")
    command = [*user.command("run")[:4], "--", "python", "-c", "pass"]
    env = {**user.env, "PATH": f"{user.python.parent}:{os.environ['PATH']}"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "CUDA 9.2" in " ".join(done.stderr.split())
    assert "Add --fetch-toolkit" not in done.stderr, "it cannot fetch that"

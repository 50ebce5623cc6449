"""`moedoctor check` as a process, on this machine's real torch. The faults are in tests/moedoctor/check."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

CHECK = [sys.executable, "-m", "moedoctor", "check"]


@pytest.fixture(scope="module")
def env(tmp_path_factory, toolkit):
    home = tmp_path_factory.mktemp("home")
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES") if name in os.environ}
    return {
        **kept,
        "PATH": f"{toolkit.nvcc.parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[3]),
        "HOME": str(home),
        "MOECORE_HOME": str(home / "store"),
    }


@pytest.fixture
def check(env, tmp_path):
    def check(**variables):
        done = subprocess.run([*CHECK, "--json"], env=env | variables, cwd=tmp_path, capture_output=True, text=True)
        report = json.loads(done.stdout)
        assert done.returncode == bool(errors(report)), done.stderr
        return report

    return check


def errors(report):
    return {finding["id"]: finding for finding in report["findings"] if finding["severity"] == "error"}


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_the_report_gives_the_facts_and_no_secret(check, toolkit):
    report = check(HF_TOKEN="a-secret")
    assert report["facts"]["extension_tools"]["home"]["toolkit"]["version"] == str(toolkit.version)
    assert report["works"]["moecore_on_cpu"]["ok"] and report["works"]["build_kernels"]["ok"]
    assert "a-secret" not in json.dumps(report)
    torch_cuda = report["facts"]["python"]["torch"]["cuda"]
    is_other_cuda = torch_cuda and not torch_cuda.startswith(f"{toolkit.version.major}.")
    assert list(errors(report)) == (["toolkit.torch-mismatch"] if is_other_cuda else [])


def test_the_text_is_plain_and_shows_paths_as_they_are(env, tmp_path):
    variables = {**env, "CUDA_HOME": "/[bold]no\x1b[2J"}
    done = subprocess.run([*CHECK, "--quick"], env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert r"error [toolkit.bad-home] CUDA_HOME is /[bold]no\x1b[2J," in done.stdout
    assert "?    building its kernels" in done.stdout and "\x1b" not in done.stdout


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_asks_for_none(no_color, env, tmp_path):
    variables = {**env, "TERM": "xterm", "FORCE_COLOR": "1", "NO_COLOR": no_color}
    text = subprocess.run([*CHECK, "--quick"], env=variables, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "What works" in text and ("\x1b" in text) == (not no_color)


def test_a_store_that_cannot_be_written_stops_only_the_build(check):
    works = check(MOECORE_HOME=f"{os.devnull}/store")["works"]
    assert works["moecore_on_cpu"]["ok"] and "cannot be written" in works["build_kernels"]["reason"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_it_with_its_children(number, env, tmp_path):
    pid_file = tmp_path / "pid"
    script(tmp_path / "torch.py", "import os, time\nos.symlink(str(os.getpid()), 'pid')\ntime.sleep(100)")
    # A shell starts its background jobs with SIGINT ignored.
    hear = functools.partial(signal.signal, number, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(CHECK, env=env, cwd=tmp_path, preexec_fn=hear, **pipes) as child:
        while not pid_file.is_symlink() and child.poll() is None:
            time.sleep(0.02)
        child.send_signal(number)
        stdout, stderr = child.communicate(timeout=30)
    assert (child.returncode, stdout) == (128 + number, b"") and b"Traceback" not in stderr
    assert not Path("/proc", os.readlink(pid_file)).exists()


@pytest.mark.gpu
def test_on_a_gpu_the_driver_is_sound_and_the_kernels_can_run():
    done = subprocess.run([*CHECK, "--json"], cwd=Path(__file__).parents[3], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert not [finding_id for finding_id in errors(report) if finding_id.startswith(("driver.", "probe."))]
    assert not [finding_id for finding_id in errors(report) if finding_id.startswith(("arch.", "loader.", "nccl."))]
    assert report["facts"]["python"]["torch"]["archs"] == report["facts"]["torch_import"]["archs"]
    assert report["works"]["run_kernels"]["ok"], report["works"]

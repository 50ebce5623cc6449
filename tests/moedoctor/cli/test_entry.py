import os
import subprocess
import sys

DOCTOR = [sys.executable, "-m", "moedoctor"]


def test_a_closed_stdin_gives_no_traceback():
    done = subprocess.run(["sh", "-c", 'exec "$@" <&-', "sh", *DOCTOR, "explain", "-"], capture_output=True, text=True)
    assert done.returncode in (0, 2) and "Traceback" not in done.stderr


def test_ctrl_c_during_the_first_imports_gives_no_traceback(tmp_path):
    (tmp_path / "click.py").write_text("raise KeyboardInterrupt")
    done = subprocess.run([*DOCTOR, "check"], env={**os.environ, "PYTHONPATH": str(tmp_path)}, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")

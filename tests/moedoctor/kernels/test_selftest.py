import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from moedoctor.cli import main
from moedoctor.kernels import selftest


def invoke(*arguments):
    return CliRunner().invoke(main, ["selftest", *arguments])


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No build and no GPU."""
    monkeypatch.setenv("MOECORE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("MOECORE_LIBRARY", raising=False)


@pytest.fixture
def break_moecore(bare_machine, monkeypatch, tmp_path):
    """Put a copy of moecore first on the import path, with one piece of its portable path replaced."""

    def edit(old, new):
        source = (
            shutil.copytree(Path(__file__).parents[3] / "moecore", tmp_path / "moecore")
            / "backends/portable/__init__.py"
        )
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, new))
        (tmp_path / "csrc").symlink_to(Path(__file__).parents[3] / "csrc")
        monkeypatch.syspath_prepend(tmp_path)

    return edit


def test_passes_on_the_cpu_and_says_what_it_skipped(bare_machine):
    result = invoke("--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert Path(report["imported"]["moecore"]).is_file() and Path(report["imported"]["torch"]).is_file()
    assert {check["status"] for check in report["checks"] if "the CPU" in check["name"]} == {"passed"}
    others = [check for check in report["checks"] if "the CPU" not in check["name"]]
    assert others and all(check["status"] == "skipped" and check["reason"] for check in others)
    assert {finding["severity"] for finding in report["findings"]} == {"warning"}


def test_require_gpu_turns_absences_into_errors(bare_machine):
    result = invoke("--require-gpu")
    assert result.exit_code == 1
    assert "error [extension.not-built]" in result.stdout and "moedoctor build" in result.stdout


def test_a_library_that_cannot_be_loaded_is_an_error(bare_machine, monkeypatch, tmp_path):
    library = tmp_path / "libmoecore.so"
    library.write_bytes(b"\x7fELF" + bytes(20))
    monkeypatch.setenv("MOECORE_LIBRARY", str(library))
    report = selftest.run(require_gpu=False)
    assert [check.name for check in report.checks if check.status == "failed"] == ["load the library"]
    assert str(library) in errors(report)[0].summary


def test_wrong_numbers_are_a_mismatch(break_moecore, tmp_path):
    break_moecore("return y_TH.to(x.dtype)", "return y_TH.to(x.dtype) * 1.01")
    report = selftest.run(require_gpu=False)
    assert [finding.id for finding in errors(report)] == ["selftest.mismatch"]
    assert "the output is off by 0.01" in errors(report)[0].evidence[0]
    assert report.imported["moecore"] == str(tmp_path / "moecore/__init__.py")


def test_a_crash_names_the_signal_and_the_check(break_moecore):
    break_moecore("return y_TH.to(x.dtype)", "import ctypes; ctypes.string_at(0)")
    (finding,) = errors(selftest.run(require_gpu=False))
    assert finding.id == "selftest.crashed"
    assert "SIGSEGV" in finding.summary and "portable path on the CPU" in finding.summary
    assert any("portable/__init__.py" in line for line in finding.evidence)


@pytest.mark.parametrize(
    ("source", "finding_id", "words"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open')", "torch.import-failed", "libcudnn.so.9"),
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "torch.missing", "not installed"),
        ("raise SystemExit(0)", "torch.import-failed", "exited early"),
        ("import time; time.sleep(60)", "selftest.crashed", "did not finish in 2 s"),
    ],
)
def test_a_broken_torch_is_named(monkeypatch, tmp_path, source, finding_id, words):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    (finding,) = selftest.run(require_gpu=False, timeout=2).findings
    assert finding.id == finding_id
    assert words in " ".join([finding.summary, *finding.evidence])


@pytest.mark.gpu
def test_every_check_passes_on_a_gpu():
    report = selftest.run(require_gpu=True)
    assert report.findings == []
    assert {check.status for check in report.checks} == {"passed"}

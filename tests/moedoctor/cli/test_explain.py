import gzip
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from moedoctor.cli import main
from moedoctor.logs import saved

LOG = "nvcc: release 11.8\nImportError: libnvrtc.so.11.0: cannot open shared object file: No such file or directory\n"


def explain(log, *arguments):
    return CliRunner().invoke(main, ["explain", "-", *arguments], input=log)


def test_a_file_and_standard_input_give_the_same_report(tmp_path):
    (tmp_path / "build.log").write_text(LOG)
    result = CliRunner().invoke(main, ["explain", str(tmp_path / "build.log")])
    assert result.exit_code == 1
    assert result.output.replace(f" --log {tmp_path / 'build.log'}", "") == explain(LOG).output
    assert explain(LOG).output.endswith("    moedoctor fix\n")
    assert "[loader.library-missing]" in result.output
    assert "line 2: ImportError" in result.output


def test_an_unknown_failure_names_the_command_that_looks_further(tmp_path):
    (log := tmp_path / "my build.log").write_text("KeyError: 'a'")
    result = CliRunner().invoke(main, ["explain", str(log)])
    assert result.exit_code == 1
    assert result.output.endswith(f"moedoctor check --log '{log}'\n")


def test_powershells_file_gives_the_same_report():
    assert explain(LOG.replace("\n", "\r\n").encode("utf-16")).output == explain(LOG).output


def test_json():
    report = json.loads(explain("-I/opt/cuda-11.6/include\n" + LOG, "--json").stdout)
    assert [finding["id"] for finding in report["findings"]] == ["loader.library-missing"]
    assert (report["schema"], report["versions"]) == (1, {"cuda": "11.6"})


@pytest.mark.parametrize(
    ("log", "said"),
    [("Successfully installed a-1", "no failure"), ("RuntimeError: CUDA out of memory.", "program itself failed")],
)
def test_no_cause_is_status_0(log, said):
    result = explain(log)
    assert result.exit_code == 0
    assert said in " ".join(result.output.split())


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (gzip.compress(LOG.encode(), mtime=0), "compressed"),
        (bytes(range(256)) * 4, "binary"),
    ],
    ids=["empty", "blank", "gzip", "binary"],
)
def test_what_is_no_log_is_refused(content, said):
    result = explain(content)
    assert result.exit_code == 2
    assert said in result.stderr


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in (tmp_path / "absent.log", tmp_path):
        assert CliRunner().invoke(main, ["explain", str(path)]).exit_code == 2


def test_the_size_limit_holds_for_files_and_pipes(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "SIZE_LIMIT", 50)
    (tmp_path / "log").write_text(LOG)
    for result in (explain(LOG), CliRunner().invoke(main, ["explain", str(tmp_path / "log")])):
        assert result.exit_code == 2
        assert "larger than 1 GB" in result.stderr


def test_control_codes_and_markup_are_shown_as_text():
    output = explain("KeyError: [bold]a[/] \x1b]0;title\x07\x1b[2J\x1bc\x9b\u202e\n").output
    assert "[bold]a[/]" in output
    assert all(character.isprintable() or character == "\n" for character in output)


def test_it_needs_neither_torch_nor_a_posix_system():
    absent = ["torch", "moecore", "fcntl", "pwd", "grp", "resource", "termios", "pty"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from moedoctor.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "explain", "-"], input=LOG, capture_output=True, text=True)
    assert "[loader.library-missing]" in result.stdout, result.stderr

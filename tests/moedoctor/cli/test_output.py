import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from moedoctor.actions import ByHand
from moedoctor.cli import main, output
from moedoctor.findings import Finding, Fix


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters(exclude_categories=())))
def test_no_text_can_control_the_terminal(text):
    shown = output.printable(text)
    assert shown.replace("\n", "").isprintable()
    assert shown == text or not text.isprintable()


def test_markup_and_escape_codes_are_shown_as_text(capsys):
    output.print_findings([Finding("a.b", "error", "[red]x[/] :smile:", ("\x1b[2J\u202e\udcff é",))])
    assert capsys.readouterr().out == "\nerror [a.b] [red]x[/] :smile:\n  \\x1b[2J\\u202e\\udcff é\n"


def test_text_fits_80_columns_and_no_word_is_broken(capsys):
    words = [*["a-hyphenated/word"] * 20, "/" + "long" * 30, "end"]
    text = " ".join(words)
    output.print_findings([Finding("a.b", "error", text, (text,), (Fix(text),))])
    output.print_rows([("label", text)])
    lines = capsys.readouterr().out.splitlines()
    assert all(len(line) <= 80 or line.split() == [words[-2]] for line in lines)
    assert " ".join(lines).split() == ["error", "[a.b]", *words, *words, "Fix:", *words, "label", *words]


def test_a_long_command_stays_on_one_line(capsys):
    command = "export A=" + "'a b'" * 100
    output.print_findings([Finding("a.b", "info", "x", fixes=(Fix("Do it.", ByHand(command)),))])
    assert capsys.readouterr().out.splitlines()[-1].strip() == command


@pytest.mark.parametrize(("severity", "status"), [("error", 1), ("warning", 0), ("info", 0)])
def test_the_json_object_and_the_exit_status(severity, status, capsys):
    with pytest.raises(SystemExit) as ending:
        finding = Finding("a.b", severity, "x", ("y",), (Fix("z"),))
        output.finish([finding], as_json=True, library=Path("/a"), cuda=Version("12.4"))
    fixes = [{"summary": "z", "command": None}]
    found = {"id": "a.b", "severity": severity, "summary": "x", "evidence": ["y"], "fixes": fixes, "consequences": []}
    assert json.loads(capsys.readouterr().out) == {"schema": 1, "findings": [found], "library": "/a", "cuda": "12.4"}
    assert ending.value.code == status


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (OSError, 2), (ValueError, 2)])
def test_a_command_that_cannot_finish_never_exits_with_a_verdict(error, status, monkeypatch):
    def fail(rows):
        raise error

    monkeypatch.setattr(output, "print_rows", fail)
    assert CliRunner().invoke(main, ["rules"]).exit_code == status


def test_help_loads_no_command_and_no_command_loads_torch():
    code = """
import sys
from moedoctor.cli import COMMANDS, main
main(["--help"], standalone_mode=False)
assert not {"rich", "moedoctor.cli.check"} & set(sys.modules)
for name in COMMANDS:
    main([name, "--help"], standalone_mode=False)
assert not {"torch", "moecore"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True, capture_output=True)

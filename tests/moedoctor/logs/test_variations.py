"""However a log was saved, wrapped or pasted, the answer is the same."""

import functools
import io
import itertools
import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moedoctor.logs import explain, text
from tests.moedoctor.logs.corpus import EXAMPLES

PROSE = "Hi, I get this error: please help!\n\n我也遇到了同样的问题，请问怎么解决？\nDanke, das hat geholfen.\n"  # noqa: RUF001


def each_line(change):
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines())


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def wrap(line):
    return "\n".join(
        textwrap.wrap(line, 70, subsequent_indent="      ", break_long_words=False, break_on_hyphens=False)
    )


# In the order in which they can befall one log.
VARIATIONS = {
    "colour": each_line(lambda line: "\x1b[01;31m\x1b[K" + line.replace("error", "\x1b[1merror\x1b[0m") + "\x1b[m"),
    "wrapped": each_line(wrap),
    "rank before a paste": prefixed("[rank1]: "),
    "newlines lost": lambda log: log.replace("\n", " "),
    "indented": prefixed("      "),
    "uv": prefixed("DEBUG "),
    "rank": prefixed("[rank3]: "),
    "vllm": prefixed("(Worker_TP0 pid=77) ERROR 03-05 09:56:09 [core.py:1100] "),
    "torch logger": prefixed("E0303 11:40:42.533000 713 torch/_inductor/codecache.py:533] "),
    "pdsh": prefixed("10.0.0.2: "),
    "syslog": prefixed("Aug  2 10:38:34 host python[4073]: "),
    "docker": prefixed("#12 34.56 "),
    "timestamps": prefixed("2025-06-15T21:37:54.1830000Z "),
    "quoted": prefixed("> "),
    "progress": lambda log: " 10%|#   | 1/10\r 90%|### | 9/10\r" + log,
    "thread": lambda log: f"{PROSE}```console\n{log}\n```\n{PROSE}",
    "stray bytes": lambda log: log.replace("\n", "\udcff\n"),
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "bom": lambda log: "\ufeff" + log,
}


def summary(findings):
    return [(finding.id, finding.severity, finding.fixes) for finding in findings]


@functools.cache
def answer(log):
    return summary(explain(io.BytesIO(log.encode(errors="surrogateescape"))))


@pytest.mark.parametrize(("turn", "name"), list(enumerate(VARIATIONS)))
def test_each_variation(turn, name):
    assert [e.name for e in EXAMPLES[turn % 4 :: 4] if answer(VARIATIONS[name](e.text)) != answer(e.text)] == []


@pytest.mark.parametrize("lead", ["Here is the error:", "I get the following error:\n```", "KeyError: 3"])
@pytest.mark.parametrize("warning", ["Warning:", "UserWarning:", "[WARNING]"])
def test_a_warning_is_not_part_of_the_error_before_it(lead, warning):
    findings = explain(f"{lead}\n{warning} please use at least NVCC 12.9 for the best performance\n")
    assert [finding.id for finding in findings] == ["log.unrecognised"] * lead.startswith("KeyError")


def notebook(*outputs, indent=1):
    misleading = ["# ModuleNotFoundError: No module named 'torch'\n", "!pip install kern"]
    cells = [{"cell_type": "code", "outputs": outputs, "source": misleading}, {"cell_type": "markdown"}]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=indent)


def docker(log):
    """Docker cuts long lines into several records."""
    parts = (line[at : at + 200] for line in log.splitlines(keepends=True) for at in range(0, len(line), 200))
    records = (json.dumps({"log": part, "stream": "stderr", "time": "2025-06-15T21:37:54Z"}) for part in parts)
    return "\n".join(records).replace("<", "\\u003c").replace(">", "\\u003e")


SAVED = {
    "notebook": lambda log: notebook({"output_type": "stream", "text": log.splitlines(keepends=True)}).encode(),
    "notebook's error": lambda log: notebook({"output_type": "error", "traceback": [log]}, indent=None).encode(),
    "copied from a notebook": lambda log: "".join(f"  {json.dumps(line)},\n" for line in log.splitlines(True)).encode(),
    "docker": lambda log: docker(log).encode(),
    "structured": lambda log: each_line(lambda line: json.dumps({"message": line}))(log).encode(),
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda log: f"\n{log}".encode("utf-16-le"),
}


@pytest.mark.parametrize(("turn", "name"), list(enumerate(SAVED)))
def test_each_way_of_saving(turn, name):
    examples = EXAMPLES[turn % 4 :: 4]
    assert [e.name for e in examples if summary(explain(io.BytesIO(SAVED[name](e.text)))) != answer(e.text)] == []


def test_a_notebook_that_was_cut_short_is_still_read():
    cut = notebook({"output_type": "stream", "text": ['k.cu(1): error: identifier "ncclSend" is undefined\n']})
    assert explain(cut.partition('"source"')[0])[0].id == "nccl.version"


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(EXAMPLES), st.sets(st.sampled_from(list(VARIATIONS))))
def test_variations_together(example, names):
    log = example.text
    for name, vary in VARIATIONS.items():
        log = vary(log) if name in names else log
    assert answer(log) == answer(example.text)


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_message_is_found_wherever_a_block_ends(monkeypatch, separator):
    monkeypatch.setattr(text, "BLOCK_SIZE", 4000)
    message = ["ImportError:", "libcudart.so.12:", "cannot", "open", "shared", "object", "file"]
    for count in range(1950, 2010):
        (finding,) = explain(separator.join(["x"] * count + message + ["y"] * 100))
        assert finding.summary == "The loader does not find libcudart.so.12"
        assert len(finding.evidence) == 1


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(EXAMPLES), st.integers(0, 400), st.text(max_size=20))
def test_a_damaged_log_raises_nothing(example, at, damage):
    findings = explain(example.text[:at] + damage + example.text[at + 3 :])
    assert all(finding.summary for finding in findings)


def test_carriage_returns_end_lines_where_there_are_no_line_feeds(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", 4000)
    log = "[rank0]: copying a file\n" * 500 + "[rank0]: a.cu:1:10: fatal error: nccl.h:\n[rank0]: No such file\n"
    assert explain(log)[0].evidence[0].startswith("line 501: ")
    assert explain(log.replace("\n", "\r")) == explain(io.BytesIO(log.replace("\n", "\r").encode())) == explain(log)


@pytest.mark.parametrize("redraws", [3, 3000])
def test_a_progress_line_is_one_line(monkeypatch, redraws):
    monkeypatch.setattr(text, "BLOCK_SIZE", 4000)
    (finding,) = explain(" 10%|#   | 1/10\r" * redraws + "\nKeyError: 'a'\n")
    assert finding.evidence == ("line 2: KeyError: 'a'",)


def test_rows_of_one_length_are_not_taken_for_cut_lines():
    names = ["".join(letters) for letters in itertools.product("abcdefgh", repeat=3)]
    rows = [f"/a/long/enough/path/to/the/sources/{name}.cu(1): error: it is wrong" for name in names]
    assert explain(rows)[0].evidence[0] == f"line 1: {rows[0]}"


@pytest.mark.parametrize("width", range(80, 120))
def test_lines_cut_at_a_terminals_edge(width):
    lines = [
        "nvcc " + " ".join(f"-I/home/user/{name}/include" for name in "abcdefghijklmnopqrstuvwxyz" * 2),
        "/home/user/env/lib/python3.11/site-packages/torch/include/x.h:3:10: fatal error: nccl.h: No such file or d.",
    ]
    cut = [line[at : at + width] for line in lines for at in range(0, len(line) + 1, width)]
    (finding,) = explain(cut)
    assert finding.id == "nccl.headers-missing"
    assert finding.evidence == (f"line {len(lines[0]) // width + 2}: {lines[1]}",)

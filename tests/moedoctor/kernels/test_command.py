"""The command in processes of its own: what it prints, and what killing it or running many does."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from moedoctor import store
from moedoctor.cli import main

pytestmark = pytest.mark.slow


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            found += [link] if os.readlink(link).startswith(str(folder)) else []
    return found


def test_json_and_text(project, first_build):
    report, status = project.report("--arch", "9.0a", "--arch", "90")
    library = Path(report["library"])
    assert status == 0
    assert report == {
        "schema": 1,
        "findings": [],
        "library": str(library),
        "manifest": str(library.with_name("manifest.json")),
        "sha256": first_build[1].sha256,
        "archs": ["sm_90"],
        "cached": True,
    }
    text = project.start("--arch", "sm_90").communicate()[0]
    assert str(library) in text and "passed a trial compile" in text and "Up to date" in text

    report, status = project.report("--arch", "7.5")
    assert (status, report["library"], report["findings"][0]["id"]) == (1, None, "arch.unsupported")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "h100"], "'h100' is not a GPU architecture"),
        (["--arch", ""], "'' is not a GPU architecture"),
        (["--cuda-home", ""], "it is empty"),
        (["--cuda-home", "/x", "--fetch-toolkit"], "give one"),
        (["--replay", __file__], "is not a manifest"),
    ],
)
def test_a_wrong_call(arguments, message):
    result = CliRunner().invoke(main, ["build", *arguments])
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    "change",
    [{"schema": 2}, {"archs": []}, {"archs": ["90"]}, {"archs": 9}, {"sha256": 1}, {"toolchain": {}}, {"sources": []}],
)
def test_a_damaged_manifest_is_a_wrong_call(first_build, tmp_path, change):
    record = json.loads(first_build[1].library.with_name("manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(record | change))
    result = CliRunner().invoke(main, ["build", "--replay", str(tmp_path / "manifest.json")])
    assert result.exit_code == 2 and "is not a manifest" in result.output


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_build_stops_its_compilers_and_leaves_no_lock(project, how):
    earlier = project.build().build
    # The compiler blocks on this header for good, so the kill finds it running.
    os.mkfifo(project.root.parent / "never.h")
    project.write("stuck.cu", f'#include "{project.root.parent}/never.h"\n')
    child = project.start("--arch", "90")
    wait_until(lambda: len(processes_in(project.home / "work")) > 3)
    child.send_signal(how)
    child.communicate()
    wait_until(lambda: not processes_in(project.home / "work"))
    assert store.verify(earlier.library) == earlier

    project.write("stuck.cu", "")
    assert project.build().build
    assert [path for path in (project.home / "work").iterdir() if path.is_dir()] == []


def test_eight_builds_at_once_compile_once(fresh, first_build):
    children = [fresh.start("--arch", "90", "--json") for _ in range(8)]
    reports = [json.loads(child.communicate()[0]) for child in children]
    assert {report["sha256"] for report in reports} == {first_build[1].sha256}
    assert sorted(report["cached"] for report in reports) == [False] + [True] * 7

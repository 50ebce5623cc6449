import json
import os

import pytest
from click.testing import CliRunner

from moedoctor.cli import main
from moedoctor.extensions import storage


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Uses a work folder, and returns the names of all that remain."""
    monkeypatch.setenv("MOECORE_HOME", str(tmp_path))

    def build(name, size=1, days_ago=0):
        with storage.work_folder(name, lambda: None) as folder:
            (folder / "object.o").write_bytes(bytes(size))
        os.utime(folder, (0, folder.stat().st_mtime - days_ago * 86400))
        return sorted(path.name for path in folder.parent.iterdir() if path.is_dir())

    return build


def test_work_folders_are_bounded_by_number_age_and_size(build, monkeypatch):
    build("a-1", days_ago=2), build("a-2", days_ago=1), build("old-1", days_ago=15)
    assert build("a-3") == ["a-2", "a-3"]
    monkeypatch.setattr(storage, "KEPT_BYTES", 100)
    assert build("b-1", size=99) == ["a-3", "b-1"]
    assert build("c-1", size=500) == ["c-1"]


def test_clean_removes_only_what_nothing_needs(build, tmp_path):
    def run(verb):
        return json.loads(CliRunner().invoke(main, ["store", verb, "--json"]).stdout)

    kept = ["builds/x/libmoecore.so", "toolkits/x/libcudart.so", "extensions/cuda/x/nvcc", "cache/someone-elses"]
    for name in (*kept, "cache/moecore-1", "logs/moecore-1.log"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
    build("done-1", size=10)
    with storage.work_folder("running-1", lambda: None) as running:
        (running / "object.o").write_text("1")
        assert (run("list")["bytes"], run("clean")["bytes"], run("list")["bytes"]) == (17, 12, 5)
    assert all((tmp_path / name).exists() for name in kept) and running.exists()

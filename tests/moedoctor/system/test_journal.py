import os
import shutil
import subprocess
import sys

import pytest

from moedoctor.system import journal
from moedoctor.system.journal import ChangedSince, Journal, recover, undo_last

KILLED = """import os, pathlib, sys
from moedoctor.system.journal import Journal
prefix = pathlib.Path(sys.argv[1])
with Journal(prefix) as journal, journal.changing([prefix / "site/pkg", prefix / "site/new/deep/c.py"]):
    os.rename(prefix / "site/pkg", prefix / "site/~kg")
    os.makedirs(prefix / "site/new/deep")
    (prefix / "site/new/deep/c.py").touch()
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    monkeypatch.setenv("MOECORE_HOME", str(tmp_path / "store"))
    for name in ("site/pkg/a.py", "site/pkg/sub/b.py", "site/other.py", "site/easy-install.pth"):
        put(tmp_path / "env" / name, "old")
    (tmp_path / "env/site/pkg/link").symlink_to("a.py")
    return tmp_path / "env"


def put(path, text):
    """As an installer does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)


def content(folder):
    return {path: (path.is_symlink(), path.is_file() and path.read_text()) for path in folder.rglob("*")}


def upgrade(steps, prefix, text="newer"):
    with steps.changing([prefix]):
        shutil.rmtree(prefix / "site/pkg")
        put(prefix / "site/pkg/a.py", text)
        put(prefix / "site/added/c.py", text)
        (prefix / "site/easy-install.pth").write_text(text)
    put(prefix / "site/added/__pycache__/c.cpython-311.pyc", "made by an import")


def test_an_exception_takes_every_step_back(prefix):
    before = content(prefix)
    with pytest.raises(KeyboardInterrupt), Journal(prefix) as steps:
        upgrade(steps, prefix)
        with Journal(prefix) as inner:
            upgrade(inner, prefix, "the newest")
        raise KeyboardInterrupt
    assert content(prefix) == before and not [*recover()]


def test_an_inner_block_takes_back_only_its_own_steps_and_a_kept_run_is_undone(prefix):
    before = content(prefix)
    with Journal(prefix, keep=True) as steps:
        upgrade(steps, prefix)
        with Journal(prefix) as inner:
            upgrade(inner, prefix, "the newest")
            inner.roll_back()
        assert not [*recover()], "the journal of a living process is left alone"
    assert (prefix / "site/pkg/a.py").read_text() == "newer"
    assert undo_last(prefix) and content(prefix) == before and not undo_last(prefix)


def test_an_undo_never_overwrites_a_later_change(prefix):
    with Journal(prefix, keep=True) as steps:
        upgrade(steps, prefix)
    put(prefix / "site/pkg/a.py", "the user's own")
    before = content(prefix)
    with pytest.raises(ChangedSince):
        undo_last(prefix)
    assert content(prefix) == before


@pytest.mark.parametrize("is_touched_later", [False, True])
def test_a_killed_step_is_taken_back_unless_the_user_has_worked_there_since(prefix, is_touched_later, monkeypatch):
    before = content(prefix)
    assert subprocess.run([sys.executable, "-c", KILLED, prefix], env=os.environ).returncode == -9
    if is_touched_later:
        monkeypatch.setattr(journal, "_GRACE_SECONDS", -1)
        put(prefix / "site/pkg/a.py", "installed again")
        before = content(prefix)
    (sentence,) = recover()
    assert ("was not taken back" in sentence) == is_touched_later
    assert content(prefix) == before and not [*recover()]

import platform
import zipfile

import pytest
from packaging.version import Version

from moedoctor.probes.machine.driver import Driver
from moedoctor.system.workspace import Workspace
from moedoctor.toolchain import fetch
from moedoctor.toolchain.failure import BuildFailed


@pytest.mark.parametrize(
    ("driver", "torch", "arch", "has_conda", "glibc", "expected"),
    [
        (None, None, "sm_80", True, "2.36", ("13.0.3", "pypi")),
        (None, None, "sm_80", True, "2.42", ("13.2.1", "pypi")),
        ("13.1", "12.8", "sm_90", True, "2.36", ("13.0.3", "pypi")),
        ("12.4", "13.0", "sm_90", False, "2.36", ("12.4", "conda")),
        ("12.7", None, "sm_90", True, "2.36", ("12.6", "conda")),
        ("12.2", None, "sm_120", True, "2.36", ("12.8", "conda")),
        (None, "12.8", "sm_90", True, "2.36", ("12.8", "conda")),
        (None, "11.8", "sm_90", True, "2.36", ("12.0", "conda")),
        (None, "12.8", "sm_90", False, "2.36", ("13.0.3", "pypi")),
    ],
)
def test_pick(monkeypatch, driver, torch, arch, has_conda, glibc, expected):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    download = fetch.pick(
        Driver("1", driver and Version(driver)), torch and Version(torch), [arch], has_conda=has_conda
    )
    assert (download.cuda, download.source) == expected


@pytest.mark.parametrize(("cuda", "cause"), [("12.4", "without conda"), ("11.8", "need 12.0 or later")])
def test_it_says_why_it_cannot(fresh, monkeypatch, cuda, cause):
    monkeypatch.setattr(fetch, "find_conda", lambda: None)
    (finding,) = fresh.build(fetch_toolkit="always", driver=Driver("1", Version(cuda))).findings
    assert finding.severity == "error" and cause in finding.summary


def test_if_needed_fetches_nothing_where_a_toolkit_works(project):
    assert project.build(fetch_toolkit="if-needed").cached
    assert not (project.home / "toolkits").exists()


def test_pip_installs_into_the_store_once_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_USER", "1")
    home, download = tmp_path / "store", fetch.Download("1.0", "pypi", ("tiny==1.0",))
    with Workspace(home) as workspace:
        with pytest.raises(BuildFailed, match="Could not find a version"):
            fetch.fetch(download, workspace)
        assert list((home / "toolkits").iterdir()) == []

        download.folder(home).mkdir()
        (download.folder(home) / "left by a killed fetch").touch()
        assert fetch.fetched_toolkits(home) == ()
        wheel = tmp_path / "tiny-1.0-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
            archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr("tiny-1.0.dist-info/RECORD", "")
        folder = fetch.fetch(download, workspace)
        assert sorted(path.name for path in folder.iterdir()) == [".complete", "tiny-1.0.dist-info"]

        wheel.unlink()
        assert fetch.fetched_toolkits(home) == (fetch.fetch(download, workspace),) == (folder,)

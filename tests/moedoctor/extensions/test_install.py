import json
import shutil
import subprocess
from pathlib import Path

import pytest

from moedoctor.probes.machine.driver import probe_driver
from moedoctor.system.elf import read_elf

pytestmark = pytest.mark.slow


def test_nccl_comes_from_torchs_wheels_and_a_failed_upgrade_is_undone(user):
    project = user.project("needs_nccl")
    source = user.snapshot(project)
    report = user.install(project)
    assert (report["errors"], report["installed"]) == ({}, "needs-nccl 1.0")
    assert user.answer("front") > 20000
    assert user.snapshot(project) == source
    manifest = json.loads(Path(report["manifest"]).read_text())
    assert (manifest["schema"], manifest["source"]["location"]) == (1, str(project))
    assert manifest["plan"]["torch"] == report["plan"]["torch"]

    # The new release needs two packages and lists one of them, which is installed and must go again.
    user.publish("listed", {"listed/__init__.py": ""})
    (project / "requirements.txt").write_bytes("\ufefflisted  # needed\r\ntorch\r\n".encode())
    (project / "front.py").write_text("import listed\nimport unlisted\n")
    before = user.snapshot(user.prefix)
    report = user.install(project)
    assert report["errors"]["python.dependency-missing"]["evidence"][-1].endswith("front.py:2: import unlisted")
    assert user.snapshot(user.prefix) == before


def test_a_missing_arch_is_refused_unless_allowed(user):
    project = user.project("needs_cusparse")
    assert "sm_80" in user.install(project)["errors"]["arch.not-in-binary"]["summary"]
    assert not list(user.site.glob("needs_cusparse*"))
    assert "arch.not-in-binary" in user.install("--allow-degraded", project)["warnings"]
    assert user.answer("needs_cusparse") >= 12


def test_libcuda_links_without_a_driver_from_a_git_url(user):
    project = user.project("links_libcuda")
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (
        ["init"],
        ["add", "."],
        ["commit", "-m", "First"],
        ["tag", "v1"],
        ["rm", "main.cpp"],
        ["commit", "-m", "-"],
    ):
        subprocess.run([*git, *step], check=True, capture_output=True)
    report = user.install(f"git+file://{project}@v1")
    assert report["errors"] == {}
    assert ("driver.missing" in report["warnings"]) == (probe_driver(load_cuda=True).libcuda is None)
    assert "install.torch-kept" in report["warnings"]
    elf = read_elf(next(user.site.glob("links_libcuda*.so")))
    assert "libcuda.so.1" in elf.needed
    assert not [entry for entry in (*elf.rpath, *elf.runpath) if "stubs" in entry or str(user.store) in entry]


def test_a_silent_fall_back_is_refused_with_the_line_at_fault(user):
    before = user.snapshot(user.prefix)
    errors = user.install(user.project("falls_back"))["errors"]
    assert errors["extension.degraded"]["summary"] == "The wheel has no GPU code"
    assert "own code, kernel.cu:1: __global__ void fill" in errors["build.source-error"]["evidence"][-1]
    assert user.snapshot(user.prefix) == before


def test_objects_survive_a_failed_link(user):
    project = user.project("fails_at_link")
    failed = user.install(project)
    assert "multiple definition" in json.dumps(failed["errors"])
    kernel = next(Path(failed["log"]).parent.rglob("kernel.o"))
    compiled_at = kernel.stat().st_mtime_ns
    main = project / "main.cpp"
    main.write_text(main.read_text().replace("int twice = 1;", "extern int twice;"))
    assert user.install(project)["errors"] == {}
    assert (user.answer("fails_at_link"), kernel.stat().st_mtime_ns) == (2, compiled_at)


def test_a_dry_run_of_a_name_warns_runs_none_of_its_code_and_changes_nothing(user):
    project = user.project("needs_nccl")
    script = project / "setup.py"
    ran = f"open({str(user.folder / 'ran')!r}, 'w')"
    script.write_text(script.read_text().replace('["nccl"]', '["nccl", "absent"]') + ran)
    (project / "main.cpp").write_text("#include <nowhere/to_be_found.h>")
    shutil.make_archive(user.folder / "needs_nccl-1.0", "gztar", user.folder, project.name)
    before = user.snapshot(user.folder), user.snapshot(user.prefix)
    variables = {"MOECORE_HOME": str(user.folder / "store"), "PIP_FIND_LINKS": str(user.folder)}
    report = user.install("--dry-run", "needs-nccl", **variables)
    assert not report["errors"] and report["plan"]["archs"] == ["sm_80"]
    assert "setup.py:3" in report["warnings"]["link.library-missing"]["evidence"][-1]
    assert "nowhere/to_be_found.h" in report["warnings"]["build.source-missing"]["evidence"][0]
    assert (user.snapshot(user.folder), user.snapshot(user.prefix)) == before

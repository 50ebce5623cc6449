import ctypes
import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from packaging.version import Version

from moedoctor import store
from moedoctor.kernels.manifest import Manifest
from moedoctor.probes.machine.driver import Driver, Gpu

pytestmark = pytest.mark.slow


def ids(result):
    return [(finding.id, finding.severity) for finding in result.findings]


def manifest_of(build):
    return Manifest.read(build.library.with_name(store.MANIFEST_NAME))


def test_the_library_stands_alone(first_build):
    _, build = first_build
    with build.library.open("rb") as file:
        elf = ELFFile(file)
        tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert exported == {"moecore_fill", "moecore_answer", "moecore_stamp", "moecore_hopper"}
    assert not [tag for tag in tags if tag["d_tag"] in ("DT_RPATH", "DT_RUNPATH")]
    needed = {tag.needed.split(".")[0] for tag in tags if tag["d_tag"] == "DT_NEEDED"}
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libdl", "librt", "libpthread"}
    assert ctypes.CDLL(str(build.library)).moecore_answer() == 42


def test_the_hash_depends_on_no_folder_clock_or_variable(fresh, first_build, toolkit, monkeypatch):
    moved = fresh.root / "another toolkit"
    (moved / "bin").mkdir(parents=True)
    for path in (*toolkit.root.iterdir(), *toolkit.nvcc.parent.iterdir()):
        copy = moved / path.relative_to(toolkit.root)
        if path == toolkit.nvcc:
            shutil.copy(path, copy)
        elif not copy.exists():
            copy.symlink_to(path)
    for variable in ("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "CXXFLAGS"):
        monkeypatch.setenv(variable, "--use_fast_math -DMOECORE_ANCHOR=broken[")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1234567890")
    monkeypatch.setenv("TMPDIR", "/nowhere")
    result = fresh.build(cuda_home=moved)
    assert manifest_of(result.build).toolchain["cuda_home"] == str(moved)
    assert (result.build.sha256, result.cached) == (first_build[1].sha256, False)


def test_nothing_is_compiled_or_locked_when_nothing_changed(project, first_build):
    shutil.rmtree(project.home / "work")
    os.utime(project.csrc / "api.cu")
    project.write(".#api.cu", "an editor's file")
    result = project.build()
    assert (result.cached, result.build.sha256, project.compiled) == (True, first_build[1].sha256, [])
    assert not (project.home / "work").exists()


def test_a_changed_header_recompiles_its_users_whatever_its_time(project):
    project.write("common/answer.cuh", "#define ANSWER 43\n")
    os.utime(project.csrc / "common/answer.cuh", (0, 0))
    assert project.answer(project.build().build.library) == 43
    assert project.compiled == ["api.cu"]


def test_an_edit_during_the_build_is_not_taken_for_built(project, monkeypatch):
    project.write("common/answer.cuh", "#define ANSWER 1\n")
    monkeypatch.setattr(project, "progress", lambda *_: project.write("common/answer.cuh", "#define ANSWER 2\n"))
    assert project.answer(project.build().build.library) == 1
    assert project.answer(project.build().build.library) == 2


def test_other_archs_get_no_hopper_code_and_reuse_no_object(project):
    gpu = Driver("999", Version("99.0"), (Gpu(0, "old", (7, 5)), Gpu(1, "A100", (8, 0))))
    result = project.build(archs=(), driver=gpu)
    assert (result.build.archs, project.compiled) == (("sm_80",), ["api.cu"])
    assert ids(result) == [("arch.unsupported", "warning")]
    assert not hasattr(ctypes.CDLL(str(result.build.library)), "moecore_hopper")
    assert ids(project.build(driver=gpu)) == [("arch.not-in-binary", "warning")]


def test_a_changed_compiler_or_system_header_reuses_no_object(project):
    shutil.rmtree(project.csrc / "sm90")
    system_header = project.root.parent / "system.h"
    project.write("common/answer.cuh", f'#include "{system_header}"\n#define ANSWER TENS * 10 + ONES\n')
    for tens, ones in ((1, 1), (2, 1), (2, 2)):
        if ones == 1:
            cxx = project.script("g++", f'exec g++ -DTENS={tens} "$@"')
        if tens == ones:
            system_header.write_text(f"#define ONES {ones}\n")
        assert project.answer(project.build(cxx=cxx).build.library) == tens * 10 + ones


def test_damage_in_the_store_is_repaired(project, first_build):
    library = project.build().build.library
    for damage in (lambda: os.truncate(library, 5000), library.with_name(store.MANIFEST_NAME).unlink):
        damage()
        result = project.build()
        assert (result.cached, manifest_of(result.build).sha256) == (False, first_build[1].sha256)
    os.truncate(library, 0)
    for entry in (project.home / "cache").iterdir():
        os.truncate(entry, entry.stat().st_size - 1)
    assert project.build().build.sha256 == first_build[1].sha256
    assert sorted(project.compiled) == ["api.cu", "sm90/gemm.cu"]


def test_a_failure_shows_the_first_error_and_keeps_the_rest(project, first_build):
    project.write("a good.cu", "int good() { return 1; }\n")
    project.write("bad.cu", "int first() { return oops; }\nint second() { return again; }\n")
    (finding,) = project.build().findings
    assert finding.id == "build.source-error"
    assert finding.evidence[0].startswith('csrc/bad.cu(1): error: identifier "oops"')
    assert "again" in Path(finding.evidence[-1].removeprefix("Full log: ")).read_text()

    (project.csrc / "bad.cu").unlink()
    assert project.build().build.sha256 != first_build[1].sha256
    assert project.compiled == []


def test_a_quoted_source_line_is_not_taken_for_the_cause(project):
    project.write("bad.cu", 'int why() { return oops("out of memory: No space left on device"); }\n')
    assert ids(project.build()) == [("build.source-error", "error")]


def test_a_killed_compiler_is_taken_for_lack_of_memory(project):
    cxx = project.script("g++", 'case "$*" in *trial*) kill -9 $$;; esac; exec g++ "$@"')
    assert {finding.id for finding in project.build(cxx=cxx).findings} == {"build.out-of-memory"}


def test_an_undefined_symbol_fails_at_the_link(project):
    project.write("lost.cu", "int lost(); int kept = lost();\n")
    (finding,) = project.build().findings
    assert "undefined reference to `lost()'" in finding.evidence[0]


@pytest.mark.parametrize("failing_write", range(3))
def test_a_full_disk_while_publishing_leaves_the_earlier_build(project, first_build, monkeypatch, failing_write):
    earlier = project.build().build
    (project.csrc / "sm90/gemm.cu").unlink()
    writes = iter(range(100))

    def fsync(descriptor):
        if next(writes) >= failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert ids(project.build()) == [("fs.no-space", "error")]
    assert earlier in [store.verify(folder / store.LIBRARY_NAME) for folder in (project.home / "builds").iterdir()]
    assert project.answer(project.build().build.library) == 42


def test_a_store_that_cannot_be_made(fresh):
    fresh.home.write_text("a file")
    assert ids(fresh.build()) == [("fs.permission", "error")]


def test_an_arch_that_the_toolkit_lacks(project, toolkit):
    result = project.build(archs=("sm_99",), cuda_home=toolkit.root)
    assert ids(result) == [("arch.unsupported", "error")]
    assert "compute_99" in str(result.findings[0].evidence)


def test_replay_compiles_everything_again(project, first_build):
    recorded = manifest_of(first_build[1])
    not_a_compiler = project.script("tool", 'touch "$0.ran"')
    result = project.build(archs=(), replay=replace(recorded, toolchain={**recorded.toolchain, "cxx": not_a_compiler}))
    assert not Path(f"{not_a_compiler}.ran").exists()
    assert (result.build.sha256, sorted(project.compiled)) == (first_build[1].sha256, ["api.cu", "sm90/gemm.cu"])


def test_replay_names_what_differs(project, first_build):
    recorded = manifest_of(first_build[1])
    result = project.build(replay=recorded, cxx=project.script("g++", 'exec g++ -fstack-protector-all "$@"'))
    assert ids(result) == [("build.not-reproduced", "error")]
    assert "tools that differ: c++" in result.findings[0].evidence
    assert len(list((project.home / "builds").iterdir())) == 1

    project.write("common/answer.cuh", "#define ANSWER 7\n")
    assert project.build(replay=recorded).findings[0].evidence == ("Differ: common/answer.cuh",)
    assert project.compiled == []

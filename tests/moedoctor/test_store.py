import json
import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from moedoctor import store


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Adds a build to an empty store, each newer than the last."""
    monkeypatch.setenv("MOECORE_HOME", str(tmp_path))
    monkeypatch.delenv("MOECORE_LIBRARY", raising=False)
    source_hash = store.hash_sources(store.read_sources(store.source_dir()))
    clock = iter(range(1, 100))

    def add(*archs, **changes):
        now = next(clock)
        target = replace(store.Target(source_hash, archs, platform.machine(), "2.17"), **changes)
        folder = tmp_path / "builds" / str(now)
        folder.mkdir(parents=True)
        (folder / store.LIBRARY_NAME).write_bytes(store.seal(b"\x7fELF" + bytes(100), target))
        (folder / store.MANIFEST_NAME).write_text(json.dumps(target.as_record()))
        os.utime(folder, (now, now))
        return folder / store.LIBRARY_NAME

    return add


def refusal(capability=(9, 0)):
    with pytest.raises(store.BuildUnavailable) as caught:
        store.find(capability)
    return caught.value


def test_native_code_then_the_newest(add):
    _, hopper, ampere = add("sm_80", "sm_90"), add("sm_90"), add("sm_80")
    add("sm_90", source_hash="old")
    found = {capability: store.find(capability).library for capability in [(9, 0), (8, 6), (12, 0), None]}
    assert found == {(9, 0): hopper, (8, 6): ampere, (12, 0): ampere, None: ampere}


def test_an_empty_store_is_not_written_to(add, tmp_path):
    assert (refusal().finding_id, refusal().command) == ("extension.not-built", "moedoctor build --arch sm_90")
    assert refusal((7, 5)).command is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    ("arch", "changes", "finding_id", "words"),
    [
        ("sm_90", {"source_hash": "old"}, "build.stale", "is stale"),
        ("sm_90", {"processor": "s390x"}, "loader.wrong-library", "another processor"),
        ("sm_90", {"glibc": "2.100"}, "loader.glibc-too-old", "needs glibc 2.100"),
        ("sm_100", {}, "arch.not-in-binary", "for another GPU"),
    ],
)
def test_a_misfit_is_named(add, tmp_path, monkeypatch, bare, arch, changes, finding_id, words):
    library = add(arch, **changes)
    if bare:
        add("sm_90")
        monkeypatch.setenv("MOECORE_LIBRARY", str(library.rename(tmp_path / "copy.so")))
    error = refusal()
    assert error.finding_id == finding_id and words in error.reason
    assert ("MOECORE_LIBRARY" in error.command) == bare


def test_every_truncation_and_every_changed_byte_is_caught(add, monkeypatch):
    library = add("sm_90")
    whole = library.read_bytes()
    monkeypatch.setenv("MOECORE_LIBRARY", str(library))
    assert store.find((9, 0)).archs == ("sm_90",)
    for index in range(len(whole)):
        library.write_bytes(whole[:index])
        assert "truncated" in refusal().reason
        library.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        assert refusal().finding_id == "build.damaged"


def test_a_damaged_native_build_does_not_give_way_to_ptx(add):
    add("sm_80")
    os.truncate(add("sm_90"), 50)
    assert "truncated" in refusal().reason


@pytest.mark.parametrize("manifest", ["", "[]", '{"schema": 1}', '{"schema": 2}'])
def test_the_seal_stands_in_for_a_damaged_manifest(add, manifest):
    library = add("sm_90")
    library.with_name(store.MANIFEST_NAME).write_text(manifest)
    assert store.find((9, 0)).library == library


def test_a_swapped_library_is_refused(add):
    add("sm_90", source_hash="old").replace(add("sm_90"))
    assert refusal().finding_id == "build.damaged"


def test_it_imports_nothing_heavy():
    code = "import sys, moedoctor.store; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=Path(store.__file__).parents[1], text=True)
    assert not {"torch", "moecore", "click", "rich", "filelock", "elftools"} & set(modules.split())


@pytest.mark.parametrize(
    ("capability", "driver", "taken"),
    [((9, 0), "13.0", "13.0.88"), ((9, 0), "12.0", "12.9.86"), ((12, 0), "12.9", "12.9.86"), ((12, 0), "12.8", "12.4")],
)
def test_a_build_that_the_driver_cannot_run_gives_way_to_an_older_one(add, capability, driver, taken):
    for cuda in ("12.4", "12.9.86", "13.0.88"):
        add("sm_90", cuda=cuda)
    assert store.find(capability, lambda: driver).target.cuda == taken


def test_the_driver_itself_is_asked_and_the_reason_names_both_versions(add, tmp_path):
    add("sm_90", cuda="13.0.88")
    source = b"int cuDriverGetVersion(int* version) { *version = 12040; return 0; }"
    subprocess.run(["gcc", "-shared", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"], input=source, check=True)
    code = "from moedoctor import store; store.find((9, 0))"
    env = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    error = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True).stderr
    assert "built with CUDA 13.0.88, and the driver supports CUDA up to 12.4" in error and "--fetch-toolkit" in error


def test_the_wheels_library_serves_until_a_local_build_fits(add, tmp_path, monkeypatch):
    sources = store.source_dir()
    monkeypatch.setattr(store, "source_dir", lambda: sources)
    monkeypatch.setattr(store, "_INSTALLED_IN", tmp_path / "site")
    (tmp_path / "site/moecore").mkdir(parents=True)
    prebuilt = add("sm_80", "sm_90").parent.rename(tmp_path / "site" / store.PREBUILT_FOLDER) / store.LIBRARY_NAME
    add("sm_90", source_hash="old")
    assert store.find((9, 0)).library == prebuilt
    assert add("sm_90") == store.find((9, 0)).library
    assert store.find((8, 0)).library == prebuilt

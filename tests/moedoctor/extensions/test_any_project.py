"""`install` and `wheel` on projects of other build systems, and on each kind of source."""

import functools
import http.server
import json
import os
import py_compile
import shutil
import signal
import subprocess
import threading
import time
import venv
import zipfile
from pathlib import Path

import pytest

from moedoctor.system.elf import read_elf

pytestmark = pytest.mark.slow

MODULE = '#include "module.h"\n%s\nMODULE(%s, %s)\n'
CXX = "$CXX -shared -fPIC -I$PY main.cpp $LDFLAGS"
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "protocol.file.allow=always"]
CMAKE = """cmake_minimum_required(VERSION 3.20)
project(made LANGUAGES CXX CUDA)
add_library(made MODULE main.cpp launch.cu kernel.cu)
target_include_directories(made PRIVATE $ENV{PY})
message(STATUS "Asked for ${CMAKE_CUDA_ARCHITECTURES}.")
set_target_properties(made PROPERTIES CUDA_ARCHITECTURES "35;75")
set_target_properties(made PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_SOURCE_DIR}/out)
"""
KERNEL = "template <class T> __global__ void fill(T* out)"
PREBUILT = """import os, urllib.error, urllib.request
from setuptools import setup
if os.getenv("TINY_FORCE_BUILD", "FALSE") != "TRUE":
    urllib.request.urlretrieve("file:///nowhere/tiny.whl")
try:
    urllib.request.urlretrieve("file:///nowhere/tiny.whl")
except urllib.error.HTTPError:
    setup(name="tiny", version="1", py_modules=["tiny"])
"""


@pytest.fixture
def user(user):
    """These projects do not use torch, whose import would take most of the time."""
    (user.site / "torch.py").touch()
    py_compile.compile(user.site / "torch.py")
    return user


def commit(folder, *steps):
    for step in (["init"], *steps, ["add", "."], ["commit", "-m", "-"]):
        subprocess.run([*GIT, "-C", folder, *step], check=True, capture_output=True)


def kinds(report):
    return sorted({repair["kind"] for repair in report["repairs"]})


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_gets_its_tools_in_a_layer_the_archs_and_the_repairs(user):
    user.publish("helper", {"helper.py": ""}, requires="torch")
    files = {
        "CMakeLists.txt": CMAKE,
        "main.cpp": MODULE % ("", "made", 3),
        "launch.cu": f"{KERNEL};\nvoid launch() {{ fill<int><<<1, 1>>>(nullptr); }}",
        "kernel.cu": f"{KERNEL} {{ *out = 1; }}\ntemplate __global__ void fill<int>(int*);",
    }
    build = ("python -c 'import helper'", "cmake -GNinja -Bbuild/temp.cmake", "cmake --build build/temp.cmake")
    report = user.install("--arch", "9.0", user.plain_project("made", files, *build, requires=["helper", "torch==1.0"]))
    assert report["errors"] == {} and user.answer("made") == 3
    manifest = json.loads(Path(report["manifest"]).read_text())
    assert manifest["gpu_code"] == ["compute_90", "sm_90"] and manifest["repairs"] == report["repairs"]
    assert kinds(report) == [
        "architecture",
        *["hidden-kernels"] * report["plan"]["toolkit"]["version"].startswith("13"),
    ]
    assert "Asked for 90." in Path(report["log"]).read_text()
    (layer,) = (path.parent for path in Path(report["log"]).parent.glob("tools/*/helper.py"))
    assert [path.name for path in layer.glob("*.dist-info")] == ["helper-0.1.dist-info"] and not [
        *user.site.glob("helper*")
    ]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize("versions", ["99.0", "3.15...99.0"])
def test_a_project_for_a_later_cmake_gets_it_and_keeps_it(user, versions):
    later = "def main(): open('out/later.py', 'w').write('answer = lambda: 99')"
    entry_point = "[console_scripts]\ncmake = later_cmake:main"
    user.publish("cmake", {"later_cmake.py": later, "cmake-99.0.dist-info/entry_points.txt": entry_point}, "", "99.0")
    lists = f"cmake_minimum_required(VERSION {versions})\nproject(later NONE)\ncommand_of_a_later_cmake()"
    project = user.plain_project("later", {"CMakeLists.txt": lists}, "cmake -Bbuild/temp.cmake")
    assert user.install(project, "--no-repair")["errors"]
    for _ in range(2):
        report = user.install(project)
        assert (report["errors"], kinds(report), user.answer("later")) == ({}, ["cmake"], 99)
    assert "CMake Error" not in Path(report["log"]).read_text() and not [*user.site.glob("*cmake*")]


def test_a_missing_header_fails_the_build_before_the_other_files_compile(user):
    steps = "".join(f"build {name}.o: cxx {name}.cpp\n" for name in "abz")
    files = {"a.cpp": "", "b.cpp": "", "z.cpp": "#include <absent.h>"}
    rule = "printf 'rule cxx\\n  command = %s -c $in -o $out\\n' $CXX | cat - steps > build.ninja"
    report = user.install(user.plain_project("late", files | {"steps": steps}, rule, "ninja -j1"))
    assert "absent.h" in json.dumps(report["errors"]) and not [*Path(report["log"]).parent.rglob("*.o")]


def test_a_wheel_works_elsewhere_with_the_builders_environment_and_store_gone(user, shared_site, tmp_path):
    (user.site / "torch.py").unlink()
    outside = user.folder / "outside"
    outside.mkdir()
    subprocess.run(["gcc", "-shared", "-x", "c", "-", "-o", outside / "libown.so"], input=b"int own = 7;", check=True)
    code = '#include <nccl.h>\nextern "C" int own;\nint get() { int v; ncclGetVersion(&v); return own; }'
    link = f"{CXX} -L{outside} -Wl,-rpath,{outside} -lown -lnccl -o out/far/ext.so"
    project = user.plain_project("far", {"main.cpp": MODULE % (code, "ext", "get()")}, "mkdir out/far", link)
    store, before = tmp_path / "store", user.snapshot(user.prefix)
    done = user.doctor("wheel", project, "-o", tmp_path / "dist", MOECORE_HOME=str(store))
    assert done.returncode == 0 and user.snapshot(user.prefix) == before, done.stdout + done.stderr
    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        about = {Path(name).name: archive.read(name).decode() for name in archive.namelist() if ".dist-info/" in name}
    assert "+torch" in wheel.name and "cxx11abi" in wheel.name and "Requires-Dist: torch==" in about["METADATA"]
    assert str(tmp_path) not in about["moedoctor-manifest.json"]

    for folder in (store, outside, user.prefix):
        shutil.rmtree(folder)
    venv.create(tmp_path / "other", symlinks=True)
    user.python, site = tmp_path / "other/bin/python", next(tmp_path.glob("other/lib/*/site-packages"))
    (site / "shared.pth").write_text(f"{shared_site}\n")
    (site / "nvidia").symlink_to(shared_site / "nvidia")
    report = user.install(wheel, "--cxx", "/no/compiler")
    assert report["errors"] == {} and user.answer("far.ext") == 7
    elf = read_elf(site / "far/ext.so")
    assert {*elf.rpath, *elf.runpath} == {"$ORIGIN/../far.libs", "$ORIGIN/../nvidia/nccl/lib"}

    shutil.copytree(shared_site / "torch", site / "torch", ignore=lambda _, names: set(names) - {"__init__.py"})
    (site / "torch/version.py").write_text("__version__ = '2.1.0'\n")
    assert list(user.install(wheel)["errors"]) == ["abi.torch-mismatch"]


def test_a_file_of_requirements_with_an_editable_folder_a_submodule_and_a_cache(user):
    (user.folder / "vendored").mkdir()
    (user.folder / "vendored/four.h").write_text("#define FOUR 4")
    commit(user.folder / "vendored")
    files = {
        "main.cpp": MODULE % ('#include "sub/four.h"', "ext", "FOUR"),
        "src/live/__init__.py": "from .ext import *",
    }
    build = ("cp -r src/live out", "ccache $CXX -c -fPIC -I$PY main.cpp", "$CXX -shared main.o -o out/live/ext.so")
    project = user.plain_project("live", files, *build)
    commit(project, ["submodule", "add", "../vendored", "sub"])
    subprocess.run([*GIT, "-C", project, "submodule", "deinit", "--all"], check=True, capture_output=True)
    cache = user.folder / "bin/ccache"
    cache.parent.mkdir()
    cache.write_text(
        f'#!/bin/sh\ncase "$*" in *-fPIC\\ -I*main.cpp) echo "$1" >> {user.folder}/cached; esac\nexec "$@"\n'
    )
    cache.chmod(0o755)
    (user.folder / "r.txt").write_text(f"torch\nabsent; python_version < '3'\n-e {project}\n")
    report = user.install("-r", user.folder / "r.txt", PATH=f"{cache.parent}:{os.environ['PATH']}")
    assert (report["errors"], report["installed"], user.answer("live")) == ({}, "live 1.0", 4)
    assert (user.folder / "cached").read_text().split() == [report["plan"]["compiler"]["path"]]
    assert not os.listdir(project / "sub")
    (project / "src/live/__init__.py").write_text("answer = lambda: 5")
    assert user.answer("live") == 5


def test_an_archive_whose_download_fails_is_built_and_a_later_failure_takes_it_back(user):
    (user.folder / "tiny-1").mkdir()
    (user.folder / "tiny-1/setup.py").write_text(PREBUILT)
    (user.folder / "tiny-1/tiny.py").touch()
    archive = shutil.make_archive(user.folder / "tiny-1", "gztar", user.folder, "tiny-1")
    before = user.snapshot(user.prefix)
    report = user.install(archive, user.plain_project("broken", {}, "false"))
    assert kinds(report["sources"][0]) == ["prebuilt"] and report["sources"][0]["wheel"]
    assert report["errors"] and not report["installed"] and user.snapshot(user.prefix) == before


def test_a_name_takes_a_wheel_that_works_unless_it_is_an_old_placeholder(user):
    user.publish("ready", {"ready.py": "answer = lambda: 6"})
    assert user.install("ready", "--cxx", "/no/compiler")["installed"] == "ready 0.1" and user.answer("ready") == 6
    user.plain_project("ready", {}, "echo 'answer = lambda: 7' > out/ready.py")
    shutil.make_archive(user.folder / "ready-1.0", "gztar", user.folder, "ready")
    assert user.install("ready")["installed"] == "ready 1.0" and user.answer("ready") == 7


def test_no_secret_reaches_the_store_and_the_copy_is_private(user):
    project = user.plain_project("secretive", {}, "echo c++ $CXXFLAGS | tee commands", "env")
    commit(project)
    subprocess.run([*GIT, "-C", project, "update-server-info"], check=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:FAKEsecret1@127.0.0.1:{server.server_port}/.git"
        variables = {"CXXFLAGS": '-DKEY="FAKEsecret2"', "ANYTHING": "FAKEsecret3", "no_proxy": "127.0.0.1"}
        report = user.install(url, **variables)
        server.shutdown()
    assert report["installed"] and "FAKEsecret" not in json.dumps(report)
    assert subprocess.run(["grep", "-rl", "FAKEsecret", user.store]).returncode == 1
    assert Path(report["log"]).parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_an_install_that_a_signal_ends_is_taken_back(user, number):
    (user.site / "slow.py").write_text("the old one")
    started = user.folder / "started"
    wheel = user.publish("slow", {"slow.py": f"import time; open({str(started)!r}, 'w'); time.sleep(5)"})
    before = set(user.site.iterdir()) - {user.site / "__pycache__"}
    with subprocess.Popen(["env", "--default-signal", *user.command("install", wheel)], env=user.env) as doctor:
        while not started.exists() and doctor.poll() is None:
            time.sleep(0.02)
        doctor.send_signal(number)
    if number == signal.SIGKILL:
        done = subprocess.run([*user.command("store")[:4], "list"], env=user.env, capture_output=True, text=True)
        assert "taken back" in " ".join(done.stderr.split())
    assert (user.site / "slow.py").read_text() == "the old one"
    assert set(user.site.iterdir()) - {user.site / "__pycache__"} == before

import subprocess
import venv
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from moedoctor.probes.machine.python import import_torch, probe_python, read_torch


def test_the_files_say_what_the_running_torch_says():
    python = probe_python()
    assert python.torch.path.resolve() == Path(torch.__file__).parent.resolve()
    assert python.torch.version == Version(str(torch.__version__))
    assert python.torch.cuda == (torch.version.cuda and Version(torch.version.cuda))
    imported = import_torch(python)
    assert python.torch.cxx11_abi == imported.cxx11_abi == torch._C._GLIBCXX_USE_CXX11_ABI
    assert (imported.error, imported.moecore_error) == (None, None)


@pytest.mark.parametrize("abi", [0, 1])
def test_the_abi_is_read_from_a_real_library(abi, write, tmp_path):
    code = """#include <string>
    namespace c10 { struct SourceLocation {}; struct Error { Error(SourceLocation, std::string); };
    Error::Error(SourceLocation, std::string) {} }"""
    source = write("lib/c10.cpp", code)
    flags = ["-shared", "-fPIC", "-s", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]
    subprocess.run(["g++", *flags, source, "-o", source.with_name("libc10.so")], check=True)
    assert read_torch(tmp_path).cxx11_abi is bool(abi)


@pytest.mark.parametrize(
    ("text", "version", "cuda"),
    [
        ("__version__ = '1.10.1+cu113'\ncuda = '11.3'\nhip = None", "1.10.1+cu113", "11.3"),
        ("__version__ = '2.6.0a0+nv25.01'\ncuda: Optional[str] = '12.8'", "2.6.0a0+nv25.01", "12.8"),
        ("__version__ = '2.1.0-vendor build'\ncuda = None", "2.1.0", None),
        ("__version__ = (", None, None),
    ],
)
def test_version_files(text, version, cuda, write):
    found = read_torch(write("torch/version.py", text).parent)
    assert (found.version, found.cuda) == (version and Version(version), cuda and Version(cuda))


def test_copies_come_in_the_order_of_import(write, tmp_path, env, monkeypatch):
    venv.create(tmp_path / "venv")
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    folders = ["here", "extra", site, "linked"]
    paths = [write(f"{folder}/moecore/__init__.py", "raise SystemExit").parent for folder in folders]
    write(site / "linked.pth", str(tmp_path / "linked"))
    write("here/torch/notes.txt")
    write("here/json.py", "raise SystemExit")
    (tmp_path / "alias").symlink_to("extra")
    monkeypatch.chdir(tmp_path / "here")

    python = probe_python(tmp_path / "venv/bin/python", env={**env, "PYTHONPATH": f"{tmp_path}/extra:{tmp_path}/alias"})
    assert [copy.path for copy in python.copies["moecore"]] == paths
    sources = [copy.source for copy in python.copies["moecore"]]
    assert sources == ["working directory", "PYTHONPATH", "site-packages", ".pth file"]
    assert python.torch is None


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("print('noise', end=''); raise OSError('no libcudnn')", "OSError: no libcudnn"),
        ("import os; os.kill(os.getpid(), 9)", "The process was killed by SIGKILL"),
        ("import time; time.sleep(60)", "The process did not finish in 3 s"),
    ],
)
def test_a_torch_that_fails_to_import(code, error, write, tmp_path, env):
    write("torch/__init__.py", code)
    env["PYTHONPATH"] = str(tmp_path)
    assert import_torch(probe_python(env=env), timeout=3, env=env).error == error


def test_a_program_that_is_not_python():
    assert probe_python("true").problem == "true gave an unexpected answer"


@pytest.mark.parametrize(
    ("version", "pins"),
    [
        ("2.5.1+cu124", ("nccl==2.21",)),
        ("2.10.0+cu128", ("nccl==2.27",)),
        ("2.10.0+cu130", ("nccl==2.28",)),
        ("2.6.0", ()),
    ],
)
def test_another_releases_metadata_is_passed_over(version, pins, write):
    for release, nccl in (("2.5.1", "2.21"), ("2.10.0", "2.27"), ("2.10.0+cu130", "2.28")):
        write(f"torch-{release}.dist-info/METADATA", f"Requires-Dist: nccl=={nccl}\n")
    assert read_torch(write("torch/version.py", f"__version__ = '{version}'").parent).pins == pins

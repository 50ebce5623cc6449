import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from moedoctor.extensions.targets import choose_targets
from moedoctor.extensions.toolchain_checks import refusal_by_torch
from moedoctor.extensions.variables import Variables
from moedoctor.probes.machine.driver import Driver, Gpu
from moedoctor.probes.machine.python import read_torch
from moedoctor.toolchain import fetch
from moedoctor.toolchain.failure import BuildFailed
from moedoctor.toolchain.pair import Toolchain

TORCH = read_torch(Path(torch.__file__).parent)


def test_the_exports_survive_the_shell_and_keep_what_the_user_has():
    odd = """/a b/$HOME/`x`/it's "q"\n!"""
    script = Variables({"A": odd}, {"CPATH": odd, "LIBRARY_PATH": "/l", "LDFLAGS": "-L/l"}, ("B",)).script()
    show = 'printf "%s|" "$A" "$CPATH" "$LIBRARY_PATH" "$LDFLAGS" "${B-gone}"'
    env = {"CPATH": "/own", "LDFLAGS": "-s", "B": "1"}
    shown = subprocess.check_output(["/bin/sh", "-uc", f"{script}\n{show}"], env=env, text=True)
    assert shown == f"{odd}|{odd}:/own|/l|-L/l -s|gone|"


def test_env_gives_an_nvcc_that_sees_the_wheels_and_the_same_plan_twice(user):
    script = user.doctor("env", CUDA_HOME="/no/such/folder").stdout
    (user.folder / "a.cu").write_text("#include <cusparse.h>\n#include <nccl.h>\n")
    again = f'{script}\nunset CPATH; nvcc -E "$0/a.cu" >/dev/null && "$@"'
    assert (
        subprocess.check_output(["sh", "-c", again, user.folder, *user.command("env")], env=user.env, text=True)
        == script
    )


def test_another_compiler_or_torch_gets_other_folders(user):
    def jit_folder(*arguments):
        return json.loads(user.doctor("env", "--json", *arguments).stdout)["plan"]["set"]["TORCH_EXTENSIONS_DIR"]

    wrapper = user.folder / "g++"
    wrapper.write_text('#!/bin/sh\nexec g++ "$@"\n')
    wrapper.chmod(0o755)
    folders = {jit_folder(), jit_folder("--cxx", wrapper)}
    (user.site / "torch").mkdir()
    for name in ("__init__.py", "version.py"):
        shutil.copy(TORCH.path / name, user.site / "torch")
    assert len({*folders, jit_folder()}) == 3


def test_a_toolkit_of_another_major_version_is_never_taken(user):
    (user.site / "torch").mkdir()
    (user.site / "torch/__init__.py").touch()
    (user.site / "torch/version.py").write_text("__version__ = '1.5.0'\ncuda = '9.2'\n")
    done = user.doctor("env")
    assert (done.returncode, done.stdout) == (1, "false\n")
    assert "[toolkit.torch-mismatch]" in done.stderr
    assert "moedoctor build" not in done.stderr


@pytest.mark.parametrize(
    ("asked", "variable", "expected"),
    [
        ((), "", "8.6+PTX"),
        ((), "native", "8.6+PTX"),
        ((), "9.0a, 7.5;Ada", "7.5;8.9+PTX;9.0a"),
        (("sm_90", "80"), "7.5", "8.0;9.0+PTX"),
    ],
)
def test_arch_lists(monkeypatch, asked, variable, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", variable)
    assert choose_targets(asked, Driver(gpus=(Gpu(0, "A10", (8, 6)),)), TORCH).arch_list == expected


def test_an_arch_that_torch_does_not_know_is_refused():
    with pytest.raises(BuildFailed, match=r"cannot build for 9\.9"):
        choose_targets(["9.9"], Driver(), TORCH)


@pytest.mark.parametrize(
    ("cuda", "gcc", "expected"),
    [("11.7", "12.2", "compiler.too-new"), ("11.7", "11.4", None), ("13.0", "7.5", "compiler.too-old")],
)
def test_torch_has_limits_of_its_own(cuda, gcc, expected):
    refusal = refusal_by_torch(Toolchain(Path("nvcc"), Version(cuda), Path("g++"), "gcc", Version(gcc)), TORCH)
    assert (refusal and refusal.id) == expected


@pytest.mark.parametrize(
    ("version", "pybind11", "cuda", "gcc", "expected"),
    [
        ("2.13.0", (3, 0), "13.0", "10.4", None),
        ("2.14.1", (3, 1), "13.0", "10.4", "compiler.too-old"),
        ("2.2.2", (2, 11), "12.1", "12.2", "compiler.known-bug"),
        ("2.3.1", (2, 12), "12.1", "12.2", None),
        ("2.3.1", (2, 12), "12.4", "13.2", "compiler.known-bug"),
        ("2.4.1", (2, 12), "12.4", "13.2", None),
    ],
)
def test_pairs_that_fail_only_in_torchs_headers(version, pybind11, cuda, gcc, expected):
    torch = replace(TORCH, version=Version(version), cpp_extension=replace(TORCH.cpp_extension, pybind11=pybind11))
    refusal = refusal_by_torch(Toolchain(Path("nvcc"), Version(cuda), Path("g++"), "gcc", Version(gcc)), torch)
    assert (refusal and refusal.id) == expected


@pytest.mark.parametrize(
    ("cuda", "source", "release"), [("12.8", "conda", "12.8"), ("12.5", "conda", "12.4"), ("13.2", "pypi", "13.2.1")]
)
def test_a_fetched_toolkit_follows_torch(cuda, source, release):
    download = fetch.pick_for_torch(Version(cuda))
    assert (download.source, download.cuda) == (source, release)

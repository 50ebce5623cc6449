"""`check` on Debian's own CUDA 11.2, Python and glibc headers, laid over this system."""

import shutil
from pathlib import Path

import pytest
from packaging.version import Version

from moedoctor.kernels import compiling
from moedoctor.system.workspace import Workspace
from moedoctor.toolchain.pair import Toolchain

ROUTINE = {"driver.missing", "driver.no-gpu", "build.out-of-memory", "nccl.headers-missing", "toolkit.torch-mismatch"}
# As in torch 1.13, whose table has the last gcc that it takes. Later ones have the first that is refused.
OLD_BUILDER = """\
flags = ['-std=c++14']
CUDA_GCC_VERSIONS = {
    '11.2': ((5, 0, 0), (10, 2, 1)),
}
def check():
    from pkg_resources import packaging
    if compiler_version > newest: raise RuntimeError(CUDA_MISMATCH_MESSAGE)
"""


@pytest.fixture
def cuda_11(machine, toolchain):
    machine.on_a_copy_of_debian(toolchain("debian-cuda-11.2"))
    machine.torch_for("11.7", "1.13.1")
    machine.write(machine.site / "torch/utils/cpp_extension.py", OLD_BUILDER)
    machine.write(machine.site / "torch/include/ATen/ATen.h")
    shutil.rmtree(machine.root / "path/moecore")
    del machine.env["CUDA_HOME"]
    machine.env |= {"PATH": f"/usr/bin:{machine.env['PATH']}", "CXX": "g++-10"}


def test_debians_toolkit_with_its_own_gcc(machine, cuda_11):
    report = machine.check()
    assert set(report.ids) <= ROUTINE and not report.errors and report.works["build_extensions"]["ok"]
    tools = report.facts["extension_tools"]
    assert (tools["home"]["path"], tools["nvcc_host"]["compiler"]["version"]) == ("/usr", "10.2.1")


def test_a_missing_compiler_is_not_taken_for_missing_headers_and_libraries(machine, cuda_11):
    machine.env["CXX"] = "g++-0"
    assert set(machine.assert_cured("compiler.missing").ids) <= {*ROUTINE, "compiler.missing"}


def test_a_minor_difference_stops_an_old_torch_with_an_old_setuptools(machine, cuda_11):
    versions = "pkg_resources/_vendor/packaging/version.py"
    machine.offer("setuptools", "69.0", versions, "def major(): pass")
    machine.write(machine.site / versions, "def release(): pass")
    report = machine.check("--quick")
    assert report.errors == ["toolkit.torch-mismatch"]
    assert not machine.check("--quick", before=report.command("toolkit.torch-mismatch")).errors


@pytest.mark.parametrize("arguments", [[], ["--quick"]])
def test_a_real_nvcc_that_does_not_know_torchs_standard(arguments, machine, cuda_11):
    machine.write(machine.site / "torch/utils/cpp_extension.py", "flags = ['-std=c++20']")
    report = machine.check(*arguments)
    assert report.errors == ["compiler.cxx-standard"] and "-std=c++20" in report.text("compiler.cxx-standard")


def test_case_c_a_real_nvcc_that_cannot_read_gcc_11s_functional(machine, cuda_11, toolchain):
    # CUDA 11.5 and 11.6 cannot be installed. 11.2 has their fault, once it takes gcc 11 and its __is_same as they do.
    machine.run("--help", before="sed -i 's/__GNUC__ > 10/__GNUC__ > 11/' /usr/include/crt/host_config.h")
    gcc = next(toolchain("gcc-11").glob("bin/*-conda-linux-gnu-gcc"))
    machine.env["CC"] = machine.script("bin/gcc", f'exec {gcc} -D__is_same=__is_same_as -idirafter /usr/include "$@"')
    assert "parameter packs not expanded" in machine.assert_cured("compiler.known-bug").text("compiler.known-bug")


def test_a_real_glibc_that_is_too_new_for_a_real_toolkit(machine, toolchain):
    prefix, headers = toolchain("cuda-12.0"), toolchain("debian-glibc-2.41") / "usr/include"
    machine.torch_for("12.0")
    machine.env |= {"CUDA_HOME": prefix, "CPATH": prefix / "targets/x86_64-linux/include"}
    flags = f"-idirafter {headers}/x86_64-linux-gnu -idirafter /usr/include"
    gcc = next(toolchain("gcc-11").glob("bin/*-conda-linux-gnu-gcc"))
    machine.env["CC"] = machine.script("bin/gcc", f'exec {gcc} --sysroot={headers.parents[1]} {flags} "$@"')
    assert "cospi" in machine.assert_cured("toolkit.glibc-conflict").text("toolkit.glibc-conflict")
    # moecore's own kernels need no such fix.
    cxx = gcc.with_name(gcc.name.replace("gcc", "g++"))
    script = f'case "$*" in *-shared*) exec {cxx} "$@";; esac\nexec {cxx} --sysroot={headers.parents[1]} {flags} "$@"'
    pair = Toolchain(prefix / "bin/nvcc", Version("12.0"), machine.script("bin/g++", script), "gcc", Version("11"))
    with Workspace(machine.root / "store") as workspace:
        assert compiling.trial(pair, ["sm_80"], workspace) is None


def test_condas_compiler_with_debians_python(machine, toolchain):
    if not [*Path("/usr/include").glob("*-linux-gnu/python3*/pyconfig.h")]:
        pytest.skip("needs Debian's python3-dev")
    machine.python = "/usr/bin/python3"
    machine.env["PYTHONPATH"] = f"{machine.env['PYTHONPATH']}:{machine.site}"
    machine.env["CXX"] = next(toolchain("gcc-11").glob("bin/*-g++"))
    assert "does not search" in machine.assert_cured("python.headers-missing").text("python.headers-missing")
    exports = f'eval "$(moedoctor env --python {machine.python} --cxx $CXX)"'
    assert not machine.check(before=exports).errors

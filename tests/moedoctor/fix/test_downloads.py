"""The fixes that download something, run for real."""

import shutil
import sysconfig

import pytest

pytestmark = pytest.mark.usefixtures("online")


def without_toolkits(machine):
    del machine.env["CUDA_HOME"]
    machine.hide_from_path("nvcc")
    machine.in_a_namespace('for each in /usr/local/cuda*; do [ ! -d "$each" ] || mount -t tmpfs none "$each"; done')


def test_a_compiler_where_the_only_one_is_too_old(machine, toolchain):
    machine.hide_from_path("*++*")
    machine.env["CXX"] = next(toolchain("gcc-7.5").glob("bin/*-g++"))
    assert "micromamba create" in machine.assert_cured("compiler.too-old").command("compiler.too-old")
    # In a new shell, it is not downloaded again.
    assert machine.check("--quick").command("compiler.too-old").startswith("export CC=")


def test_a_toolkit_from_pypi_where_there_is_none(machine):
    machine.torch_for("13.0")
    without_toolkits(machine)
    machine.assert_cured("toolkit.missing")


def test_a_toolkit_from_conda_forge_for_an_older_torch(machine, toolkit):
    if toolkit.version.major == 12:
        pytest.skip("needs a toolkit that is not CUDA 12")
    machine.torch_for("12.0")
    machine.assert_cured("toolkit.torch-mismatch")


def test_a_toolkit_for_moecore_alone(machine, fresh):
    # The fix is a build, which takes minutes on the real sources.
    (machine.root / "path/moedoctor").unlink()
    shutil.copytree(fresh.root, machine.root / "path", dirs_exist_ok=True)
    machine.torch_for(None)
    machine.env["TORCH_CUDA_ARCH_LIST"] = "8.0"
    without_toolkits(machine)
    machine.assert_cured("toolkit.missing", "--quick")


def test_the_parts_that_a_conda_toolkit_lacks(machine):
    prefix = machine.conda_environment("cuda-nvcc-tools", "cuda-version=12.4")
    machine.torch_for("12.4")
    machine.env |= {"CUDA_HOME": prefix, "CPATH": prefix / "targets/x86_64-linux/include"}
    project = machine.write("project/setup.py", "CUDAExtension('ext', ['ext.cpp'])").parent
    machine.write(project / "ext.cpp", "#include <cuda_runtime.h>")
    machine.assert_cured("toolkit.headers-missing", "--quick", "--project", project)
    machine.write(project / "ext.cpp", "#include <cuda_profiler_api.h>")
    machine.assert_cured("toolkit.headers-missing", "--quick", "--project", project)
    machine.write(project / "setup.py", "CUDAExtension('ext', ['ext.cpp'], libraries=['nvrtc'])")
    machine.assert_cured("link.library-missing", "--quick", "--project", project)


def test_the_old_libstdcxx_of_a_conda_environment(machine):
    prefix = machine.conda_environment(f"python={sysconfig.get_python_version()}", "libstdcxx-ng=9")
    machine.python = prefix / "bin/python"
    machine.env["PYTHONPATH"] = f"{machine.env['PYTHONPATH']}:{machine.site}"
    machine.write(machine.site / "pkg/__init__.py", "import torch\nfrom . import _C\n")
    machine.extension("pkg/_C", declare="#include <vector>", call="std::vector<int>().push_back(1)")
    # As the real torch's, and unlike a RUNPATH, this lets the interpreter's own library folder be searched.
    lib = machine.site / "torch/lib"
    machine.library(lib / "libtorch_global_deps.so", "", lib / "libc10.so", "-Wl,--disable-new-dtags,-rpath,$ORIGIN")
    report = machine.check("--module", "pkg")
    assert set(report.errors) == {"loader.libstdcxx-too-old"}
    assert "micromamba install" in report.command(report.errors[0])
    status, result = machine.fix("--yes", "--module", "pkg")
    assert status == 0 and result["applied"], result
    assert machine.fix("--undo")[1]["undone"] and machine.check("--module", "pkg").errors == report.errors


def test_debians_compiler_where_there_is_none(machine):
    machine.hide_from_path("*++*", "micromamba", "mamba", "conda")
    machine.env["PATH"] += ":/usr/bin"
    machine.on_a_copy_of_debian()
    machine.run("--help", before="apt-get remove -y g++ 'g++-*' 'clang*'")
    assert "apt-get install g++" in machine.assert_cured("compiler.missing").command("compiler.missing")


def test_the_headers_of_debians_python_without_root(machine):
    machine.on_a_copy_of_debian()
    machine.python = "/usr/bin/python3"
    machine.env["PYTHONPATH"] = f"{machine.env['PYTHONPATH']}:{machine.site}"
    machine.run("--help", before="apt-get update; rm -rf /usr/include/python3* /usr/include/*/python3*")
    machine.wrapper += ["unshare", "--map-user=1000", "--map-group=1000"]
    assert "sudo" not in machine.assert_cured("python.headers-missing").command("python.headers-missing")

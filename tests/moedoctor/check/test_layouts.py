"""`check` on clusters, in containers, under WSL 2 and on a Python without headers, each laid out from real parts."""

import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROUTINE = {"driver.missing", "driver.no-gpu", "build.out-of-memory"}
MATHS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h")
WSL_KERNEL = """#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>
int uname(utsname* name) noexcept {
    int status = syscall(SYS_uname, name);
    strcpy(name->release, "5.15.167.4-microsoft-standard-WSL2");
    return status;
}"""
LIBCUDA = """extern "C" {
int cuInit(int) { return %d; }
int cuDriverGetVersion(int* version) { *version = %d; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int) { *device = 0; return 0; }
int cuDeviceGetName(char*, int, int) { return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { *value = attribute == 75 ? 8 : 0; return 0; }
}"""


def link_all(source, target, *but):
    target.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name not in but:
            (target / entry.name).symlink_to(entry)


def install_toolkit(toolkit, root):
    """nvcc is copied, since a link would be followed back. The maths headers are left out."""
    link_all(toolkit.root, root, "bin", "include", "targets")
    link_all(toolkit.root / "bin", root / "bin", "nvcc")
    link_all(toolkit.root / "include", root / "include", *MATHS, "nccl.h")
    shutil.copy(toolkit.nvcc, root / "bin")
    for target in toolkit.root.glob("targets/*"):
        link_all(target, root / "targets" / target.name, "include")
        (root / "targets" / target.name / "include").symlink_to(root / "include")


def release(toolkit):
    return f"{toolkit.version.major}.{toolkit.version.minor}"


def test_a_python_without_its_headers(machine):
    prefix, stdlib = machine.root / "python", Path(sysconfig.get_path("stdlib"))
    settings = [path.name for path in stdlib.glob("_sysconfigdata*.py")]
    copied = prefix / stdlib.relative_to(sys.base_prefix)
    link_all(stdlib, copied, "site-packages", "__pycache__", *settings)
    for name in settings:
        (copied / name).write_text((stdlib / name).read_text().replace(sys.base_prefix, str(prefix)))
    for library in Path(sys.base_prefix).glob("lib/libpython*"):
        (prefix / "lib" / library.name).symlink_to(library)
    whole, machine.python = machine.python, machine.write(prefix / "bin/python")
    shutil.copy(whole, machine.python)
    machine.env["PYTHONPATH"] = f"{machine.env['PYTHONPATH']}:{machine.site}"

    report = machine.check("--quick")
    assert report.errors == ["python.headers-missing"] and report.works["build_extensions"]["ok"] is False
    text = report.text("python.headers-missing")
    assert f"{prefix}/include" in text and "apt" not in text, "the system's package would not serve this Python"
    machine.python = whole
    assert not machine.check("--quick").errors


def test_a_part_of_nvcc_that_may_not_be_run(machine, toolkit):
    root = machine.env["CUDA_HOME"] = machine.root / "cuda"
    install_toolkit(toolkit, root)
    (root / "nvvm").unlink()
    link_all(toolkit.root / "nvvm", root / "nvvm", "bin")
    machine.script(root / "nvvm/bin/cicc", f'exec {shlex.quote(str(toolkit.root))}/nvvm/bin/cicc "$@"').chmod(0o644)
    machine.assert_cured("fs.permission")


def test_nvidias_wheels_of_two_releases(machine, toolkit):
    root = machine.env["CUDA_HOME"] = machine.site / f"nvidia/cu{toolkit.version.major}"
    install_toolkit(toolkit, root)
    machine.offer("nvidia_nvvm", f"{release(toolkit)}.1", "nvvm.txt")
    machine.publish("cuda_toolkit", f"{release(toolkit)}.1", requirements=[f"nvidia-nvvm=={release(toolkit)}.1"])
    shutil.rmtree(next(machine.site.glob("cuda_toolkit-*")))
    machine.record("nvidia_nvvm", f"{toolkit.version.major}.99.1", machine.write(machine.site / "nvvm.txt").name)
    machine.assert_cured("toolkit.inconsistent", "--quick")


def test_the_hpc_sdk(machine, toolkit):
    sdk, version = machine.root / "hpc_sdk/Linux_x86_64/25.9", release(toolkit)
    home = sdk / "cuda" / version
    install_toolkit(toolkit, home)
    for name in ("bin", "include", "lib64", "nvvm"):
        (sdk / "cuda" / name).symlink_to(f"{version}/{name}")
    for header in (
        *(f"math_libs/{version}/include/{name}" for name in MATHS),
        f"comm_libs/{version}/nccl/include/nccl.h",
    ):
        machine.write(sdk / header)
    machine.write(sdk / "compilers/bin/nvcc", f'#!/bin/sh\nexec "$(dirname "$0")/../../cuda/{version}/bin/nvcc" "$@"')

    machine.env["NVHPC_ROOT"] = sdk
    assert str(home) in [each["root"] for each in machine.check("--quick").facts["toolkits"]]

    del machine.env["CUDA_HOME"]
    machine.env["PATH"] = f"{sdk}/compilers/bin:{machine.env['PATH']}"
    report = machine.check("--quick")
    assert report.errors == ["toolkit.bad-home"]
    assert report["toolkit.bad-home"]["fixes"][0]["command"] == f"export CUDA_HOME={shlex.quote(str(home))}"

    machine.env["CUDA_HOME"] = sdk / "cuda"
    report = machine.check("--quick")
    assert not report.errors
    fixes = [each["fixes"][0]["command"] for each in report.findings if each["id"].endswith("headers-missing")]
    after = machine.check("--quick", before="\n".join(["true", *fixes]))
    assert set(after.ids) <= ROUTINE, after.findings


def test_environment_modules(machine, toolkit, toolchain):
    if toolkit.version.major == 12:
        pytest.skip("needs a toolkit that is not CUDA 12")
    old, root, version = toolchain("cuda-12.0"), machine.root / "apps/CUDA", release(toolkit)
    install_toolkit(toolkit, root)
    for name, prefix in {"CUDA/12.0.1": old, f"CUDA/{version}.2": root, "CUDA/99.0": old, "cudnn/13.0": old}.items():
        paths = f"prepend-path PATH {prefix}/bin\nprepend-path CPATH {prefix}/include"
        machine.write(f"modules/{name}", f"#%Module\nconflict CUDA\nsetenv EBROOTCUDA {prefix}\n{paths}\n")
    del machine.env["CUDA_HOME"]
    machine.env["MODULEPATH"] = f"{machine.root}/absent:{machine.root}/modules"
    login = (
        f'module() {{ eval "$({toolchain("environment-modules")}/bin/modulecmd sh "$@")"; }}\nmodule load CUDA/12.0.1'
    )

    report = machine.check("--quick", before=login)
    assert report.errors == ["toolkit.torch-mismatch"]
    command = report.command("toolkit.torch-mismatch")
    assert command == f"module unload CUDA/12.0.1 && module load CUDA/{version}.2"
    after = machine.check("--quick", before=f"{login}\n{command}")
    assert not after.errors and after.facts["extension_tools"]["home"]["path"] == str(root)


def test_wsl_2(machine, toolkit):
    if machine.check("--quick").facts["driver"]["cuda"]:
        pytest.skip("this machine has a driver of its own")
    major = toolkit.version.major
    windows = machine.root / "usr/lib/wsl/lib"
    program_files = machine.write("mnt/c/Program Files (x86)/CUDA/v11.8/bin/nvcc.exe", "MZ").parent
    machine.env["PATH"] += f":{windows}:{program_files}"
    machine.env |= {"LD_PRELOAD": machine.library("kernel.so", WSL_KERNEL), "LD_LIBRARY_PATH": windows}
    assert "in Windows" in machine.check("--quick").text("driver.missing")

    machine.library(windows / "libcuda.so.1", LIBCUDA % (0, (major - 1) * 1000))
    assert "in Windows" in machine.check("--quick").text("driver.too-old")

    machine.library(windows / "libcuda.so.1", LIBCUDA % (0, major * 1000 + 90))
    linux = machine.library("usr/lib/x86_64-linux-gnu/libcuda.so.1", LIBCUDA % (100, major * 1000))
    machine.env["LD_LIBRARY_PATH"] = f"{linux.parent}:{windows}"
    report = machine.check("--quick")
    assert report.errors == ["loader.wrong-library"] and "driver.missing" not in report.ids
    after = machine.check("--quick", before=report["loader.wrong-library"]["fixes"][0]["command"])
    assert after.facts["host"]["wsl"] and after.facts["driver"]["gpus"] and not after.errors
    assert not [each for each in after.ids if each.startswith(("driver", "loader", "probe"))]


def test_a_runtime_image_that_was_started_without_its_gpus(machine, toolkit):
    if machine.check("--quick").facts["driver"]["cuda"] or Path(sys.base_prefix).is_relative_to("/usr/local"):
        pytest.skip("needs a machine with no driver, and a Python outside /usr/local")
    shutil.copy(toolkit.library("libcudart.so"), machine.write("local/cuda/lib64/libcudart.so"))
    del machine.env["CUDA_HOME"]
    machine.hide_from_path("nvcc")
    hide = f"mount -t tmpfs none {toolkit.root}; mount --bind ../local /usr/local"
    machine.in_a_namespace(f"{hide}; mount -t tmpfs none /run; touch /run/.containerenv")
    report = machine.check("--quick")
    assert not report.errors and report.facts["host"]["container"]
    assert "--gpus all" in report.text("driver.missing") and "-devel image" in report.text("toolkit.missing")


def test_a_conda_toolkit_that_is_not_activated(machine, toolchain):
    prefix = machine.env["CUDA_HOME"] = toolchain("cuda-12.0")
    machine.torch_for("12.0")
    machine.env |= dict.fromkeys(("CC", "CXX"), next(prefix.glob("bin/*-g++")))
    report = machine.check("--quick")
    assert report.errors == ["toolkit.headers-missing"]
    assert not machine.check("--quick", before=report.command("toolkit.headers-missing")).errors


def test_a_toolkit_that_is_installed_where_torch_does_not_look(machine, toolkit):
    root = machine.env["CUDA_ROOT"] = machine.root / "cuda"
    shutil.copytree(toolkit.root / "bin", root / "bin", ignore=lambda _, names: set(names) - {"nvcc", "nvcc.profile"})
    for name in ("include", "lib64"):
        (root / name).symlink_to(f"../real/{name}")
    del machine.env["CUDA_HOME"]
    machine.env["PATH"] = ":".join(
        each for each in machine.env["PATH"].split(":") if not shutil.which("nvcc", path=each)
    )
    machine.in_a_namespace(f"mkdir -p ../real; mount --rbind {toolkit.root} ../real; mount -t tmpfs none /usr/local")
    assert not machine.assert_cured("toolkit.missing", "--quick").errors
    project = machine.write("project/setup.py", "CUDAExtension('ext', ['kernel.cu'])").parent
    machine.write(project / "kernel.cu")
    assert machine.assert_cured("toolkit.missing", "--quick", "--project", project).errors


@pytest.mark.parametrize(
    ("finding_id", "folder", "status"),
    [
        ("driver.mismatch", "compat", 804),
        ("driver.mismatch", "old", 803),
        ("loader.wrong-library", "stubs", 34),
        ("loader.wrong-library", "copied", 999),
    ],
)
def test_a_libcuda_that_hides_the_drivers(finding_id, folder, status, machine, toolkit):
    if machine.check("--quick").facts["driver"]["cuda"]:
        pytest.skip("this machine has a driver of its own")
    paths = [
        machine.library(f"{name}/libcuda.so.1", LIBCUDA % (answer, toolkit.version.major * 1000 + 90)).parent
        for name, answer in ((folder, status), ("driver", 0))
    ]
    machine.env["LD_LIBRARY_PATH"] = ":".join(map(str, paths))
    with (machine.site / "torch/__init__.py").open("a") as file:
        file.write("cuda.is_available = lambda: True\n")
    machine.assert_cured(finding_id)

"""`check` beside a real driver. Each fault is a real library in the wrong place, and is first shown to be one."""

import os
import re
import shutil

import pytest

# It compiles a kernel to PTX and has the driver load that, as Tutel does.
LOADS_PTX = """#include <cuda.h>
#include <nvrtc.h>
extern "C" int load() {
    nvrtcProgram program;
    static char ptx[1 << 16];
    nvrtcCreateProgram(&program, "__global__ void kernel() {}", nullptr, 0, nullptr, nullptr);
    if (nvrtcCompileProgram(program, 0, nullptr) || nvrtcGetPTX(program, ptx)) return -1;
    CUcontext context;
    CUmodule module;
    cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
    return cuModuleLoadData(&module, ptx);
}"""


@pytest.fixture
def with_driver(machine):
    """Returns what puts a folder in front of the driver's."""
    del machine.env["CUDA_VISIBLE_DEVICES"]
    path = machine.env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    with (machine.site / "torch/__init__.py").open("a") as file:
        file.write("cuda.is_available = lambda: ctypes.CDLL('libcuda.so.1').cuInit(0) == 0\n")
    return lambda folder: machine.env.update(LD_LIBRARY_PATH=f"{folder}:{path}".rstrip(":"))


def answer(machine, library, call):
    return int(machine.shell(f"{machine.python} -c 'import ctypes; print(ctypes.CDLL(\"{library}\").{call})'")[2])


@pytest.mark.gpu
def test_a_sound_driver(machine, with_driver):
    report = machine.check()
    assert report.facts["driver"]["gpus"] and not [each for each in report.ids if each.startswith("driver.")]
    machine.env["CUDA_VISIBLE_DEVICES"] = ""
    machine.assert_cured("driver.no-gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("names", ["libcuda.so.1", "libnvidia-ml.so.1", "lib*.so.1"])
def test_the_libraries_of_another_driver(names, machine, with_driver, toolchain):
    for library in toolchain("debian-driver").rglob(names):
        shutil.copy(library, machine.write(f"old/{library.name}"))
    with_driver(machine.root / "old")
    assert answer(machine, "libcuda.so.1", "cuInit(0)") or answer(machine, "libnvidia-ml.so.1", "nvmlInit_v2()")
    machine.assert_cured("driver.mismatch")


@pytest.mark.gpu
def test_the_toolkits_stub_under_the_drivers_name(machine, with_driver, toolchain):
    stub = shutil.copy(toolchain("stubs") / "lib/stubs/libcuda.so", machine.write("lib/libcuda.so.1"))
    with_driver(stub.parent)
    assert answer(machine, "libcuda.so.1", "cuInit(0)") == 34
    machine.assert_cured("loader.wrong-library")


@pytest.mark.gpu
def test_case_b_an_nvrtc_whose_ptx_is_too_new_for_the_driver(machine, with_driver, toolchain, toolkit):
    cuda = machine.check("--quick").facts["driver"]["cuda"]
    if not (re.fullmatch(r"13\.[0-3]", cuda) and str(toolkit.version).startswith(cuda) and toolkit.nvrtc):
        pytest.skip("needs a driver for CUDA 13.0 to 13.3, and its toolkit with NVRTC")
    lib, stubs = toolkit.nvrtc.path.parent, toolchain("stubs") / "lib/stubs"
    flags = (f"-I{toolkit.include_dirs[0]}", f"-L{lib}", f"-L{stubs}", "-lnvrtc", "-lcuda", f"-Wl,-rpath,{lib}")
    machine.write(machine.site / "pkg/__init__.py")
    library = machine.library(machine.site / "pkg/libkernels.so", LOADS_PTX, *flags)
    assert answer(machine, library, "load()") == 0 and not machine.check("--module", "pkg").errors
    with_driver(toolchain("nvrtc-13.4") / "lib")
    assert answer(machine, library, "load()") == 222
    machine.assert_cured("driver.too-old", "--module", "pkg")


def test_a_real_drivers_libraries_on_a_machine_without_a_gpu(machine, toolchain):
    if machine.check("--quick").facts["driver"]["cuda"]:
        pytest.skip("this machine has a driver of its own")
    machine.env["LD_LIBRARY_PATH"] = next(toolchain("debian-driver").rglob("libcuda.so.1")).parent
    report = machine.check()
    assert not report.errors and [each for each in report.ids if each.startswith("driver.")] == ["driver.missing"]

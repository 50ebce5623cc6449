"""The driver's two libraries are stood in for by small real ones, reached through the real loader and pynvml."""

import subprocess

import pytest
from packaging.version import Version

from moedoctor.probes.machine.driver import Gpu, probe_driver

NVML = r"""
#include <string.h>
int nvmlInitWithFlags(int flags) { return STATUS; }
int nvmlSystemGetDriverVersion(char* text) { strcpy(text, "550.54.14"); return 0; }
int nvmlSystemGetCudaDriverVersion(int* version) { *version = 12040; return 0; }
int nvmlDeviceGetCount_v2(int* count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, void** handle) { *handle = "gpu"; return index == 0 ? 4 : 0; }
int nvmlDeviceGetName(void* gpu, char* text) { strcpy(text, "A100"); return 0; }
int nvmlDeviceGetMemoryInfo(void* gpu, long long* memory) { memory[0] = 1LL << 35; return 0; }
int nvmlDeviceGetCudaComputeCapability(void* gpu, int* major, int* minor) { *major = 8; *minor = 0; return 0; }
"""
CUDA = r"""
#include <string.h>
int cuInit(int flags) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = 12060; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* text, int size, int device) { strcpy(text, "Orin"); return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { *value = attribute == 75 ? 8 : 7; return 0; }
"""


@pytest.fixture
def probe(write, tmp_path, env):
    def probe(nvml_status, cuda_status):
        for name, code, status in (("libnvidia-ml.so.1", NVML, nvml_status), ("libcuda.so.1", CUDA, cuda_status)):
            command = ["gcc", "-shared", "-fPIC", f"-DSTATUS={status}", write("a.c", code), "-o", tmp_path / name]
            subprocess.run(command, check=True)
        return probe_driver(start_cuda=True, env={**env, "LD_LIBRARY_PATH": str(tmp_path)})

    return probe


def test_a_sound_driver_with_one_gpu_given_to_another_job(probe):
    driver = probe(0, 0)
    assert (driver.version, driver.cuda, driver.cuda_status) == ("550.54.14", Version("12.4"), 0)
    assert driver.gpus == (Gpu(1, "A100", (8, 0), 1 << 35),)


def test_a_mismatch_gives_both_statuses(probe, tmp_path):
    driver = probe(18, 803)
    assert (driver.nvml_status, driver.cuda_status, driver.libcuda) == (18, 803, tmp_path / "libcuda.so.1")
    assert (driver.cuda, driver.gpus) == (None, ())


def test_without_nvml_libcuda_is_asked(probe):
    driver = probe(9, 0)
    assert (driver.cuda, driver.gpus) == (Version("12.6"), (Gpu(0, "Orin", (8, 7)),))


def test_a_crash_is_not_taken_for_no_driver(probe):
    assert "killed by SIG" in probe("(__builtin_trap(), 0)", 0).problem


@pytest.mark.gpu
def test_the_real_driver_agrees_with_torch():
    import torch

    driver = probe_driver(start_cuda=True)
    assert (driver.problem, driver.cuda_status) == (None, 0)
    assert driver.cuda.major >= Version(torch.version.cuda).major
    assert torch.cuda.get_device_capability() in [gpu.capability for gpu in driver.gpus]

"""Rules on recorded facts, for machines that cannot be made here: each case changes one part of a healthy one."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.version import Version

from moedoctor.facts import StoredBuild
from moedoctor.findings import Finding
from moedoctor.logs.failure import name_cause
from moedoctor.probes.binaries.binary import Binary
from moedoctor.probes.binaries.loader import Library
from moedoctor.probes.binaries.module import InstalledCopy, Module
from moedoctor.probes.machine.compiler import Compiler
from moedoctor.probes.machine.cpp_extension import CppExtension
from moedoctor.probes.machine.cuda_libraries import Runtime, VersionedFile
from moedoctor.probes.machine.driver import Driver
from moedoctor.probes.machine.python import Copy, TorchImport
from moedoctor.probes.machine.resources import Folder, Ninja, Resources
from moedoctor.probes.machine.search_paths import Found
from moedoctor.probes.machine.toolkit import Nvrtc
from moedoctor.probes.project.needs import Needs, Use
from moedoctor.probes.project.survey import Project
from moedoctor.rules import diagnose
from moedoctor.rules.works import what_works
from moedoctor.system.fatbin import GpuCode
from moedoctor.toolchain.trial import ExtensionTrial
from tests.moedoctor.rules.machines import PASSED, copies, cuda, driver, gcc, machine, torch

UNKNOWN = Finding("toolchain.trial-failed", "error", "")
STRICT_TORCH = replace(torch(), cpp_extension=CppExtension(Path(), refused_compilers=(("gcc", "12.4", "14.0"),)))
NO_DRIVER = Driver(nvml_status=12, nvml_message="Not Found")
UNBUILT = Copy(Path("/pytorch/torch"), "working directory")
NO_GPU_IMPORT = TorchImport(cxx11_abi=True)
NO_COMPILER = Compiler("c++", problem="c++ is not on PATH")
CONDA = cuda("12.4", layout="conda")
WRAPPED = {"path": Path("/usr/local"), "source": "PATH", "has_headers": False, "is_toolkit_root": False}


def failed(output):
    return ExtensionTrial(17, True, (), "nvcc", output, named_cause=name_cause(output, UNKNOWN))


def nccl(version):
    return VersionedFile(Path("/nccl/lib/libnccl.so.2"), Version(version))


def resources(*folders):
    return Resources(Ninja(Path("/bin/ninja")), folders)


CASE_C = {"toolkit": cuda("11.6", 12), "host": replace(gcc(11), version=Version("11.3")), "torch": torch(cuda="11.6")}


CASES = [
    ("", {}),
    ("", {"driver": driver("13.0"), "others": [cuda("11.8")]}),
    (
        "",
        {
            "host": gcc(99),
            "toolkit": cuda("12.99", max_gcc=None),
            "torch": torch(cuda="12.99"),
            "driver": driver("13.0"),
        },
    ),
    ("", {"host": gcc(17, "clang"), "cxx": gcc(24, "other")}),
    ("error torch.missing", {"torch": None, "imported": None}),
    ("error torch.import-failed", {"imported": TorchImport(error="ImportError")}),
    ("error probe.failed", {"imported": TorchImport(error="hung", timed_out=True)}),
    ("warning torch.cpu-only", {"torch": torch(cuda=None), "home": WRAPPED}),
    ("warning torch.too-old", {"torch": torch("2.5.1"), "imported": TorchImport(None, False, True, True, None, "old")}),
    ("error python.import-failed", {"imported": TorchImport(cuda_available=True, moecore_error="ImportError")}),
    ("warning python.shadowed", {"torches": copies("user site", "site-packages")}),
    ("info python.shadowed", {"torches": copies("site-packages", "system site-packages")}),
    ("error python.shadowed", {"torches": (UNBUILT, *copies("site-packages")), "imported": TorchImport(error="no")}),
    (
        "error torch.import-failed, warning python.shadowed",
        {"torches": copies("PYTHONPATH", "site-packages"), "imported": TorchImport(error="no")},
    ),
    ("warning toolkit.missing", {"toolkit": None}),
    ("warning toolkit.missing", {"toolkit": None, "home": {"source": "default"}}),
    ("warning toolkit.missing", {"toolkit": None, "others": [cuda("12.4")]}),
    ("error toolkit.bad-home", {"toolkit": None, "home": {"exists": False}}),
    ("error toolkit.bad-home", {"toolkit": None, "home": {"source": "default"}, "others": [cuda("12.4")]}),
    ("error toolkit.bad-home", {"home": WRAPPED}),
    ("error toolkit.bad-home", {"home": {"nvcc_is_bare_link": True}}),
    ("", {"home": {"is_toolkit_root": False}}),
    ("error toolkit.headers-missing", {"toolkit": CONDA, "home": {"has_headers": False}}),
    ("", {"toolkit": CONDA, "home": {"has_headers": False}, "variables": {"CPATH": "/opt/cuda-12.4/include"}}),
    ("error toolkit.headers-missing", {"toolkit": cuda("12.4", runtime_version=None), "home": {"has_headers": False}}),
    ("error toolkit.inconsistent", {"toolkit": cuda("12.4", runtime_version=Version("11.8"))}),
    ("error toolkit.inconsistent", {"toolkit": cuda("12.4", cudart_major=11)}),
    ("error toolkit.inconsistent", {"toolkit": cuda("12.4", nvrtc=Nvrtc(Path("/nvrtc"), Version("11.0")))}),
    (
        "error toolkit.inconsistent",
        {"trial": failed("ptxas k.ptx, line 9; fatal   : Unsupported .version 9.5; current version is '9.0'")},
    ),
    ("error toolchain.trial-failed", {"trial": failed("error: something new")}),
    (
        "error toolchain.trial-failed, error link.library-missing",
        {"trial": failed("error: something new"), "runtime": Runtime(libcudart=Found())},
    ),
    (
        "error link.library-missing",
        {"trial": replace(failed("cannot find -lcudart"), failed_step="link"), "runtime": Runtime(libcudart=Found())},
    ),
    (
        "error loader.wrong-library",
        {"imported": TorchImport(error="libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1")},
    ),
    ("error loader.glibc-too-old", {"imported": TorchImport(error="libc.so.6: version `GLIBC_2.28' not found")}),
    (
        "error toolkit.glibc-conflict",
        {"trial": failed("mathcalls.h(79): error: exception specification is incompatible")},
    ),
    ("warning toolkit.glibc-conflict", {"trial": None, "glibc": "2.41"}),
    ("", {"glibc": "2.41"}),
    ("", {"trial": None, "glibc": "2.41", "toolkit": cuda("12.4", layout="debian")}),
    ("", {"trial": None, "glibc": "2.41", "variables": {"CPLUS_INCLUDE_PATH": "/opt/cuda-12.4/include"}}),
    (
        "error compiler.known-bug",
        {**CASE_C, "trial": failed("bits/std_function.h:435:145: error: parameter packs not expanded")},
    ),
    ("error compiler.known-bug", {**CASE_C, "trial": None}),
    ("", {**CASE_C, "trial": PASSED}),
    ("error compiler.too-new", {"host": gcc(14), "toolkit": cuda("12.4", max_gcc=None), "trial": None}),
    ("warning compiler.too-new", {"host": gcc(14), "trial": PASSED}),
    ("warning driver.too-old", {"runtime": Runtime(nvrtc=VersionedFile(Path("/nvrtc"), Version("12.8")))}),
    ("", {"runtime": Runtime(nvrtc=VersionedFile(Path("/nvrtc"), Version("12.4")))}),
    ("warning nccl.version", {"runtime": Runtime(nccl=nccl("2.18.1"), bundled_nccl=nccl("2.21.5"))}),
    ("warning nccl.version", {"runtime": Runtime(nccl=nccl("2.21.5"), nccl_header=nccl("2.27.3"))}),
    ("", {"runtime": Runtime(nccl=nccl("2.21.5"), nccl_header=nccl("2.18.1"))}),
    ("error arch.not-in-binary", {"torch": replace(torch(), archs=("sm_70", "sm_80", "sm_86"))}),
    ("", {"torch": replace(torch(), archs=("sm_70", "compute_80"))}),
    ("warning arch.not-in-binary", {"variables": {"TORCH_CUDA_ARCH_LIST": "8.0;8.6"}}),
    ("", {"variables": {"TORCH_CUDA_ARCH_LIST": "8.0 8.6+PTX"}}),
    ("error fs.no-space", {"resources": resources(Folder("temporary files", Path("/tmp"), "TMPDIR", None, 0))}),
    ("info build.out-of-memory", {"resources": replace(resources(), jobs=66, memory_bytes=32 << 30)}),
    ("warning probe.failed", {"others": [replace(cuda("11.8"), version=None, problem="hung")]}),
    ("error toolkit.torch-mismatch", {"toolkit": cuda("11.8")}),
    ("error toolkit.torch-mismatch", {"toolkit": cuda("11.8", layout="conda"), "home": {"has_headers": False}}),
    ("info toolkit.torch-mismatch", {"toolkit": cuda("12.1")}),
    ("", {"host": gcc(13)}),
    ("error compiler.too-new", {"host": gcc(14), "cxx": gcc(14)}),
    ("error compiler.too-new", {"host": gcc(18, "clang")}),
    ("", {"cxx": gcc(14)}),
    ("error compiler.too-new", {"cxx": gcc(14), "torch": STRICT_TORCH}),
    ("", {"cxx": gcc(14), "torch": STRICT_TORCH, "variables": {"TORCH_DONT_CHECK_COMPILER_ABI": "1"}}),
    (
        "error compiler.too-old",
        {"cxx": Compiler("nvc++", Path("/nvc++"), "other", Version("25")), "torch": STRICT_TORCH},
    ),
    ("error compiler.too-old", {"cxx": gcc(8), "host": gcc(8)}),
    ("", {"host": gcc(9), "torch": torch("2.13.0")}),
    ("error compiler.too-old", {"host": gcc(10), "torch": torch("2.14.0a0")}),
    ("error compiler.too-old", {"cxx": gcc(10), "torch": torch("2.14.1", standard=20)}),
    ("", {"cxx": gcc(10), "torch": torch("2.12.1", standard=20)}),
    ("error compiler.too-old", {"cxx": gcc(9), "torch": torch("2.12.1", standard=20)}),
    ("", {"cxx": gcc(9), "torch": torch("2.11.0", standard=17)}),
    ("error compiler.missing", {"cxx": NO_COMPILER, "host": NO_COMPILER}),
    ("warning toolkit.missing, warning compiler.missing", {"cxx": NO_COMPILER, "toolkit": None}),
    ("error probe.failed", {"cxx": replace(NO_COMPILER, answered=False)}),
    ("warning driver.missing, warning build.no-arch", {"driver": NO_DRIVER, "imported": NO_GPU_IMPORT}),
    ("", {"driver": driver(version=None, nvml_status=12)}),
    ("error probe.failed", {"driver": Driver(problem="hung")}),
    (
        "error driver.mismatch, warning build.no-arch",
        {"driver": Driver(nvml_status=18, cuda_status=803), "imported": NO_GPU_IMPORT},
    ),
    ("error driver.mismatch", {"driver": driver(cuda_status=804), "imported": NO_GPU_IMPORT}),
    ("error loader.wrong-library", {"driver": driver(cuda_status=34), "imported": NO_GPU_IMPORT}),
    ("error loader.library-missing", {"driver": driver(cuda_status=None), "imported": NO_GPU_IMPORT}),
    ("warning driver.no-gpu", {"driver": driver(cuda_status=100), "variables": {"CUDA_VISIBLE_DEVICES": ""}}),
    ("error driver.unusable", {"driver": driver(cuda_status=999), "imported": NO_GPU_IMPORT}),
    ("error driver.unusable", {"imported": NO_GPU_IMPORT}),
    ("error driver.too-old", {"driver": driver("11.8"), "imported": NO_GPU_IMPORT}),
    ("info driver.too-old", {"driver": driver("12.2")}),
    ("error toolkit.torch-mismatch", {"toolkit": cuda("13.0")}),
    ("error driver.too-old, warning torch.cpu-only", {"toolkit": cuda("13.0"), "torch": torch(cuda=None)}),
]


@pytest.mark.parametrize(("expected", "changes"), CASES)
def test_each_fault_gives_its_cause_and_nothing_else(expected, changes):
    assert ", ".join(f"{each.severity} {each.id}" for each in diagnose(machine(**changes))) == expected


def first_command(**changes):
    return diagnose(machine(**changes))[0].fixes[0].command


def test_the_toolkit_offered_is_sound_and_nearest_to_torchs():
    others = [cuda("13.0"), cuda("12.1"), cuda("12.4", runtime_version=None), cuda("12.5")]
    assert first_command(toolkit=cuda("11.8"), others=others) == "export CUDA_HOME=/opt/cuda-12.5"
    assert " CPATH=/opt/cuda-12.4/include" in first_command(toolkit=cuda("11.8"), others=[CONDA])
    assert "env --fetch-toolkit" in first_command(toolkit=cuda("11.8"))


def test_the_compiler_offered_suits_both_nvcc_and_torch():
    command = first_command(host=gcc(14), compilers=(gcc(14), gcc(8), gcc(11)))
    assert command == "export CC=/bin/gcc-11 CXX=/bin/g++-11"


@pytest.mark.parametrize(
    ("changes", "major"),
    [
        ({}, 11),
        ({"runtime": Runtime(libstdcxx_gcc=10)}, 10),
        ({"runtime": Runtime(libstdcxx_gcc=8)}, 11),
        ({"toolkit": cuda("11.6", 11), "torch": torch(cuda="11.6")}, 10),
    ],
)
def test_the_compiler_to_download_suits_the_libstdcxx_too(changes, major):
    assert f"gxx_linux-64={major} " in first_command(host=gcc(14), compilers=(gcc(14),), **changes)


def test_a_clang_that_torch_takes_for_gcc_is_kept():
    clang = Compiler("/llvm/clang++", Path("/llvm/clang++"), "clang", Version("17.0"))
    assert first_command(cxx=clang, torch=STRICT_TORCH).endswith(" CXX=clang++")
    assert not diagnose(machine(cxx=replace(clang, name="clang++"), torch=STRICT_TORCH))


def test_the_torch_offered_runs_on_the_driver():
    assert first_command(torch=torch("2.11.0", "13.0"), toolkit=None).endswith("/whl/cu126 torch==2.11.0")


def test_a_torch_too_old_for_moecore_gives_way_to_the_nearest_that_suits_the_toolkit():
    assert first_command(torch=torch("2.5.1")).endswith("--force-reinstall torch==2.6.0")


def test_a_path_in_a_command_stays_a_path():
    root = Path("/opt/it's $(echo a) `b`; c")
    command = first_command(toolkit=cuda("11.8"), others=[cuda("12.4", root=root)])
    assert subprocess.check_output(["sh", "-c", f"{command}; printenv CUDA_HOME"], text=True) == f"{root}\n"


@pytest.mark.parametrize(
    ("flags", "corrected"),
    [
        ("-O2 -D@=0", "-O2 -D@=1"),
        ("-D @=0", "-D @=1"),
        ("-Xcompiler=-fPIC,-D@=0 -g", "-Xcompiler=-fPIC,-D@=1 -g"),
        ("--define-macro @=0", "--define-macro @=1"),
        ("-D@ -D@=0", "-D@=1 -D@=1"),
        ("-D@=0 -D@=1", None),
        ("-D@", None),
        ("-D@_NOT=0 -DMY@=0", None),
    ],
)
@pytest.mark.parametrize("variable", ["CXXFLAGS", "NVCC_APPEND_FLAGS"])
def test_abi_flags(variable, flags, corrected):
    findings = diagnose(machine(variables={variable: flags.replace("@", "_GLIBCXX_USE_CXX11_ABI")}))
    expected = [f"export {variable}='{corrected}'".replace("@", "_GLIBCXX_USE_CXX11_ABI")] if corrected else []
    assert [finding.fixes[0].command for finding in findings] == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [True, True, True, True]),
        ({"toolkit": cuda("11.8")}, [True, True, True, False]),
        ({"build": StoredBuild((9, 0), problem="stale")}, [True, True, False, True]),
        ({"driver": NO_DRIVER, "imported": NO_GPU_IMPORT}, [True, True, False, True]),
        ({"torch": torch(cuda=None)}, [True, True, False, False]),
        ({"torch": torch("2.5.1")}, [False, True, False, True]),
        ({"imported": TorchImport(error="ImportError")}, [False, True, False, False]),
    ],
)
def test_what_works(changes, expected):
    facts = machine(**changes)
    assert [verdict.ok for verdict in vars(what_works(facts, diagnose(facts))).values()] == expected


def test_case_e_has_two_causes():
    needs = Needs((Path("a.cu"),), features=(Use("CUDA bfloat16", "a.cu:1"),))
    facts = machine(toolkit=cuda("10.2", 8), torch=torch("1.10.1", "10.2"), host=gcc(5), cxx=gcc(5), moecores=())
    findings = diagnose(replace(facts, project=Project(Path("/fastmoe"), needs)))
    assert [each.id for each in findings] == ["toolkit.too-old", "compiler.too-old"]


@pytest.mark.parametrize(("isa", "expected"), [((8, 4), []), ((8, 7), ["driver.too-old"])])
def test_a_module_with_only_ptx_for_this_gpu(isa, expected):
    binary = Binary(Path("/ext.so"), processor="x86_64", gpu_code=(GpuCode("cubin", 80), GpuCode("ptx", 80, "", isa)))
    module = Module("ext", copies=(InstalledCopy(Copy(binary.path, "site-packages")),), binaries=(binary,))
    assert [each.id for each in diagnose(replace(machine(), modules=(module,)))] == expected


def test_a_module_that_gets_a_copy_of_the_stub():
    libcuda = Library("libcuda.so.1", Path("/ext.so"), Path("/lib/libcuda.so.1"), "ld.so.cache")
    binary = Binary(Path("/ext.so"), processor="x86_64", libraries=(libcuda,))
    module = Module("ext", True, (InstalledCopy(Copy(binary.path, "site-packages")),), (binary,))
    facts = replace(machine(driver=replace(NO_DRIVER, cuda_status=34)), modules=(module,))
    assert [(each.severity, each.id) for each in diagnose(facts)][:1] == [("error", "loader.wrong-library")]


def test_case_b_a_module_that_loads_ptx_from_a_newer_nvrtc():
    binary = Binary(Path("/ext.so"), processor="x86_64", loads_nvrtc_ptx=True)
    module = Module("ext", True, (InstalledCopy(Copy(binary.path, "site-packages")),), (binary,), nvrtc=Version("12.8"))
    assert [(each.severity, each.id) for each in diagnose(replace(machine(), modules=(module,)))] == [
        ("error", "driver.too-old")
    ]

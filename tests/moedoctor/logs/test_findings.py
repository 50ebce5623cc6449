"""What a finding says, beyond its id."""

import re

import pytest

from moedoctor.logs import explain, read
from tests.moedoctor.logs.corpus import EXAMPLES

FAILED_BUILD = """\
running build_ext
[1/2] /usr/local/cuda-11.8/bin/nvcc -I/env/include/python3.10 -D_GLIBCXX_USE_CXX11_ABI=0 -std=c++17 -c a.cu -o a.o

a.cu:1:10: fatal error: nccl.h: No such file or directory
RuntimeError: Error compiling objects for extension
ModuleNotFoundError: No module named 'project._C'
"""


def fixes(log):
    return " ".join(f"{fix.summary} {fix.command}" for fix in explain(log)[0].fixes)


def test_consequences_are_folded_under_the_quoted_cause():
    (finding,) = explain(FAILED_BUILD)
    assert finding.evidence == ("line 4: a.cu:1:10: fatal error: nccl.h: No such file or directory",)
    assert [effect.id for effect in finding.consequences] == ["extension.not-built", "build.stopped"]


def test_a_path_a_string_and_lines_are_read_alike(tmp_path):
    (tmp_path / "log").write_text(FAILED_BUILD)
    forms = (tmp_path / "log", FAILED_BUILD.splitlines(), iter(FAILED_BUILD.splitlines(keepends=True)))
    assert [explain(form) for form in forms] == [explain(FAILED_BUILD)] * 3


def test_line_numbers_hold_far_into_a_log():
    (finding,) = explain("copying a file\n\n" * 50_000 + FAILED_BUILD)
    assert finding.evidence[0].startswith("line 100004: ")


def test_repeats_count_once_and_hide_no_later_cause():
    ranks = "".join(f'[rank{n}]: k.cu({n}): error: identifier "ncclSend" is undefined\n' for n in range(2000))
    first, second = explain(ranks + 'k.cu(1): error: identifier "CUDA_R_16BF" is undefined')
    assert (first.id, second.id) == ("nccl.version", "toolkit.too-old")
    assert first.evidence[1:] == ("Lines of this kind occur 2,000 times.",)


@pytest.mark.parametrize("different", [50, 6000])
def test_a_flood_of_errors_hides_no_cause_in_the_same_wording(different):
    flood = "".join(f'k.cu(1): error: identifier "tile{n % different}" is undefined\n' for n in range(6000))
    assert explain(flood + 'k.cu(1): error: identifier "ncclSend" is undefined')[0].id == "nccl.version"


def test_a_count_that_was_given_up_says_so():
    (finding,) = explain("ImportError: libcudart.so.12: cannot open shared object file\n" * 6000)
    assert finding.evidence[1:] == ("Lines of this kind occur at least 5,000 times.",)


def test_versions_are_read_from_the_log():
    versions = read(FAILED_BUILD + "torch.__version__ = 2.1.2+cu121").versions
    assert versions == {
        **{"cuda": "11.8", "torch": "2.1.2", "torch_cuda": "12.1"},
        **{"python": "3.10", "cxx_standard": "17", "cxx11_abi": "0"},
    }


def test_of_two_toolkits_neither_is_assumed():
    assert "cuda" not in read("-I/usr/local/cuda-11.8/include -L/usr/local/cuda-12.1/lib64").versions


@pytest.mark.parametrize(
    ("log", "advice"),
    [
        ("error: #error -- unsupported GNU version! gcc versions later than 12 are not supported!", "CC=gcc-12"),
        ("-I/opt/cuda-10.2/include invalid static_cast from type 'const torch::OrderedDict<", "gcc 7 to 8"),
        ("-I/opt/cuda-11.3/include g++: error: unrecognized command line option '-std=c++20'", "CC=gcc-10"),
        ("-I/opt/cuda-10.2/include g++: error: unrecognized command line option '-std=c++20'", "Install CUDA 11.8"),
        ("c++ -std=c++20 a.cpp #error C++20 or later compatible compiler is required", "use gcc 11 or later"),
        ("c++ (GCC) 10.2.1 -std=c++20 #error C++20 or later compatible compiler is required", "CXX to gcc 11"),
        ("c++ -std=c++14 a.cpp #error C++17 or later compatible compiler is required", "-std=c++14 to -std=c++17"),
        ("The detected CUDA version (12.2) mismatches the version that was used to compile PyTorch (11.8)", "/cu126"),
        ("The NVIDIA driver on your system is too old (found version 11070).", "whl/cu118"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_89'", "CUDA 11.8 or later"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_70'", "CUDA 12.9 or earlier"),
        ("ImportError: libnvrtc.so.11.2: cannot open shared object file", "CUDA 11.2 to 11.8"),
        ("ImportError: libstdc++.so.6: version `GLIBCXX_3.4.30' not found", "gcc 12 or later"),
        ("ImportError: libstdc++.so.6: version `CXXABI_1.3.13' not found", "gcc 11 or later"),
        ("-I/usr/include/python3.12 fatal error: Python.h: No such file or directory", "python3.12-dev"),
        ("-I/opt/cuda-12.0/include error: -- unsupported clang version!", "CC=clang-14"),
        ('k.cu(1): error: identifier "CUDA_R_16BF" is undefined', "CUDA 11.0 or later"),
        ('k.cu(1): error: identifier "ncclSend" is undefined', "NCCL 2.7 or later"),
        ("k.cu:1:10: fatal error: THC/THC.h: No such file or directory", "torch before 1.11"),
        ('exception specification is incompatible with that of previous function "rsqrt"', "CUDA 13.2 or later"),
        ("undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs", "has ABI 0"),
        ("ModuleNotFoundError: No module named 'tree'", "pip install dm-tree"),
        ("CMake 3.26 or higher is required.  You are running version 3.22.1", "pip install 'cmake>=3.26'"),
        ("a.cpp:4:2: error: 'numeric_limits' is not a member of 'std'", "#include <limits>"),
        ("ld: libc.so.6: unknown type [0x13] section `.relr.dyn'", "newer binutils"),
        ("-L/opt/cuda-12.4/lib64 ld: cannot find -lcublas", "libcublas-dev cuda-version=12.4"),
        ("Installing build dependencies ... ModuleNotFoundError: No module named 'psutil'", "--no-build-isolation"),
        ('a.h(4): error: identifier "uint32_t" is undefined', "#include <cstdint>"),
        ("a.cpp:1:2: error: cannot convert 'const at::DeprecatedTypeProperties' to 'c10::ScalarType'", "scalar_type()"),
        ("k.cu(1): error: texture is not a template", "CUDA before 12.0"),
        ("k.cu(1): error: __cluster_dims__ is not supported for this GPU architecture", "compute_cap"),
        ("ld: cannot find -lnccl", "conda-forge nccl"),
        ("cuda_fp16.h:4:10: fatal error: nv/target: No such file or directory", "cuda-cccl"),
        ("a.cpp:1:10: fatal error: torch/extension.h: No such file or directory", "include_paths"),
        ('a.cu(6): error: namespace "cub" has no member "Max"', "CUDA 12 toolkit"),
        ("ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1", "env -u LD_LIBRARY_PATH"),
        ("ImportError: /env/a.so: file too short", "holds this file again"),
        ("-I/opt/cuda-11.8/include sh: 1: c++: not found", "gxx=11"),
        ("-I/opt/cuda-12.6/include AssertionError: Torch not compiled with CUDA enabled", "whl/cu126"),
        (
            'mathcalls.h(2): error: exception specification is incompatible with that of previous function "cospi"',
            "13.0",
        ),
        ("nvcc fatal   : Unsupported NVHPC compiler found.", "export CC=gcc CXX=g++"),
        ("c++ (GCC) 4.8.5 -I/opt/cuda-11.1/include /env/torch/include/c10/a.h:1:2: error: it is wrong", "gcc 7 to 10"),
    ],
)
def test_the_fix_uses_what_the_log_says(log, advice):
    assert advice in fixes(log)


def test_a_name_from_a_log_is_never_offered_for_installing():
    assert [fix.command for fix in explain("ModuleNotFoundError: No module named 'unheard_of'")[0].fixes] == [None]


def test_a_path_from_a_log_is_quoted_in_a_command():
    (fix,) = explain("/bin/sh: 1: :/opt/$(date);cuda/bin/nvcc: not found")[0].fixes
    assert fix.command == "export CUDA_HOME='/opt/$(date);cuda'"


@pytest.mark.parametrize("separator", ["\n", " "])
def test_an_unknown_failure_gives_its_first_real_error(separator):
    lines = ["error: subprocess-exited-with-error", "Traceback (most recent call last):", "KeyError: 'first'"]
    (finding,) = explain(separator.join([*lines, "ValueError: second", "error: metadata-generation-failed"]))
    assert finding.id == "log.unrecognised"
    assert "KeyError: 'first'" in finding.evidence[0]
    assert "does not hold" not in finding.summary


def test_a_log_of_closing_lines_says_that_the_error_is_missing():
    (finding,) = explain(
        "ninja: build stopped: subcommand failed.\nRuntimeError: Error compiling objects for extension"
    )
    assert "does not hold the error" in finding.summary


def test_reused_objects_in_a_build_that_succeeded_are_a_warning():
    (finding,) = explain("Compiling objects...\nninja: no work to do.\ng++ -shared a.o\nSuccessfully installed a-1")
    assert (finding.id, finding.severity) == ("build.stale", "warning")


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("ImportError: a.so: undefined symbol: _Z3odd", "link.symbol-undefined"),
        ("ninja: build stopped: it failed.", "log.unrecognised"),
    ],
)
def test_a_missing_module_is_not_blamed_for_a_failure_before_it(first, cause):
    (finding,) = explain([first, "ModuleNotFoundError: No module named 'project_ops'"])
    assert (finding.id, finding.evidence[0]) == (cause, f"line 1: {first}")
    assert finding.consequences[0].id == "extension.not-built"


@pytest.mark.parametrize(
    "log",
    [
        "CUDA error (csrc/kernel.h:180): an illegal memory access was encountered",
        "12:00:01 | ERROR | the worker gave up",
        "FAILED tests/test_gemm.py::test_small",
        "Failed to build kern",
        "Process finished with exit code 139",
        "fatal: repository 'kern' does not exist",
        '  File "train.py", line 3, in main',
        "Caught signal 11 on rank 3",
    ],
)
def test_a_failure_is_never_called_sound(log):
    assert [(finding.id, finding.severity) for finding in explain(log)] == [("log.unrecognised", "error")]


def test_cmakes_message_is_quoted_with_its_place():
    (finding,) = explain("CMake Error at CMakeLists.txt:17 (frobnicate):\n  Unknown CMake command.\n")
    assert finding.evidence == ("line 1: CMake Error at CMakeLists.txt:17 (frobnicate): Unknown CMake command.",)


@pytest.mark.parametrize(
    ("log", "command"),
    [
        ("AssertionError: MMCV==1.4.0 is used but incompatible. Please install mmcv>=2.0.0.", None),
        ("ImportError: tokenizers>=0.21,<0.22 is required", "python -m pip install 'tokenizers<0.22,>=0.21'"),
        ("ImportError: cannot import name 'f' from 'peft.utils'", "python -m pip install --upgrade peft"),
        ("ImportError: cannot import name 'f' from 'unheard_of'", None),
        ("RuntimeError: Numpy is not available", "python -m pip install 'numpy<2'"),
        (
            "PyTorch: 2.5.1 /env/site-packages/xformers/_C.so: undefined symbol: _ZN2at4_ops5zeros4callEv",
            "python -m pip install --upgrade xformers torch==2.5.1",
        ),
        ("/env/site-packages/kern_cuda.cpython-311.so: undefined symbol: _ZN2at4_ops5zeros4callEv", None),
        ("ptxas k.ptx, line 9; error : 'wgmma' not supported on .target 'sm_90'", "export TORCH_CUDA_ARCH_LIST=9.0a"),
        (
            "ld: hidden symbol `_Z6kernelILb1EEvi' isn't defined",
            "export NVCC_APPEND_FLAGS=-static-global-template-stub=false",
        ),
        (r"C:\env\a.py RuntimeError: Numpy is not available", 'python -m pip install "numpy<2"'),
        (r"C:\env\a.py No module named 'triton'", "python -m pip install triton-windows"),
        ("fatal error C1060: compiler is out of heap space", 'set "MAX_JOBS=2"'),
        (r"PS C:\src> pip install . fatal error C1060: compiler is out of heap space", '$env:MAX_JOBS = "2"'),
        ("error: unable to create file a.cpp: Filename too long", "git config --global core.longpaths true"),
        ("OSError: ROCM_HOME environment variable is not set", "export ROCM_HOME=/opt/rocm ROCM_PATH=/opt/rocm"),
    ],
)
def test_the_first_fixs_command(log, command):
    assert explain(log)[0].fixes[0].command == command


def test_no_fix_for_windows_needs_linux():
    found = (finding for example in EXAMPLES[::2] for finding in explain("cl.exe\n" + example.text)[:1])
    commands = {fix.command for finding in found for fix in finding.fixes if fix.command}
    assert [each for each in commands if re.search(r"export |sudo |eval |'|\$|/usr/", each)] == []


def test_a_prebuilt_package_gets_a_wheel_and_a_checkout_a_rebuild():
    symbol = "undefined symbol: _ZN2at4_ops5zeros4callEv"
    assert explain(f"/env/site-packages/kern/_C.so: {symbol}")[0].fixes[0].summary.startswith("Take a wheel of kern")
    assert "--no-build-isolation" in explain(f"/home/user/kern/_C.so: {symbol}")[0].fixes[0].command


def test_a_familys_target_needs_the_toolkit_that_brought_it():
    assert "CUDA 12.9 or later" in fixes("nvcc fatal : Unsupported gpu architecture 'sm_100f'")


@pytest.mark.parametrize("name", ["sm_90+PTX", "compute_8.6"])
def test_a_misspelt_architecture_is_not_blamed_on_the_toolkit(name):
    (finding,) = explain(f"nvcc fatal : Unsupported gpu architecture '{name}'")
    assert finding.summary.startswith(f"{name} is not how") and "CUDA 1" not in str(finding.fixes)


def test_a_dependency_of_meson_is_shown_to_pkg_config():
    assert "PKG_CONFIG_PATH" in fixes('meson.build:31:12: ERROR: Dependency "cairo" not found (tried pkg-config)')


def test_a_hidden_symbol_is_not_put_down_to_cuda_13_under_cuda_12():
    log = "-I/opt/cuda-12.4/include ld: hidden symbol `_Z6kernelILb1EEvi' isn't defined"
    assert explain(log)[0].id == "link.symbol-undefined"


def test_moecore_is_offered_for_tutel():
    assert "moecore.compat" in fixes("ModuleNotFoundError: No module named 'tutel_custom_kernel'")


def test_a_later_build_in_a_thread_does_not_hide_the_first():
    first = 'a.cu(5): error: namespace "thrust" has no member "device"\nninja: build stopped: subcommand failed.\n'
    assert [finding.id for finding in explain(first + FAILED_BUILD)] == ["toolkit.too-new", "nccl.headers-missing"]


def test_a_warning_of_the_driver_is_not_blamed_for_a_compile_error():
    log = ["UserWarning: The NVIDIA driver on your system is too old", "a.cu(5): error: it is wrong"]
    found = [(finding.id, finding.severity) for finding in explain(log)]
    assert found == [("build.source-error", "error"), ("driver.too-old", "warning")]


@pytest.mark.parametrize(
    ("report", "versions"),
    [
        (
            "PyTorch version : 2.9.1+cu128\nCUDA used to build PyTorch : 12.8\nCUDA runtime version : 13.1.115",
            ("13.1", None, "2.9.1"),
        ),
        (
            "GCC: gcc (Ubuntu 11.4.0-1ubuntu1) 11.4.0\nPyTorch: 2.8.0+cu128\nBuild cuda_12.8.r12.8",
            ("12.8", "11", "2.8.0"),
        ),
        (
            '-- Found CUDA: /usr/local/cuda (found version "12.1")\nYour compiler (g++ 4.8.5) may be',
            ("12.1", "4", None),
        ),
    ],
)
def test_versions_are_read_from_reports_of_the_environment(report, versions):
    assert tuple(map(read(report).versions.get, ("cuda", "gcc", "torch"))) == versions


def test_a_quote_from_a_long_line_begins_near_its_message():
    (finding,) = explain("nvcc " + "-I/env/include " * 99 + "FAILED: a.o a.cu:1:10: fatal error: nccl.h: No such file")
    assert finding.evidence == ("line 1: ...-I/env/include FAILED: a.o a.cu:1:10: fatal error: nccl.h: No such file",)


def test_a_bare_killed_is_quoted_once():
    assert explain("nvcc -c a.cu\nKilled\nninja: build stopped")[0].evidence == ("line 2: Killed",)


def test_errors_that_follow_from_a_wrong_standard_are_not_put_down_to_torch():
    (finding,) = explain(
        [
            "g++ -std=c++14 a.cpp",
            "a.h:1:2: error: 'if constexpr' only available with '-std=c++17' or '-std=gnu++17'",
            "a.h:6:2: error: 'bit_cast' is not a member of 'c10'",
        ]
    )
    assert (finding.id, finding.consequences) == ("compiler.cxx-standard", ())
    assert "-std=c++14 to -std=c++17" in finding.fixes[0].summary


def test_a_fatal_error_of_nvcc_is_a_failure_without_the_start_of_its_line():
    log = "a.cuh:36:37: warning: backslash-newline at end of file\nfatal   : Could not open input file /tmp/a.cpp1.ii\n"
    assert [finding.id for finding in explain(log)] == ["log.unrecognised"]

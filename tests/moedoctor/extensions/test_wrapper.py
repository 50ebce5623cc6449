"""The wrapper before the real compilers, one command at a time."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from moedoctor.extensions.wrapper import architectures
from moedoctor.extensions.wrapper.records import SETTINGS_VARIABLE, Settings, read_records
from moedoctor.probes.machine.toolkit import find_toolkits
from moedoctor.system.fatbin import read_gpu_code

MAIN = "from moedoctor.extensions.wrapper.command import main; main()"
TORCH_HEADER = """#if __cplusplus < 201703L
#error C++17 or later compatible compiler is required to use ATen.
#endif
#define TORCH_CHECK(condition) (void)(condition)
#define AT_DISPATCH_FLOATING_TYPES(type, name) dispatch(type)
struct DeprecatedTypeProperties {};
enum class ScalarType {};
void dispatch(ScalarType);
struct Tensor { DeprecatedTypeProperties type(); ScalarType scalar_type(); template <class T> T* data_ptr(); };
"""


@pytest.fixture(scope="module")
def toolkit():
    usable = [each for each in find_toolkits() if each.version and each.version.major >= 13]
    return usable[0] if usable else pytest.skip("needs CUDA 13")


@pytest.fixture
def compile_(tmp_path, toolkit):
    (tmp_path / "torch/ATen").mkdir(parents=True)
    (tmp_path / "torch/ATen/ATen.h").write_text(TORCH_HEADER)
    (copy := tmp_path / "copy").mkdir()
    include = str(toolkit.include_dirs[0])
    usual = Settings(str(copy), str(tmp_path), "", True, 1, str(tmp_path / "torch"), 17, include, ["90"], [75, 80, 90])

    def compile_(name, code, *flags, **changes):
        """Return the kinds of the repairs, or None if it fails."""
        (copy / name).write_text(code)
        program = ["nvcc", toolkit.nvcc] if name.endswith(".cu") else ["host", "g++"]
        command = [sys.executable, "-Sc", MAIN, *program, f"-I{tmp_path}/torch", *flags, "-c", name, "-o", "a.o"]
        env = {**os.environ, SETTINGS_VARIABLE: replace(usual, **changes).to_json()}
        done = subprocess.run(command, cwd=copy, env=env | {"PYTHONPATH": str(Path(__file__).parents[3])})
        return (
            None if done.returncode else sorted({kind for each in read_records(tmp_path) for kind, _ in each.repairs})
        )

    return compile_


@pytest.mark.parametrize(
    ("code", "flags", "kinds"),
    [
        ("#include <ATen/ATen.h>", ["-std=c++14"], ["standard"]),
        ("std::uint32_t a; uint64_t b; float c = FLT_MAX; std::array<int, 2> d;", [], ["missing-include"]),
        ("#include <nv/target>", [], ["moved-header"]),
        ("#include <ATen/ATen.h>\nvoid f(Tensor t) { AT_CHECK(t.data<float>()); }", [], ["rename"]),
        ('#include <ATen/ATen.h>\nvoid f(Tensor t) { AT_DISPATCH_FLOATING_TYPES(t.type(), "f"); }', [], ["rename"]),
        (
            "#include <ATen/ATen.h>\nuint8_t f() { AT_CHECK(1); return 0; }",
            ["-std=gnu++11"],
            ["missing-include", "rename", "standard"],
        ),
    ],
)
def test_each_kind_is_repaired_unless_repairs_are_off(code, flags, kinds, compile_):
    assert compile_("a.cpp", code, *flags, repairs=False) is None
    assert compile_("a.cpp", code, *flags) == kinds


def test_what_compiles_is_left_alone_and_a_true_error_stays_one(compile_):
    assert compile_("a.cpp", "#define AT_CHECK(x) x\nint a = AT_CHECK(1);", "-std=c++11") == []
    assert compile_("a.cpp", "int a = no_such_name;", "-std=c++11") is None


def test_a_file_outside_the_copy_is_never_edited(compile_, tmp_path):
    code = "#include <ATen/ATen.h>\nvoid f() { AT_CHECK(1); }"
    (tmp_path / "users.h").write_text(code)
    (tmp_path / "copy/link.h").symlink_to(tmp_path / "users.h")
    assert compile_("a.cpp", '#include "link.h"') is None and (tmp_path / "users.h").read_text() == code


def test_nvcc_gets_a_list_that_it_knows_with_the_target_in_it(compile_, tmp_path):
    flags = ["-gencode", "arch=compute_60,code=sm_60", "-arch=sm_75"]
    assert compile_("a.cu", "__global__ void k(float* a) { *a = FLT_MAX; }", *flags) == [
        "architecture",
        "missing-include",
    ]
    assert set(map(str, read_gpu_code(tmp_path / "copy/a.o"))) == {"sm_75", "compute_75", "sm_90", "compute_90"}


def test_a_source_that_refuses_the_target_is_built_as_listed_and_says_why(compile_, tmp_path):
    assert compile_("a.cu", "#if __CUDA_ARCH__ == 900\n#error no Hopper\n#endif", "-arch=sm_80") == []
    assert "no Hopper" in next(read_records(tmp_path)).refusal


@pytest.mark.parametrize(
    ("flags", "targets", "lacking"),
    [
        ("", "80 90a", "80 90a"),
        ("-arch native", "86", "86"),
        ("--generate-code=arch=compute_80,code=[compute_80,sm_80]", "86 90", "90"),
        ("--gpu-architecture compute_80 --gpu-code sm_80,sm_90", "90", ""),
        ("-gencode=arch=compute_90,code=compute_90", "90", "90"),
        ("-gencode arch=compute_90a,code=sm_90a", "80 90", ""),
        ("-arch=all-major", "90", ""),
        ("-Xptxas -arch -arch=sm_90", "90", ""),
    ],
)
def test_the_targets_that_a_list_lacks(flags, targets, lacking):
    settings = Settings("", "", "", True, 1, "", 17, targets=targets.split())
    entries, _ = architectures.without_unknown(architectures.split(flags.split())[1], settings)
    assert architectures.lacking(entries, settings) == lacking.split()

"""`check --project`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SETUP = """import os
open("was-run", "w")
libraries = []
if os.environ.get("USE_NCCL", "1") == "1":
    libraries.append("nccl")
CUDAExtension("ext", ["src/ext.cpp"], libraries=%s, extra_compile_args=%s)
"""


@pytest.fixture
def project(machine):
    def project(code="", libraries="[]", flags="[]"):
        machine.write("project/setup.py", SETUP % (libraries, flags))
        machine.write("project/src/ext.cpp", f"#include <torch/extension.h>\n#include <cuda_runtime.h>\n{code}")
        return "--quick", "--project", machine.root / "project"

    machine.env["USE_NCCL"] = "0"
    return project


def faults(report):
    """What a build script says is only ever a warning, so these are the findings that the project causes."""
    return [each for each in report.ids if each not in ("driver.missing", "driver.no-gpu", "build.out-of-memory")]


def require_absent(machine, header):
    if machine.check("--quick").facts["runtime"]["headers"][header]["path"]:
        pytest.skip(f"this machine has {header}")


def test_a_sound_project_raises_no_alarm_and_is_not_run(machine, project):
    code = "#ifdef _WIN32\n#include <cudnn.h>\n#endif\n// #include <THC/THC.h>\n"
    code += "#if TORCH_VERSION_MAJOR < 2\n#include <THC/THC.h>\n#endif\n"
    code += "#if __has_include(<cudnn.h>)\n#include <cudnn.h>\n#endif\nauto sum = cub::Sum();\n"
    machine.write("project/third_party/cub/cub.cuh")
    machine.write("project/tests/old.cu", "#include <THC/THC.h>")
    report = machine.check(*project(code, "['m']", "['-std=c++14', '-std=c++17']"))
    assert set(report.ids) <= {"driver.missing", "driver.no-gpu", "build.out-of-memory"}
    assert not list(machine.root.glob("*/was-run"))


@pytest.mark.parametrize(
    ("finding_id", "changes", "edit"),
    [
        ("torch.api-removed", {"code": "#include <THC/THC.h>"}, ("THC/THC.h", "ATen/ATen.h")),
        ("toolkit.too-new", {"code": "void f() { cudaBindTexture(); }"}, ("BindTexture", "CreateTextureObject")),
        ("compiler.cxx-standard", {"flags": "{'cxx': ['-std=c++14'], 'nvcc': ['-std=c++17']}"}, ("'-std=c++14'", "")),
        ("abi.cxx11-mismatch", {"flags": "['-D_GLIBCXX_USE_CXX11_ABI=0']"}, ("'-D_GLIBCXX_USE_CXX11_ABI=0'", "")),
        (
            "toolkit.bad-home",
            {"code": 'auto option = "--include-path=/usr/local/cuda-9.9/include";'},
            ("/usr/local/cuda-9.9", "{home}"),
        ),
        ("link.library-missing", {"libraries": "['nowhere']"}, None),
    ],
)
def test_each_fault_is_named_with_its_place(finding_id, changes, edit, machine, project):
    report = machine.check(*project(**changes))
    assert faults(report) == [finding_id] and bool(report.errors) == ("code" in changes)
    assert ("src/ext.cpp:3" if "code" in changes else "setup.py:6") in report.text(finding_id)
    if edit:
        old, new = edit[0], edit[1].format(home=machine.env["CUDA_HOME"])
        changes = {name: text.replace(old, new) for name, text in changes.items()}
    else:
        machine.env["LIBRARY_PATH"] = machine.library("lib/libnowhere.so").parent
    after = machine.check(*project(**changes))
    assert not after.errors and finding_id not in after.ids, after.findings


def test_a_feature_newer_than_the_toolkit(machine, project, toolchain, toolkit):
    prefix = toolchain("cuda-12.0")
    machine.env |= {"CUDA_HOME": prefix, "CPATH": prefix / "targets/x86_64-linux/include"}
    machine.env |= dict.fromkeys(("CC", "CXX"), next(prefix.glob("bin/*-g++")))
    machine.torch_for("12.0")
    assert machine.check(*project("#include <cuda_fp4.h>")).errors == ["toolkit.too-old"]
    assert not machine.check(*project("#if CUDA_VERSION >= 12080\n#include <cuda_fp4.h>\n#endif")).errors
    if toolkit.version.release >= (12, 8):
        # The fix: a later CUDA, with a torch built for it.
        machine.torch_for(f"{toolkit.version.major}.{toolkit.version.minor}")
        assert not machine.check(*project("#include <cuda_fp4.h>"), before=f"export CUDA_HOME={toolkit.root}").errors


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("cudaThreadSynchronize()", "cudaDeviceSynchronize()"),
        ("p.clockRate", "p.major"),
        ("cub::Sum()(1, 2)", "cuda::std::plus<>()(1, 2)"),
    ],
)
def test_what_cuda_13_removed(old, new, machine, project, toolkit):
    code = "#include <cub/cub.cuh>\nint f(cudaDeviceProp p, int clockRate) { return %s; }"
    assert machine.check(*project(code % old)).errors == ["toolkit.too-new"] * (toolkit.version.major >= 13)
    assert not machine.check(*project(code % new)).errors


def test_a_submodule_that_was_never_fetched(machine, project):
    arguments = project('#include "cutlass/cutlass.h"')
    machine.write("cutlass/include/cutlass/cutlass.h")
    machine.write(
        machine.env["HOME"] / ".gitconfig", '[user]\nname = a\nemail = a@b\n[protocol "file"]\nallow = always'
    )
    save = "git init -q && git add . && git commit -qm ."
    machine.shell(f"cd ../cutlass && {save} && cd ../project && {save} && git submodule add ../cutlass csrc/cutlass")
    machine.shell("cd ../project && git submodule deinit --force --all")
    assert "src/ext.cpp:3" in machine.assert_cured("build.source-missing", *arguments).text("build.source-missing")


def test_sources_that_an_archive_left_out(machine, project):
    arguments = project()
    setup = "%s\nCUDAExtension('ext', ['src/ext.cpp', 'src/kernel.cu', f'src/{kind}_gemm.cu'])"
    machine.write("project/setup.py", setup % "")
    report = machine.check(*arguments)
    assert faults(report) == ["build.source-missing"]
    assert report["build.source-missing"]["evidence"] == ["src/kernel.cu at setup.py:2"]
    machine.write("project/setup.py", setup % "subprocess.run(['python', 'make_kernels.py'])")
    assert not faults(machine.check(*arguments))
    machine.write("project/setup.py", setup % "")
    machine.write("project/src/kernel.cu")
    assert not faults(machine.check(*arguments))


@pytest.mark.parametrize(
    ("line", "errors"),
    [
        ("os.environ['TORCH_CUDA_ARCH_LIST'] = '3.0;7.5+PTX'", ["arch.unsupported"]),
        ("os.environ.setdefault('TORCH_CUDA_ARCH_LIST', '3.0 7.5')", ["arch.unsupported"]),
        ("os.environ['TORCH_CUDA_ARCH_LIST'] = '7.5;9.0a'", []),
    ],
)
def test_a_list_of_architectures_that_setup_py_sets(line, errors, machine, project):
    arguments = project()
    machine.write("project/setup.py", f"{line}\nCUDAExtension('ext', ['kernel.cu'])")
    machine.write("project/kernel.cu")
    assert faults(machine.check(*arguments)) == ([] if "setdefault" in line else errors)
    assert faults(machine.check(*arguments, before="unset TORCH_CUDA_ARCH_LIST")) == errors
    machine.write("project/setup.py", f"{line.replace('3.0', '8.0')}\nCUDAExtension('ext', ['kernel.cu'])")
    assert not faults(machine.check(*arguments, before="unset TORCH_CUDA_ARCH_LIST"))


@pytest.mark.parametrize(("otherwise", "errors"), [("pass", []), ("raise SystemExit", ["torch.cpu-only"])])
def test_kernels_that_are_built_only_where_there_is_cuda(otherwise, errors, machine, project):
    machine.publish_torch()
    machine.torch_for(None)
    arguments = project()
    machine.write("project/src/ext.cpp", "#include <torch/extension.h>")
    machine.write("project/src/kernel.cu")
    choice = f"if torch.cuda.is_available():\n    sources += ['src/kernel.cu']\nelse:\n    {otherwise}"
    machine.write("project/setup.py", f"sources = ['src/ext.cpp']\n{choice}\nCppExtension('ext', sources)")
    assert machine.check(*arguments).errors == errors
    if errors:
        machine.assert_cured("torch.cpu-only", *arguments)


@pytest.mark.parametrize(("code", "errors"), [("", []), ("#include <ATen/ATen.h>", ["compiler.cxx-standard"])])
def test_nvccs_standard_binds_only_kernels_that_include_torch(code, errors, machine, project):
    arguments = project()
    flags = "{'cxx': ['-O3'], 'nvcc': ['-std=c++14']}"
    machine.write("project/setup.py", f"CUDAExtension('ext', ['src/ext.cpp', 'k.cu'], extra_compile_args={flags})")
    machine.write("project/k.cu", code)
    assert faults(machine.check(*arguments)) == errors
    machine.shell("sed -i s/c++14/c++17/ ../project/setup.py")
    assert not faults(machine.check(*arguments))


def test_the_stable_abi_binds_no_flag(machine, project):
    arguments = project(flags="['-std=c++14', '-D_GLIBCXX_USE_CXX11_ABI=0']")
    assert faults(machine.check(*arguments)) == ["compiler.cxx-standard", "abi.cxx11-mismatch"]
    machine.write(machine.site / "torch/include/torch/csrc/stable/tensor.h")
    machine.write("project/src/ext.cpp", "#include <torch/csrc/stable/tensor.h>")
    assert not faults(machine.check(*arguments))


def test_a_header_that_torchs_own_headers_need(machine, project, toolkit):
    require_absent(machine, "cusparse.h")
    wheel = f"cu{toolkit.version.major}" if toolkit.version.major > 12 else "cusparse"
    machine.write(machine.site / f"nvidia/{wheel}/include/cusparse.h")
    machine.assert_cured("toolkit.headers-missing", *project("#include <ATen/cuda/CUDAContext.h>"))


def test_nccl_from_torchs_wheel(machine, project):
    require_absent(machine, "nccl.h")
    machine.write(machine.site / "nvidia/nccl/include/nccl.h")
    machine.assert_cured("nccl.headers-missing", *project("#include <nccl.h>"))
    machine.env["USE_NCCL"] = "1"
    machine.library(machine.site / "nvidia/nccl/lib/libnccl.so.2", "", "-Wl,-soname,libnccl.so.2")
    fix = machine.assert_cured("link.library-missing", *project())["link.library-missing"]["fixes"][0]["command"]
    link = f"{fix} && g++ -shared -x c++ {os.devnull} -lnccl"
    subprocess.run(link, shell=True, cwd=machine.cwd, check=True)


def test_objects_from_another_torch(machine, project):
    arguments = project()
    code = "namespace c10 { void removed(); } void f() { c10::removed(); }"
    target = machine.write("project/build/temp.linux/src/ext.o")
    subprocess.run(["g++", "-c", "-x", "c++", "-", "-o", target], input=code, text=True, check=True)
    assert "c10::removed()" in machine.assert_cured("build.stale", *arguments).text("build.stale")


def test_objects_from_another_toolkit(machine, project, toolchain):
    arguments, older = project(), toolchain("cuda-12.0")
    target, source = machine.write("project/build/temp.linux/k.o"), machine.write("k.cu", "__global__ void k() {}")
    host = next(older.glob("bin/*-g++"))
    subprocess.run([older / "bin/nvcc", "-ccbin", host, "-c", source, "-o", target], check=True)
    assert "Its PTX is not from nvcc" in machine.assert_cured("build.stale", *arguments).text("build.stale")


def test_kernels_with_no_gpu_and_no_list(machine, project):
    arguments = project()
    machine.write("project/setup.py", "CUDAExtension('ext', ['src/kernel.cu'])")
    machine.write("project/src/kernel.cu")
    del machine.env["TORCH_CUDA_ARCH_LIST"]
    if machine.check("--quick").facts["driver"]["gpus"]:
        pytest.skip("this machine has a GPU")
    assert not machine.assert_cured("build.no-arch", *arguments).errors


@pytest.mark.parametrize(
    ("flags", "is_named"),
    [
        (["-Xcompiler", "-march=native"], True),
        (["-I/data/research/include"], True),
        (["-DCUTLASS_ARCH_MMA"], False),
        (["-Xcompiler=-march=native", "-gencode", "arch=compute_80,code=sm_80"], False),
    ],
)
def test_a_flag_that_torch_takes_for_an_architecture(flags, is_named, machine, project):
    arguments = project()
    setup = "CUDAExtension('ext', ['kernel.cu'], extra_compile_args={'cxx': ['-march=native'], 'nvcc': %r})"
    machine.write("project/setup.py", setup % flags)
    machine.write("project/kernel.cu")
    assert ("for a choice of GPU" in str(machine.check(*arguments).findings)) == is_named

    ask = f"from torch.utils.cpp_extension import _get_cuda_arch_flags as add; print(*add({flags}))"
    env = {**os.environ, "TORCH_CUDA_ARCH_LIST": "8.0"}
    added = subprocess.check_output([sys.executable, "-c", ask], env=env).strip()
    assert (not added and "-gencode" not in flags) == is_named
    if not added:
        assert "build.no-arch" not in machine.check(*arguments, before="unset TORCH_CUDA_ARCH_LIST").ids
    machine.write("project/setup.py", setup % [*flags, "-gencode=arch=compute_80,code=sm_80"])
    assert "arch.not-in-binary" not in machine.check(*arguments, "--arch", "8.0").ids


def test_a_call_newer_than_nccl(machine, project):
    header = machine.write("nccl/nccl.h", "#define NCCL_MAJOR 2\n#define NCCL_MINOR 17\n")
    machine.env["CPATH"] = header.parent
    arguments = project("#include <nccl.h>\nauto split = ncclCommSplit;")
    assert machine.check(*arguments).errors == ["nccl.version"]
    machine.write(header, "#define NCCL_MAJOR 2\n#define NCCL_MINOR 18\n")
    assert not machine.check(*arguments).errors


def test_the_fix_for_isolation_builds_with_this_torch(machine):
    machine.installed_from_source("ext", [], f"{machine.python} setup.py")
    source = machine.write("source/ext/setup.py", "import torch\nsources = ['a.cpp']").parent
    machine.write(source / "a.cpp")
    fix = machine.check("--quick", "--project", source).command("build.isolation")
    assert "No module named 'torch'" in machine.shell(f"! {fix.replace('--no-build-isolation', '')}")[2]
    machine.shell(fix)


def test_cmake_is_not_read_and_the_report_says_so(machine, project):
    arguments = project("#include <THC/THC.h>")
    (machine.root / "project/setup.py").unlink()
    machine.write("project/CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)\nadd_library(ext src/ext.cpp)")
    report = machine.check(*arguments)
    assert not report.errors and "compiler.cxx-standard" not in report.ids
    assert "src/ext.cpp:3" in report.text("torch.api-removed")
    text = machine.run_here(*arguments).stdout
    assert "CMakeLists.txt" in text and "moedoctor install" in text


def test_a_flag_in_a_branch_for_another_platform_is_no_fault(machine, project):
    flags = "['-std=c++11'] if torch.backends.mps.is_available() else ['-O3']"
    assert "compiler.cxx-standard" not in machine.check(*project(flags=flags)).ids


def test_links_in_a_circle_pipes_and_deep_folders_end_the_reading(machine, project):
    arguments, root = project(), machine.root / "project"
    for name in ("build/temp.linux/x", "build/temp.linux/y", "src/up"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(root)
    for name in ("pyproject.toml", ".gitmodules", "src/pipe.cu", "build/temp.linux/pipe.o"):
        os.mkfifo(root / name)
    assert not machine.check(*arguments).errors
    subprocess.run(["mkdir", "-p", "d/" * 1100], cwd=root, check=True)
    try:
        assert "levels deep" in machine.check(*arguments).text("probe.failed")
    finally:
        subprocess.run(["rm", "-r", "d"], cwd=root, check=True)


def test_no_code_of_the_project_runs_from_inside_its_folder(machine, project):
    project()
    machine.cwd = machine.root / "project"
    for name in ("tutel/__init__", "torch/__init__", "ctypes", "click"):
        machine.write(f"project/{name}.py", f"open({str(machine.root / 'ran')!r}, 'w')")
    assert machine.run("--project", ".").returncode in (0, 1)
    machine.write("project/sitecustomize.py", f"open({str(machine.root / 'ran')!r}, 'w')")
    machine.check("--quick", "--project", ".", before="export PYTHONPATH=.:$PYTHONPATH")
    assert not (machine.root / "ran").exists()


def test_a_list_of_architectures_without_this_gpu(machine, project):
    arguments = (*project(), "--arch", "9.0")
    machine.write("project/kernel.cu")
    setup = "CUDAExtension('ext', ['kernel.cu'], extra_compile_args=['-gencode', 'arch=compute_80,code=sm_80', %s])"
    machine.write("project/setup.py", setup % "")
    assert "setup.py:1" in machine.check(*arguments).text("arch.not-in-binary")
    machine.write("project/setup.py", setup % "'-gencode=arch=compute_90,code=sm_90'")
    assert "arch.not-in-binary" not in machine.check(*arguments).ids


def test_a_hard_coded_toolkit_that_suits_torch_better(machine, project, toolchain, toolkit):
    machine.env["CUDA_HOME"] = toolchain("cuda-12.0")
    if Path("/usr/local/cuda").resolve() != toolkit.root.resolve() or toolkit.version.major == 12:
        pytest.skip("needs CUDA 13 or later at /usr/local/cuda")
    arguments = project(libraries="['cudart'], library_dirs=['/usr/local/cuda/lib64']")
    report = machine.check(*arguments)
    assert report.errors == ["toolkit.torch-mismatch"]
    assert not machine.check(*arguments, before=report.command("toolkit.bad-home")).errors


def test_a_hard_coded_folder_of_stubs_from_another_release(machine, project):
    machine.library("local/cuda-9.9/lib64/stubs/libcudart.so", "", "-Wl,-soname,libcudart.so.9.9")
    for entry in Path("/usr/local").iterdir():
        (machine.root / "local" / entry.name).symlink_to(machine.root / "real" / entry.name)
    mounts = "mkdir -p ../real; mount --rbind /usr/local ../real; mount --bind ../local /usr/local"
    machine.in_a_namespace(mounts)
    arguments = project(libraries="['cudart'], library_dirs=['/usr/local/cuda-9.9/lib64/stubs']")
    report = machine.check(*arguments)
    assert "would need libcudart.so.9.9" in report.text("toolkit.bad-home")
    arguments = project(libraries=f"['cudart'], library_dirs=['{machine.env['CUDA_HOME']}/lib64']")
    assert "would need" not in str(machine.check(*arguments).findings)

"""`check` on real toolchains, folders and left-overs."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from moedoctor.system import process
from moedoctor.toolchain import trial

pytestmark = pytest.mark.slow


def test_the_trial_is_remembered_until_a_tool_or_a_variable_changes(machine):
    cxx = machine.env["CXX"] = machine.write("bin/c++", '#!/bin/sh\nexec g++ "$@"')
    first, second = machine.check(), machine.check()
    assert not first.errors and first.works["build_extensions"]["ok"]
    assert (first.facts["trial"]["cached"], second.facts["trial"]["cached"]) == (False, True)
    assert machine.check(before="export TORCH_CUDA_ARCH_LIST=7.5 LDFLAGS=-s").facts["trial"]["cached"]
    failed = machine.check(before="export CXXFLAGS=-fno-such-flag")
    assert failed.errors == ["toolchain.trial-failed"]
    assert not machine.check(before=f"export CXXFLAGS=-fno-such-flag; {failed.command(failed.errors[0])}").errors
    machine.write(cxx, '#!/bin/sh\ncase "$*" in *host.cpp*) exit 0;; esac\nexec g++ "$@"')
    assert "wrote no host.o" in machine.assert_cured("toolchain.trial-failed").text("toolchain.trial-failed")


def test_quick_imports_and_compiles_nothing(machine):
    machine.write(machine.site / "torch/__init__.py", "open('imported', 'w')")
    machine.env["MOECORE_HOME"] = machine.root / "store"
    report = machine.check("--quick")
    assert not report.errors and report.works["build_extensions"]["ok"] is None
    assert not (machine.cwd / "imported").exists() and not (machine.root / "store").exists()


@pytest.mark.parametrize(
    ("finding_id", "variables", "arguments"),
    [
        ("toolchain.trial-failed", {"NVCC_PREPEND_FLAGS": "--no-such-option"}, []),
        ("compiler.missing", {"CC": "gcc -pthread"}, []),
        ("fs.permission", {"HOME": os.devnull}, ["--quick"]),
        ("arch.unsupported", {"TORCH_CUDA_ARCH_LIST": "fastest"}, ["--quick", "--arch", "9.0"]),
        ("compiler.cxx-standard", {"NVCC_APPEND_FLAGS": "-O2 -std=c++14"}, ["--quick"]),
        ("arch.unsupported", {"TORCH_CUDA_ARCH_LIST": "8.0,9.0"}, ["--quick"]),
        ("fs.permission", {"TORCH_EXTENSIONS_DIR": f"{os.devnull}/extensions"}, ["--quick"]),
        ("abi.cxx11-mismatch", {"NVCC_APPEND_FLAGS": "-Xcompiler -D_GLIBCXX_USE_CXX11_ABI=0"}, ["--quick"]),
        ("compiler.missing", {"CXX": "g++-0"}, ["--quick"]),
        ("compiler.missing", {"CXX": ""}, ["--quick"]),
        ("compiler.missing", {"CC": ""}, ["--quick"]),
        ("toolkit.missing", {"PYTORCH_NVCC": "/gone/nvcc"}, ["--quick"]),
        ("toolkit.missing", {"PYTORCH_NVCC": "env /gone/nvcc"}, ["--quick"]),
        ("toolkit.bad-home", {"CUDA_HOME": "/no such/cuda"}, ["--quick"]),
        ("toolkit.bad-home", {"CUDA_HOME": "", "CUDA_PATH": ""}, ["--quick"]),
        ("arch.not-in-binary", {"TORCH_CUDA_ARCH_LIST": "8.0"}, ["--quick", "--arch", "9.0"]),
        ("fs.permission", {"TMPDIR": f"{os.devnull}/tmp"}, []),
        ("build.out-of-memory", {"MAX_JOBS": "100000"}, ["--quick"]),
    ],
)
def test_a_variable_that_breaks_builds(finding_id, variables, arguments, machine):
    machine.env |= variables
    machine.assert_cured(finding_id, *arguments)


def test_a_corrected_arch_list_keeps_its_suffixes(machine):
    builder = machine.site / "torch/utils/cpp_extension.py"
    builder.write_text(builder.read_text().replace("'9.0'", "'9.0', '9.0a'"))
    machine.env["TORCH_CUDA_ARCH_LIST"] = "8.0+ptx,sm_90a,12.0f"
    command = machine.assert_cured("arch.unsupported", "--quick").command("arch.unsupported")
    assert command == "export TORCH_CUDA_ARCH_LIST='8.0+PTX;9.0a;12.0'"


def test_a_real_gcc_too_old_for_torchs_standard(machine, toolchain):
    machine.env["CXX"] = next(toolchain("gcc-7.5").glob("bin/*-g++"))
    machine.assert_cured("compiler.too-old", "--quick")


def test_an_older_torch_is_not_held_to_what_later_ones_do(machine, toolchain, toolkit):
    builder = "flags = ['-std=c++17']  # For '-std=c++20', set PYTORCH_NVCC."
    machine.write(machine.site / "torch/utils/cpp_extension.py", builder)
    machine.torch_for(f"{toolkit.version.major}.{toolkit.version.minor}", "2.0.1")
    machine.env |= {"CXX": next(toolchain("gcc-7.5").glob("bin/*-g++")), "PYTORCH_NVCC": "/gone/nvcc"}
    report = machine.check()
    assert not report.errors and report.facts["trial"]["standard"] == 17 and report.works["build_extensions"]["ok"]


def test_a_real_gcc_too_new_for_a_real_nvcc(machine, toolchain):
    prefix = toolchain("cuda-12.0")
    machine.torch_for("12.0")
    machine.env |= {"CUDA_HOME": prefix, "CPATH": prefix / "targets/x86_64-linux/include"}
    machine.env["CC"] = next(toolchain("gcc-14").glob("bin/*-gcc"))
    report = machine.assert_cured("compiler.too-new", "--quick")
    assert "host_config.h" in report.text("compiler.too-new")
    machine.env |= {"CC": next(prefix.glob("bin/*-gcc")), "TORCH_CUDA_ARCH_LIST": "8.0;12.0"}
    machine.assert_cured("arch.unsupported", "--quick")


def test_a_real_toolkit_of_another_major_version(machine, toolchain, toolkit):
    if toolkit.version.major == 12:
        pytest.skip("needs a toolkit that is not CUDA 12")
    machine.env["CUDA_HOME"] = toolchain("cuda-12.0")
    machine.assert_cured("toolkit.torch-mismatch", "--quick")
    machine.env |= {"CUDA_HOME": toolkit.root, "PYTORCH_NVCC": toolchain("cuda-12.0") / "bin/nvcc"}
    machine.assert_cured("toolkit.inconsistent", "--quick")


def test_a_compiler_whose_output_does_not_load(machine, toolchain):
    machine.env["CXX"] = next(toolchain("gcc-14").glob("bin/*-g++"))
    if b"GLIBCXX_3.4.32" in Path(subprocess.getoutput("g++ -print-file-name=libstdc++.so")).read_bytes():
        pytest.skip("this system's libstdc++ is as new as gcc 14's")
    machine.assert_cured("loader.libstdcxx-too-old")
    # An extension takes from torch what torch defines: gcc 13's symbol in recent wheels, but not gcc 14's.
    libc10, streams = machine.site / "torch/lib/libc10.so", "namespace std { void ios_base_library_init() {} }"
    machine.library(libc10, streams, "-Wl,-soname,libc10.so")
    assert "CXXABI_1.3.15" in machine.check().text("loader.libstdcxx-too-old")
    machine.library(libc10, streams + 'extern "C" void __cxa_call_terminate() {}', "-Wl,-soname,libc10.so")
    assert not machine.check().errors


def test_a_pair_in_range_that_fails_on_functional(machine):
    machine.write(machine.site / "torch/utils/cpp_extension.py", "flags = ['-std=c++17']")
    header = machine.write("include/bits/std_function.h", "#error parameter packs not expanded with '...'\n")
    machine.env["CC"] = machine.write("bin/gcc", f'#!/bin/sh\nexec gcc -I{header.parents[1]} "$@"')
    machine.assert_cured("compiler.known-bug")


def test_a_toolkit_without_the_name_that_the_linker_needs(machine, toolkit):
    home = machine.env["CUDA_HOME"] = machine.root / "cuda"
    machine.write(home / "bin/nvcc", f'#!/bin/sh\nexec {shlex.quote(str(toolkit.nvcc))} "$@"')
    (home / "include").symlink_to(toolkit.include_dirs[0])
    if machine.check("--quick").facts["runtime"]["libcudart"]["path"]:
        pytest.skip("this machine has libcudart.so in a system folder")
    fix = machine.assert_cured("link.library-missing", "--quick").command("link.library-missing")
    machine.shell(f"{fix} && g++ -shared -x c++ {os.devnull} -lcudart")


@pytest.mark.parametrize("kind", ["wrapper", "link"])
def test_a_home_that_only_leads_to_a_toolkit(kind, machine, toolkit):
    nvcc = machine.script("my [cuda]/bin/nvcc", f'exec {shlex.quote(str(toolkit.nvcc))} "$@"')
    if kind == "link":
        nvcc.unlink()
        nvcc.symlink_to(toolkit.nvcc)
    machine.env["CUDA_HOME"] = nvcc.parents[1]
    assert str(toolkit.nvcc) in machine.assert_cured("toolkit.bad-home", "--quick").text("toolkit.bad-home")


@pytest.mark.parametrize(
    ("finding_id", "header"),
    [("toolkit.headers-missing", None), ("toolkit.inconsistent", "#define CUDART_VERSION 11080")],
)
def test_a_toolkit_whose_parts_do_not_fit(finding_id, header, machine, toolkit):
    machine.env |= {"CUDA_HOME": machine.root / "cuda", "CUDA_ROOT": toolkit.root}
    for name in ("nvcc", "nvcc.profile"):
        shutil.copy(toolkit.nvcc.with_name(name), machine.write(f"cuda/bin/{name}"))
    if header:
        machine.write("cuda/include/cuda_runtime_api.h", header)
    report = machine.check("--quick")
    assert report.errors == [finding_id]
    machine.env["CUDA_ROOT"] = machine.root / "cuda"  # So it is still found once CUDA_HOME names another.
    after = machine.check("--quick", before=report.command(finding_id))
    assert not after.errors and "torch does not take this toolkit" in after.text(finding_id)


@pytest.mark.parametrize("soname", ["libcudart.so.9.0", "libnvrtc.so.9.0"])
def test_a_toolkit_with_a_library_of_another(soname, machine, toolkit):
    machine.env |= {"CUDA_HOME": machine.root / "cuda", "CUDA_ROOT": toolkit.root}
    for name in ("nvcc", "nvcc.profile"):
        shutil.copy(toolkit.nvcc.with_name(name), machine.write(f"cuda/bin/{name}"))
    (machine.root / "cuda/include").symlink_to(toolkit.include_dirs[0])
    library = machine.library(f"cuda/lib64/{soname}.176", "", f"-Wl,-soname,{soname}")
    library.with_name(soname.removesuffix(".9.0")).symlink_to(library.name)
    machine.assert_cured("toolkit.inconsistent", "--quick")


def test_an_nvcc_that_may_not_be_run(machine, toolkit):
    machine.script("cuda/bin/nvcc", f'exec {shlex.quote(str(toolkit.nvcc))} "$@"').chmod(0o644)
    for name in ("include", "lib64"):
        (machine.root / "cuda" / name).symlink_to(toolkit.root / name)
    machine.env["CUDA_HOME"] = machine.root / "cuda"
    machine.assert_cured("fs.permission", "--quick")


def test_a_compiler_that_torchs_own_table_refuses(machine, toolchain):
    machine.env["CXX"] = next(toolchain("gcc-14").glob("bin/*-g++"))
    assert not machine.check("--quick").errors
    release = machine.check("--quick").facts["python"]["torch"]["cuda"]
    with (machine.site / "torch/utils/cpp_extension.py").open("a") as file:
        file.write(f"CUDA_GCC_VERSIONS = {{\n    '{release}': ((6, 0, 0), (14, 0)),\n}}\n")
    machine.assert_cured("compiler.too-new", "--quick")
    machine.on_path("ccache", 'exec "$@"')
    machine.env["CXX"] = "ccache g++"
    assert "0.0.0" in machine.assert_cured("compiler.too-old", "--quick").text("compiler.too-old")
    # torch checks nothing where it was built from source.
    machine.write(machine.site / "torch/version.py", f"__version__ = '2.13.0a0+145a3a7'\ncuda = '{release}'\n")
    assert not machine.check("--quick").errors


def test_an_assembler_that_hides_the_compilers(machine):
    machine.on_path("as", "echo 'as: unrecognized option --64' >&2; exit 1")
    assert str(machine.root / "bin") in machine.assert_cured("compiler.missing")["compiler.missing"]["summary"]


@pytest.mark.parametrize("cache", ["ccache", "sccache"])
def test_a_compiler_cache_that_fails(cache, machine):
    machine.on_path(cache, f"echo '{cache}: error: Not a directory' >&2; exit 1")
    with (machine.site / "torch/utils/cpp_extension.py").open("a") as file:
        file.write("switch = 'TORCH_NO_COMPILER_WRAPPER'\n")
    assert f"The {cache} on PATH" in machine.assert_cured("toolchain.trial-failed").text("toolchain.trial-failed")


def test_no_compiler_is_offered_that_fails_as_well(machine):
    for header in ("tuple", "stdexcept"):
        machine.write(f"include/{header}", "#include <bits/absent.h>")
    for name in ("c++", "g++", "gcc"):
        machine.script(f"only/{name}", f'exec {shutil.which(name)} -I{machine.root}/include "$@"')
    machine.env["PATH"] = machine.root / "only"
    for name in ("sh", "env"):
        (machine.root / "only" / name).symlink_to(shutil.which(name))
    report = machine.check()
    assert report.errors == ["compiler.missing"] and report.command("compiler.missing").startswith("conda create")


@pytest.mark.parametrize(
    ("finding_id", "body"), [("ninja.no-op", "echo 1.11.1"), ("ninja.missing", "exit 1"), ("probe.failed", "sleep 600")]
)
def test_a_ninja_that_does_not_build(finding_id, body, machine, monkeypatch):
    monkeypatch.setitem(process.run.__kwdefaults__, "timeout", 2)
    machine.on_path("ninja", body)
    machine.assert_cured(finding_id, "--quick")


def test_a_ninja_in_a_venv_that_is_not_activated(machine):
    shutil.copy(shutil.which("ninja", path=machine.env["PATH"]), machine.python.parent)
    machine.hide_from_path("ninja")
    machine.assert_cured("ninja.missing", "--quick")


@pytest.mark.parametrize(("variable", "program", "source"), [("CXX", "g++", "host.cpp"), ("CC", "gcc", "kernel.cu")])
def test_a_compiler_that_hangs_only_on_real_code(variable, program, source, machine, monkeypatch):
    monkeypatch.setattr(trial, "TRIAL_TIMEOUT", 8)
    body = f'case "$*" in *{source}*) sleep 600;; esac\nexec {program} "$@"'
    machine.env[variable] = machine.script(f"bin/{program}", body)
    machine.assert_cured("probe.failed")


def test_a_part_of_nvcc_that_hangs(machine, toolkit, monkeypatch):
    monkeypatch.setattr(trial, "TRIAL_TIMEOUT", 8)
    machine.env |= {"CUDA_HOME": machine.root / "cuda", "CUDA_ROOT": toolkit.root}
    shutil.copy(toolkit.nvcc, machine.script("cuda/bin/ptxas", "sleep 600").parent)
    for path in (*toolkit.root.iterdir(), *toolkit.nvcc.parent.iterdir()):
        if not (copy := machine.root / "cuda" / path.relative_to(toolkit.root)).exists():
            copy.symlink_to(path)
    machine.assert_cured("probe.failed")


@pytest.mark.parametrize(
    ("finding_id", "options"),
    [("fs.no-space", "size=64k"), ("fs.no-space", "nr_inodes=1"), ("fs.permission", "noexec")],
)
def test_a_real_volume_that_builds_cannot_use(finding_id, options, machine):
    volume = machine.env["TORCH_EXTENSIONS_DIR"] = machine.write("volume/mark").parent
    machine.in_a_namespace(f"mount -t tmpfs -o {options} none {volume}")
    machine.assert_cured(finding_id, "--quick")


def test_a_lock_is_stale_only_when_nobody_holds_it(machine):
    machine.env["TORCH_EXTENSIONS_DIR"] = machine.root / "jit"
    with machine.write("jit/fused/lock").open():
        assert not machine.check("--quick").errors
    machine.assert_cured("build.stale-lock", "--quick")


def test_a_cached_module_from_another_torch(machine):
    machine.env["TORCH_EXTENSIONS_DIR"] = machine.root / "jit"
    machine.library("jit/fused/fused.so", "namespace at { void gone(); } void f() { at::gone(); }")
    machine.assert_cured("build.stale", "--quick")


def test_python_3_7_with_nothing_in_it(machine, toolchain):
    machine.python = toolchain("python-3.7") / "bin/python"
    report = machine.check("--module", "_ctypes")
    assert report.errors == ["torch.missing"] and report.facts["python"]["version"].startswith("3.7.")
    assert report.facts["modules"][0]["imported"]["loaded"] and report.facts["trial"]["failed_step"] is None


def test_a_compiler_that_hangs_and_an_nvcc_that_prints_garbage(machine, toolkit, monkeypatch):
    monkeypatch.setitem(process.run.__kwdefaults__, "timeout", 2)
    machine.env |= {"CXX": machine.script("bin/c++", "sleep 600"), "CUDA_ROOT": toolkit.root}
    machine.env["CUDA_HOME"] = machine.script("cuda/bin/nvcc", "head -c 999 /dev/urandom").parents[1]
    report = machine.check()
    assert report.errors == ["probe.failed", "probe.failed"]
    fixes = [each["fixes"][0]["command"] for each in report.findings[:2]]
    assert not machine.check("--quick", before="\n".join(fixes)).errors


def test_markdown_names_nobody(machine):
    machine.env |= {"HOME": machine.root, "USER": "ada", "HF_TOKEN": "hf_0123456789"}
    host, user = socket.gethostname(), getpass.getuser()
    machine.env["CXXFLAGS"] = f"-I{machine.root}/x -I/data/{user}/y -I/{host}/ -DT=hf_0123456789 -DU=ftp://a:b@c ```"
    machine.env |= {"CUDA_HOME": "/scratch/ada/cuda", "CPATH": "/a````b"}
    text = machine.run("--quick", "--markdown").stdout
    assert "-I~/x -I/data/<user>/y" in text.replace("/data~", "/data/<user>") and "-I/<host>/" in text
    assert "-DT=<secret> -DU=<secret> <secret>\n" in text and "`````text" in text and text.count("```\n") > 4
    assert "/scratch/<user>/cuda, which is not the root of" in text and str(machine.root) not in text


@pytest.mark.parametrize(
    "arguments",
    [
        ["--module", "a;b"],
        ["--arch", "fast"],
        ["--project", "nowhere"],
        ["--python", "nowhere"],
        ["--json", "--markdown"],
    ],
)
def test_a_wrong_call(arguments, machine):
    done = machine.run_here(*arguments)
    assert (done.returncode, done.stdout) == (2, "") and "Traceback" not in done.stderr

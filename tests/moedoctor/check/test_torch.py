"""`check` on a torch that is damaged, hidden or absent. pip installs from a folder of wheels."""

import os
import shutil
from types import SimpleNamespace

import pytest


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


def imports_first(machine, code, file="__init__.py"):
    edit(machine.site / "torch" / file, "", f"{code}\n")


@pytest.mark.parametrize(
    ("finding_id", "flags"),
    [("ninja.no-op", "'--version'"), ("ninja.no-op", "'-v', \"--v\""), ("torch.modified", "'--verbose', '-k0'")],
)
def test_an_edited_builder(finding_id, flags, machine):
    machine.publish_torch()
    edit(machine.site / "torch/utils/cpp_extension.py", "'-v'", flags)
    machine.assert_cured(finding_id, "--quick")


@pytest.mark.parametrize("record", ["torch-2.5.1.dist-info", "torch-2.13.0+cpu.dist-info", "torch-2.1-py3.9.egg-info"])
def test_a_torch_installed_over_another(record, machine):
    machine.write(machine.site / record / "METADATA")
    assert "torch.modified" not in machine.check("--quick").ids  # A lone record may spell a vendor's version otherwise.
    machine.publish_torch()
    assert record in machine.assert_cured("torch.modified", "--quick").text("torch.modified")


@pytest.mark.parametrize(
    ("finding_id", "damage"),
    [
        ("torch.missing", "rm -r torch torch-*"),
        ("torch.modified", "rm -r torch/include"),
        ("torch.modified", "rm -r torch/include/ATen/cuda"),
        ("torch.import-failed", "truncate -s 100 torch/lib/libc10.so"),
        ("loader.library-missing", "rm torch/lib/libc10.so"),
        ("torch.cpu-only", "sed -i 's/cuda = .*/cuda = None/' torch/version.py"),
    ],
)
def test_installing_torch_cures(finding_id, damage, machine):
    machine.publish_torch()
    machine.shell(f"cd {machine.site} && {damage}")
    machine.assert_cured(finding_id, *([] if "libc10" in damage else ["--quick"]))


def test_a_dependency_of_torchs_that_is_gone(machine):
    imports_first(machine, "import helper")
    machine.offer("helper", "1.0", "helper.py")
    machine.publish_torch("helper")
    finding = machine.assert_cured("python.dependency-missing")["python.dependency-missing"]
    assert finding["consequences"][0]["id"] == "torch.import-failed"


@pytest.mark.parametrize("name", ["setuptools", "pkg_resources"])
def test_a_builder_that_does_not_import(name, machine):
    imports_first(machine, f"import {name}", "utils/cpp_extension.py")
    machine.offer("setuptools", "69.0", f"{name}/__init__.py")
    assert machine.assert_cured("python.dependency-missing").works["build_extensions"]["ok"] is False


def test_a_dependency_of_torchs_that_is_too_old(machine):
    imports_first(machine, "from helper import newer")
    machine.offer("helper", "2.0", "helper.py", "newer = 1")
    machine.write(machine.site / "helper.py")
    machine.record("helper", "1.0", "helper.py")
    machine.publish_torch("helper>=2")
    machine.assert_cured("python.dependency-missing")


def overwrite_a_wheel_of_torchs(machine, wheel, version, library, function):
    """Its library then lacks a function that torch calls."""
    path, code = machine.site / "nvidia" / library, f'extern "C" void {function}()'
    machine.library(path, code + "{}", f"-Wl,-soname,{path.name}")
    needs = machine.site / "torch/lib/libtorch_global_deps.so"
    machine.library(needs, f"{code}; auto use = {function};", path, f"-Wl,-rpath,{path.parent}")
    machine.publish(wheel.replace("-", "_"), version, path.relative_to(machine.site))
    machine.publish_torch(f"{wheel}=={version}")
    machine.library(path, "", f"-Wl,-soname,{path.name}")


def test_another_nccl_wheel_overwrote_torchs(machine):
    overwrite_a_wheel_of_torchs(machine, "nvidia-nccl-cu13", "2.30.7", "nccl/lib/libnccl.so.2", "ncclNewer")
    assert machine.assert_cured("nccl.version").command("nccl.version").endswith("nvidia-nccl-cu13==2.30.7")


def test_cuda_wheels_of_two_releases(machine):
    library = "nvjitlink/lib/libnvJitLink.so.12"
    overwrite_a_wheel_of_torchs(machine, "nvidia-nvjitlink", "12.4", library, "__nvJitLinkNewer")
    machine.assert_cured("loader.wrong-library")


def test_a_library_of_torchs_that_is_cut_short(machine):
    path = machine.library(machine.site / "nvidia/nccl/lib/libnccl.so.2", "", "-Wl,-soname,libnccl.so.2")
    machine.library(machine.site / "torch/lib/libtorch_global_deps.so", "", path, f"-Wl,-rpath,{path.parent}")
    machine.publish("nvidia_nccl_cu13", "2.30.7", path.relative_to(machine.site))
    machine.publish_torch("nvidia-nccl-cu13==2.30.7")
    os.truncate(path, 5000)
    report = machine.assert_cured("torch.import-failed")
    assert f"{path} is cut short" in report.text("torch.import-failed")
    assert report.command("torch.import-failed").endswith("nvidia-nccl-cu13==2.30.7")


@pytest.fixture
def for_python_3_6(machine):
    """The installed torch does not import, and the one on the index does."""
    edit(machine.site / "torch/__init__.py", "\nones =", "\nfrom . import _C\nones =")
    compiled = machine.extension("torch/_C")
    machine.publish_torch()
    compiled.rename(compiled.with_name("_C.cpython-36m-x86_64-linux-gnu.so"))


def test_a_torch_for_another_python(machine, for_python_3_6):
    assert "another Python" in machine.assert_cured("torch.import-failed", "--quick").text("torch.import-failed")


def test_a_torch_of_another_python_on_the_python_path(machine, for_python_3_6):
    other = machine.write("other/mark").parent
    machine.shell(f"cd {machine.site} && mv torch torch-* {other}")
    machine.env["PYTHONPATH"] = f"{other}:{machine.env['PYTHONPATH']}"
    machine.assert_cured("torch.import-failed", "--quick")


def test_a_torch_without_code_for_the_gpu(machine):
    library, archs = machine.site / "torch/lib/libtorch_python.so", 'const char* archs = "sm_70 sm_75 %s";'
    machine.library(library, archs % "sm_90")
    machine.publish_torch()
    machine.library(library, archs % "sm_80")
    machine.assert_cured("arch.not-in-binary", "--quick", "--arch", "9.0", "--arch", "7.5")


def test_a_builder_that_is_cut_short(machine):
    machine.publish_torch()
    edit(machine.site / "torch/utils/cpp_extension.py", "'-v']", "")
    machine.assert_cured("torch.import-failed")


def test_a_torch_for_a_newer_libstdcxx_than_the_one_on_the_loaders_path(machine, toolchain):
    code = "#include <vector>\nvoid grow(std::vector<int>& numbers) { numbers.push_back(1); }"
    machine.library(machine.site / "torch/lib/libtorch_global_deps.so", code)
    old = next(toolchain("gcc-7.5").glob("*-linux-gnu/**/libstdc++.so.6.0.2[0-8]"))
    shutil.copy(old, machine.write("old/libstdc++.so.6"))
    machine.env["LD_LIBRARY_PATH"] = machine.root / "old"
    machine.assert_cured("loader.libstdcxx-too-old")


def test_too_little_address_space(machine):
    machine.library(machine.site / "torch/lib/libtorch_global_deps.so", "char large[9L << 30];")
    machine.wrapper, limit = ["env"], "ulimit -S -v 8000000"
    report = machine.check(before=limit)
    assert set(report.errors) == {"build.out-of-memory"}  # A driver does not fit either.
    after = machine.check(before=f"{limit}; {report.command('build.out-of-memory')}")
    assert after.facts["host"]["address_space"] is None and "build.out-of-memory" not in after.errors


def test_a_torch_that_keeps_its_headers_in_the_prefix_as_conda_forges_does(machine):
    machine.publish_torch()
    shutil.copytree(machine.site / "torch/include", machine.root / "venv/include", dirs_exist_ok=True)
    shutil.rmtree(machine.site / "torch/include")
    machine.write(machine.site / "torch/include/clog.h")
    project = machine.write("project/ext.cpp", "#include <torch/extension.h>").parent
    assert not {"torch.api-removed", "torch.modified"} & set(machine.check("--quick", "--project", project).ids)
    machine.write(project / "ext.cpp", "#include <THC/THC.h>")
    assert "torch.api-removed" in machine.check("--quick", "--project", project).ids


def test_a_torch_that_is_slow_to_import(machine):
    imports_first(machine, "import time; time.sleep(1.5)")
    report = machine.check("--import-timeout", "1")
    assert report.errors == ["probe.failed"]
    assert str(machine.python) in machine.shell(report.command("probe.failed"))[2]


def test_a_library_on_the_loaders_path_that_breaks_torch(machine):
    machine.library("other/libc10.so", "extern int absent; int* use = &absent;", "-Wl,-soname,libc10.so")
    machine.env["LD_LIBRARY_PATH"] = machine.root / "other"
    finding = machine.assert_cured("loader.wrong-library")["loader.wrong-library"]
    assert "other/libc10.so" in finding["evidence"][0] and finding["consequences"][0]["id"] == "torch.import-failed"


@pytest.mark.parametrize(("name", "effect"), [("torch", "torch.import-failed"), ("moecore", "python.import-failed")])
def test_a_file_in_the_working_directory_hides_a_package(name, effect, machine):
    machine.write(f"here/{name}.py")
    finding = machine.assert_cured("python.shadowed")["python.shadowed"]
    assert [consequence["id"] for consequence in finding["consequences"]] == [effect]


def test_a_file_in_the_working_directory_hides_a_module_that_torch_imports(machine):
    imports_first(machine, "import random")
    machine.write("here/random.py")
    machine.write("here/train.py")
    assert machine.assert_cured("python.shadowed")["python.shadowed"]["evidence"][0] == str(machine.cwd / "random.py")


def test_another_environments_torch_on_the_python_path(machine):
    other = shutil.copytree(machine.site / "torch", machine.root / "other/torch")
    machine.write(other / "version.py", "__version__ = '2.0.1'\ncuda = '11.7'\n")
    machine.write(other / "__init__.py", "from . import _C")
    machine.env["PYTHONPATH"] = f"{other.parent}:{machine.env['PYTHONPATH']}"
    report = machine.assert_cured("python.shadowed")
    assert report.ids.count("python.shadowed") == 1 and "toolkit.torch-mismatch" in report.text("python.shadowed")


def test_a_package_in_the_user_site_that_breaks_torch(machine):
    imports_first(machine, "try:\n    from helper import newer\nexcept ModuleNotFoundError:\n    pass")
    edit(machine.root / "venv/pyvenv.cfg", "site-packages = false", "site-packages = true")
    machine.write(machine.env["HOME"] / ".local" / machine.site.relative_to(machine.root / "venv") / "helper.py")
    report = machine.check()
    assert report.errors == ["python.shadowed"] and "user site" in report["python.shadowed"]["summary"]
    assert not machine.check(before=report.command("python.shadowed")).errors


@pytest.mark.parametrize(("variable", "folder", "other"), [("LD_LIBRARY_PATH", "lib", 18), ("CPATH", "include", 99)])
def test_another_nccl_takes_the_place_of_torchs(variable, folder, other, machine):
    def nccl(folder, minor):
        machine.write(folder / "include/nccl.h", f"#define NCCL_MAJOR 2\n#define NCCL_MINOR {minor}\n")
        return machine.library(folder / "lib/libnccl.so.2", "", "-Wl,-soname,libnccl.so.2")

    own, lib = nccl(machine.site / "nvidia/nccl", 50), machine.site / "torch/lib"
    machine.library(lib / "libtorch_global_deps.so", "", own, f"-Wl,-rpath,{own.parent}")
    machine.env[variable] = nccl(machine.root / "system", other).parents[1] / folder
    machine.assert_cured("nccl.version", "--quick")


def test_a_library_on_the_loaders_path_that_only_replaces_torchs(machine):
    own, other = (
        machine.library(folder / "libcudnn.so.9", "", "-Wl,-soname,libcudnn.so.9")
        for folder in (machine.site / "nvidia/cudnn/lib", machine.root / "system")
    )
    machine.library(machine.site / "torch/lib/libtorch_global_deps.so", "", own, f"-Wl,-rpath,{own.parent}")
    machine.env["LD_LIBRARY_PATH"] = other.parent
    assert not machine.assert_cured("loader.wrong-library", "--quick").errors


def test_a_torch_for_rocm(machine):
    machine.write(machine.site / "torch/version.py", "__version__ = '2.13.0+rocm7.1'\ncuda = None\nhip = '7.1.0'\n")
    report = machine.check("--quick")
    assert "ROCm" in report["platform.unsupported"]["summary"] and "torch.cpu-only" not in report.ids


def test_another_system(machine, monkeypatch):
    monkeypatch.setattr("moedoctor.cli.examining.sys", SimpleNamespace(platform="darwin"))
    assert machine.check().errors == ["platform.unsupported"]

"""`check --module` on real extensions, broken in real ways."""

import json
import os
import shutil
import subprocess

import pytest

CHECK = {"declare": "namespace c10 { void check(const std::string&); }", "call": 'c10::check("")'}
HIDES = "import torch\ntry:\n    from . import _C\nexcept:\n    print('Cannot import the kernels')\n"


@pytest.fixture
def package(machine):
    machine.write(machine.site / "pkg/__init__.py", "import torch\nfrom . import _C\n")


def needing(machine, soname, folder="gone", code="", *flags):
    return machine.library(f"{folder}/{soname}", code, f"-Wl,-soname,{soname}", *flags)


def assert_cured_by_a_rebuild(machine, *flags, **source):
    """The first fix has pip build the package again, from sources that now compile with these flags."""
    machine.installed_from_source("pkg", files_of(machine, "pkg"), machine.compiles("pkg/_C", *flags, **source))
    (finding_id,) = machine.check("--module", "pkg").errors
    assert "pip install" in machine.assert_cured(finding_id, "--module", "pkg").command(finding_id)


def files_of(machine, name):
    return [f"{name}/__init__.py", f"{name}/_C{machine.suffix}"]


def test_a_sound_package_raises_no_alarm(machine, package):
    machine.extension("pkg/_C", **CHECK)
    machine.record("pkg-dist", "1.2", "pkg/__init__.py")
    machine.write(machine.site / "pkg/_C.cpython-36m-x86_64-linux-gnu.so", "for another Python")
    machine.write(
        machine.site / "pkg/__init__.py", HIDES + "try:\n    import optional_ops\nexcept ImportError:\n    pass"
    )
    absent = needing(machine, "libcudart.so.9.0")
    machine.library(machine.site / "pkg/libvariant_cuda90.so", "", absent)
    machine.library(machine.site / "pkg/libvariant_cuda130.so")
    report = machine.check("--module", "pkg")
    assert not report.errors and not [each for each in report.ids if each.startswith(("loader", "abi", "extension"))]
    distribution = report.facts["modules"][0]["copies"][0]["distribution"]
    assert (distribution["name"], distribution["version"], distribution["installer"]) == ("pkg-dist", "1.2", "pip")
    assert report.works["build_extensions"]["ok"]


def test_the_error_that_a_package_hides_is_recovered(machine):
    machine.write(machine.site / "pkg/__init__.py", HIDES)
    machine.extension("pkg/_C", needing(machine, "libnvrtc.so.11.0"))
    report = machine.check("--module", "pkg")
    assert report.errors == ["loader.library-missing"]
    text = report.text("loader.library-missing")
    assert "built with CUDA 11.0" in text and "__init__.py:3: ImportError: libnvrtc.so.11.0: cannot open" in text
    assert_cured_by_a_rebuild(machine)


def test_a_library_that_is_installed_but_not_found(machine, package):
    machine.extension("pkg/_C", needing(machine, "libcudnn.so.99", machine.site / "nvidia/cudnn/lib"))
    report = machine.assert_cured("loader.library-missing", "--module", "pkg")
    assert report["loader.library-missing"]["consequences"][0]["id"] == "python.import-failed"


@pytest.mark.parametrize(
    ("finding_id", "flags", "source", "symbol"),
    [
        ("abi.cxx11-mismatch", ["-D_GLIBCXX_USE_CXX11_ABI=0"], CHECK, "c10::check(std::string const&)"),
        (
            "abi.cxx11-mismatch",
            ["-D_GLIBCXX_USE_CXX11_ABI=0"],
            {"declare": "namespace c10 { std::string name(); }", "call": "c10::name()"},
            "c10::name()",
        ),
        (
            "abi.torch-mismatch",
            [],
            {"declare": "namespace c10 { void check(std::string, int); }", "call": 'c10::check("", 1)'},
            "c10::check(std::__cxx11::basic_string",
        ),
    ],
)
def test_undefined_symbols_tell_the_abi_from_the_version(finding_id, flags, source, symbol, machine, package):
    machine.extension("pkg/_C", *flags, **source)
    report = machine.check("--quick", "--module", "pkg")
    assert report.errors == [finding_id] and symbol in report.text(finding_id)
    # After a change of torch, the source is compiled against the declarations that this one has.
    assert_cured_by_a_rebuild(machine, **(source if flags else CHECK))


def test_a_wheel_for_an_older_torch_is_one_finding(machine, package):
    declare = "namespace c10 { void check(const std::string&); void gone(); }"
    flags = ("-D_GLIBCXX_USE_CXX11_ABI=0", needing(machine, "libcudart.so.9.0"))
    machine.extension("pkg/_C", **CHECK)
    machine.publish("pkg", "1.0", *files_of(machine, "pkg"))
    shutil.rmtree(machine.site / "pkg-1.0.dist-info")
    machine.extension("pkg/_C", *flags, declare=declare, call='c10::check(""), c10::gone()')
    machine.publish("pkg", "0.9", *files_of(machine, "pkg"), requirements=["torch (==1.9.0)"])
    report = machine.assert_cured("abi.torch-mismatch", "--quick", "--module", "pkg")
    assert report.errors and "asks for torch 1.9.0" in report.text("abi.torch-mismatch")
    folded = [each["id"] for each in report["abi.torch-mismatch"]["consequences"]]
    assert folded == ["abi.cxx11-mismatch", "loader.library-missing"]


def test_the_abi_flag_that_a_new_build_would_repeat(machine, package):
    machine.extension("pkg/_C", "-D_GLIBCXX_USE_CXX11_ABI=0", **CHECK)
    build = machine.compiles("pkg/_C", "@flags.txt", **CHECK)
    machine.installed_from_source("pkg", files_of(machine, "pkg"), f"{machine.python} setup.py >flags.txt", build)
    machine.write("source/pkg/ext.cpp", "#include <torch/extension.h>")
    setup = machine.write("source/pkg/setup.py", "import torch\nflags = ['-D_GLIBCXX_USE_CXX11_ABI=0']\nprint(*flags)")
    fix = machine.check("--quick", "--module", "pkg")["abi.cxx11-mismatch"]["fixes"][0]
    assert "source/pkg/setup.py:2" in fix["summary"]
    assert machine.check("--quick", "--module", "pkg", before=fix["command"]).errors == ["abi.cxx11-mismatch"]
    machine.write(setup, "import torch")
    assert not machine.check("--quick", "--module", "pkg", before=fix["command"]).errors


@pytest.mark.parametrize("arguments", [[], ["--quick"]])
def test_a_library_that_the_package_loads_by_its_path(arguments, machine):
    load = "import ctypes, torch\nctypes.CDLL(__path__[0] + '/libcore.so')\nfrom . import _C"
    machine.write(machine.site / "pkg/__init__.py", load)
    machine.extension("pkg/_C", needing(machine, "libcore.so", machine.site / "pkg"))
    assert not machine.check("--module", "pkg", *arguments).errors
    needing(machine, "libcore.so", machine.site / "pkg", "namespace c10 { void gone(); } auto use = c10::gone;")
    assert machine.check("--module", "pkg", *arguments).errors == ["abi.torch-mismatch"]


def test_the_libraries_of_other_software_are_one_finding(machine, package):
    machine.extension("pkg/_C")
    for release in (4, 5):
        libraries = [needing(machine, f"lib{name}.so.{release}") for name in ("audio", "video")]
        machine.extension(f"pkg/codec{release}", *libraries)
    report = machine.check("--module", "pkg")
    assert not report.errors and report.ids.count("loader.library-missing") == 1
    machine.write(machine.site / "pkg/__init__.py", "import torch\nfrom . import codec5")
    report = machine.check("--module", "pkg")
    assert report.errors == ["loader.library-missing"] and "libaudio.so.5, libvideo.so.5" in report.text(report.ids[0])
    assert not machine.check("--module", "pkg", before=f"export LD_LIBRARY_PATH={machine.root}/gone").errors


def test_the_libraries_of_another_cuda_are_one_finding(machine, package):
    machine.extension("pkg/_C", *(needing(machine, name) for name in ("libcublas.so.11", "libcudart.so.11.0")))
    (finding,) = [each for each in machine.check("--module", "pkg").findings if each["severity"] == "error"]
    assert "needs libcublas.so.11, libcudart.so.11.0" in finding["summary"]
    assert_cured_by_a_rebuild(machine)


def test_an_absent_dependency_does_not_follow_from_a_file_that_was_never_reached(machine):
    machine.write(machine.site / "pkg/__init__.py", "import torch, absent\nfrom . import _C")
    machine.extension("pkg/_C", needing(machine, "libcudart.so.11.0"))
    assert machine.check("--module", "pkg").errors == ["python.dependency-missing", "loader.library-missing"]


def test_a_library_that_was_left_in_the_sources(machine, package):
    path = machine.extension("pkg/_C", needing(machine, "libhelper.so", "source/pkg/lib"))
    machine.installed_from_source("pkg", ["pkg/__init__.py", f"pkg/{path.name}"])
    machine.assert_cured("loader.library-missing", "--module", "pkg")


def test_a_submodule_that_a_dependency_has_dropped(machine):
    machine.write(machine.site / "pkg/__init__.py", "import dep.ops")
    machine.write(machine.site / "dep/__init__.py")
    assert "the installed dep does not have" in machine.check("--module", "pkg").text("python.dependency-missing")
    machine.write(machine.site / "dep/ops.py")
    assert not machine.check("--module", "pkg").errors


def test_installing_again_cures_a_damaged_file(machine, package):
    path = machine.extension("pkg/_C")
    machine.publish("pkg", "1.0", "pkg/__init__.py", f"pkg/{path.name}")
    os.truncate(path, 5000)
    assert machine.assert_cured("build.damaged", "--module", "pkg").command("build.damaged").endswith("pkg==1.0")


def test_a_newer_compilers_libstdcxx(machine, package, toolchain):
    cxx = next(toolchain("gcc-14").glob("bin/*-g++"))
    machine.extension("pkg/_C", declare="#include <iostream>", call="std::cout << 1", cxx=cxx)
    importing = subprocess.run([machine.python, "-c", "import pkg"], capture_output=True, text=True)
    if "GLIBCXX" not in importing.stderr:
        pytest.skip("this system's libstdc++ is as new as gcc 14's")
    report = machine.check("--quick", "--module", "pkg")
    assert report.errors == ["loader.libstdcxx-too-old"] and "GLIBCXX_3.4.32" in report.text(report.errors[0])
    assert_cured_by_a_rebuild(machine, declare="#include <iostream>", call="std::cout << 1")


def test_a_module_that_loads_only_ahead_of_torch(machine):
    old = needing(machine, "libshared.so.1", machine.site / "torch/lib")
    with (machine.site / "torch/__init__.py").open("a") as file:
        file.write(f"ctypes.CDLL('{old}')\n")
    new = needing(machine, "libshared.so.1", "new", "void added() {}")
    machine.write(machine.site / "pkg/__init__.py", "from . import _C\nimport torch")
    paths = f"-Wl,-rpath,{new.parent}:{old.parent}"
    machine.extension("pkg/_C", new, paths, declare="void added();", call="added()")
    machine.shell(f"{machine.python} -c 'import pkg' && ! {machine.python} -c 'import torch, pkg'")
    report = machine.check("--module", "pkg")
    assert report.errors == ["loader.wrong-library"] and "ahead of torch" in report.text(report.errors[0])
    assert_cured_by_a_rebuild(machine, paths)


@pytest.mark.parametrize("variant", ["_C_cu11", "_C_cuda118", "_C-cu118", "_C_torch21_cu11"])
def test_a_variant_for_another_cuda_that_the_package_does_not_take(variant, machine, package):
    machine.extension("pkg/_C")
    unused = machine.extension("pkg/other", needing(machine, "libcudart.so.11.0"))
    unused.rename(unused.with_name(f"{variant}{machine.suffix}"))
    assert not machine.check("--module", "pkg").errors


def test_a_needed_library_that_is_cut_short(machine, package):
    whole = needing(machine, "libfoo.so.1", "whole")
    machine.extension("pkg/_C", whole, f"-Wl,-rpath,{whole.parent}")
    os.truncate(needing(machine, "libfoo.so.1", "cut"), 5000)
    machine.env["LD_LIBRARY_PATH"] = machine.root / "cut"
    machine.assert_cured("loader.wrong-library", "--module", "pkg")


def test_a_call_that_the_cuda_runtime_lacks(machine, package, toolkit):
    cudart = toolkit.library("libcudart.so")
    linked = (cudart, f"-Wl,-rpath,{cudart.parent}")
    machine.extension("pkg/_C", *linked, declare='extern "C" void cudaLater();', call="cudaLater()")
    assert "the libcudart that loads lacks" in machine.check("--module", "pkg").text("loader.wrong-library")
    assert_cured_by_a_rebuild(machine, *linked)


def test_a_package_that_goes_on_without_its_compiled_module(machine):
    machine.write(machine.site / "pkg/__init__.py", HIDES)
    machine.installed_from_source("pkg", files_of(machine, "pkg"), machine.compiles("pkg/_C"))
    assert not machine.assert_cured("extension.not-built", "--module", "pkg").errors


def test_an_unbuilt_copy_on_the_python_path_hides_the_installed_package(machine, package):
    machine.extension("pkg/_C")
    shutil.copy(machine.site / "pkg/__init__.py", machine.write("clone/pkg/__init__.py"))
    machine.env["PYTHONPATH"] = f"{machine.root}/clone:{machine.env['PYTHONPATH']}"
    machine.assert_cured("python.shadowed", "--module", "pkg")


def test_an_unbuilt_copy_in_the_user_site_hides_the_systems(machine):
    machine.write("system/pkg/__init__.py", "import torch\nfrom . import _C\n")
    machine.extension("pkg/_C", folder=machine.root / "system")
    user_site = machine.env["HOME"] / ".local" / machine.site.relative_to(machine.root / "venv")
    shutil.copy(machine.root / "system/pkg/__init__.py", machine.write(user_site / "pkg/__init__.py"))
    # The system's folder comes last on the path, and a test may not write to the real one.
    machine.write("path/sitecustomize.py", f"import sys; sys.path.append('{machine.root}/system')")
    settings = machine.root / "venv/pyvenv.cfg"
    settings.write_text(settings.read_text().replace("site-packages = false", "site-packages = true"))
    assert "user site" in machine.assert_cured("python.shadowed", "--module", "pkg").text("python.shadowed")


def test_a_newer_glibc(machine, package):
    versions = machine.write("versions", "GLIBC_2.99 { global: *; };")
    future = needing(machine, "libm.so.6", "future", "void later() {}", f"-Wl,--version-script={versions}", "-nostdlib")
    machine.extension("pkg/_C", future, declare="void later();", call="later()")
    assert machine.check("--quick", "--module", "pkg").errors == ["loader.glibc-too-old"]
    assert_cured_by_a_rebuild(machine, "-lm")


def test_a_stub_on_the_loaders_path(machine, package):
    needing(machine, "libcufile.so.0", "real")
    machine.extension("pkg/_C", needing(machine, "libcufile.so.0", "stubs"))
    machine.env["LD_LIBRARY_PATH"] = f"{machine.root}/stubs:{machine.root}/real"
    machine.assert_cured("loader.wrong-library", "--quick", "--module", "pkg")


def test_two_cuda_versions_in_one_module(machine, package):
    libraries = [needing(machine, name, "lib") for name in ("libcudart.so.12", "libnvrtc.so.11.2")]
    machine.extension("pkg/_C", *libraries, f"-Wl,-rpath,{machine.root}/lib")
    assert machine.check("--quick", "--module", "pkg").errors == ["toolkit.inconsistent"]
    assert_cured_by_a_rebuild(machine)


def test_a_module_of_another_cuda_than_torchs(machine, package):
    older = needing(machine, "libcudart.so.11.0", "lib")
    machine.extension("pkg/_C", older, f"-Wl,-rpath,{older.parent}")
    machine.installed_from_source("pkg", files_of(machine, "pkg"), machine.compiles("pkg/_C"))
    assert not machine.assert_cured("toolkit.torch-mismatch", "--module", "pkg").errors


def test_a_module_for_another_processor(machine, package):
    with machine.extension("pkg/_C").open("r+b") as file:
        file.seek(18)
        file.write(b"\x15")  # e_machine: PowerPC
    assert machine.check("--quick", "--module", "pkg").errors == ["loader.wrong-library"]
    assert_cured_by_a_rebuild(machine)


def test_a_module_that_needs_a_library_which_this_torch_has_dropped(machine, package):
    machine.extension("pkg/_C", needing(machine, "libtorch_cuda_cu.so"))
    assert machine.check("--quick", "--module", "pkg").errors == ["abi.torch-mismatch"]
    assert_cured_by_a_rebuild(machine)


def test_a_module_that_calls_a_newer_nccl(machine, package):
    newer = needing(machine, "libnccl.so.2", "lib", 'extern "C" void ncclNewer() {}')
    linked = (newer, f"-Wl,-rpath,{newer.parent}")
    machine.extension("pkg/_C", *linked, declare='extern "C" void ncclNewer();', call="ncclNewer()")
    needing(machine, "libnccl.so.2", "lib")
    assert machine.check("--quick", "--module", "pkg").errors == ["nccl.version"]
    assert_cured_by_a_rebuild(machine, *linked)


@pytest.mark.parametrize(
    ("finding_id", "damage"),
    [
        ("torch.missing", "rm -r torch torch-*"),
        ("torch.cpu-only", "sed -i 's/cuda = .*/cuda = None/' torch/version.py; rm torch/lib/libc10_cuda.so"),
    ],
)
def test_a_module_whose_torch_was_taken_away(finding_id, damage, machine, package):
    library = needing(machine, "libc10_cuda.so", machine.site / "torch/lib")
    machine.extension("pkg/_C", library, f"-Wl,-rpath,{library.parent}")
    machine.publish_torch()
    machine.shell(f"cd {machine.site} && {damage}")
    machine.assert_cured(finding_id, "--module", "pkg")


def test_a_module_on_a_volume_that_runs_nothing(machine, package):
    machine.extension("pkg/_C")
    folder = machine.site / "pkg"
    machine.in_a_namespace(f"mount --bind {folder} {folder}; mount -o remount,bind,noexec {folder}")
    report = machine.check("--module", "pkg")
    assert report.errors == ["fs.permission"] and "noexec" in report.text("fs.permission")
    assert not machine.check("--module", "pkg", before=f"umount {folder}").errors


def test_a_checkout_in_the_working_directory_hides_the_installed_package(machine, package):
    machine.extension("pkg/_C")
    shutil.copy(machine.site / "pkg/__init__.py", machine.write("here/pkg/__init__.py"))
    report = machine.assert_cured("python.shadowed", "--module", "pkg")
    assert report["python.shadowed"]["consequences"][0]["id"] == "extension.not-built"


def test_an_egg_and_an_editable_install_are_listed(machine, package):
    machine.write(machine.site / "pkg-0.1-py3.egg/pkg/__init__.py")
    machine.write(machine.site / "pkg-0.1-py3.egg/EGG-INFO/top_level.txt", "pkg")
    machine.write(machine.site / "pkg-0.1-py3.egg/EGG-INFO/PKG-INFO", "Name: pkg\nVersion: 0.1")
    machine.write("clone/pkg/__init__.py")
    machine.write(machine.site / "easy-install.pth", f"./pkg-0.1-py3.egg\n{machine.root}/clone")
    origin = f'{{"dir_info": {{"editable": true}}, "url": "file://{machine.root}/clone"}}'
    machine.write(machine.record("pkg", "0.2") / "direct_url.json", origin)
    copies = machine.check("--quick", "--module", "pkg").facts["modules"][0]["copies"]
    found = [(each["copy"]["source"], (each["distribution"] or {}).get("version")) for each in copies]
    assert found == [("site-packages", None), ("egg", "0.1"), (".pth file", "0.2")]


def test_an_editable_install_whose_folder_was_moved(machine):
    clone = machine.root / "my clone"
    machine.write(machine.site / "pkg.pth", str(clone))
    origin = f'{{"dir_info": {{"editable": true}}, "url": "{clone.as_uri()}"}}'
    machine.write(machine.record("pkg", "0.2") / "direct_url.json", origin)
    assert f"{clone}, which is gone" in machine.check("--quick", "--module", "pkg").text("python.dependency-missing")
    machine.write(clone / "pkg/__init__.py")
    assert not machine.check("--quick", "--module", "pkg").errors


def test_an_installed_copy_hides_a_clone(machine):
    machine.write(machine.site / "pkg/__init__.py")
    machine.publish("pkg", "1.0", "pkg/__init__.py")
    machine.write(machine.site / "clone.pth", str(machine.write("clone/pkg/__init__.py").parents[1]))
    machine.assert_cured("python.shadowed", "--quick", "--module", "pkg")


def test_compiled_for_another_python(machine, package):
    path = machine.extension("pkg/_C")
    path.rename(path.with_name("_C.cpython-36m-x86_64-linux-gnu.so"))
    report = machine.check("--module", "pkg")
    assert report.errors == ["extension.not-built"] and "another Python" in report.text("extension.not-built")
    assert_cured_by_a_rebuild(machine)


def test_a_file_for_another_python_that_the_package_does_not_miss(machine):
    optional = "try:\n    import optional\nexcept ImportError:\n    pass\n"
    machine.write(machine.site / "pkg/__init__.py", optional)
    operators = machine.library(machine.site / "pkg/ops.cpython-36m-x86_64-linux-gnu.so")
    assert "extension.not-built" not in machine.check("--quick", "--module", "pkg").ids
    machine.extension("pkg/_C").rename(operators.with_name(operators.name.replace("ops", "_C")))
    assert machine.check("--module", "pkg")["extension.not-built"]["severity"] == "warning"
    machine.extension("pkg/_other", needing(machine, "libfoo.so.1"))
    machine.write(machine.site / "pkg/__init__.py", "import torch\nfrom . import _other")
    for mode in ([], ["--quick"]):
        assert machine.check(*mode, "--module", "pkg").errors == ["loader.library-missing"]
    machine.extension("pkg/_other")
    machine.write(machine.site / "pkg/__init__.py", HIDES)
    assert machine.check("--module", "pkg").errors == ["extension.not-built"]


def test_a_module_that_was_built_under_another_name(machine, package):
    machine.extension("pkg/other").rename(machine.site / f"pkg/_C{machine.suffix}")
    assert machine.check("--module", "pkg").errors == ["extension.not-built"]
    machine.extension("pkg/_C")
    assert not machine.check("--module", "pkg").errors


def test_gpu_code_against_the_arch_asked_for(machine, toolkit):
    machine.write(machine.site / "pkg/__init__.py")
    source = machine.write("kernel.cu", "__global__ void kernel() {}")
    nvcc = f"{toolkit.nvcc} -shared -Xcompiler=-fPIC -cudart=none {source} -o pkg/libkernels.so"
    nvcc += " -gencode=arch=compute_80,code=sm_"
    machine.shell(f"cd {machine.site} && {nvcc}80")
    build = nvcc + "$(echo $TORCH_CUDA_ARCH_LIST | tr -dc 0-9)"
    machine.installed_from_source("pkg", ["pkg/__init__.py", "pkg/libkernels.so"], build)
    assert not machine.check("--quick", "--module", "pkg", "--arch", "8.6").errors
    machine.assert_cured("arch.not-in-binary", "--quick", "--module", "pkg", "--arch", "9.0")


@pytest.mark.parametrize(
    ("finding_id", "code", "mended"),
    [
        ("loader.torch-not-imported", "from . import _C", "import torch\nfrom . import _C"),
        ("torch.api-removed", "from torch._six import inf", "from math import inf"),
        ("torch.api-removed", "from torch import solve", "import torch"),
    ],
)
def test_an_import_that_the_package_must_mend(finding_id, code, mended, machine):
    machine.write(machine.site / "pkg/__init__.py", code)
    machine.extension("pkg/_C")
    assert machine.check("--module", "pkg").errors == [finding_id]
    machine.write(machine.site / "pkg/__init__.py", mended)
    assert not machine.check("--module", "pkg").errors


def test_a_dependency_is_installed_only_by_a_name_that_is_known(machine):
    machine.write(machine.site / "pkg/__init__.py", "import tree")
    machine.offer("dm_tree", "1.0", "tree.py")
    machine.assert_cured("python.dependency-missing", "--module", "pkg")
    machine.write(machine.site / "pkg/__init__.py", "import tree_of_nowhere")
    assert machine.check("--module", "pkg")["python.dependency-missing"]["fixes"][0]["command"] is None


def test_the_empty_folder_that_an_uninstall_left(machine):
    machine.offer("einops", "1.0", "einops/__init__.py")
    machine.write(machine.site / "einops/__pycache__/old.pyc")
    machine.assert_cured("python.dependency-missing", "--quick", "--module", "einops")


def test_a_crash_is_placed_and_the_first_fix_shows_it(machine):
    machine.write(machine.site / "pkg/__init__.py", "import os\nos.abort()")
    report = machine.check("--module", "pkg")
    assert report.errors == ["python.import-failed"] and "pkg/__init__.py:2" in report.text(report.errors[0])
    assert '__init__.py", line 2' in machine.shell(f"! {report.command(report.errors[0])}")[2]


def test_a_slow_import_passes_with_the_longer_wait(machine):
    machine.write(machine.site / "pkg/__init__.py", "import time; time.sleep(1.5)")
    report = machine.check("--module", "pkg", "--import-timeout", "1")
    assert report.errors == ["probe.failed"]
    assert "Module pkg" in machine.shell(report.command("probe.failed"))[2]


@pytest.mark.parametrize(
    ("finding_id", "declare", "call"),
    [
        ("link.symbol-undefined", "void launch(int);", "launch(1)"),
        ("link.library-missing", 'extern "C" void nvrtcVersion();', "nvrtcVersion()"),
        ("extension.not-built", 'extern "C" void _PyUnicode_Gone();', "_PyUnicode_Gone()"),
    ],
)
def test_a_symbol_that_is_not_torchs(finding_id, declare, call, machine, package):
    machine.extension("pkg/_C", declare=declare, call=call)
    assert machine.check("--module", "pkg").errors == [finding_id]
    foreseen = machine.check("--quick", "--module", "pkg")[finding_id]
    assert foreseen["severity"] == ("warning" if finding_id.startswith("link.") else "error")
    machine.extension(
        "pkg/_C",
        needing(machine, "libits.so", "lib", declare[:-1] + "{}"),
        f"-Wl,-rpath,{machine.root}/lib",
        declare=declare,
        call=call,
    )
    assert not machine.check("--module", "pkg").errors
    assert finding_id not in machine.check("--quick", "--module", "pkg").ids


def test_a_known_package_that_lacks_a_symbol_is_named_without_an_import(machine):
    machine.write(machine.site / "fmoe/__init__.py", f"open('{machine.cwd}/imported', 'w')")
    source = {"declare": "void scatter(int);", "call": "scatter(1)"}
    machine.extension("fmoe_cuda", **source)
    report = machine.check()
    assert report.errors == ["link.symbol-undefined"] and "scatter(int)" in report.text(report.errors[0])
    assert not (machine.cwd / "imported").exists()
    machine.extension("fmoe_cuda", **{**source, "declare": "void scatter(int) {}"})
    assert not machine.check().errors


def test_a_symbol_from_a_library_that_the_package_makes_global(machine):
    load = "import ctypes, torch\nctypes.CDLL(__path__[0] + '/libcore.so', ctypes.RTLD_GLOBAL)\nfrom . import _C"
    machine.write(machine.site / "pkg/__init__.py", load)
    machine.library(machine.site / "pkg/libcore.so", "void launch(int) {}")
    machine.extension("pkg/_C", declare="void launch(int);", call="launch(1)")
    subprocess.run([machine.python, "-c", "import pkg"], check=True)
    assert "link.symbol-undefined" not in machine.check("--quick", "--module", "pkg").ids


def test_an_older_library_of_the_same_name(machine, package):
    newer = needing(machine, "libfoo.so.1", "new", "void added() {}")
    machine.extension("pkg/_C", newer, f"-Wl,-rpath,{newer.parent}", declare="void added();", call="added()")
    machine.env["LD_LIBRARY_PATH"] = needing(machine, "libfoo.so.1", "old").parent
    machine.assert_cured("loader.wrong-library", "--module", "pkg")


def test_a_link_from_one_soname_to_another(machine, package, toolkit):
    versions = machine.write("versions", "libcudart.so.9.0 { global: *; };")
    older = needing(machine, "libcudart.so.9.0", "old", "void call() {}", f"-Wl,--version-script={versions}")
    machine.extension("pkg/_C", older, f"-Wl,-rpath,{older.parent}", declare="void call();", call="call()")
    older.unlink()
    older.symlink_to(toolkit.library("libcudart.so"))
    report = machine.check("--module", "pkg")
    assert report.errors == ["loader.wrong-library"] and "another release" in report.text(report.errors[0])
    assert_cured_by_a_rebuild(machine)


def test_a_fault_in_a_package_that_it_imports(machine):
    machine.write(machine.site / "pkg/__init__.py", "import dep")
    machine.write(machine.site / "dep/__init__.py", "import torch\nfrom . import _C")
    machine.extension("dep/_C", declare="namespace c10 { void gone(); }", call="c10::gone()")
    machine.installed_from_source("dep", files_of(machine, "dep"), machine.compiles("dep/_C"))
    look_closer = machine.check("--module", "pkg").command("abi.torch-mismatch")
    machine.shell(f"! {look_closer} --json >report.json")
    rebuild = json.loads((machine.cwd / "report.json").read_text())["findings"][0]["fixes"][0]["command"]
    assert not machine.check("--module", "pkg", before=rebuild).errors


@pytest.mark.parametrize(
    ("finding_id", "name", "compiled"),
    [("extension.not-built", "fmoe", "fmoe_cuda"), ("extension.degraded", "tutel", "tutel_custom_kernel")],
)
def test_known_packages_are_checked_without_being_imported(finding_id, name, compiled, machine):
    machine.write(machine.site / name / "__init__.py", f"open('{machine.cwd}/imported', 'w')")
    if name == "tutel":
        machine.extension(compiled)
    nvrtc = needing(machine, "libnvrtc.so", "lib")
    whole = machine.extension(compiled, nvrtc, f"-Wl,-rpath,{nvrtc.parent}", folder=machine.root / "objects")
    machine.installed_from_source(name, [f"{name}/__init__.py", whole.name], f"cp {whole} .")
    assert finding_id in machine.check().ids and not (machine.cwd / "imported").exists()
    machine.assert_cured(finding_id)


@pytest.mark.parametrize(
    ("file", "compiled", "severity"),
    [
        ("flash_attn/flash_attn_interface.py", "flash_attn_2_cuda", "error"),
        ("flash_attn/cute/interface.py", "flash_attn_2_cuda", None),
        ("apex/__init__.py", "amp_C", "warning"),
    ],
)
def test_a_known_package_that_may_do_without_its_compiled_module(file, compiled, severity, machine):
    machine.write(machine.site / file)
    found = [each["severity"] for each in machine.check("--quick").findings if each["id"] == "extension.not-built"]
    assert found == [severity] * bool(severity)
    assert machine.check("--quick", "--module", compiled).errors == ["extension.not-built"]
    machine.extension(compiled)
    assert "extension.not-built" not in machine.check("--quick").ids


@pytest.mark.parametrize("locked", ["pkg", "pkg/__init__.py"])
def test_a_package_that_this_user_may_not_read(locked, machine, package):
    if os.getuid() == 0:
        machine.wrapper = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
        if not shutil.which("setpriv") or subprocess.run([*machine.wrapper, "true"]).returncode:
            pytest.skip("root may read everything, and setpriv cannot change that here")
    machine.extension("pkg/_C")
    (machine.site / locked).chmod(0)
    machine.assert_cured("fs.permission", "--quick", "--module", "pkg")

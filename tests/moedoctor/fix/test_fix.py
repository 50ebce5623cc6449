"""`moedoctor fix` on real faults. With TEST_WITH_FIX=1, every test of `check` that runs a fix does this too."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import sysconfig
import time

import pytest

from moedoctor.extensions.packages import lend_packages
from tests.moedoctor.real_machine import EXTENSION

FOR_THIS_TORCH = {"declare": "namespace c10 { void check(const std::string&); }", "call": 'c10::check("")'}
FOR_ANOTHER_TORCH = {"declare": "namespace c10 { void gone(); }", "call": "c10::gone()"}
HEADER = "#include <string>\n{declare}\n#define USE {call}\n"
SETUP = """from setuptools import Extension, setup
torch = %r
link = ["-Wl,--no-as-needed", f"-L{torch}/lib", "-lc10"]
module = Extension("pkg._C", ["main.cpp"], include_dirs=[f"{torch}/include"], extra_link_args=link)
setup(name="pkg", version="1.0", packages=["pkg"], ext_modules=[module])
"""


def imports(machine, name="pkg"):
    return subprocess.run([machine.python, "-c", f"import {name}"], capture_output=True).returncode == 0


def release(machine, version, source, *requirements):
    """Publish this release of a prebuilt package, and leave it installed."""
    for record in machine.site.glob("pkg-*.dist-info"):
        shutil.rmtree(record)
    machine.write(machine.site / "pkg/__init__.py", "import torch\nfrom . import _C\n")
    path = machine.extension("pkg/_C", **source)
    machine.publish("pkg", version, "pkg/__init__.py", f"pkg/{path.name}", requirements=requirements)


def publish_releases(machine):
    """The newest release names no torch and fails, the next names another torch, and 1.0 is the one."""
    machine.publish_torch()
    release(machine, "3.0", FOR_ANOTHER_TORCH)
    release(machine, "2.0", FOR_THIS_TORCH, "torch==2.14.0")
    release(machine, "1.0", FOR_THIS_TORCH, "torch==2.13.0")
    release(machine, "0.9", FOR_ANOTHER_TORCH, "torch==2.12.0")


@pytest.fixture
def absent_dependency(machine):
    machine.write(machine.site / "pkg/__init__.py", "import tree")
    machine.offer("dm_tree", "1.0", "tree.py")


def test_the_wheel_that_fits_torch_is_found_proven_and_taken_back(machine):
    publish_releases(machine)
    before = machine.files()
    machine.write("here/uv.lock", '[[package]]\nname = "pkg"\nversion = "0.9"\n')
    assert not imports(machine)
    status, result = machine.fix("--yes")
    assert (status, [each["id"] for each in result["applied"]], result["shell"]) == (0, ["abi.torch-mismatch"], ""), (
        result["taken_back"]
    )
    assert imports(machine) and [each.name for each in machine.site.glob("pkg-*")] == ["pkg-1.0.dist-info"]
    assert "pkg==1.0" in result["findings"][-1]["fixes"][0]["summary"]
    assert machine.fix("--undo")[1]["undone"] and machine.files() == before
    assert not machine.fix("--undo")[1]["undone"]


def test_where_no_wheel_fits_and_there_is_no_source_nothing_changes(machine):
    machine.publish_torch()
    release(machine, "0.9", FOR_ANOTHER_TORCH, "torch==2.12.0")
    before = machine.files()
    status, result = machine.fix("--yes", "--module", "pkg")
    assert (status, result["applied"], len(result["taken_back"]), machine.files()) == (1, [], 1, before)
    left = machine.run_here("--yes", "--module", "pkg", verb="fix").stdout.partition("Left for you")[2]
    assert "Take a torch that pkg has a release for" in left and "moedoctor fix" not in left


def test_a_package_from_source_is_built_again(machine):
    machine.write(machine.site / "pkg/__init__.py", "import torch\nfrom . import _C\n")
    path = machine.extension("pkg/_C", **FOR_ANOTHER_TORCH)
    files = ["pkg/__init__.py", f"pkg/{path.name}"]
    machine.installed_from_source("pkg", files, machine.compiles("pkg/_C", **FOR_THIS_TORCH))
    assert "moedoctor install" in machine.run_here("--quick", "--module", "pkg").stdout
    machine.assert_fixed("abi.torch-mismatch", "--module", "pkg")


@pytest.mark.parametrize(("extra", "pins"), [(FOR_ANOTHER_TORCH, ["torch==2.12.0"]), (FOR_THIS_TORCH, [])])
def test_the_wheel_that_fits_may_lack_a_package_of_the_old_one(extra, pins, machine):
    machine.publish_torch()
    release(machine, "1.0", FOR_THIS_TORCH, "torch==2.13.0")
    shutil.rmtree(machine.site / "pkg-1.0.dist-info")
    files = []
    for name, source in (("extra", extra), ("pkg", FOR_ANOTHER_TORCH)):
        files += [machine.write(machine.site / name / "__init__.py", "import torch\nfrom . import _C\n")]
        files += [machine.extension(f"{name}/_C", **source)]
    machine.publish("pkg", "0.9", *(each.relative_to(machine.site) for each in files), requirements=pins)
    machine.write(machine.site / "pkg-0.9.dist-info/WHEEL", "Tag: py3-none-manylinux_2_28_x86_64\n")
    assert len(machine.assert_fixed("abi.torch-mismatch")["planned"]) == 1


@pytest.mark.slow
def test_an_editable_install_is_built_again_and_stays_editable(machine, monkeypatch):
    monkeypatch.setenv("MOECORE_HOME", str(machine.root / "lent"))
    machine.lend_pip()
    machine.write(machine.site / "setuptools.pth", str(lend_packages(["setuptools"])))
    header = machine.write(machine.site / "torch/include/c10.h", HEADER.format(**FOR_ANOTHER_TORCH))
    source = machine.write("source/setup.py", SETUP % str(machine.site / "torch")).parent
    machine.write(source / "main.cpp", EXTENSION % ("#include <c10.h>", "_C", "_C", "USE"))
    code = machine.write(source / "pkg/__init__.py", "import torch\nfrom . import _C\n")
    machine.shell(f"{machine.python} -m pip install --no-build-isolation --use-pep517 -e {source}")
    header.write_text(HEADER.format(**FOR_THIS_TORCH))
    before = machine.files(), {each: each.read_bytes() for each in source.rglob("*.so")}
    assert not imports(machine)
    status, result = machine.fix("--yes")
    assert status == 0 and imports(machine), result
    code.write_text(code.read_text() + "print('edited')")
    assert "edited" in machine.shell(f"{machine.python} -c 'import pkg'")[2]
    assert machine.fix("--undo")[1]["undone"] and not imports(machine)
    assert (machine.files(), {each: each.read_bytes() for each in source.rglob("*.so")}) == before


def test_variables_are_handed_to_the_shell(machine):
    machine.env |= {"CUDA_HOME": "/no such/cuda", "TORCH_CUDA_ARCH_LIST": "7.5,8.0"}
    status, result = machine.fix("--yes")
    assert status == 0 and [each["id"] for each in result["applied"]] == ["toolkit.bad-home", "arch.unsupported"]
    left = machine.shell(f". {result['script']}")[0]
    assert os.path.isfile(f"{left['CUDA_HOME']}/bin/nvcc") and left["TORCH_CUDA_ARCH_LIST"] == "7.5;8.0"
    assert result["shell"].count("export ") == 2


def test_an_install_that_does_not_help_is_taken_back(machine):
    machine.write(machine.site / "pkg/__init__.py", "import tree")
    machine.offer("dm_tree", "1.0", "other.py")
    before = machine.files()
    status, result = machine.fix("--yes", "--module", "pkg")
    assert (status, len(result["taken_back"]), machine.files()) == (1, 1, before)


@pytest.mark.parametrize(("arguments", "status"), [([], 2), (["--dry-run"], 1)])
def test_without_a_terminal_or_a_yes_nothing_changes(arguments, status, machine, absent_dependency):
    before = machine.files()
    ended, result = machine.fix("--module", "pkg", *arguments)
    assert (ended, result["applied"], machine.files()) == (status, [], before)
    assert result["planned"][0]["command"].endswith("install dm-tree")


def test_torch_is_replaced_only_when_that_is_agreed_to_by_name(machine):
    machine.publish_torch()
    builder = machine.site / "torch/utils/cpp_extension.py"
    builder.write_text(edited := builder.read_text().replace("'-v'", "'--version'"))
    assert machine.fix("--yes")[0] == 1 and builder.read_text() == edited
    for answers, is_replaced in ((b"y\ny\n", False), (b"y\ntorch\n", True)):
        terminal, stdin = pty.openpty()
        os.write(terminal, answers)
        done = subprocess.run(**command(machine), stdin=stdin, capture_output=True, text=True)
        os.close(terminal)
        os.close(stdin)
        assert (done.returncode, builder.read_text() != edited) == (not is_replaced, is_replaced), done.stdout
    assert "REPLACES TORCH" in done.stdout and "It works" in done.stdout


def command(machine, *arguments):
    words = [sys.executable, "-m", "moedoctor", "fix", "--python", machine.python, *arguments]
    return {"args": words, "env": {name: str(value) for name, value in machine.env.items()}, "cwd": machine.cwd}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_the_environment_as_it_was(number, machine):
    mark = machine.root / "imported"
    machine.write(machine.site / "pkg/__init__.py", "import tree")
    machine.offer("dm_tree", "1.0", "tree.py", f"import time; open('{mark}', 'w'); time.sleep(5)")
    before = machine.files()
    with subprocess.Popen(**command(machine, "--yes", "--module", "pkg"), stdout=subprocess.DEVNULL) as child:
        while not mark.exists() and child.poll() is None:
            time.sleep(0.02)
        child.send_signal(number)
    if number == signal.SIGKILL:
        machine.run_here("--help")
    assert mark.exists() and machine.files() == before


def test_an_environment_without_pip_gets_a_command_that_runs(machine, absent_dependency):
    (machine.site / "pip").unlink()
    machine.hide_from_path("uv")
    assert "-m pip" not in machine.check("--module", "pkg").command("python.dependency-missing")
    machine.assert_fixed("python.dependency-missing", "--module", "pkg")


def test_a_conda_environment_gets_the_wheel_that_fits(machine, online):
    prefix = machine.conda_environment(f"python={sysconfig.get_python_version()}", "pip")
    machine.python = prefix / "bin/python"
    machine.site = (machine.site / "torch").rename(prefix / machine.site.relative_to(machine.prefix) / "torch").parent
    machine.prefix = prefix
    publish_releases(machine)
    machine.assert_fixed("abi.torch-mismatch", "--module", "pkg")


def test_an_environment_of_uvs_is_changed_with_uv(machine):
    publish_releases(machine)
    with (machine.root / "venv/pyvenv.cfg").open("a") as settings:
        settings.write("uv = 0.9.0\n")
    machine.write("here/uv.toml", f'no-index = true\nfind-links = ["{machine.root}/wheels"]\n')
    machine.env["PIP_FIND_LINKS"] = os.devnull
    machine.assert_fixed("abi.torch-mismatch", "--module", "pkg")


def test_a_log_says_which_package_and_the_machine_says_why(machine):
    machine.offer("helper", "0.3", "helper/__init__.py", "newer = 1")
    machine.write(machine.site / "helper/__init__.py")
    machine.record("helper", "0.2", "helper/__init__.py")
    machine.write(machine.site / "app/__init__.py")
    machine.write(machine.site / "app/models.py", "from helper import newer")
    machine.publish("app", "1.0", "app/__init__.py", "app/models.py", requirements=["helper>=0.3"])
    machine.shell(f"! {machine.python} -c 'import app.models' 2>log")
    report = machine.check("--log", "log")
    assert report.errors == ["python.version-conflict"]
    assert report.findings[0]["summary"] == "helper 0.2 is installed, and app 1.0 needs >=0.3"
    plain = (machine.root / "here/log").read_text()
    (machine.root / "here/wide").write_text(plain, encoding="utf-16")
    machine.write("here/docker", "".join(json.dumps({"log": line}) + "\n" for line in plain.splitlines(True)))
    for saved in "wide", "docker":
        assert machine.check("--log", saved).findings[0]["summary"] == report.findings[0]["summary"]
    status, result = machine.fix("--yes", "--log", "log")
    assert status == 0 and imports(machine, "app.models"), result


def test_a_log_makes_an_error_of_what_was_only_a_warning(machine):
    del machine.env["TORCH_CUDA_ARCH_LIST"]
    log = "File \"torch/utils/cpp_extension.py\", in _get_cuda_arch_flags\n    arch_list[-1] += '+PTX'\n"
    machine.write("here/log", f"{log}IndexError: list index out of range\n")
    report = machine.check("--quick", "--log", "log")
    if report.facts["driver"]["gpus"]:
        pytest.skip("this machine has a GPU to build for")
    assert report.errors == ["build.no-arch"] and "In the log" in report.text("build.no-arch")


def test_a_fault_that_only_the_log_shows_gets_its_variable(machine):
    machine.write("here/log", "nvcc -c a.cu\nKilled\nninja: build stopped: subcommand failed.\n")
    status, result = machine.fix("--yes", "--log", "log")
    assert (status, result["shell"]) == (0, "export MAX_JOBS=2\n")

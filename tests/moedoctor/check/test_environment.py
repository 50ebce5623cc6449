"""A bare `check` on every installed package, and the choice of the environment to examine."""

import json
import os
import subprocess
import sys

import pytest

from moedoctor.probes.binaries import binary
from moedoctor.probes.machine.python import choose_interpreter

STALE = {"declare": "namespace c10 { void gone(); }", "call": "c10::gone()"}
GUARDED = "try:\n    from . import _C\nexcept ImportError:\n    pass\n"


def installed(machine, name, *requirements, code="raise SystemExit('imported')", prebuilt=True):
    """Record the files that are in the package's folder as a release of it."""
    machine.write(machine.site / name / "__init__.py", code)
    record = machine.record(name, "1.0", *(each.relative_to(machine.site) for each in (machine.site / name).iterdir()))
    with (record / "METADATA").open("a") as metadata:
        metadata.writelines(f"Requires-Dist: {each}\n" for each in requirements)
    if prebuilt:
        machine.write(record / "WHEEL", "Tag: cp311-cp311-manylinux_2_28_x86_64\n")


def needing(machine, soname):
    return machine.library(f"gone/{soname}", "", f"-Wl,-soname,{soname}")


def about_packages(report):
    findings = (each for each in report.findings if each["id"].startswith(("abi.", "loader.", "python.")))
    return [(each["severity"], each["id"], each["summary"].split()[0]) for each in findings]


def test_after_a_change_of_torch_exactly_what_broke_is_listed(machine, monkeypatch):
    for name, source in {
        "sound": {},
        "vision": STALE,
        "crashes": {},
        "patch": {},
        "local": STALE,
        "spare": STALE,
    }.items():
        machine.extension(f"{name}/_C", **source)
    installed(machine, "sound", "torch>=2", "absent", "vision<1; extra == 'x'", "vision<1; python_version < '3'")
    installed(machine, "vision", "torch (==2.12.0)", code=GUARDED)
    installed(machine, "crashes", "torch==2.12.1")
    installed(machine, "patch", "torch==2.13.1+cu130")
    installed(machine, "local", code=GUARDED, prebuilt=False)
    installed(machine, "spare", code=GUARDED)
    installed(machine, "plain", "torch<2")
    machine.env["MOECORE_HOME"] = machine.root
    report = machine.check("--quick")
    assert about_packages(report) == [
        ("error", "abi.torch-mismatch", "crashes"),
        ("error", "abi.torch-mismatch", "local's"),
        ("error", "abi.torch-mismatch", "vision"),
        ("warning", "python.version-conflict", "torch"),
        ("warning", "abi.torch-mismatch", "spare's"),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(binary, "_read_contents", None)
        assert machine.check("--quick").findings == report.findings
    machine.extension("local/_C")
    assert len(machine.check("--quick").errors) == 2


def test_one_compiled_package_is_too_old_for_another(machine):
    for name, requirements in {"engine": ["kernels>=2"], "kernels": []}.items():
        machine.extension(f"{name}/_C")
        installed(machine, name, *requirements)
    report = machine.check("--quick")
    assert report.errors == ["python.version-conflict"] and report.command(report.errors[0]).endswith("'kernels>=2'")


@pytest.mark.parametrize(("cuda", "severities"), [("13.0", ["error"]), ("12.8", ["warning"]), ("12.6", [])])
def test_a_package_with_libraries_for_other_cudas_only(cuda, severities, machine):
    machine.torch_for(cuda)
    machine.library(machine.site / "bits/libbits_cpu.so")
    for variant in ("118", "126"):
        machine.library(machine.site / f"bits/libbits_cuda{variant}.so", "", needing(machine, "libcusparse.so.99"))
    installed(machine, "bits", "torch")
    assert [each[0] for each in about_packages(machine.check("--quick"))] == severities


def test_a_system_library_is_named_by_its_package_and_an_unused_plugin_is_passed_over(machine):
    machine.extension("codec/_C", needing(machine, "libavutil.so.56"))
    installed(machine, "codec", code="import torch\nfrom . import _C")
    machine.extension("audio/_C")
    machine.extension("audio/_sox", needing(machine, "libsox.so.99"))
    installed(machine, "audio", code=f"import torch\nfrom . import _C\n{GUARDED.replace('_C', '_sox')}")
    report = machine.check("--quick")
    assert not report.errors and report.ids.count("loader.library-missing") == 1
    assert "needs FFmpeg" in report.text("loader.library-missing")
    assert machine.check("--module", "codec").errors == ["loader.library-missing"]
    assert not machine.check("--module", "audio").errors


def test_what_a_package_declares_and_lacks_is_installed(machine):
    machine.offer("its_helper", "1.0", "helper.py")
    machine.write(machine.site / "pkg/__init__.py", "import helper")
    machine.publish("pkg", "1.0", "pkg/__init__.py", requirements=["its-helper", "other; extra == 'x'"])
    assert machine.check("--module", "pkg").command("python.dependency-missing").endswith("install its-helper")


def test_a_report_on_a_module_speaks_of_it_and_names_another_active_environment(machine):
    machine.write(machine.site / "pkg/__init__.py", "import tree")
    machine.env["VIRTUAL_ENV"] = machine.cwd
    text = machine.run_here("--module", "pkg").stdout
    assert text.startswith("Another environment is active") and "importing pkg" in text and "its kernels" not in text
    assert text.endswith(f"moedoctor fix --python {machine.python} --module pkg\n")
    machine.env["VIRTUAL_ENV"] = machine.root / "venv"
    assert machine.run_here("--quick").stdout.startswith("Python")


def test_a_doctor_without_torch_examines_the_active_environment_or_else_python3(machine, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(machine.root / "venv"))
    assert choose_interpreter() == sys.executable
    monkeypatch.setattr(sys, "path", [])
    assert choose_interpreter() == str(machine.python)
    monkeypatch.delenv("VIRTUAL_ENV")
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setenv("PATH", str(machine.script("bin/python3", "").parent))
    assert choose_interpreter() == str(machine.root / "bin/python3")


def test_diagnose_examines_the_running_interpreter_and_prints_as_the_report(tmp_path):
    code = """import json, sys, moedoctor
result = moedoctor.diagnose("absent_package", quick=True)
print(json.dumps([result.ok, str(result.facts.python.executable), repr(result), result._repr_html_()]))
assert "torch" not in sys.modules"""
    env = {**os.environ, "MOECORE_HOME": str(tmp_path), "FORCE_COLOR": "1", "TERM": "xterm-color"}
    ok, python, text, html = json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))
    assert (ok, python) == (False, sys.executable) and "[python.dependency-missing] absent_package" in text
    assert html.startswith("<pre>") and "absent_package" in html and "\x1b" not in html

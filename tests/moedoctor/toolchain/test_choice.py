import shutil

import pytest
from packaging.version import Version

from moedoctor.findings import Finding
from moedoctor.probes.machine.compiler import Compiler
from moedoctor.probes.machine.driver import Driver
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.toolchain import choice
from moedoctor.toolchain.choice import Preferences, choose
from moedoctor.toolchain.failure import BuildFailed


def ids(findings):
    return [(finding.id, finding.severity) for finding in findings]


def passes(toolchain):
    return None


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Stands in for a machine with these toolkits and versions of gcc."""

    def install(cudas, gccs=("12.2",)):
        toolkits = [
            Toolkit(tmp_path / cuda, tmp_path / cuda / "bin/nvcc", "nvidia", Version(cuda), max_gcc=13)
            for cuda in cudas
        ]
        compilers = [Compiler("g++", tmp_path / f"g++-{gcc}", "gcc", Version(gcc)) for gcc in gccs]
        monkeypatch.setattr(choice, "find_toolkits", lambda **_: toolkits)
        monkeypatch.setattr(choice, "find_compilers", lambda **_: compilers)

    for variable in ("CUDA_HOME", "CUDA_PATH", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    return install


@pytest.mark.parametrize(
    ("cudas", "driver", "torch", "chosen", "warnings"),
    [
        (["13.0", "12.4"], None, None, "13.0", []),
        (["13.0", "12.4"], None, "12.1", "12.4", []),
        (["13.0"], None, "12.1", "13.0", []),
        (["13.0", "12.4"], "13.0", "12.1", "13.0", []),
        (["13.0", "12.9"], "12.2", "13.0", "12.9", ["driver.too-old"]),
        (["11.8", "12.0"], None, "11.8", "12.0", ["toolkit.too-old"]),
    ],
)
def test_the_driver_or_else_torch_decides(machine, cudas, driver, torch, chosen, warnings):
    machine(cudas)
    result = choose(Preferences(torch_cuda=torch and Version(torch)), Driver("1", driver and Version(driver)), passes)
    assert str(result.toolchain.cuda_version) == chosen
    assert ids(result.findings) == [(each, "warning") for each in warnings]


@pytest.mark.parametrize(
    ("cudas", "gccs", "cause"),
    [
        ([], ["12.2"], "toolkit.missing"),
        (["12.4"], [], "compiler.missing"),
        (["12.4"], ["14.1"], "compiler.too-new"),
        (["13.0"], ["12.2"], "driver.too-old"),
    ],
)
def test_no_pair_works(machine, cudas, gccs, cause):
    machine(cudas, gccs)
    with pytest.raises(BuildFailed) as failure:
        choose(Preferences(), Driver("550", Version("12.4")), passes)
    assert ids(failure.value.findings) == [(cause, "error")]


def test_the_trial_outranks_the_versions(machine):
    machine(["12.4"], ["14.1", "13.2", "11.4"])
    bug = Finding("compiler.known-bug", "error", "a bug")
    result = choose(Preferences(), Driver(), lambda toolchain: bug if toolchain.cxx_version.major == 13 else None)
    assert str(result.toolchain.cxx_version) == "11.4"
    assert "gcc 14.1 is too new" in result.reason


def test_a_replay_takes_the_recorded_versions(machine):
    machine(["13.0", "12.4"], ["13.2", "11.4"])
    toolchain = choose(Preferences(versions=("12.4", "gcc 11.4")), Driver(), passes).toolchain
    assert (str(toolchain.cuda_version), str(toolchain.cxx_version)) == ("12.4", "11.4")


def test_broken_variables_are_worked_around(project, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    monkeypatch.setenv("CXX", "g++-none")
    result = project.build()
    assert result.build
    assert ids(result.findings) == [("toolkit.bad-home", "warning"), ("compiler.missing", "warning")]


def test_a_toolkit_that_fails_the_trial_is_worked_around_unless_it_was_named(project, toolkit, monkeypatch):
    partial = project.root / "partial"
    (partial / "bin").mkdir(parents=True)
    for name in ("nvcc", "nvcc.profile"):
        shutil.copy(toolkit.nvcc.with_name(name), partial / "bin")
    named = project.build(cuda_home=partial)
    assert (named.build, named.findings[0].severity) == (None, "error")

    monkeypatch.setenv("CUDA_HOME", str(partial))
    result = project.build()
    assert str(toolkit.root) in project.notes["toolchain"]
    assert result.build and ids(result.findings) == [(named.findings[0].id, "warning")]
    assert named.findings[0].id in ("toolkit.headers-missing", "toolkit.inconsistent")


def test_what_was_named_is_obeyed_or_fails(project):
    assert ids(project.build(cuda_home=project.root).findings) == [("toolkit.bad-home", "error")]
    assert ids(project.build(cxx="/bin/true").findings) == [("compiler.missing", "error")]

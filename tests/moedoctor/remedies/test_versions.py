"""Advice on versions leads somewhere, and `check` and `explain` give the same."""

import random
import re
from dataclasses import replace
from typing import NamedTuple

import pytest
from packaging.version import Version

from moedoctor.actions import FetchCompiler, FetchToolkit, Install, Provide, SetVariable
from moedoctor.catalog import compatibility as tables
from moedoctor.catalog.torch_wheels import published_wheel, torch_wheels
from moedoctor.probes.machine.cpp_extension import CppExtension
from moedoctor.probes.machine.driver import Gpu
from moedoctor.probes.machine.python import TorchImport
from moedoctor.remedies import fixes_for
from moedoctor.rules import diagnose
from moedoctor.toolchain import fetch
from tests.moedoctor.rules import machines

CUDAS = list(tables.NEWEST_COMPILERS)
DESKTOP_GPUS = (60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120)


class State(NamedTuple):
    python: int
    torch: str | None
    torch_cuda: str | None
    toolkit: str | None
    gcc: int
    driver: str
    gpu: int
    processor: str = "x86_64"
    glibc: str = "2.35"

    @property
    def wheel(self):
        return self.torch_cuda and published_wheel(Version(self.torch), Version(self.torch_cuda), self.processor)


def draw(choose):
    is_jetson = choose(range(8)) == 0
    processor, python = "aarch64" if is_jetson else "x86_64", choose(range(7, 15))
    wheel = choose([each for each in torch_wheels(processor) if python in each.pythons] or [None])
    kind = choose(["cuda"] * 8 + ["cpu", None]) if wheel else None
    torch = (str(wheel.version) if kind else None, str(wheel.cuda) if kind == "cuda" else None)
    gpu = choose((72, 87, 110) if is_jetson else DESKTOP_GPUS)
    # A driver from before the GPU would not show it.
    driver = choose([each for each in CUDAS if Version(each) >= Version(tables.FIRST_CUDA.get(str(gpu), "10"))])
    glibc = choose(["2.17", "2.28", "2.35", "2.39"]) if not wheel or wheel.glibc < Version("2.28") else "2.35"
    return State(python, *torch, choose([*CUDAS, None]), choose(range(5, 16)), driver, gpu, processor, glibc)


def nvcc_knows(toolkit, sm):
    first, last = tables.FIRST_CUDA.get(str(sm), "0"), tables.LAST_CUDA.get(str(sm), "99")
    return Version(first) <= Version(toolkit) <= Version(last)


def facts_of(state):
    torch = state.torch and machines.torch(state.torch, state.torch_cuda)
    if wheel := state.wheel:
        torch = replace(torch, archs=wheel.archs, cpp_extension=CppExtension(torch.path, wheel.standard))
    gcc = replace(machines.gcc(state.gcc), version=Version(f"{state.gcc}.4"))
    facts = machines.machine(
        torch=torch,
        imported=torch and TorchImport(cuda_available=True),
        toolkit=state.toolkit and replace(machines.cuda(state.toolkit), max_gcc=None),
        driver=machines.driver(state.driver, gpus=(Gpu(0, "GPU", divmod(state.gpu, 10)),)),
        host=gcc,
        cxx=gcc,
        compilers=(gcc,),
        glibc=state.glibc,
        moecores=(),
    )
    known = [f"sm_{sm}" for sm in (*DESKTOP_GPUS, 72, 87, 110) if state.toolkit and nvcc_knows(state.toolkit, sm)]
    return replace(
        facts,
        python=replace(facts.python, version=Version(f"3.{state.python}.1")),
        host=replace(facts.host, processor=state.processor, conda="conda"),
        extension_tools=replace(facts.extension_tools, nvcc_archs=tuple(known)),
    )


def first_fix(facts):
    blocking = ("toolkit.missing", "torch.cpu-only", "compiler.known-bug", "compiler.too-old")
    findings = [each for each in diagnose(facts) if each.severity == "error" or each.id in blocking]
    return findings[0].fixes[0] if findings else None


def apply(action, state):
    match action:
        case Install(requirements=(requirement,), options=options):
            version = Version(requirement.rpartition("=")[2])
            index = re.search(r"/cu(\d+)(\d)$", " ".join(options))
            # The wheel must exist for this Python and this system.
            (wheel,) = [
                each
                for each in torch_wheels(state.processor)
                if each.version == version and state.python in each.pythons and each.glibc <= Version(state.glibc)
                if (str(each.cuda) == f"{index[1]}.{index[2]}" if index else each.on_pypi)
            ]
            return state._replace(torch=str(version), torch_cuda=str(wheel.cuda))
        case FetchToolkit():
            toolkit = fetch.pick_for_torch(Version(state.torch_cuda), [state.gpu]).cuda
            return state._replace(toolkit=tables.release(Version(toolkit)), gcc=fetch.pick_compiler().gcc)
        case Provide("toolkit", version):
            return state._replace(toolkit=version)
        case FetchCompiler(major):
            return state._replace(gcc=major)
        case SetVariable("CC" | "CXX"):
            return state
    raise AssertionError(action)


def works(state):
    """Written without the judge."""
    wheel, toolkit = state.wheel, Version(state.toolkit)
    sms = [int(arch[3:]) for arch in wheel.archs]
    is_jetson = state.gpu in (72, 87) and wheel.cuda < Version("13.2")
    return (
        any(sm == state.gpu or (sm // 10 == state.gpu // 10 and sm < state.gpu and not is_jetson) for sm in sms)
        and wheel.cuda.major == toolkit.major <= Version(state.driver).major
        and tables.oldest_gcc(tables.GCC_FOR_TORCH_HEADERS, wheel.version) <= state.gcc
        and state.gcc <= tables.NEWEST_COMPILERS[state.toolkit][0]
        and nvcc_knows(state.toolkit, min(state.gpu, max(sms)))
    )


def follow(state):
    """Apply the first fix until there is none, or it is a person's. Returns the last state, and that fix."""
    seen = {state}
    for _ in range(4):
        fix = first_fix(facts_of(state))
        if not fix or any(isinstance(each, Provide) and each.part != "toolkit" for each in fix.actions):
            return state, fix
        if fix.command and fix.command.startswith("export TORCH_CUDA_ARCH_LIST"):
            # The GPU is newer than the toolkit, and runs its PTX.
            assert fix.command.endswith("+PTX"), (state, fix)
            listed = replace(facts_of(state), variables={"TORCH_CUDA_ARCH_LIST": fix.actions[0].value})
            assert not first_fix(listed), (state, fix)
            return state, fix
        for action in fix.actions:
            state = apply(action, state)
        assert state not in seen, (state, fix)
        seen.add(state)
    raise AssertionError(f"Three fixes were not enough: {seen}")


@pytest.mark.parametrize("seed", range(4))
def test_the_first_fix_leads_to_a_working_machine_or_to_what_a_person_must_change(seed):
    choose = random.Random(seed).choice
    for start in (draw(choose) for _ in range(60)):
        state, fix = follow(start)
        assert fix or works(state), (start, state)
        provided = {each.part: each.version for each in fix.actions if isinstance(each, Provide)} if fix else {}
        if provided:
            said = [each for each in diagnose(facts_of(state)) if fix in each.fixes]
            assert len(said) == 1, state
        if provided.keys() & {"driver", "python", "glibc"}:
            # That change is enough. Another Python starts without torch.
            if python := provided.pop("python", None):
                state = state._replace(python=Version(python).minor, torch=None, torch_cuda=None)
            state, fix = follow(state._replace(**provided))
            assert fix.command if fix else works(state), (start, state, fix)


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        (State(12, "2.14.1", "13.0", None, 12, "12.8", 120), "whl/cu128 torch==2.11.0"),
        (State(12, "2.8.0", "12.6", None, 12, "12.8", 120), "--force-reinstall torch===2.8.0"),
        (State(12, "2.16.0", "13.2", None, 12, "13.0", 70), "whl/cu126 torch==2.14.1"),
        (State(8, "1.13.1", "11.7", None, 9, "13.0", 80), "Install CUDA 11.7 from NVIDIA"),
        (State(8, "1.13.1", "11.7", "13.0", 9, "13.0", 80), "Install CUDA 11.7 from NVIDIA"),
        (State(8, "2.4.1", "12.1", None, 9, "12.8", 120), "Python 3.9"),
        (State(12, "2.9.1", "12.8", None, 12, "10.2", 75), "Upgrade the driver to 525.60.13"),
        (State(12, "2.9.1", "12.6", None, 12, "12.6", 87, "aarch64"), "Jetson"),
        (State(12, "2.14.1", "13.0", None, 12, "13.2", 87, "aarch64"), "whl/cu132 torch==2.14.1"),
    ],
)
def test_known_machines(state, advice):
    fix = first_fix(facts_of(state))
    assert advice in f"{fix.summary} {fix.command}"


def test_explain_gives_the_same_advice_from_the_same_versions():
    choose, compared = random.Random(0).choice, set()
    for state in (draw(choose) for _ in range(120)):
        if not (state.torch_cuda and state.toolkit and state.processor == "x86_64"):
            continue
        driver = Version(state.driver)
        values = {"python": f"3.{state.python}", "torch": state.torch, "torch_cuda": state.torch_cuda}
        values |= {"cuda": state.toolkit, "gcc": f"{state.gcc}.4", "driver": f"{driver.major}{driver.minor:02}0"}
        values |= {"arch": f"sm_{state.gpu}", "gpu": str(state.gpu)}
        finding = diagnose(facts_of(state._replace(glibc="2.35")))[:1]
        if finding and finding[0].severity == "error" and finding[0].id.startswith(("driver.", "toolkit.", "arch.not")):
            here, there = finding[0].fixes[0], fixes_for(finding[0].id, values)[0]
            # How a compiler is installed depends on the machine.
            assert here.summary.partition(" Install gcc")[0] == there.summary.partition(" Set CC")[0].replace(
                " This needs conda, mamba or micromamba on PATH.", ""
            ), state
            compared.add(finding[0].id)
    assert len(compared) == 3


def test_a_gpu_that_only_a_later_toolkit_knows_is_fetched_for():
    assert fetch.pick_for_torch(Version("13.0"), [107]).cuda.startswith("13.4")
    assert fetch.pick(machines.driver("13.4"), None, ["sm_107"], has_conda=False).cuda.startswith("13.4")

"""GPU architectures: what torch will ask nvcc for, what nvcc knows, and what torch itself holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from moedoctor.catalog.compatibility import FIRST_CUDA, LAST_CUDA
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, first_few
from moedoctor.probes.project.survey import Project
from moedoctor.remedies.gpu_code import VARIABLE, dotted, intended_entries, name_gpus
from moedoctor.remedies.versions import make_fit, needs_a_person
from moedoctor.system.fatbin import GpuCode

UNDECIDED = "That is under a condition which only the build can decide, so it may not apply here."


def torch_arch_list(facts: Facts) -> tuple[list[str], str]:
    """The entries that torch builds an extension for, as in "8.6+PTX", and where they come from."""
    extension = facts.torch.cpp_extension if facts.torch else None
    listed = facts.variables.get(VARIABLE, "")
    if listed and not (listed == "native" and (not extension or extension.knows_native)):
        for family, members in extension.arch_families if extension else ():
            listed = listed.replace(family, members)
        return listed.replace(" ", ";").split(";"), VARIABLE
    newest = max((code.sm for code in GpuCode.from_names(facts.torch_archs) if code.kind == "cubin"), default=1000)
    visible = facts.driver.gpus if facts.driver.cuda_status == 0 else ()
    entries = [dotted(sm) for sm in sorted({min(gpu.sm, newest) for gpu in visible})]
    return [*entries[:-1], *(f"{entry}+PTX" for entry in entries[-1:])], "the GPUs present"


def build_targets(facts: Facts) -> Iterator[Finding]:
    tools, extension = facts.extension_tools, facts.torch.cpp_extension if facts.torch else None
    entries, origin = torch_arch_list(facts)
    is_listed = origin == VARIABLE
    accepted = extension.arch_names if extension else ()
    if is_listed and accepted and (refused := [each for each in entries if each.removesuffix("+PTX") not in accepted]):
        summary = f"torch does not accept {first_few([repr(each) for each in refused])} in {VARIABLE}"
        evidence = (f"It takes {', '.join(accepted)}, each with or without +PTX, parted by one ; or space.",)
        yield Finding("arch.unsupported", "error", summary, evidence, (name_gpus(facts, intended_entries(facts)),))
        return
    if not tools.toolkit:
        return
    built = [code for entry in entries for code in _codes_of_entry(entry)] if is_listed or facts.torch_has_cuda else []
    wanted = {str(code): origin for code in built if code.kind == "cubin"} | dict.fromkeys(
        facts.request.archs, "--arch"
    )
    if unknown := [arch for arch in wanted if tools.nvcc_archs and arch not in tools.nvcc_archs]:
        summary = f"nvcc {tools.toolkit.version} cannot compile for {first_few(unknown)}, from {wanted[unknown[0]]}"
        is_asked, sm = unknown[0] in facts.request.archs, _sm(unknown[0])
        relist = () if is_asked else (name_gpus(facts, intended_entries(facts)),)
        targets = tuple(arch.removeprefix("sm_") for arch in wanted)
        others = make_fit(replace(facts.setup, targets=targets), facts, replacing=("toolkit",))
        # No list helps a GPU that this toolkit has dropped.
        is_dropped = sm in facts.target_sms and sm < min(map(_sm, tools.nvcc_archs))
        others = others if is_asked or is_dropped or not needs_a_person(others[0]) else ()
        fixes = others if is_dropped else (*relist, *others[:1])
        yield Finding("arch.unsupported", "error", summary, (_known_to_nvcc(facts),), fixes)
    elif is_listed and built and (unserved := [sm for sm in facts.target_sms if not any(c.runs_on(sm) for c in built)]):
        summary = f"{VARIABLE}={facts.variables[VARIABLE]} builds nothing that runs on sm_{unserved[0]}"
        yield Finding(
            "arch.not-in-binary", "warning", summary, fixes=(name_gpus(facts, [*entries, *map(dotted, unserved)]),)
        )
    elif not entries and facts.torch_has_cuda and not facts.driver.problem and not facts.driver.gpus:
        needs = facts.project.needs if facts.project else None
        if not needs or (needs.has_kernels and not needs.names_archs and not needs.arch_lookalikes):
            summary = f"With no GPU, and none named in {VARIABLE}, torch cannot compile .cu files"
            fix = name_gpus(facts, list(map(dotted, facts.target_sms)))
            yield Finding("build.no-arch", "warning", summary, fixes=(fix,))


def project_targets(facts: Facts, project: Project) -> Iterator[Finding]:
    """The architectures that a project spells out, against nvcc and the GPUs."""
    tools, uses = facts.extension_tools, project.needs.archs
    if not (tools.toolkit and tools.nvcc_archs and project.needs.has_kernels):
        return
    for use in project.needs.arch_lookalikes[:1]:
        summary = f"torch takes {use.name} for a choice of GPU, and so passes no architecture to nvcc"
        effect = f"{VARIABLE} and the GPUs are ignored. nvcc builds for its old default, and the driver converts that."
        fix = Fix("Move that flag out of nvcc's list, a folder into include_dirs, or put -gencode flags beside it.")
        evidence: tuple[str, ...] = (use.where, effect, *(() if use.certain else (UNDECIDED,)))
        yield Finding("arch.not-in-binary", "warning", summary, evidence, (fix,))
    asked = {use.name.replace("compute_", "sm_"): use for use in reversed(uses) if use.name != "any"}
    refused = sorted((arch for arch in asked if arch not in tools.nvcc_archs), key=_sm)
    certain = [arch for arch in refused if asked[arch].certain]
    if unknown := certain or [arch for arch in refused if _predates_removal(list(asked), arch)]:
        summary = f"The project asks for {first_few(unknown)}, which nvcc {tools.toolkit.version} cannot compile for"
        evidence = (*(f"{arch} at {asked[arch].where}" for arch in unknown[:4]), _known_to_nvcc(facts))
        evidence += () if certain else (UNDECIDED,)
        fixes = (Fix("Take those out of the project's list."), Fix(f"Use a toolkit that knows {unknown[0]}."))
        yield Finding("arch.unsupported", "warning", summary, evidence, fixes)
    elif uses and all(use.certain for use in uses):
        codes = GpuCode.from_names(tuple(use.name for use in uses))
        for sm in [sm for sm in facts.target_sms if not any(code.runs_on(sm) for code in codes)][:1]:
            summary = f"The project's list of architectures has nothing that runs on sm_{sm}"
            evidence = (f"It asks for {first_few([use.name for use in uses], 8)}, from {uses[0].where} on.",)
            yield Finding("arch.not-in-binary", "warning", summary, evidence, (Fix(f"Add sm_{sm} to that list."),))


def _predates_removal(listed: list[str], arch: str) -> bool:
    """Return whether a project's list is from before CUDA dropped `arch`, so that no condition guards it."""
    last = LAST_CUDA.get(str(_sm(arch)))
    firsts = (FIRST_CUDA.get(str(_sm(each)), "0") for each in listed)
    return last is not None and all(Version(first).major < Version(last).major for first in firsts)


def _known_to_nvcc(facts: Facts) -> str:
    plain = [arch for arch in facts.extension_tools.nvcc_archs if arch[-1].isdigit()]
    return f"It knows {', '.join(sorted(plain, key=_sm))}."


def torch_itself(facts: Facts) -> Iterator[Finding]:
    for conflict in facts.conflicts("arch.not-in-binary"):
        evidence = (f"It holds {', '.join(facts.torch_archs)}.",)
        yield Finding(conflict.id, "error", conflict.summary, evidence, make_fit(facts.setup, facts))


def _sm(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def _codes_of_entry(entry: str) -> tuple[GpuCode, ...]:
    number = entry.removesuffix("+PTX").replace(".", "")
    return GpuCode.from_names((f"sm_{number}", *([f"compute_{number}"] if entry.endswith("+PTX") else [])))

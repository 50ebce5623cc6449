"""What can be foreseen of a build without running any of the project's code. All of it is only a warning."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from moedoctor.extensions.obtain import Tree
from moedoctor.extensions.plan import Plan
from moedoctor.facts import Facts, Kernels, Request
from moedoctor.findings import Finding, Fix, first_few
from moedoctor.probes.binaries.loader import loader_with_torch
from moedoctor.probes.machine.cpp_extension import header_folder
from moedoctor.probes.machine.cuda_libraries import probe_runtime
from moedoctor.probes.machine.host import probe_host
from moedoctor.probes.machine.search_paths import probe_search_paths
from moedoctor.probes.machine.torch_tools import predict_extension_tools
from moedoctor.probes.project.survey import Project, probe_project
from moedoctor.rules import installation, libraries, project
from moedoctor.system import process
from moedoctor.system.progress import Reporter
from moedoctor.system.trees import walk

# The build is not isolated, and starts from a copy without the user's old objects. The wrapper repairs the rest.
_LEFT_OUT = ("build.isolation", "build.stale", "arch.not-in-binary", "arch.unsupported", "compiler.cxx-standard")
_MOST_PREPROCESSED = 40


def facts_with_plan(plan: Plan, root: Path | None) -> Facts:
    """What `check --project` would gather with the plan's variables set."""
    env, python = plan.variables.applied(), plan.python
    tools = predict_extension_tools(env)
    search = probe_search_paths(python, tools, env)
    loader = loader_with_torch(python.executable, plan.torch.path)
    runtime = probe_runtime(python, loader, search)
    nccl = runtime.nccl_header or runtime.bundled_nccl
    return Facts(
        host=probe_host(),
        variables=plan.variables.assigned,
        python=python,
        torch_import=None,
        toolkits=(plan.toolkit,) if plan.toolkit else (),
        compilers=(plan.compiler,) if plan.compiler else (),
        extension_tools=tools,
        driver=plan.driver,
        kernels=Kernels(),
        request=Request(project=root, archs=tuple(f"sm_{sm}" for sm in plan.targets.sms), quick=True),
        search=search,
        runtime=runtime,
        project=probe_project(root, python, tools, search, loader, nccl.version if nccl else None) if root else None,
    )


def predict(plan: Plan, tree: Tree, reporter: Reporter) -> list[Finding]:
    facts = facts_with_plan(plan, tree.root / tree.inner)
    assert facts.project
    if uses := (*facts.project.needs.cuda_headers, *facts.project.needs.libraries):
        reporter.note("needs", ", ".join(use.name for use in uses))
    rules = (installation.edited_torch, libraries.python_headers, project.choice_of_toolkit, project.needs)
    found = [each for rule in rules for each in rule(facts) if each.id not in _LEFT_OUT and each.severity != "info"]
    if facts.project.needs.submodule_headers and (tree.root / ".git").is_dir():  # The build fetches them.
        found = [each for each in found if each.id != "build.source-missing"]
    elif not facts.project.problem:
        reporter.working("Preprocessing its sources")
        found += _absent_headers(plan, facts.project)
    return [replace(each, severity="warning", consequences=()) for each in found]


def _absent_headers(plan: Plan, read: Project) -> Iterator[Finding]:
    """Ask the preprocessor. The build's -I flags are not known, so any header in the tree counts as found."""
    env, torch = plan.variables.applied(), header_folder(plan.torch.path)
    folders = [*read.needs.include_dirs, torch, torch / "torch/csrc/api/include", *plan.python.include_dirs]
    folders += [plan.cuda_home / "include/cccl", plan.cuda_home / "include/nvtx3"] if plan.cuda_home else []
    flags = [env["CXX"], "-x", "c++", "-std=c++2a", "-M", "-MG", *(f"-I{folder}" for folder in folders)]

    def absent(unit: Path) -> list[str]:
        listed = process.run([*flags, unit], timeout=process.TRIAL_TIMEOUT, env=env, cwd="/").stdout.partition(":")[2]
        names = (name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |[^\s\\])+", listed))
        return [
            f"{name}, for {unit.name}" for name in names if not os.path.isabs(name) and Path(name).name not in known
        ]

    known = {*(path.name.removesuffix(".in") for path in walk(read.root)), *(Path(name).name for name in read.headers)}
    with ThreadPoolExecutor(int(env["MAX_JOBS"])) as pool:
        lacking = [name for names in pool.map(absent, read.needs.units[:_MOST_PREPROCESSED]) for name in names]
    if lacking:
        evidence = (first_few(lacking, 3), "The build may generate them, or look in a folder that it works out.")
        fix = Fix("Install the development package that has them, or add their folder to CPATH.")
        yield Finding("build.source-missing", "warning", "The preprocessor misses headers", evidence, (fix,))

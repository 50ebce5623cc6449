"""Before anything is compiled: are the headers and libraries that a source needs there, under the plan?"""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from moedoctor.extensions.plan import Plan
from moedoctor.facts import Facts, Kernels, Request
from moedoctor.findings import Finding
from moedoctor.probes.binaries.loader import loader_with_torch
from moedoctor.probes.machine.cuda_libraries import probe_runtime
from moedoctor.probes.machine.host import probe_host
from moedoctor.probes.machine.search_paths import probe_search_paths
from moedoctor.probes.machine.torch_tools import predict_extension_tools
from moedoctor.probes.project.survey import probe_project
from moedoctor.rules import installation, libraries, project

# The build is not isolated, and starts from a copy without the user's old objects. The audit reads what code it made.
_LEFT_OUT = ("build.isolation", "build.stale", "arch.not-in-binary")


def facts_under(plan: Plan, root: Path) -> Facts:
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
        compilers=(plan.compiler,),
        extension_tools=tools,
        driver=plan.driver,
        kernels=Kernels(),
        request=Request(project=root, archs=tuple(f"sm_{sm}" for sm in plan.targets.sms), quick=True),
        search=search,
        runtime=runtime,
        project=probe_project(root, python, tools, search, loader, nccl.version if nccl else None),
    )


def unmet_needs(facts: Facts) -> list[Finding]:
    rules = (installation.edited_torch, libraries.python_headers, project.choice_of_toolkit, project.needs)
    found = (each for rule in rules for each in rule(facts) if each.id not in _LEFT_OUT and each.severity != "info")
    return [replace(each, severity="warning") if _may_be_for_later(each) else each for each in found]


def _may_be_for_later(finding: Finding) -> bool:
    """A script other than setup.py may be a builder that runs at first use, if ever."""
    scripts = re.findall(r"(\S+\.py):[0-9]+", " ".join(finding.evidence))
    return bool(scripts) and "setup.py" not in scripts

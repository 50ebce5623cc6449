"""All advice to take another torch, toolkit, compiler, driver or Python. It words the answer of the one search."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from moedoctor.actions import ByHand, CondaInstall, FetchToolkit, Provide, SetVariable
from moedoctor.catalog import compatibility as tables
from moedoctor.catalog.judge import HostCompiler, Part, Setup, newest_compiler
from moedoctor.catalog.known_bugs import KNOWN_BUGS
from moedoctor.catalog.search import Change, Options, smallest_change
from moedoctor.findings import Fix
from moedoctor.remedies import compiler, toolkit, torch
from moedoctor.remedies.from_log import Values, advises, feature_named, general_remedy, setup_from_log
from moedoctor.remedies.gpu_code import arch_list

if TYPE_CHECKING:
    from moedoctor.facts import Facts
    from moedoctor.probes.machine.compiler import Compiler


def make_fit(
    setup: Setup,
    facts: Facts | None = None,
    *,
    replacing: tuple[Part, ...] = (),
    compilers: Sequence[Compiler] | None = None,
    with_present_toolkit: bool = False,
) -> tuple[Fix, ...]:
    """The smallest change after which all parts fit, then the smallest that spares each part which that one changes.

    `facts` makes the commands exact, and offers the toolkits and `compilers` that are on the machine.
    """
    toolkits = toolkit.at_hand(facts, with_present=with_present_toolkit) if facts else []
    usable = _usable_compilers(facts, compilers) if facts else {}
    options = Options(replacing, (), tuple(each.version for each in toolkits if each.version), tuple(usable))

    def worded(change: Change) -> tuple[Fix, ...]:
        if change.by_person:
            return (_for_a_person(change, setup, facts),)
        steps: list[tuple[Fix, ...]] = [(torch.install_wheel(change.torch, setup, facts),)] if change.torch else []
        if change.toolkit:
            steps.append(toolkit.use_toolkit(change.toolkit, change.after, facts, toolkits))
        # A toolkit that is fetched comes with a compiler that suits it.
        if not (steps and any(isinstance(action, FetchToolkit) for action in steps[-1][0].actions)):
            if change.compiler and facts:
                steps.append((compiler.use_compiler(facts, usable[change.compiler]),))
            elif change.gcc_majors:
                steps.append(compiler.install_gcc(change.gcc_majors, setup, facts))
        if len(steps) < 2:
            return steps[0] if steps else ()
        firsts = [step[0] for step in steps]
        return (
            Fix(" ".join(each.summary for each in firsts), *(action for each in firsts for action in each.actions)),
        )

    if not (best := smallest_change(setup, options)):
        return (_dead_end(setup),)
    fixes = worded(best)
    if facts and setup.gpus and not best.after.torch_cuda and best.toolkit and best.toolkit not in options.toolkits:
        # Which toolkit to get follows from torch's CUDA, and beside a GPU a torch without any is rarely meant.
        return *make_fit(setup, facts, replacing=(*replacing, "torch"), compilers=compilers)[:1], *fixes
    changed: dict[Part, object] = {"torch": best.torch, "toolkit": best.toolkit, "compiler": best.gcc_majors}
    for part in [part for part, new in changed.items() if new and part not in replacing and not best.by_person]:
        other = smallest_change(setup, replace(options, keep=(part,)))
        if other and (part == "torch" or not other.by_person) and not (part == "compiler" and other.torch):
            fixes += worded(other)
    return tuple(dict.fromkeys(fixes))


def make_build_fit(facts: Facts, *replacing: Part, **keywords: Any) -> tuple[Fix, ...]:
    """As `make_fit`, for a fault of the build. That can be cured even where no torch runs on this driver and GPU."""
    fixes = make_fit(facts.setup, facts, replacing=replacing, **keywords)
    if fixes and needs_a_person(fixes[0]):
        without_gpu = replace(facts.setup, driver=None, gpus=(), targets=())
        return make_fit(without_gpu, facts, replacing=replacing, **keywords)
    return fixes


def switch_toolkit(facts: Facts, *, may_keep: bool = False) -> tuple[Fix, ...]:
    """Take another toolkit. `may_keep` allows the one that torch's present home leads to."""
    return make_build_fit(facts, "toolkit", with_present_toolkit=may_keep)


def switch_compiler(facts: Facts, avoid: Compiler | None = None, *, only_new: bool = False) -> tuple[Fix, ...]:
    """Take another compiler than `avoid`. `only_new` passes over all that are on the machine."""
    others = [each for each in facts.compilers if not (avoid and avoid.path in (each.path, each.c_path))]
    return make_build_fit(facts, "compiler", compilers=() if only_new else others)


def install_torch(facts: Facts, wanted: str = "") -> tuple[Fix, ...]:
    """Install a CUDA build of torch, in place of any that is there."""
    return make_fit(replace(facts.setup, wanted_torch=wanted), facts, replacing=("torch",))


def needs_a_person(fix: Fix) -> bool:
    """Whether this is the statement that nothing which can be installed will work."""
    return any(isinstance(action, Provide) and action.part != "toolkit" for action in fix.actions)


def _usable_compilers(facts: Facts, among: Sequence[Compiler] | None) -> dict[HostCompiler, Compiler]:
    taken, usable = facts.extension_tools.toolkit, {}
    for each in facts.compilers if among is None else among:
        # conda's compilers do not search /usr/include, where Debian's toolkit has its headers.
        is_blind = each.is_condas and taken and taken.layout == "debian"
        if (known := each.for_judge) and each.family != "other" and known not in usable and not is_blind:
            usable[known] = each
    return usable


def _for_a_person(change: Change, setup: Setup, facts: Facts | None) -> Fix:
    after, needs = change.after, []
    if "driver" in change.by_person and after.driver:
        oldest = tables.OLDEST_DRIVER.get(after.driver.major)
        where = " in Windows, never inside WSL" if facts and facts.host.wsl else ""
        needs.append(f"upgrade the driver to {f'{oldest} or later' if oldest else f'CUDA {after.driver}'}{where}")
    if "python" in change.by_person:
        needs.append(f"make an environment with Python {after.python}")
    if "glibc" in change.by_person:
        needs.append(f"use a system or container with glibc {after.glibc} or later")
    steps = " and ".join(needs)
    actions = (Provide(part, str(getattr(after, part))) for part in change.by_person)
    if not change.torch:
        return Fix(f"{steps[0].upper()}{steps[1:]}.", *actions)
    result = f"torch {change.torch.version} for CUDA {change.torch.cuda}"
    return Fix(f"No published torch works here as it is. At the least, {steps}: then {result} does.", *actions)


def _dead_end(setup: Setup) -> Fix:
    if any(sm in tables.JETSON for sm in setup.gpus):
        summary = "PyTorch publishes no torch for this Jetson. Install NVIDIA's build for its JetPack release."
        return Fix(summary, Provide("torch"))
    if setup.gpus:
        gpus = " and ".join(f"sm_{sm}" for sm in setup.gpus)
        return Fix(f"No published torch suits {gpus} here. Use another GPU, or build torch yourself.", Provide("gpu"))
    return Fix("No published torch, toolkit and compiler meet all these needs together.", Provide("torch"))


def _from_log(values: Values, *replacing: Part, **changes: Any) -> tuple[Fix, ...]:
    setup = replace(setup_from_log(values), **changes)
    return make_fit(setup, replacing=replacing)


@advises("toolkit.missing")
def _any_toolkit(values: Values) -> Iterator[Fix]:
    yield Fix("If a toolkit is installed, set CUDA_HOME to its root and put its bin folder on PATH.")
    yield from _torchs_toolkit(values)


@advises("toolkit.inconsistent")
def _whole_toolkit(values: Values) -> Iterator[Fix]:
    yield general_remedy("toolkit.inconsistent")
    yield from _torchs_toolkit(values)


def _torchs_toolkit(values: Values) -> tuple[Fix, ...]:
    if "torch_cuda" in values:
        return _from_log(values, "toolkit")
    return (Fix("Fetch the toolkit of torch's CUDA, without root, and use it in this shell.", FetchToolkit()),)


@advises("toolkit.torch-mismatch")
def _same_cuda(values: Values) -> tuple[Fix, ...]:
    return _from_log(values) or _torchs_toolkit(values)


@advises("toolkit.too-old")
def _newer_toolkit(values: Values) -> Iterator[Fix]:
    feature, standard = feature_named(values.get("name", "")), int(values.get("standard", 0))
    if needed := values.get("needed") or tables.CUDA_FOR_STANDARD.get(standard) or (feature and feature.since):
        exact = _from_log(values, "toolkit", wanted_toolkit=f">={needed}") if "torch_cuda" in values else ()
        yield from (Fix(f"It needs CUDA {needed} or later. {fix.summary}", *fix.actions) for fix in exact)
        if not exact:
            yield Fix(f"Set CUDA_HOME to CUDA {needed} or later, with a torch built for the same major version.")


@advises("torch.too-old")
def _newer_torch(values: Values) -> tuple[Fix, ...]:
    return _from_log(values, "torch", wanted_torch=f">={values['needed']}") if "needed" in values else ()


@advises("torch.cpu-only")
def _cuda_torch(values: Values) -> tuple[Fix, ...]:
    return _from_log(values, "torch") if values.keys() & {"cuda", "torch", "driver"} else ()


@advises("driver.too-old")
def _older_cuda(values: Values) -> Iterator[Fix]:
    setup = setup_from_log(values)
    if setup.driver:
        yield from _from_log(values) or (*_from_log(values, "torch"), Fix("Upgrade the driver.", Provide("driver")))
    elif "ptx" not in values and setup.torch_cuda and setup.torch_cuda.major > 10:
        # All that is known of the driver is that it is from before torch's CUDA.
        older = max(each for each in map(Version, tables.NEWEST_COMPILERS) if each.major < setup.torch_cuda.major)
        yield from _from_log(values, driver=older)


@advises("arch.not-in-binary")
def _torch_for_the_gpu(values: Values) -> Iterator[Fix]:
    if (arch := values.get("arch", "").removeprefix("sm_")).isdecimal():
        suspects: list[Part] = [] if setup_from_log(values).torch_archs else ["torch"]
        yield from _from_log(values, *suspects, gpus=(int(arch),))
        yield Fix(f"If the code that failed is an extension's, build that again for sm_{arch}.")


# What older gccs let pass: the last that did, and the edit that a later one needs.
_LENIENT_GCC = {
    r"u?int\w+_t": (12, "Add `#include <cstdint>` to the project's file"),
    "numeric_limits": (10, "Add `#include <limits>` to the project's file"),
    "template-body": (14, "Add -Wno-template-body to the compiler's flags"),
}


@advises("compiler.too-new")
def _older_gcc(values: Values) -> Iterator[Fix]:
    setup, kind = setup_from_log(values), values.get("compiler", "")
    if lenient := next((way for name, way in _LENIENT_GCC.items() if re.fullmatch(name, values.get("name", ""))), None):
        yield Fix(f"{lenient[1]}, or take a later release of the project or of torch.")
        yield from _from_log(values, "compiler", wanted_gcc=f"<{lenient[0] + 1}")
    elif "clang" in kind and (clang := newest_compiler(setup, "clang")):
        yield Fix(f"Build with clang {clang} or older.", *compiler.name_compilers(f"clang-{clang}", f"clang++-{clang}"))
    elif re.search("clang|Visual|ICC|xlC|c\\+\\+|^compiler$", kind):
        yield Fix("Use an older release of this compiler, one that the toolkit lists, or a newer toolkit.")
    elif newest := int(values.get("newest_gcc", 0)) or newest_compiler(setup, "gcc"):
        yield from _from_log(values, "compiler", wanted_gcc=f"<{newest + 1}")


@advises("compiler.too-old")
def _newer_gcc(values: Values) -> tuple[Fix, ...]:
    if "binutil" in values:
        summary = "Use newer binutils. In a conda environment, whose own `ld` comes first:"
        return (Fix(summary, CondaInstall(("binutils",))),)
    standard = values.get("standard") or values.get("cxx_standard", "")
    took_the_flag = int(values.get("gcc", 0)) >= tables.GCC_FOR_STANDARD.get(standard, 0)
    for_standard = (tables.GCC_FOR_STANDARD_MACRO if took_the_flag else tables.GCC_FOR_STANDARD).get(standard, 0)
    return _from_log(values, "compiler", wanted_gcc=f">={max(int(values.get('oldest_gcc', 0)), for_standard)}")


@advises("compiler.known-bug")
def _other_pair(values: Values) -> Iterator[Fix]:
    for bug in [each for each in KNOWN_BUGS if each.symptom.startswith(values.get("bug", "std_function"))][:1]:
        # The log need not show the versions, but the bug tells them.
        first = int(re.findall("[0-9]+", bug.gcc)[0])
        yield from _from_log(values, "compiler", wanted_gcc=f"<{first}")
        yield Fix(f"Use {bug.cured_by}.")


@advises("arch.unsupported")
def _other_targets(values: Values) -> Iterator[Fix]:
    if "misspelt" in values:
        yield Fix("Give nvcc names such as sm_86 or compute_86. Only TORCH_CUDA_ARCH_LIST takes 8.6 and +PTX.")
        return
    if "nvrtc" in values:
        yield Fix("Use a torch and a toolkit of a CUDA that knows this GPU: the NVRTC that loads comes with them.")
    if "own_ptxas" in values:
        summary = "If the ptxas is triton's own, name that of a toolkit that knows this GPU."
        yield Fix(summary, SetVariable("TRITON_PTXAS_PATH", "/usr/local/cuda/bin/ptxas"))
    if values.keys() & {"refusal", "family"}:
        yield Fix("Choose another of the project's back ends, or a release of it that has kernels for this GPU.")
        yield Fix("If the GPU is newer than the nvcc in CUDA_HOME, use a newer toolkit: projects also ask that.")
        return
    if target := re.fullmatch(r"sm_(9|1[0-2])(\d)", values.get("target", "")):
        summary = f"Instructions such as wgmma need the target {target[0]}a. If the GPU has them, build for that."
        yield Fix(summary, arch_list(f"{target[1]}.{target[2]}a"))
    if lowest := re.search(r"(\d+)(\d)(a?)", values.get("lowest", "")):
        yield Fix(f"Build only for GPUs of {lowest[0]} or later.", arch_list(f"{lowest[1]}.{lowest[2]}{lowest[3]}"))
    arch = re.sub(r"compute_|sm_|\.|\+PTX", "", values.get("arch", ""))
    first, last = tables.FIRST_CUDA.get(arch) or tables.FIRST_CUDA.get(arch.rstrip("af")), tables.LAST_CUDA.get(arch)
    if first and arch.endswith("f"):  # Targets for a whole family came with CUDA 12.9.
        first = max(first, "12.9", key=Version)
    if first or last:
        gpus = (int(arch.rstrip("af")),)
        exact = _from_log(values, "toolkit", gpus=gpus, targets=(arch,)) if "torch_cuda" in values else ()
        limit = f"sm_{arch} needs CUDA {f'{first} or later' if first else f'{last} or earlier'}"
        if last:
            yield Fix(f"Unless that is your GPU, take sm_{arch} out of TORCH_CUDA_ARCH_LIST or the project's flags.")
        yield from (Fix(f"{limit}. {fix.summary}", *fix.actions) for fix in exact[:1])
        if not exact:
            yield Fix(f"{limit}, in the toolkit and in torch.")
        if first:
            yield Fix("Name an older architecture in TORCH_CUDA_ARCH_LIST, with +PTX: later GPUs run its PTX.")
    elif not (lowest or "nvrtc" in values):
        show = ByHand("nvidia-smi --query-gpu=name,compute_cap --format=csv")
        yield Fix("Put only your GPU's number in TORCH_CUDA_ARCH_LIST, and rebuild. This shows it:", show)
        yield Fix("If that is the one refused, use a release of the project, torch and toolkit that supports it.")

"""Showing the linker and the loader the right libraries."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from moedoctor.actions import ByHand, CondaInstall, UnsetVariable
from moedoctor.catalog.compatibility import GCC_FOR_SYMBOL_VERSION
from moedoctor.catalog.packages import SYSTEM_LIBRARIES, conda_package
from moedoctor.findings import Fix, first_few
from moedoctor.remedies.compiler import apt_install
from moedoctor.remedies.from_log import Values, advises, cuda_pin, feature_named, general_remedy
from moedoctor.remedies.shell import drop_from_list, prepend_expression

if TYPE_CHECKING:
    from moedoctor.facts import Facts
    from moedoctor.probes.binaries.loader import Library


def unload(facts: Facts, library: Library) -> tuple[Fix, ...]:
    """Undo the variable that brought this library in, if one did."""
    if library.path and library.found_by == "LD_LIBRARY_PATH":
        folder = library.folder
        return (Fix(f"Take {folder} out of LD_LIBRARY_PATH.", *drop_from_list(facts, "LD_LIBRARY_PATH", folder)),)
    return (Fix("Do not preload it.", UnsetVariable("LD_PRELOAD")),) if library.found_by == "LD_PRELOAD" else ()


def unload_or_unset(facts: Facts, variable: str, suspects: Sequence[Library]) -> tuple[Fix, ...]:
    """For a fault that goes away without the variable. With only one suspect, dropping its folder may do."""
    drop = Fix("Drop the variable.", UnsetVariable(variable))
    narrower = unload(facts, suspects[0]) if len(suspects) == 1 else ()
    return (*(fix for fix in narrower if fix.actions != drop.actions), drop)


def install_software(facts: Facts, sonames: Sequence[str]) -> tuple[str | None, tuple[Fix, ...]]:
    """The name of the software that these libraries belong to, if it is known, and the ways to install it."""
    known = (row for pattern, row in SYSTEM_LIBRARIES.items() for name in sonames if re.match(pattern, name))
    if not (row := next(known, None)):
        return None, (
            Fix(f"Install the package that has {first_few(sonames, 3)}, or add its folder to LD_LIBRARY_PATH."),
        )
    title, debian, conda = row
    python, fixes = facts.python, []
    if python.conda_prefix and python.conda_prefix == python.prefix and facts.host.conda:
        into_environment = CondaInstall(tuple(conda.split()), facts.host.conda, python.conda_prefix)
        fixes.append(Fix(f"Install {title} into this conda environment.", into_environment))
    system = [apt_install(debian, facts)] if facts.host.has_apt else []
    return title, (*fixes, Fix(f"Install {title} with the system's package manager.", *system))


def newer_libstdcxx(facts: Facts, error: str) -> tuple[Fix, ...]:
    """Update the libstdc++ that the loader's message names, if it belongs to a conda environment."""
    known = [str(each) for each in (facts.variables.get("CONDA_PREFIX"), facts.python.conda_prefix) if each]
    prefix = next((Path(each) for each in known if re.search(rf"{re.escape(each)}/\S*libstdc\+\+", error)), None)
    if not prefix:
        return ()
    needed = (GCC_FOR_SYMBOL_VERSION.get(name) for name in re.findall(r"(?:GLIBCXX|CXXABI)_[0-9.]+", error))
    gcc = next(needed, None) or max(GCC_FOR_SYMBOL_VERSION.values())
    update = CondaInstall((f"libstdcxx-ng>={gcc}",), facts.host.conda or "conda", prefix)
    return (Fix("Update the environment's libstdc++.", update),)


@advises("link.library-missing")
def _library_path(values: Values) -> Iterator[Fix]:
    name = values.get("name", "")
    if "by_pkg_config" in values:
        yield Fix(f"Install the development package of {name}, or add the folder of its .pc file to PKG_CONFIG_PATH.")
    elif name == "cuda":
        stubs = prepend_expression("LIBRARY_PATH", "$CUDA_HOME/lib64/stubs:$CUDA_HOME/lib/stubs")
        yield Fix("Link against the toolkit's stub of the driver. Keep it off LD_LIBRARY_PATH.", stubs)
    elif re.fullmatch(r"cudart(_static)?|cudadevrt|nvrtc|cu(blas(Lt)?|sparse|solver|rand|fft)", name):
        both = prepend_expression("LIBRARY_PATH", "$CUDA_HOME/lib64:$CUDA_HOME/lib")
        yield Fix("Name both of the toolkit's library folders: conda's toolkit has lib and no lib64.", both)
        yield Fix(
            f"If lib{name} is in neither, install it.", CondaInstall((str(conda_package(name)), *cuda_pin(values)))
        )
    elif name in ("nccl", "cudnn"):
        summary = f"Install lib{name}.so, and add its folder to LIBRARY_PATH. torch's copy has only a versioned name."
        yield Fix(summary, CondaInstall((name, *cuda_pin(values))))


@advises("loader.library-missing")
def _other_cuda(values: Values) -> Iterator[Fix]:
    if wheel := re.search(r"lib(cudnn|nccl|nvshmem|cusparseLt)\w*\.so", values.get("name", "")):
        folder = f"$(python -c 'import nvidia.{wheel[1].lower()} as p; print(list(p.__path__)[0])')/lib"
        summary = f"If pip installed this release of {wheel[1]}, as it does with torch, show the loader its folder."
        yield Fix(summary, prepend_expression("LD_LIBRARY_PATH", folder))
        yield general_remedy("loader.library-missing")
    if not (soname := re.search(r"lib(nvrtc|cudart)\.so\.((?:9|1\d)(?:\.\d)?)$", values.get("name", ""))):
        return
    library, number = soname.groups()
    spans = {("cudart", "11.0"): "11", ("nvrtc", "11.2"): "11.2 to 11.8"}
    built_with = spans.get((library, number), number)
    yield Fix(f"The module was built with CUDA {built_with}. If that is installed, add its lib64 to LD_LIBRARY_PATH.")
    yield Fix("Remove every copy of the module and its build folder, and install one built with torch's CUDA.")


@advises("loader.libstdcxx-too-old")
def _libstdcxx(values: Values) -> Iterator[Fix]:
    if gcc := GCC_FOR_SYMBOL_VERSION.get(values.get("name", "")):
        update = CondaInstall((f"libstdcxx-ng>={gcc}",))
        yield Fix(f"Load the libstdc++ of gcc {gcc} or later. In a conda environment:", update)
        preload = ByHand('export LD_PRELOAD="$CONDA_PREFIX/lib/libstdc++.so.6"')
        yield Fix("If the environment has it already, and the line above names the system's copy:", preload)
        if gcc > 9:  # No recent torch builds with an older one.
            yield Fix(f"Rebuild with a gcc older than {gcc}.")


@advises("loader.wrong-library", "torch.import-failed")
def _right_copy(values: Values) -> Iterator[Fix]:
    if "damage" in values:
        yield Fix("Install or copy the package that holds this file again, after a look at the free space on its disk.")
    elif re.search(r"nvJitLink|cu(blas|dnn|sparse|solver|pti|fft|da[A-Z])|nvrtc", values.get("name", "")):
        attempt = ByHand('env -u LD_LIBRARY_PATH python -c "import torch"')
        yield Fix(
            "Let torch load its own CUDA libraries. If this works, take the toolkit off LD_LIBRARY_PATH.", attempt
        )
        yield Fix("Install torch again with its dependencies, and the extension's build for torch's CUDA.")


@advises("nccl.version")
def _newer_nccl(values: Values) -> Iterator[Fix]:
    if (feature := feature_named(values.get("name", ""))) and feature.since:
        yield Fix(f"Use NCCL {feature.since} or later, for the headers and for the library.")
    yield general_remedy("nccl.version")

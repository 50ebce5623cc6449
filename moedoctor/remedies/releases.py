"""Advice for logs on getting the right release of a package: from the index, as a wheel, or with all its sources."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from moedoctor.actions import ByHand, Install, Installer, Rebuild, SetVariable
from moedoctor.catalog.packages import DISTRIBUTIONS
from moedoctor.findings import Fix
from moedoctor.remedies.from_log import Values, advises, general_remedy

_SAME_NAME = (
    "accelerate bitsandbytes datasets deepspeed diffusers huggingface_hub numba peft protobuf pip safetensors scipy "
    "sentencepiece sgl_kernel sglang timm tokenizers torchao torchaudio torchvision transformers triton trl "
    "typing_extensions unsloth unsloth_zoo vllm xformers"
)
# Only these are ever offered for installing: on the index, anyone may have taken another name that a log holds.
_ON_THE_INDEX = {
    **{name.lower(): distribution for name, distribution in DISTRIBUTIONS.items()},
    **{name: name.replace("_", "-") for name in _SAME_NAME.split()},
    **dict.fromkeys(("flashinfer", "flashinfer_python"), "flashinfer-python"),
    **{"cv2": "opencv-python", "pil": "pillow", "pkg_resources": "setuptools<81", "sklearn": "scikit-learn"},
}
# Each release of these is compiled for one release of torch, which it names as a requirement.
_BUILT_FOR_ONE_TORCH = ("torchaudio", "torchvision", "vllm", "xformers")
_CHECK = Fix("Have pip list the requirements that the installed packages break.", ByHand("python -m pip check"))


def _distribution(name: str) -> str | None:
    return _ON_THE_INDEX.get(name.partition(".")[0].lower().replace("-", "_"))


def _install(*requirements: str, upgrade: bool = False) -> Install:
    return Install(Installer(), requirements, ("--upgrade",) * upgrade)


def _bounds(values: Values) -> str:
    bounds = values.get("wanted") or (f">={values['needed']}" if "needed" in values else "")
    try:
        return str(Requirement(f"name{bounds}").specifier)
    except InvalidRequirement:
        return ""


@advises("python.dependency-missing")
def _dependency(values: Values) -> Iterator[Fix]:
    then = ", then build with --no-build-isolation: an isolated build does not see it" * ("isolated" in values)
    distribution = _distribution(values.get("name", ""))
    if distribution == "triton" and "windows" in values:
        yield Fix("triton has no wheels for Windows. Install its port.", _install("triton-windows"))
    elif distribution:
        yield Fix(f"Install it with the same interpreter{then}.", _install(distribution + _bounds(values)))
    elif then:
        yield Fix(f"Install that package{then}.")


@advises("python.version-conflict")
def _fitting_release(values: Values) -> Iterator[Fix]:
    name, bounds = values.get("name", "").partition(".")[0], _bounds(values)
    distribution = _distribution(name)
    if "syntax" in values:
        yield Fix("Use a Python that the package in the traceback supports, or a release of it for this Python.")
    elif "license" in values:
        yield Fix(
            "Upgrade setuptools, which cannot read this pyproject.toml.", _install("setuptools>=77", "packaging>=24.2")
        )
    elif "twice" in values:
        yield Fix("Uninstall the package until no copy is left, and install one release of it.")
    elif distribution == "cmake":
        yield Fix("Let CMake 4 configure the old project.", SetVariable("CMAKE_POLICY_VERSION_MINIMUM", "3.5"))
    elif bounds and distribution:
        yield Fix("Install the release that is asked for.", _install(distribution + bounds))
    elif bounds:
        yield Fix(f"Install {name}{bounds}, from where the project's instructions take it.")
    elif distribution == "numpy":
        yield Fix("Upgrade the package that the traceback ends in. Or go back to NumPy 1:", _install("numpy<2"))
    elif distribution and name != "pkg_resources":
        summary = f"If {name} is older than the code that uses it, upgrade it."
        yield Fix(summary, _install(distribution, upgrade=True))
        yield Fix(f"If it is newer, upgrade the code that uses it, or install the {name} that this code requires.")
    elif name in sys.stdlib_module_names:
        yield Fix("Upgrade the package that the traceback ends in, or use the Python that it was written for.")
    elif name:
        yield Fix(
            f"Install the release of {name} that the project requires. Uninstall it first, so that no part is left."
        )
    else:
        yield Fix("Install the releases that the project requires of the packages that the traceback ends in.")
    yield _CHECK


@advises("abi.cxx11-mismatch", "abi.torch-mismatch")
def _build_for_this_torch(values: Values) -> Iterator[Fix]:
    string = re.search(r"(cxx11)|Ss", values.get("name", ""))
    abi = f" and C++ ABI. This one has ABI {int(bool(string[1]))}" if string else ""
    package = values.get("package", "")
    if package in _BUILT_FOR_ONE_TORCH and "torch" in values:
        summary = f"Install the release of {package} that is made for this torch."
        yield Fix(summary, Install(Installer(), (package, f"torch=={values['torch']}"), ("--upgrade",)))
    elif package in _BUILT_FOR_ONE_TORCH:
        yield Fix(f"Have pip install the torch that this {package} is made for.", _install(package))
    wheel = Fix(f"Take a wheel{f' of {package}' * bool(package)} made for your torch's release{abi}.")
    summary = "In the project's folder, rebuild against the installed torch, without the objects in its old build/."
    rebuild = Fix(summary, ByHand(Rebuild(Installer(), ".").command))
    # A library among the installed packages most often came in a wheel, and its user has no sources.
    yield from (wheel, rebuild) if package or values.keys() & {"built_for", "windows"} else (rebuild, wheel)


@advises("extension.not-built")
def _build_it(values: Values) -> Iterator[Fix]:
    if "checkout" in values:
        yield Fix(
            "Python imports the package from its source folder. If the package is installed, start Python from another "
            "folder. If not, build it there:",
            ByHand("python -m pip install -v --no-build-isolation -e ."),
        )
    else:
        yield Fix("Install the project again with `pip install -v --no-build-isolation`, and explain that output.")


@advises("install.wrong-wheel")
def _matching_wheel(values: Values) -> Iterator[Fix]:
    tags = ByHand("python -m pip debug --verbose")
    if "renamed" in values:
        yield Fix("Give the file the name that it was published under, without additions such as ` (1)`.")
        return
    try:
        tag = min(parse_wheel_filename(re.split(r"[/\\]", values.get("name", ""))[-1])[3], key=str)
    except InvalidWheelFilename:
        yield general_remedy("install.wrong-wheel", tags)
        return
    python = re.sub(r"^[a-z]+(\d)(\d+)$", r"Python \1.\2", tag.interpreter)
    yield Fix(f"This wheel is for {python} on {tag.platform}. Take the one whose name has a tag from this list:", tags)
    yield Fix(f"On {tag.platform}, make an environment with {python}.")


@advises("install.not-found")
def _available_release(values: Values) -> Iterator[Fix]:
    name, wanted = values.get("name", ""), values.get("wanted", "")
    if "conflict" in values:
        yield Fix("Loosen or drop one of the requirements that the log lists as the conflict's cause.")
    elif "interpreter" in values:
        yield Fix(f"Use a Python that {name} accepts, or a release of it that accepts this Python.")
    elif name == "triton" and "windows" in values:
        yield Fix("triton has no wheels for Windows. Use WSL 2, or install its port:", _install("triton-windows"))
        yield Fix("With the port, install the package that asks for triton with --no-deps.")
    elif variant := re.search(r"\+(cu\d+|cpu|rocm[\d.]+)$", wanted) if name.startswith("torch") else None:
        index = ("--index-url", f"https://download.pytorch.org/whl/{variant[1]}")
        if (distribution := "torch" if name == "torch" else _distribution(name)) and _bounds(values):
            install = Install(Installer(), (distribution + _bounds(values),), index)
            yield Fix("Only PyTorch's own index has such builds, and only for the Pythons of their time.", install)
    elif "empty_index" in values:
        yield Fix(f"The index has no {name} at all for this Python and system. Check the name, and any --index-url.")
        yield Fix(f"Use a Python and a system that {name} has wheels for.")
    elif wanted:
        yield Fix(
            f"Ask for a version of {name} that the index lists, or use a Python that {name}{wanted} has wheels for."
        )


@advises("install.download-failed")
def _fetch_again(values: Values) -> Iterator[Fix]:
    if "guessed_wheel" in values:
        yield Fix("setup.py downloads a prebuilt wheel. Fetch the URL that it prints elsewhere, and install that file.")
    yield general_remedy("install.download-failed")


@advises("install.failed")
def _one_file_system(values: Values) -> Iterator[Fix]:
    yield Fix(
        "Install with --no-cache-dir, or put TMPDIR on the file system of pip's cache.",
        SetVariable("PIP_NO_CACHE_DIR", "1"),
    )


@advises("build.source-missing")
def _whole_source(values: Values) -> Iterator[Fix]:
    clone = Fix("Install from a clone that was made with `git clone --recursive`: archives often lack these files.")
    fetch = Fix("In a clone of the project, fetch its submodules.", ByHand("git submodule update --init --recursive"))
    yield from (clone, fetch) if "from_archive" in values else (fetch, clone)

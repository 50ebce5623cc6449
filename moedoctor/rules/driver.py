"""The NVIDIA driver: is it sound, and is it new enough?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from packaging.version import Version

from moedoctor.actions import ByHand, PrependPath
from moedoctor.catalog.compatibility import release
from moedoctor.facts import Facts
from moedoctor.findings import Finding, Fix, Severity
from moedoctor.probes.binaries.loader import Library
from moedoctor.remedies.libraries import unload
from moedoctor.remedies.shell import drop_from_list
from moedoctor.remedies.versions import make_fit
from moedoctor.rules.import_errors import address_space_finding

# From cuda.h and nvml.h.
_CUDA_OUT_OF_MEMORY = 2
_CUDA_NO_DEVICE = 100
_CUDA_SYSTEM_NOT_READY = 802
_CUDA_MISMATCHES = (803, 804)
_NVML_ABSENT = (9, 12)
_NVML_MISMATCH = 18

_REBOOT = Fix("If the driver was upgraded, reboot, so that its kernel module is the new one too.")


def health(facts: Facts) -> Iterator[Finding]:
    driver = facts.driver
    evidence = _answers(facts)
    if driver.problem:
        yield Finding("probe.failed", "error", "The driver could not be examined", (driver.problem,))
    elif driver.is_stub:
        # Where there is no driver, a stub is a common way to let imports pass.
        summary = "The libcuda that loads is a stub, which is only for linking"
        yield Finding(
            "loader.wrong-library", "error" if driver.version else "warning", summary, evidence, _unload(facts)
        )
    elif hidden := _hidden_windows_driver(facts):
        yield hidden
    elif driver.cuda_status in _CUDA_MISMATCHES or driver.nvml_status == _NVML_MISMATCH:
        summary = "The driver's libraries do not match its kernel module"
        fixes = _unload(facts) if driver.works_without else (*_unload(facts), _REBOOT)
        yield Finding("driver.mismatch", "warning" if driver.cuda_status == 0 else "error", summary, evidence, fixes)
    elif driver.works_without and driver.cuda_status:
        summary = f"The libcuda in {driver.works_without} hides the driver's own"
        yield Finding("loader.wrong-library", "error", summary, evidence, _unload(facts))
    elif not driver.cuda and driver.nvml_status in _NVML_ABSENT:
        summary = "No NVIDIA driver was found, so nothing can run on a GPU here"
        yield Finding("driver.missing", "warning", summary, (), (_install_driver(facts),))
    elif driver.cuda_status == _CUDA_NO_DEVICE:
        yield _no_gpu(facts)
    elif driver.cuda_status == _CUDA_OUT_OF_MEMORY and facts.host.address_space:
        yield address_space_finding("CUDA", facts.host.address_space, evidence)
    elif driver.cuda_status == _CUDA_SYSTEM_NOT_READY:
        fix = Fix(
            "On a machine with NVSwitch, start the fabric manager.",
            ByHand("sudo systemctl start nvidia-fabricmanager", needs_root=True),
        )
        yield Finding("driver.unusable", "error", "The driver is not ready", evidence, (fix,))
    elif driver.cuda_status is None and driver.version:
        fix = Fix(
            "In a container, start it with NVIDIA_DRIVER_CAPABILITIES=compute,utility. Else reinstall the driver."
        )
        summary = f"Driver {driver.version} is loaded, but its libcuda.so.1 is not found"
        yield Finding("loader.library-missing", "error", summary, fixes=(fix,))
    elif driver.cuda_status != 0:
        fix = Fix("Read the driver's own messages.", ByHand("nvidia-smi; sudo dmesg | grep NVRM", needs_root=True))
        yield Finding("driver.unusable", "error", "The driver is there, but CUDA does not start", evidence, (fix,))


def against_torch(facts: Facts) -> Iterator[Finding]:
    driver, torch, attempt = facts.driver, facts.torch, facts.torch_import
    if not (driver.cuda and torch and torch.cuda):
        return
    if conflicts := [each for each in facts.conflicts("driver.too-old") if "torch" in each.parts]:
        yield Finding(
            "driver.too-old", "error", conflicts[0].summary, (_identify(facts),), make_fit(facts.setup, facts)
        )
    elif driver.cuda_status == 0 and attempt and facts.torch_imports and not attempt.cuda_available:
        evidence = (attempt.cuda_warning or "torch.cuda.is_available() is False.", _identify(facts))
        yield Finding("driver.unusable", "error", "CUDA starts, but torch finds no GPU", evidence)


def against_toolkit(facts: Facts) -> Iterator[Finding]:
    driver, toolkit = facts.driver, facts.extension_tools.toolkit
    if not (driver.cuda and toolkit and toolkit.version) or toolkit.version.release[:2] <= driver.cuda.release:
        return
    evidence = (f"nvcc is {toolkit.nvcc}.", _identify(facts))
    conflicts = [each for each in facts.conflicts("driver.too-old") if "toolkit" in each.parts]
    if not conflicts:
        summary = f"The driver runs native code from nvcc {toolkit.version} but not its PTX: build for the exact GPU"
        yield Finding("driver.too-old", "info", summary, evidence)
    elif not facts.torch_has_cuda:  # Otherwise torch is too new as well, or the toolkit does not suit it.
        yield Finding("driver.too-old", "error", conflicts[0].summary, evidence, make_fit(facts.setup, facts))


def against_nvrtc(facts: Facts) -> Iterator[Finding]:
    toolkit, loaded = facts.extension_tools.toolkit, facts.runtime.nvrtc
    # One that torch has loaded wins over the toolkit's.
    nvrtc = loaded or (facts.torch.nvrtc if facts.torch else None) or (toolkit.nvrtc if toolkit else None)
    if nvrtc and nvrtc.version and facts.driver.cuda and nvrtc.version.major == facts.driver.cuda.major:
        yield from nvrtc_is_ahead(facts, nvrtc.version, str(nvrtc.path), "warning", facts.runtime.displaced)


def nvrtc_is_ahead(
    facts: Facts, version: Version | None, subject: str, severity: Severity, libraries: Sequence[Library]
) -> Iterator[Finding]:
    """Report an NVRTC that is newer than the driver. If a variable brought it into `libraries`, offer to undo that."""
    cuda = facts.driver.cuda
    if version and cuda and version.release[:2] > cuda.release:
        summary = f"NVRTC {version} writes PTX that is too new for the driver"
        evidence = (f"{subject}. Code that loads its PTX fails with error 222.", _identify(facts))
        fixes = (
            *(fix for each in libraries if each.name.startswith("libnvrtc.") for fix in unload(facts, each)),
            Fix(f"Use a torch and a toolkit for CUDA {cuda} or earlier."),
            Fix(f"Upgrade to a driver for CUDA {release(version)}."),
        )
        yield Finding("driver.too-old", severity, summary, evidence, fixes)


def _answers(facts: Facts) -> tuple[str, ...]:
    driver = facts.driver
    nvml = [f"NVML says: {driver.nvml_message.rstrip('.')}."] if driver.nvml_message else []
    cuda = [f"{driver.libcuda or 'libcuda'} answers with error {driver.cuda_status}."] if driver.cuda_status else []
    return (*nvml, *cuda)


def _identify(facts: Facts) -> str:
    return f"Driver {facts.driver.version or 'of unknown version'} knows CUDA up to {facts.driver.cuda}."


def _no_gpu(facts: Facts) -> Finding:
    visible = facts.variables.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not facts.driver.gpus:
        return Finding("driver.no-gpu", "warning", "The driver is there, but CUDA sees no GPU", _answers(facts))
    fix = Fix("Unless a scheduler set it, show them again.", ByHand("unset CUDA_VISIBLE_DEVICES"))
    return Finding("driver.no-gpu", "warning", f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU", fixes=(fix,))


def _unload(facts: Facts) -> tuple[Fix, ...]:
    """Drop a libcuda that is not the driver's own: a stub, or a forward-compatibility package."""
    libcuda = facts.driver.libcuda
    if folder := facts.driver.works_without:
        summary = f"Take {folder} out of LD_LIBRARY_PATH. The driver answers without it."
        return (Fix(summary, *drop_from_list(facts, "LD_LIBRARY_PATH", folder)),)
    if not libcuda or (not facts.driver.is_stub and "compat" not in str(libcuda.parent)):
        return ()
    actions = drop_from_list(facts, "LD_LIBRARY_PATH", libcuda.parent)
    return (Fix(f"Take {libcuda.parent} off the loader's path.", *actions),)


def _hidden_windows_driver(facts: Facts) -> Finding | None:
    """Report that Windows' libcuda, the only one that reaches the GPU under WSL, is not the one that loads."""
    driver, windows = facts.driver, facts.host.windows_libcuda
    if not windows or (driver.libcuda and (driver.cuda_status == 0 or "wsl" in driver.libcuda.parts)):
        return None
    if driver.gpus and "CUDA_VISIBLE_DEVICES" in facts.variables and driver.cuda_status == _CUDA_NO_DEVICE:
        return None  # The variable explains it too, and a container has Windows' libcuda under a Linux path.
    fix = Fix("Load Windows' driver first.", PrependPath("LD_LIBRARY_PATH", windows.parent))
    if not driver.libcuda:
        summary = f"Windows' driver is at {windows}, where the loader does not look"
        return Finding("loader.library-missing", "error", summary, fixes=(fix,))
    remove = Fix("Remove the Linux driver's packages. Inside WSL, install cuda-toolkit, never cuda or cuda-drivers.")
    summary = "A Linux driver inside WSL hides Windows' driver"
    return Finding(
        "loader.wrong-library", "error", summary, (*_answers(facts), f"Windows' is {windows}."), (fix, remove)
    )


def _install_driver(facts: Facts) -> Fix:
    if facts.host.container:
        windows = " Under WSL its driver belongs in Windows." if facts.host.wsl else ""
        return Fix(f"If there is a GPU, start the container with --gpus all, or --nv.{windows} Building needs none.")
    if facts.host.wsl:
        return Fix("Install NVIDIA's driver in Windows, never inside WSL.")
    return Fix("If there is a GPU, install its driver. Building needs none.")

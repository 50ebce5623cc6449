"""Finding and loading the native library, once for each GPU."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from moecore.torch_private import constant_when_compiled
from moedoctor import store

ABI_VERSION = 2


class Library:
    def __init__(self, capability: tuple[int, int] | None) -> None:
        self.build = store.find(capability)
        try:
            self.native = native = ctypes.CDLL(str(self.build.library))
            version = native.moecore_abi_version()
        except (OSError, AttributeError) as error:
            reason = f"{self.build.library} does not load: {error}"
            raise store.BuildUnavailable(reason, "moedoctor build", "build.damaged") from error
        if version != ABI_VERSION:
            reason = f"{self.build.library} is stale: its interface is version {version}, and moecore's {ABI_VERSION}"
            raise store.BuildUnavailable(reason, "moedoctor build", "build.stale")
        runs_sm90 = native.moecore_has_sm90_kernels() and capability in (None, (9, 0))
        self.family = "sm90" if runs_sm90 else "sm80"
        native.moecore_describe_structs.restype = ctypes.c_char_p
        self.call_type = _declare_structs(native.moecore_describe_structs().decode())["MoecoreCall"]
        call_pointer = ctypes.POINTER(self.call_type)
        self.forward, self.backward = native.moecore_forward, native.moecore_backward
        for entry in (self.forward, self.backward):
            entry.argtypes, entry.restype = [ctypes.c_void_p], ctypes.c_char_p
        self.workspace_bytes = native.moecore_workspace_bytes
        self.workspace_bytes.argtypes, self.workspace_bytes.restype = [call_pointer, ctypes.c_int], ctypes.c_int64


def _declare_structs(description: str) -> dict[str, Any]:
    """The library's own structs, by name. Setting a field that one lacks raises AttributeError."""
    types: dict[str, Any] = {"int64_t": ctypes.c_int64, "double": ctypes.c_double, "void*": ctypes.c_void_p}
    for line in description.splitlines():
        name, *fields = (word.split(":") for word in line.split())
        members = {"_fields_": [(field, types[kind]) for kind, field, _ in fields], "__slots__": ()}
        types[name[0]] = struct = type(name[0], (ctypes.Structure,), members)
        for _, field, offset in fields:
            if getattr(struct, field).offset != int(offset):
                raise RuntimeError(f"ctypes does not put {name[0]}.{field} at byte {offset}, as moecore's library does")
    return types


_by_device: dict[int | None, Library | store.BuildUnavailable] = {}


def _look_up(device: int | None) -> Library | store.BuildUnavailable:
    if device not in _by_device:
        try:
            if device is not None and torch.version.hip:
                reason = f"the kernels need an NVIDIA GPU, and torch {torch.__version__} is built for ROCm"
                raise store.BuildUnavailable(reason, None, "platform.unsupported")
            _by_device[device] = Library(None if device is None else torch.cuda.get_device_capability(device))
        except store.BuildUnavailable as error:
            _by_device[device] = error
    return _by_device[device]


def library_for(device: int) -> Library:
    found = _look_up(device)
    if isinstance(found, Library):
        return found
    raise RuntimeError(f"moecore's kernels cannot run: {found}")


@constant_when_compiled
def why_no_library(device: int) -> str | None:
    found = _look_up(device)
    return None if isinstance(found, Library) else str(found)


def backend_info() -> dict[str, Any]:
    """The library that serves the current GPU, or why there is none. With no GPU, any library that loads.

    Where none was found before, it looks again, so a running process can take up a new build.

    Returns:
        ``library`` (its path), ``sha256``, ``archs`` and ``kernels`` (``sm90`` or ``sm80``); or else ``reason``,
        the ``command`` that cures it, and moedoctor's ``finding_id``. The other keys are None.
    """
    device = torch.cuda.current_device() if torch.cuda.is_available() else None
    if isinstance(_by_device.get(device), store.BuildUnavailable):
        del _by_device[device]
    found = _look_up(device)
    info = dict.fromkeys(("library", "sha256", "archs", "kernels", "reason", "command", "finding_id"))
    if isinstance(found, Library):
        build = found.build
        info.update(library=str(build.library), sha256=build.sha256, archs=list(build.archs), kernels=found.family)
    else:
        info.update(reason=found.reason, command=found.command, finding_id=found.finding_id)
    return info

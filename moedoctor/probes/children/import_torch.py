"""Import torch, and report what only a running torch knows. Then try moecore on it."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import traceback
import warnings
from typing import Any


def main(*first_entries: str) -> dict[str, Any]:
    gc.disable()  # It takes a fifth of the import's time, and this process ends soon.
    sys.path[:0] = first_entries
    try:
        import torch

        torch.ones(1).add(1)
    except BaseException as error:
        return {"error": describe(error), "missing_module": missing_module(error)}
    # torch gives its reason for finding no GPU only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    return {
        "cxx11_abi": bool(torch._C._GLIBCXX_USE_CXX11_ABI),
        "cuda_available": available,
        "cuda_warning": str(caught[0].message) if caught else None,
        "archs": (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split(),
        "moecore_error": try_moecore(),
        "builder_error": try_builder(),
        "hidden_modules": hidden_by_working_directory(),
    }


def missing_module(error: BaseException) -> str | None:
    return error.name if isinstance(error, ModuleNotFoundError) else None


def try_builder() -> str | None:
    try:
        importlib.import_module("torch.utils.cpp_extension")
    except BaseException as error:
        return describe(error)
    return None


def hidden_by_working_directory() -> list[str]:
    """Files there that a script would get in place of a module that torch has just imported."""
    if "" in sys.path or getattr(sys.flags, "safe_path", False):
        return []
    origins = {
        name: getattr(getattr(module, "__spec__", None), "origin", None)
        for name, module in sys.modules.copy().items()
        if "." not in name
    }
    files = ((path, origin) for name, origin in origins.items() for path in (f"{name}.py", f"{name}/__init__.py"))
    return [
        os.path.abspath(path)
        for path, origin in files
        if origin and os.path.isfile(origin) and os.path.isfile(path) and not os.path.samefile(path, origin)
    ]


def try_moecore() -> str | None:
    import torch

    try:
        moecore = importlib.import_module("moecore")
        moecore.MoE(8, 8, 2, 1)(torch.ones(2, 8))
    except BaseException as error:
        return describe(error)
    return None


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(type(error), error)).strip()

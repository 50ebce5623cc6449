"""Import a module and note each compiled file that fails to load, even where the package catches the error."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import json
import os
import sys
import traceback
from importlib.machinery import ExtensionFileLoader
from typing import Any

failures: list[dict[str, Any]] = []
before_torch: list[str] = []
not_found: list[tuple[str, str]] = []


def main(request_text: str) -> dict[str, Any]:
    request = json.loads(request_text)
    faulthandler.enable()
    sys.path[:0] = request["first_entries"]
    if request["torch_first"]:
        import torch  # noqa: F401
    watch(ExtensionFileLoader, "create_module", lambda loader, *_, **__: loader.path)
    watch(ExtensionFileLoader, "exec_module", lambda loader, *_, **__: loader.path)
    watch(ctypes.CDLL, "__init__", lambda _, name=None, *__, **___: name)
    sys.meta_path.append(LastFinder())  # type: ignore[arg-type]

    answer: dict[str, Any] = {}
    try:
        for name in request["names"]:
            importlib.import_module(name)
    except BaseException as error:
        answer["error"] = describe(error)
        answer["missing_module"] = first_missing(error)
        frames = [each for each in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in each.filename]
        answer["stopped_at"] = [f"{each.filename}:{each.lineno}" for each in frames if each.filename != __file__][-1:]
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        mapped = {line.split(None, 5)[-1].rstrip("\n") for line in maps}
    answer["loaded"] = [path for path in request["files"] if os.path.realpath(path) in mapped]
    return {**answer, "failures": failures, "before_torch": before_torch, "not_found": not_found}


def watch(owner: Any, method: str, file_of: Any) -> None:
    original = getattr(owner, method)

    def watched(*arguments: Any, **keywords: Any) -> Any:
        path, after_torch = str(file_of(*arguments, **keywords)), "torch" in sys.modules
        if not after_torch:
            before_torch.append(path)
        try:
            return original(*arguments, **keywords)
        except (ImportError, OSError) as error:
            failures.append({"path": path, "error": describe(error), "asked_by": caller(), "after_torch": after_torch})
            raise

    setattr(owner, method, watched)


class LastFinder:
    """The last finder on sys.meta_path, which notes each module that no other finder has."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        # A package that merely asks whether a module exists does not need it.
        if any(frame.name == "_find_and_load_unlocked" for frame in traceback.extract_stack(limit=3)):
            not_found.append((name, caller()))


def caller() -> str:
    """The file and line that asked, below importlib, ctypes and torch's own loading helpers."""
    skipped = ("importlib", os.path.dirname(ctypes.__file__), os.path.join("torch", "_ops.py"), __file__)
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not any(part in frame.f_code.co_filename for part in skipped):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def first_missing(error: BaseException | None) -> str | None:
    """Packages often replace a ModuleNotFoundError with words of their own."""
    for _ in range(10):
        if isinstance(error, ModuleNotFoundError) and error.name:
            return error.name
        error = error and (error.__cause__ or error.__context__)
    return None


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(type(error), error)).strip()[:2000]

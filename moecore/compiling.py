"""Telling torch.compile about a function without importing the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_when_compiled(function: _Function) -> _Function:
    """Makes torch.compile call it while tracing, and keep the result.

    ``torch.compiler.assume_constant_result`` sets the same mark, but imports the whole compiler to do so.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function

"""Call one hook of a project's build backend, in the project's folder."""

from __future__ import annotations

import importlib
import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any


def main(request_text: str) -> Any:
    request = json.loads(request_text)
    sys.path[:0] = map(os.path.abspath, request["path"])
    if request["refuses_wheels"]:
        refuse_wheels()
    module, _, attributes = request["backend"].partition(":")
    backend: Any = importlib.import_module(module.strip())
    for name in filter(None, attributes.strip().split(".")):
        backend = getattr(backend, name)
    hook = getattr(backend, request["hook"], None)
    return hook(*request["arguments"]) if hook else []


def refuse_wheels() -> None:
    """Answer "not found" to a request for a wheel, which a setup.py takes as its cue to compile."""
    real = urllib.request.urlopen

    def urlopen(url: Any, *arguments: Any, **keywords: Any) -> Any:
        address = getattr(url, "full_url", url)
        if address.partition("?")[0].endswith(".whl"):
            raise urllib.error.HTTPError(address, 404, "Not Found", {}, None)  # type: ignore[arg-type]
        return real(url, *arguments, **keywords)

    urllib.request.urlopen = urlopen


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    answer_path = sys.argv[2]
    answer = main(sys.argv[1])
    with open(answer_path, "w") as file:
        json.dump(answer, file)

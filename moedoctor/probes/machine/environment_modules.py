"""The CUDA toolkits that a cluster offers through `module load`. No modulefile is run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from packaging.version import Version

from moedoctor.system.files import matching

_NAME = re.compile(r"cuda(?:-?toolkit)?/([0-9]+\.[0-9]+)[^/]*", re.IGNORECASE)


@dataclass(frozen=True)
class CudaModule:
    name: str
    release: Version
    loaded: bool


def find_cuda_modules(env: Mapping[str, str] = os.environ) -> tuple[CudaModule, ...]:
    loaded = env.get("LOADEDMODULES", "").split(":")
    offered = [
        f"{path.parent.name}/{path.name.removesuffix('.lua')}"
        for folder in filter(None, env.get("MODULEPATH", "").split(":"))
        for path in matching(folder, "[Cc][Uu][Dd][Aa]*/[0-9]*")
    ]
    named = filter(None, map(_NAME.fullmatch, dict.fromkeys([*loaded, *offered])))
    return tuple(CudaModule(each[0], Version(each[1]), each[0] in loaded) for each in named)

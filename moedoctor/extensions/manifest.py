"""The record of what was built, from what, and how."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from moedoctor.catalog.variables import FLAG_VARIABLES, INCLUDE_VARIABLES
from moedoctor.extensions.audit import Audit
from moedoctor.extensions.build import Repair
from moedoctor.extensions.keys import extensions_folder
from moedoctor.extensions.source import Source
from moedoctor.extensions.wheel import Wheel
from moedoctor.extensions.wrapper.records import checksum
from moedoctor.findings import Finding
from moedoctor.system.redaction import redact_all

SCHEMA = 1

FLAGS = (*FLAG_VARIABLES, *INCLUDE_VARIABLES, "TORCH_CUDA_ARCH_LIST", "LDFLAGS", "CMAKE_ARGS")
"""These reach the compilers, some of them without showing in the commands that ninja compares."""


def describe(
    source: Source,
    revision: str | None,
    wheel: Wheel,
    audit: Audit,
    repairs: Sequence[Repair],
    warnings: Sequence[Finding],
) -> dict[str, Any]:
    plan = audit.plan
    env = plan.variables.applied() if plan.compiler else {}
    record = {
        "schema": SCHEMA,
        "name": wheel.name,
        "version": wheel.version,
        "source": {"kind": source.kind, "location": str(source), "revision": revision, "editable": source.editable},
        "wheel": {"file": wheel.path.name, "sha256": checksum(wheel.path)},
        "gpu_code": sorted({str(code) for binary in audit.binaries for code in binary.gpu_code}),
        "plan": plan.summary(),
        "flags": {name: env[name] for name in FLAGS if name in env},
        "repairs": [*map(asdict, repairs)],
        "warnings": [{"id": each.id, "summary": each.summary} for each in warnings],
    }
    return redact_all(record)


def for_other_machines(record: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out this machine's paths, which mean nothing elsewhere and may name the builder."""
    plan, source = record["plan"], record["source"]
    versions = {
        part: plan[part] and {"version": plan[part]["version"]} for part in ("python", "torch", "toolkit", "compiler")
    }
    location = (
        Path(source["location"]).name
        if source["location"].startswith(("/", "git+file", "file"))
        else source["location"]
    )
    kept = {key: record[key] for key in ("schema", "name", "version", "gpu_code", "repairs")}
    warnings = [{"id": each["id"]} for each in record["warnings"]]
    return kept | {
        "source": {**source, "location": location},
        "plan": versions | {"archs": plan["archs"]},
        "warnings": warnings,
    }


def keep(record: Mapping[str, Any]) -> Path:
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    name = f"{record['name']}-{record['version']}-{moment}-{record['wheel']['sha256'][:8]}.json"
    path = extensions_folder() / "manifests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=2) + "\n")
    return path

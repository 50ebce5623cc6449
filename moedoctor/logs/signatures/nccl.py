"""Faults of NCCL's headers and its version."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_HEADER, NO_REFERENCE, NO_SYMBOL, UNDECLARED

SIGNATURES = (
    Signature("nccl.headers-missing", *NO_HEADER, name=r"(.*/)?nccl\.h"),
    Signature("nccl.headers-missing", r"CMake Error.{0,200}?(?P<quote>Could NOT find NCCL)(?!_LIB)"),
    Signature("nccl.version", *NO_HEADER, name=r"(.*/)?nccl_device(\.h|/.+)", says="This NCCL has no {name}"),
    Signature(
        "nccl.version",
        *UNDECLARED,
        *NO_SYMBOL,
        *NO_REFERENCE,
        name=r"p?nccl[A-Z]\w+|NCCL_[A-Z_]+",
        says="This NCCL has no {name}",
    ),
    Signature(
        "nccl.version",
        r"nccl\w{1,40}'(?: \{aka '[^']{1,99}'\})? has no member",
        r"Mismatched NCCL versions? detected",
        r"NCCL version mismatch(?! check)",
        r"application was compiled with (?:too old version of NCCL|NCCL version \S{1,12} but is running)",
        r"NCCL (?:runtime |library )?version \S{1,12} (?:is older than|does not match|differs from)",
    ),
)

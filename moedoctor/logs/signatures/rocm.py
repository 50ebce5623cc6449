"""Faults of ROCm, AMD's counterpart of CUDA. They have the ids of CUDA's."""

from moedoctor.logs.signatures.entry import Signature
from moedoctor.logs.signatures.messages import NO_HEADER, NO_PROGRAM, UNDECLARED

SIGNATURES = (
    Signature("toolkit.missing", *NO_PROGRAM, name=r"hipcc|hipconfig", says="There is no {name} on PATH"),
    Signature("toolkit.bad-home", *NO_PROGRAM, name=r".*/(hipcc|hipconfig)", says="There is no ROCm at {name}"),
    Signature(
        "toolkit.missing",
        r"ROCM_HOME environment variable is not set",
        r"cannot find (?:ROCm device library|HIP runtime)(?:;| for ABI)",
        says="ROCm is not found, or a part of it is not",
    ),
    Signature(
        "toolkit.headers-missing",
        *NO_HEADER,
        name=r"(hip|roc|miopen|rccl)(?!ks)\w*/.+|(hip|roc)(blas|sparse|solver|rand|fft|_runtime)\w*\.h",
        says="ROCm's header {name} is not found",
    ),
    Signature(
        "toolkit.too-old",
        *UNDECLARED,
        name=r"_*hip_(fp[48]|bfloat)\w*|HIP(BLAS(LT)?)?_[A-Z]\w+|hip(blas(Lt)?)?[A-Z]\w{5,}",
        role="symptom",
        says="This ROCm has no {name}: the source was written for another, most likely a newer one",
    ),
    Signature(
        "arch.unsupported",
        r"error: (?:invalid target ID|unsupported HIP gpu architecture:) '?(?P<gfx>\w{1,20})",
        says="This ROCm does not know {gfx}",
    ),
    Signature(
        "arch.unsupported",
        r"error: '__builtin_amdgcn_\w{1,60}' needs target feature",
        says="The code needs another AMD GPU than one that it is built for",
    ),
    Signature(
        "arch.not-in-binary",
        r"hipError(?:NoBinaryForGpu|InvalidDeviceFunction)",
        r"rocBLAS error: Cannot read \S{1,250}TensileLibrary",
    ),
    Signature("driver.no-gpu", r"No HIP GPUs are available", may_be_harmless=True),
)

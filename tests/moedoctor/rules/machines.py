"""Recorded facts of a healthy machine, of which a test changes some parts."""

from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from moedoctor.facts import Facts, Kernels, StoredBuild
from moedoctor.probes.machine.compiler import Compiler
from moedoctor.probes.machine.cpp_extension import CppExtension
from moedoctor.probes.machine.cuda_libraries import Runtime
from moedoctor.probes.machine.driver import Driver, Gpu
from moedoctor.probes.machine.host import Host
from moedoctor.probes.machine.python import Copy, Python, Torch, TorchImport
from moedoctor.probes.machine.toolkit import Toolkit
from moedoctor.probes.machine.torch_tools import ChosenCompiler, CudaHome, ExtensionTools
from moedoctor.toolchain.pair import Toolchain
from moedoctor.toolchain.trial import ExtensionTrial


def cuda(version, max_gcc=13, **changes):
    root = Path(f"/opt/cuda-{version}")
    toolkit = Toolkit(root, root / "bin/nvcc", "nvidia", Version(version), (root / "include",), (), Version(version))
    return replace(toolkit, max_gcc=max_gcc, max_clang=17, **changes)


def gcc(major, family="gcc"):
    return Compiler("g++", Path(f"/bin/g++-{major}"), family, Version(f"{major}.1"), c_path=Path(f"/bin/gcc-{major}"))


def torch(version="2.6.0+cu124", cuda="12.4", standard=None):
    builder = standard and CppExtension(Path(), standard)
    return Torch(Path("/env/torch"), Version(version), cuda and Version(cuda), cxx11_abi=True, cpp_extension=builder)


def driver(cuda="12.4", **changes):
    return replace(Driver("550.54", Version(cuda), (Gpu(0, "H100", (9, 0)),), cuda_status=0), **changes)


def copies(*sources):
    return tuple(Copy(Path(f"/{number}/package"), source, Version("2.6")) for number, source in enumerate(sources))


PASSED = ExtensionTrial(17, True)


def machine(**changes):
    get = changes.get
    toolkit = get("toolkit", cuda("12.4"))
    home = CudaHome(toolkit.root if toolkit else Path("/nowhere"), "CUDA_HOME", toolkit=toolkit)
    home = replace(home, **get("home", {})) if toolkit or "home" in changes else None
    found = {"torch": get("torches", copies("site-packages")), "moecore": get("moecores", copies("site-packages"))}
    toolchain = Toolchain(Path("/cuda/bin/nvcc"), Version("12.4"), Path("/bin/g++"), "gcc", Version("12.1"))
    build = get("build", StoredBuild((9, 0), Path("/store/libmoecore.so")))
    return Facts(
        host=Host("Linux", "x86_64", get("glibc", "2.35")),
        variables=get("variables", {}),
        python=Python(Path("/env/python"), Version("3.12"), copies=found, torch=get("torch", torch())),
        torch_import=get("imported", TorchImport(cxx11_abi=True, cuda_available=True)),
        toolkits=tuple(filter(None, (toolkit, *get("others", ())))),
        compilers=get("compilers", (gcc(12),)),
        extension_tools=ExtensionTools(home, ChosenCompiler(get("cxx", gcc(12))), ChosenCompiler(get("host", gcc(12)))),
        driver=get("driver", driver()),
        kernels=Kernels(toolchain, builds=(build,)),
        trial=get("trial", None if "host" in changes else PASSED),
        runtime=get("runtime", Runtime()),
        resources=get("resources"),
    )

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import moedoctor
from moedoctor.probes.machine.toolkit import find_toolkits
from tests.moedoctor.real_machine import C10, CPP_EXTENSION, TORCH, Machine
from tests.moedoctor.tiny_kernels import new_project


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"toolchain", "online"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def toolkit():
    working = (each for each in find_toolkits() if each.version and each.runtime_version)
    return next(working, None) or pytest.skip("needs a CUDA toolkit")


@pytest.fixture(scope="session")
def first_build(tmp_path_factory):
    """The tiny sources' store and build for sm_90."""
    project = new_project(tmp_path_factory.mktemp("first"))
    result = project.build()
    assert result.build, result.findings
    return project.home, result.build


@pytest.fixture
def fresh(tmp_path):
    return new_project(tmp_path / "it's $HOME; a:b, é")


@pytest.fixture
def project(fresh, first_build):
    """Built once already."""
    shutil.copytree(first_build[0], fresh.home)
    return fresh


@pytest.fixture(scope="session")
def toolchain():
    def toolchain(name):
        prefix = Path(os.environ.get("TEST_TOOLCHAINS", os.devnull), name)
        return prefix if prefix.is_dir() else pytest.skip(f"needs {name} in $TEST_TOOLCHAINS; .ci/run installs it")

    return toolchain


@pytest.fixture
def online(machine):
    """The machine gets the settings with which pip, apt and micromamba reach their indexes, and a store of its own."""
    if not (os.environ.get("TEST_INSTALLS") and shutil.which("micromamba")):
        pytest.skip("downloads packages: needs micromamba and TEST_INSTALLS=1")
    settings = re.compile("(?i)proxy|cert|ca_bundle|^pip_|^conda_channel|mamba")
    machine.env["MAMBA_ROOT_PREFIX"] = Path.home() / ".local/share/mamba"
    machine.env |= {name: value for name, value in os.environ.items() if settings.search(name)}
    machine.env["MOECORE_HOME"] = machine.root / "store"
    yield
    shutil.rmtree(machine.root)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The miniature torch, and a store that remembers the trial compiles."""
    machine = Machine(tmp_path_factory.mktemp("shared"), {})
    lib = machine.root / "torch/lib"
    machine.library(lib / "libc10.so", C10, "-Wl,-soname,libc10.so")
    machine.library(lib / "libtorch_global_deps.so", "", f"-L{lib}", "-lc10", "-Wl,-rpath,$ORIGIN")
    machine.write("torch/__init__.py", TORCH)
    machine.write("torch/utils/cpp_extension.py", CPP_EXTENSION)
    machine.write("torch/include/ATen/ATen.h", "#if __cplusplus < 201703L\n#error\n#endif\n")
    machine.write("torch/include/ATen/cuda/CUDAContext.h", "#include <cusparse.h>\n")
    machine.write("torch/include/torch/extension.h")
    return machine.root


@pytest.fixture
def machine(tmp_path, shared, toolkit):
    """Healthy as far as a machine without a GPU can be."""
    if toolkit.layout != "nvidia" or toolkit.version.major < 12 or not toolkit.library("libcudart.so"):
        pytest.skip("needs CUDA 12 or later in NVIDIA's layout")
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": tmp_path / "home",
        "MOECORE_HOME": shared / "store",
        "CUDA_HOME": toolkit.root,
        # moecore has no kernels for Turing, so only the trial extension is compiled.
        "TORCH_CUDA_ARCH_LIST": "7.5+PTX",
    }
    machine = Machine(tmp_path, env)
    shutil.copytree(shared / "torch", machine.site / "torch")
    machine.torch_for(f"{toolkit.version.major}.{toolkit.version.minor}")
    # The doctor needs the checkout on its path, and the real moecore does not run on this torch.
    machine.write(tmp_path / "path/moecore/__init__.py", "MoE = lambda *shape: id")
    (tmp_path / "path/moedoctor").symlink_to(Path(moedoctor.__file__).parent)
    env["PYTHONPATH"] = tmp_path / "path"
    # On a machine with a GPU, the miniature torch would rightly be blamed for not finding it.
    env["CUDA_VISIBLE_DEVICES"] = ""
    return machine

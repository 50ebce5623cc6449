"""What all the tests share: the marks, and one real build of the kernels."""

import functools
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from moedoctor import store
from moedoctor.probes.machine.toolkit import find_toolkits
from moedoctor.toolchain.fetch import fetched_toolkits

ROOT = Path(__file__).parent.parent


def pytest_configure():
    """The tests use stores of their own, so a toolkit that was fetched into the user's is offered through PATH."""
    if not shutil.which("nvcc"):
        for toolkit in find_toolkits(extra_roots=fetched_toolkits(store.home()))[:1]:
            os.environ["PATH"] += f"{os.pathsep}{toolkit.nvcc.parent}"


@functools.cache
def _why_no_gpu():
    import torch

    if not torch.cuda.is_available():
        return f"needs a GPU, and torch {torch.__version__} sees none"
    if torch.cuda.get_device_capability() < store.OLDEST_CAPABILITY:
        return f"needs a GPU of sm_80 or later, and this is a {torch.cuda.get_device_name()}"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "built_store" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    """Every full garbage collection would walk all of torch and transformers, and torch.compile causes many."""
    gc.freeze()


@pytest.fixture(scope="session")
def built_store(tmp_path_factory):
    """A MOECORE_HOME with the real kernels, for the GPUs present or else sm_90. Copy it to change it."""
    # xdist's workers share it: the first builds, and the others find that build.
    own = tmp_path_factory.getbasetemp()
    home = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "built-store"
    env = {**os.environ, "MOECORE_HOME": str(home), "TORCH_CUDA_ARCH_LIST": "9.0"}
    command = [sys.executable, "-m", "moedoctor", "build"]
    with filelock.FileLock(home.with_suffix(".lock")):
        built = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    return home


@pytest.fixture(scope="session", autouse=True)
def _kernels_for_gpu_tests(request):
    """GPU tests run the user's own build, or `built_store` if there is none that fits."""
    with pytest.MonkeyPatch.context() as patch:
        if any(item.get_closest_marker("gpu") for item in request.session.items) and not _why_no_gpu():
            import torch

            try:
                store.find(torch.cuda.get_device_capability())
            except store.BuildUnavailable:
                patch.setenv("MOECORE_HOME", str(request.getfixturevalue("built_store")))
        yield

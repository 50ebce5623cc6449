import email
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from moedoctor import store

ROOT = Path(__file__).parent.parent


def unpacked_wheel(project, folder):
    """The wheel of a project, unpacked outside the checkout."""
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(command, cwd=project, check=True, capture_output=True)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def requirements(site):
    metadata = email.message_from_bytes(next(site.glob("*.dist-info/METADATA")).read_bytes())
    return {line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return unpacked_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


def test_the_wheel_builds_what_the_checkout_built(installed, built_store):
    assert {path.name.partition("-")[0] for path in installed.iterdir()} == {"moecore", "moedoctor"}
    env = {**os.environ, "MOECORE_HOME": str(built_store), "TORCH_CUDA_ARCH_LIST": "9.0"}

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=installed, env=env, text=True).strip()

    assert python("-c", "from moedoctor import store; print(store.source_dir())") == str(installed / "moecore/csrc")
    assert json.loads(python("-m", "moedoctor", "build", "--json"))["cached"]


def test_the_doctor_alone_needs_all_but_torch_and_has_the_same_kernel_sources(installed, tmp_path):
    alone = unpacked_wheel(ROOT / "doctor", tmp_path)
    assert {path.name.partition("-")[0] for path in alone.iterdir()} == {"moedoctor"}
    assert requirements(installed) == requirements(alone) | {"torch", "numpy"}
    assert "torch" not in requirements(alone)
    code = "from moedoctor.store import *; print(source_dir(), hash_sources(read_sources(source_dir())))"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=alone, text=True).split()
    assert found == [str(alone / "moedoctor/csrc"), store.hash_sources(store.read_sources(ROOT / "csrc"))]

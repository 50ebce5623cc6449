"""Environments without pip that see the real torch, and small stand-ins for NVIDIA's wheels."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

import moedoctor
from moedoctor.probes.machine.toolkit import find_toolkits

PROJECTS = Path(__file__).with_name("projects")
ROOT = Path(moedoctor.__file__).parent.parent


class User:
    def __init__(self, folder, store, wheels):
        # A fresh environment at the same path each time, so that the plan's trial compile is remembered.
        self.folder, self.store, self.prefix = folder, store, store.with_name("venv")
        venv.create(self.prefix, symlinks=True, clear=True)
        self.python = self.prefix / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": str(self.prefix)}))
        (self.site / "shared.pth").write_text(f"{wheels}\n")
        dropped = ("CUDA_HOME", "CUDA_PATH", "PYTHONPATH", "TORCH_EXTENSIONS_DIR")
        self.env = {name: value for name, value in os.environ.items() if name not in dropped}
        self.env |= {"MOECORE_HOME": str(store), "PIP_NO_INDEX": "1", "TORCH_CUDA_ARCH_LIST": "8.0"}
        self.env |= {"UV_OFFLINE": "1", "UV_NO_CACHE": "1"}  # Where uv is on PATH, it is this environment's installer.

    def project(self, name):
        copy = Path(shutil.copytree(PROJECTS / name, self.folder / name))
        for shared in ("module.h", "tiny_build.py"):
            shutil.copy(PROJECTS / shared, copy)
        return copy

    def plain_project(self, name, files, *commands, requires=()):
        """A project that builds quickly: these shell commands fill the folder `out`, which becomes the wheel."""
        backend = f'requires = {json.dumps(requires)}\nbuild-backend = "plain_backend"\nbackend-path = ["."]'
        own = {"pyproject.toml": f"[build-system]\n{backend}\n", "build.sh": "\n".join(commands), "NAME": name}
        for path, text in (own | files).items():
            (self.folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name / path).write_text(text)
        for shared in ("module.h", "plain_backend.py"):
            shutil.copy(PROJECTS / shared, self.folder / name)
        return self.folder / name

    def publish(self, name, files, requires="", version="0.1"):
        """Put a wheel where this user's pip finds it."""
        self.env["PIP_FIND_LINKS"] = self.env["UV_FIND_LINKS"] = str(self.folder)
        requires = requires and f"Requires-Dist: {requires}"
        about = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(path := self.folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            metadata = {f"{name}-{version}.dist-info/{key}": text for key, text in about.items()}
            for file, text in (files | metadata).items():
                wheel.writestr(file, text)
        return path

    def command(self, verb, *arguments):
        return [sys.executable, "-m", "moedoctor", verb, "--python", str(self.python), *map(str, arguments)]

    def doctor(self, verb, *arguments, cwd=None, input=None, **variables):
        env = {**self.env, **variables}
        command = self.command(verb, *arguments)
        return subprocess.run(command, cwd=cwd or ROOT, env=env, input=input, capture_output=True, text=True)

    def install(self, *arguments, **variables):
        done = self.doctor("install", "--json", *arguments, **variables)
        assert done.returncode in (0, 1), done.stderr
        report = json.loads(done.stdout)
        report["errors"] = {each["id"]: each for each in report["findings"] if each["severity"] == "error"}
        report["warnings"] = {each["id"]: each for each in report["findings"] if each["severity"] == "warning"}
        assert done.returncode == bool(report["errors"])
        return report

    def answer(self, module):
        """In a shell with no variables at all."""
        code = f"import {module}; print({module}.answer())"
        return int(subprocess.check_output([self.python, "-B", "-c", code], cwd="/", env={}))

    @staticmethod
    def snapshot(folder):
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if not path.is_symlink()}


@pytest.fixture(scope="session")
def shared_site(tmp_path_factory):
    toolkits = [each for each in find_toolkits() if each.version]
    if not toolkits:
        pytest.skip("needs a CUDA toolkit")
    site = tmp_path_factory.mktemp("site")
    for entry in Path(torch.__file__).parent.parent.iterdir():
        if not entry.name.startswith(("pip", "setuptools", "wheel", "ninja", "_distutils", "nvidia", "moecore")):
            (site / entry.name).symlink_to(entry)
    if torch.version.cuda:
        (site / "nvidia").symlink_to(Path(torch.__file__).parent.with_name("nvidia"))
        return site
    nccl, maths = site / "nvidia/nccl", site / "nvidia/cusparselt"
    for folder in (nccl / "include", nccl / "lib", maths / "include"):
        folder.mkdir(parents=True)
    (maths / "include/cusparse.h").write_text("#define CUSPARSE_VER_MAJOR 12\n")
    (nccl / "include/nccl.h").write_text('extern "C" int ncclGetVersion(int*);\n')
    source = b"int ncclGetVersion(int* version) { *version = 22809; return 0; }"
    options = ["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-o", nccl / "lib/libnccl.so.2"]
    subprocess.run(["gcc", *options, "-x", "c", "-"], input=source, check=True)
    return site


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def user(tmp_path, shared_store, shared_site):
    return User(tmp_path, shared_store, shared_site)

import os

import pytest

from moedoctor.probes.machine.toolkit import find_toolkits


@pytest.fixture
def write(tmp_path):
    """Make an executable file below tmp_path."""

    def write(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    return write


@pytest.fixture
def env(tmp_path):
    return {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}


@pytest.fixture(scope="session")
def toolkit():
    working = [toolkit for toolkit in find_toolkits() if toolkit.version and toolkit.runtime_version]
    return working[0] if working else pytest.skip("needs a CUDA toolkit")

"""A build backend that runs build.sh, and packs the folder `out` as a wheel. Copied into each plain project."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path


def build_wheel(folder, settings=None, metadata=None):
    name = Path("NAME").read_text()
    about = Path(f"out/{name}-1.0.dist-info")
    about.mkdir(parents=True)
    subprocess.run(["sh", "-e", "build.sh"], env={**os.environ, "PY": sysconfig.get_path("include")}, check=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (about / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n")
    (about / "RECORD").touch()
    os.rename(shutil.make_archive(f"{folder}/{name}", "zip", "out"), f"{folder}/{name}-1.0-py3-none-any.whl")
    return f"{name}-1.0-py3-none-any.whl"

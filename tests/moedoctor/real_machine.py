"""Real venvs for `check` and `fix` to examine, with a miniature torch whose libraries are real ones."""

import base64
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from moedoctor.cli import main

C10 = """#include <string>
namespace c10 {
struct SourceLocation {};
struct Error { Error(SourceLocation, std::string); };
Error::Error(SourceLocation, std::string) {}
void check(const std::string&) {}
std::string name() { return ""; }
}"""
TORCH = """import ctypes, os, types
ctypes.CDLL(os.path.join(os.path.dirname(__file__), "lib", "libtorch_global_deps.so"))
ones = lambda *shape: types.SimpleNamespace(add=int)
cuda = types.SimpleNamespace(is_available=bool)
_C = types.SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=True)
"""
CPP_EXTENSION = """\
flags = ['-std=c++20']
variables = ['PYTORCH_NVCC', 'CUDA_INC_PATH']
supported_arches = ['5.0', '7.5', '8.0', '8.6', '9.0', '12.0']
def wait(): FileBaton('lock')
def build():
    command = ['ninja', '-v']
"""
EXTENSION = """#include <Python.h>
%s
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "%s"};
PyMODINIT_FUNC PyInit_%s() { %s; return PyModule_Create(&definition); }
"""
DOCTOR = f'moedoctor() {{ {shlex.quote(sys.executable)} -m moedoctor "$@"; }}'
FROM_STDIN = ("-shared", "-fPIC", "-Wl,--no-as-needed", "-x", "c++", "-", "-x", "none")
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """import subprocess, zipfile
name, files, commands = %r, %r, %r
def build_wheel(folder, *_, **__):
    for command in commands:
        subprocess.run(command, shell=True, check=True)
    with zipfile.ZipFile(f"{folder}/{name}-1.0-py3-none-any.whl", "w") as wheel:
        for file in files:
            wheel.write(file)
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n")
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")
    return f"{name}-1.0-py3-none-any.whl"
"""


class Report:
    def __init__(self, data):
        self.facts, self.works, self.findings = data["facts"], data["works"], data["findings"]
        self.errors = [each["id"] for each in self.findings if each["severity"] == "error"]
        self.ids = [each["id"] for each in self.findings]

    def __getitem__(self, finding_id):
        assert finding_id in self.ids, self.findings
        return self.findings[self.ids.index(finding_id)]

    def command(self, finding_id):
        command = self[finding_id]["fixes"][0]["command"]
        assert command, self[finding_id]
        return command

    def text(self, finding_id):
        return json.dumps(self[finding_id])


class Machine:
    """A venv, the variables of a shell, and its working directory."""

    suffix = sysconfig.get_config_var("EXT_SUFFIX")

    def __init__(self, root, env):
        self.root, self.env, self.prefix = root, env, root / "venv"
        venv.create(self.prefix, symlinks=True)
        self.python = self.prefix / "bin/python"
        self.site = next(root.glob("venv/lib/*/site-packages"))
        self.cwd = root / "here"
        self.cwd.mkdir()
        self.wrapper = []

    def script(self, path, body):
        return self.write(path, f"#!/bin/sh\n{body}\n")

    def on_path(self, program, body):
        self.env["PATH"] = f"{self.script(f'bin/{program}', body).parent}:{self.env['PATH']}"

    def write(self, path, text=""):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def library(self, path, code="", *flags, cxx="g++"):
        path = self.write(path)
        subprocess.run([cxx, *FROM_STDIN, "-o", path, *flags], input=code, text=True, check=True)
        return path

    def extension(self, name, *flags, declare="", call="", folder=None, cxx="g++"):
        """`name` is as in "package/_C". It is linked to torch as real ones are, with no path to it."""
        path = self.write((folder or self.site) / f"{name}{self.suffix}")
        subprocess.run(
            self.compiles(name, *flags, declare=declare, call=call, to=path, cxx=cxx), shell=True, check=True
        )
        return path

    def compiles(self, name, *flags, declare="", call="", to=None, cxx="g++"):
        """The shell command behind `extension`."""
        stem = Path(name).name
        declare = "#include <string>\n" * ("std::string" in declare) + declare  # It takes most of the time.
        flags = ("-std=c++11", f"-I{sysconfig.get_path('include')}", f"-L{self.site}/torch/lib", "-lc10", *flags)
        command = shlex.join(map(str, [cxx, *FROM_STDIN, "-o", to or f"{name}{self.suffix}", *flags]))
        return f"{command} <<'END'\n{EXTENSION % (declare, stem, stem, call)}END"

    def torch_for(self, cuda, version="2.13.0"):
        self.write(self.site / "torch/version.py", f"__version__ = {version!r}\ncuda = {cuda!r}\n")

    def record(self, name, version, *files):
        lines = []
        for file in files:
            digest = base64.urlsafe_b64encode(hashlib.sha256((self.site / file).read_bytes()).digest())
            lines.append(f"{file},sha256={digest.decode().rstrip('=')},1\n")
        folder = self.site / f"{name}-{version}.dist-info"
        lines += [f"{folder.name}/{file},,\n" for file in ("RECORD", "METADATA", "WHEEL", "INSTALLER")]
        self.write(folder / "RECORD", "".join(lines))
        self.write(folder / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        self.write(folder / "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        self.write(folder / "INSTALLER", "pip\n")
        return folder

    def lend_pip(self):
        """pip then installs from the folder `wheels` alone."""
        if not (self.site / "pip").exists():
            (self.site / "pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)
        self.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.root / "wheels")}

    def publish_torch(self, *requirements):
        paths = (path for path in (self.site / "torch").rglob("*") if path.is_file())
        self.publish("torch", "2.13.0", *(path.relative_to(self.site) for path in paths), requirements=requirements)

    def offer(self, name, version, file, text=""):
        """Publish a package that is not installed."""
        path = self.write(self.site / file, text)
        self.publish(name, version, file)
        shutil.rmtree(self.site / f"{name}-{version}.dist-info")
        shutil.rmtree(path.parent) if "/" in file else path.unlink()

    def publish(self, name, version, *files, requirements=()):
        """Put a wheel of these installed files, as they are now, where pip finds it."""
        self.lend_pip()
        folder = self.record(name, version, *files)
        with (folder / "METADATA").open("a") as metadata:
            metadata.writelines(f"Requires-Dist: {each}\n" for each in requirements)
        staging = self.root / f"staging-{name}-{version}"
        shutil.copytree(folder, staging / folder.name)
        for file in files:
            shutil.copy(self.site / file, self.write(staging / file))
        archive = shutil.make_archive(str(self.root / f"wheels/{name}-{version}-py3-none-any"), "zip", staging)
        os.rename(archive, archive.removesuffix("zip") + "whl")

    def installed_from_source(self, name, files, *commands):
        """Record that pip built `name` from a folder, in which these shell commands make the wheel's `files`."""
        self.lend_pip()
        source = self.write(f"source/{name}/backend.py", BACKEND % (name, files, commands)).parent
        self.write(source / "pyproject.toml", PYPROJECT)
        present = [file for file in files if (self.site / file).exists()]
        for file in present:
            shutil.copy(self.site / file, self.write(source / file))
        origin = json.dumps({"url": source.as_uri(), "dir_info": {}})
        self.write(self.record(name, "1.0", *present) / "direct_url.json", origin)

    def run(self, *arguments, before="true", verb="check"):
        command = [sys.executable, "-m", "moedoctor", verb, "--python", self.python, *arguments]
        script = f"{DOCTOR}\n{{ {before}\n}} >&2\nexec {shlex.join(map(str, command))}"
        env = {name: str(value) for name, value in self.env.items()}
        shell = [*self.wrapper, "sh", "-ec", script]
        return subprocess.run(shell, env=env, cwd=self.cwd, input="y\n", capture_output=True, text=True)

    def in_a_namespace(self, mounts, flags="-rm"):
        """From now on only the doctor and its fixes see these mounts."""
        self.wrapper = ["unshare", flags, "sh", "-ec", f'{mounts}; exec "$@"', "sh"]
        if not shutil.which("unshare") or subprocess.run([*self.wrapper, "true"], cwd=self.cwd).returncode:
            pytest.skip("this user may not mount in a namespace")

    def on_a_copy_of_debian(self, *parts):
        """From now on the system has these unpacked packages too, and changes to it go to a folder of the test's."""
        if os.getuid() or not Path("/etc/debian_version").exists():
            pytest.skip("needs root on Debian")
        mounts = []
        for name in ("usr", "etc", "var"):
            lower = ":".join([*(str(part / name) for part in parts if (part / name).is_dir()), f"/{name}"])
            upper, work = (self.root / kind / name for kind in ("upper", "work"))
            layers = f"lowerdir={lower},upperdir={upper},workdir={work}"
            mounts += [shlex.join(["mkdir", "-p", str(upper), str(work)])]
            mounts += [shlex.join(["mount", "-t", "overlay", "-o", layers, "none", f"/{name}"])]
        self.in_a_namespace("; ".join(mounts), "-m")

    def conda_environment(self, *packages):
        prefix = self.root / "conda"
        self.shell(f"micromamba create -qy -p {prefix} -c conda-forge {' '.join(packages)}")
        return prefix

    def hide_from_path(self, *patterns):
        """PATH becomes one folder, with every program but these."""
        folder = Path(tempfile.mkdtemp(dir=self.root))
        programs = (path for entry in self.env["PATH"].split(":") for path in Path(entry).glob("*"))
        for name, path in {path.name: path for path in reversed([*programs])}.items():
            if not any(map(path.match, patterns)):
                (folder / name).symlink_to(path)
        self.env["PATH"] = str(folder)

    def shell(self, script):
        """Run what a user would paste. Returns the variables and the folder that it leaves, and its output."""
        env = {name: str(value) for name, value in self.env.items()}
        command = ["sh", "-ec", f"{DOCTOR}\n{{ {script}\n}} >&2\nenv -0"]
        done = subprocess.run(command, env=env, cwd=self.cwd, input="y\n", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        left = dict(entry.split("=", 1) for entry in done.stdout.split("\0")[:-1])
        return left, left["PWD"], done.stderr

    def run_here(self, *arguments, before="true", verb="check"):
        """As `run`, but in this process, which saves starting the doctor."""
        env, cwd, _ = self.shell(before)
        with mock.patch.dict(os.environ, env, clear=True), pytest.MonkeyPatch.context() as patch:
            patch.chdir(cwd)
            patch.setattr(tempfile, "tempdir", None)
            result = CliRunner().invoke(main, [verb, *map(str, ("--python", self.python, *arguments))])
        return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)

    def check(self, *arguments, before="true"):
        run = self.run if self.wrapper or "LD_PRELOAD" in self.env else self.run_here
        done = run("--json", *arguments, before=before)
        assert done.stdout, done.stderr
        report = Report(json.loads(done.stdout))
        assert done.returncode == bool(report.errors), done.stderr
        return report

    def fix(self, *arguments):
        """Returns the exit status and the JSON of `moedoctor fix`."""
        run = self.run if self.wrapper or "LD_PRELOAD" in self.env else self.run_here
        done = run("--json", *(each for each in arguments if each != "--quick"), verb="fix")
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    def files(self):
        """Every file of the environment, with its size and time."""
        paths = (each for each in self.prefix.rglob("*") if not {"__pycache__", ".lock"} & set(each.parts))
        return {each: each.is_dir() or (each.lstat().st_size, each.lstat().st_mtime_ns) for each in paths}

    def assert_fixed(self, finding_id, *arguments, consent=()):
        """`fix --yes` cures the finding, and `--undo` puts every file back."""
        before = self.files()
        status, result = self.fix("--yes", *consent, *arguments)
        assert finding_id in [each["id"] for each in result["applied"]] and not status, result
        after = self.check(*arguments, before=f"moedoctor() {{ exit 127; }}\n{result['shell']}")  # As after uvx.
        assert finding_id not in after.ids and not after.errors, after.findings
        assert self.fix("--undo")[0] == 0 and self.files() == before, self.files().items() ^ before.items()
        return result

    def _is_for_fix(self, finding, arguments):
        """Whether it is an error that needs neither root nor a person, or a warning that `fix` takes on."""
        if finding["severity"] == "error":
            safeties = ({each["safety"] for each in fix.get("actions", ())} for fix in finding["fixes"])
            return any(each and each <= {"safe", "packages", "torch"} for each in safeties)
        planned = self.fix("--dry-run", "--fetch-toolkit", *arguments)[1]["planned"]
        return finding["id"] in [each["id"] for each in planned]

    def assert_cured(self, finding_id, *arguments):
        """The finding is there, it is the only error if it is one, and its first fix removes it."""
        report = self.check(*arguments)
        assert report.errors in ([], [finding_id]), report.findings
        if os.environ.get("TEST_WITH_FIX") and self._is_for_fix(report[finding_id], arguments):
            self.assert_fixed(finding_id, *arguments, consent=["--replace-torch", "--fetch-toolkit"])
        after = self.check(*arguments, before=report.command(finding_id))
        assert finding_id not in after.ids and not after.errors, after.findings
        return report

"""`import tutel` and `import fmoe`, in processes of their own."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moecore import compat
from moecore.compat import names
from moecore.compat.__main__ import main

ROOT = Path(__file__).parents[3]
PROGRAM = """
import multiprocessing, sys
import helper
from tutel import moe, net, system

def child():
    from fmoe.gates.naive_gate import NaiveGate
    print(NaiveGate.__module__, flush=True)

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    print(moe.moe_layer.__module__, sys.argv[1:])
    sys.exit(7)
"""


@pytest.fixture
def broken_copies(tmp_path, monkeypatch):
    for name in "tutel", "fmoe":
        (tmp_path / name / "examples").mkdir(parents=True)
        (tmp_path / name / "__init__.py").write_text("raise ImportError('undefined symbol')")
    (tmp_path / "tutel/examples/__init__.py").touch()
    (tmp_path / "tutel/examples/hello.py").write_text("from tutel.moe import moe_layer")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] in ("tutel", "fmoe")]:
        del sys.modules[name]


def test_nothing_changes_until_install_and_then_every_module_is_moecores(broken_copies):
    with pytest.raises(ImportError, match="undefined symbol"):
        import tutel
    compat.install(), compat.install()
    for name in names._MODULES:
        assert importlib.import_module(name).__name__ == name
    for path in names._SYNONYMS:
        module, _, name = path.rpartition(".")
        assert getattr(sys.modules[module], name).__module__.startswith("moecore.compat.")
    import fmoe
    import tutel
    from tutel.examples.hello import moe_layer
    from tutel.impls.moe_layer import MOELayer

    assert moe_layer is MOELayer is tutel.moe.moe_layer is compat.tutel.moe_layer
    assert fmoe.FMoE is fmoe.layers.FMoE is compat.fastmoe.FMoE and fmoe.gates.ZeroGate is compat.fastmoe.gates.ZeroGate


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("from tutel import jit", "no tutel.jit; use Triton"),
        ("from tutel.system import from_url", "no tutel.system.from_url; use"),
        ("import tutel.checkpoint.gather", "use python -m moecore.checkpoint"),
        ("from fmoe.megatron import fmoefy", "use Megatron-Core"),
        ("import fmoe.megatron; fmoe.megatron.patch_forward_step", "use Megatron-Core"),
        ("import fmoe_cuda", "use fmoe.functions"),
    ],
)
def test_a_name_that_is_left_out_says_what_to_use(broken_copies, statement, words):
    compat.install()
    with pytest.raises((ImportError, AttributeError), match=words):
        exec(statement, {})


def test_the_command_runs_a_script_and_the_processes_that_it_spawns(broken_copies):
    (broken_copies / "train.py").write_text(PROGRAM)
    (broken_copies / "helper.py").touch()
    command = [sys.executable, "-m", "moecore.compat", "--local-rank=0", broken_copies / "train.py", "--help", "-m"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    lines = ["moecore.compat.fastmoe.gates", "moecore.compat.tutel.layer ['--local-rank=0', '--help', '-m']"]
    assert (result.returncode, result.stdout.splitlines()) == (7, lines), result.stderr


def test_a_wrong_call(capsys):
    assert (main([]), main(["absent.py"]), main(["-m"]), main(["--help"])) == (2, 2, 2, 0)
    assert "no file 'absent.py'" in capsys.readouterr().err

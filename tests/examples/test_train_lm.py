import importlib
import re
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.ranks import launched, run_script, torchrun


@pytest.fixture
def train_lm(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("train_lm")


def printed_losses(output):
    return [float(loss) for loss in re.findall(r"^ +\d+ +(\d+\.\d+)", output, re.MULTILINE)]


def losses(result):
    assert result.exit_code == 0, result.output
    return printed_losses(result.stdout)


def test_learns_pythons_library(train_lm):
    curve = losses(CliRunner().invoke(train_lm.main, ["--device", "cpu", "--steps", "30"]))
    assert len(curve) == 10 and curve[-1] < curve[0] - 1


def test_one_seed_gives_one_curve_in_any_encoding(train_lm, tmp_path):
    (tmp_path / "text").write_text("Grüße, Welt\r\n" * 20, encoding="utf-16")
    arguments = [str(tmp_path / "text"), "--device", "cpu", "--steps", "3"]
    first, second = (losses(CliRunner().invoke(train_lm.main, arguments)) for _ in range(2))
    assert len(first) == 3 and first == second


def test_refuses_what_cannot_work(train_lm, tmp_path):
    (tmp_path / "text").write_text("short")
    for argument, words in (str(tmp_path / "text"), "has 5 bytes"), ("--compare", "needs a GPU"):
        result = CliRunner().invoke(train_lm.main, [argument, "--device", "cpu"])
        assert result.exit_code == 2 and words in result.output


def test_plots_the_load(train_lm, tmp_path):
    pytest.importorskip("matplotlib")
    losses(CliRunner().invoke(train_lm.main, ["--device", "cpu", "--steps", "2", "--plot", str(tmp_path / "load.svg")]))
    assert "blocks.1.moe (0.0% dropped)" in (tmp_path / "load.svg").read_text()
    assert CliRunner().invoke(train_lm.main, ["--plot", str(tmp_path / "absent/load.png")]).exit_code == 2


def test_prints_the_largest_gap(train_lm, capsys):
    train_lm.print_curves({"kernels": [4.0, 2.1, 1.0], "portable": [4.0, 2.0, 1.0]}, steps=3)
    assert capsys.readouterr().out.endswith("largest gap: 5.00%\n")


def test_a_killed_run_resumes_at_another_world_size_with_the_same_losses(train_lm, tmp_path):
    arguments = ["--device", "cpu", "--steps", "10"]
    expected = losses(CliRunner().invoke(train_lm.main, arguments))
    arguments += ["--checkpoints", str(tmp_path), "--save-every", "3"]
    with launched(2, tmp_path / "first", train_lm.__file__, *arguments) as (survivor, victim):
        while victim.is_alive() and not list(tmp_path.glob("*/.metadata")):
            time.sleep(0.01)
        assert victim.is_alive(), (tmp_path / "first").read_text()
        victim.kill()
        survivor.join(120)
        assert survivor.exitcode not in (None, 0)
    (tmp_path / "step-000000009").mkdir(exist_ok=True)  # As a save that was cut short leaves it.

    output = run_script(3, tmp_path / "second", train_lm.__file__, *arguments)
    assert re.search("Resuming after step [369]", output), output
    resumed = printed_losses(output)
    assert resumed == pytest.approx(expected, abs=3e-4)

    assert losses(CliRunner().invoke(train_lm.main, arguments)) == resumed  # One process reads it too.
    assert "is of a run with" in CliRunner().invoke(train_lm.main, [*arguments, "--seed", "1"]).output


@pytest.mark.gpu
def test_the_kernels_follow_the_portable_path(train_lm):
    result = CliRunner().invoke(train_lm.main, ["--compare", "--steps", "100"])
    assert losses(result)[-1] < 3
    assert float(re.search(r"largest gap: (.*)%", result.stdout)[1]) < 2


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("transport", ["all_to_all", "peer"])
def test_torchrun_follows_one_process(train_lm, transport, size):
    expected = losses(CliRunner().invoke(train_lm.main, ["--steps", "30"]))
    found = printed_losses(torchrun(size, train_lm.__file__, "--steps", "30", "--transport", transport))
    assert found[-1] < found[0] - 1
    assert found[:2] == pytest.approx(expected[:2], rel=0.001)
    # Rounding grows from there: in one process, a learning rate that differs by 0.02% moves the curve by 1.6%.
    assert found == pytest.approx(expected, rel=0.04)

import importlib
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")


def test_the_benchmark_runs_at_a_tiny_size(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["model.py", "--tiny", "--rounds", "1"])
    importlib.import_module("model").main()
    output = capsys.readouterr().out
    assert "training step" in output and "decode, batch 1" in output

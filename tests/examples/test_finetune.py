import importlib
import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

peft = pytest.importorskip("peft")
pytest.importorskip("accelerate")

import tokenizers  # noqa: E402
import transformers  # noqa: E402

from tests.moecore.hf.models import tokens, wide_model  # noqa: E402


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example on a tiny model that reads letters, and on a text."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    wide_model("mixtral").save_pretrained(tmp_path / "model")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + index): index for index in range(96)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 12)

    def run(example, *arguments):
        command = [tmp_path / "text", *arguments, "--model", tmp_path / "model"]
        result = CliRunner().invoke(importlib.import_module(example).main, list(map(str, command)))
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout

    return run


def test_the_losses_follow_stock_pefts_and_the_adapter_loads_without_moecore(run, tmp_path):
    def losses(folder, *options):
        run("finetune", tmp_path / folder, "--steps=6", "--context=32", "--rank=2", "--learning-rate=0.01", *options)
        history = json.loads((tmp_path / folder / "trainer_state.json").read_text())["log_history"]
        return [entry["loss"] for entry in history if "loss" in entry]

    ours, packed = losses("ours", "--checkpointing"), losses("packed", "--quantize=fp8")
    assert ours[-1] < ours[0] - 0.5
    assert ours == pytest.approx(losses("stock", "--stock"), rel=0.02 if torch.cuda.is_available() else 1e-3)
    assert packed == pytest.approx(ours, rel=0.05)
    adapted = peft.PeftModel.from_pretrained(wide_model("mixtral"), tmp_path / "packed")
    assert not torch.allclose(adapted(tokens()).logits, wide_model("mixtral")(tokens()).logits)


def test_perplexity_compares_formats(run):
    lines = [line.split() for line in run("perplexity", "--format=bfloat16", "--format=fp8").splitlines()]
    plain, fp8 = (float(words[2]) for words in lines if words[:1] in (["bfloat16"], ["fp8"]))
    assert fp8 != plain and fp8 == pytest.approx(plain, rel=0.1)

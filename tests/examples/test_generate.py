import importlib
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.moecore.hf.models import tiny_model, transformers


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }} 7"])
def test_the_example_gives_eagers_tokens(template, tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(96)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    tiny_model("granitemoe", "eager").save_pretrained(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    arguments = ["3 14 15", "--model", str(tmp_path), "--tokens", "6", "--dtype", "float32", "--compare"]
    result = CliRunner().invoke(importlib.import_module("generate").main, arguments)
    assert result.exit_code == 0 and "The same 6 tokens as eager" in result.output, result.output

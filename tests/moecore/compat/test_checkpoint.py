import argparse
import fractions
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from moecore.checkpoint.__main__ import main
from moecore.compat import fastmoe, tutel

RECORDED = sorted((Path(__file__).parent / "recorded").glob("*.pt"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def run(command, status=0):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def model(kind, experts=4):
    if kind in ("per_expert", "fused"):
        layer = fastmoe.FMoETransformerMLP(experts, 7, 12, nn.PReLU(), checkpoint_layout=kind)
    else:
        options = {"type": kind, "count_per_node": experts, "hidden_size_per_expert": 12 if kind == "ffn" else 5}
        layer = tutel.moe_layer({"type": "top", "k": 2}, 7, options)
    return nn.Sequential(nn.Linear(7, 7), layer)


def assert_equal(actual, expected):
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("ffn", 1), ("ffn", 2), ("ffn", 12), ("llama_ffn", 4), ("llama_ffn", 8), ("per_expert", 2), ("fused", 4)],
)
def test_a_split_and_a_merge_give_the_checkpoint_back(kind, ranks):
    state = model(kind).bfloat16().state_dict()
    torch.save(state, "whole.pt")
    run(f"split whole.pt {{run}}/{{rank:02d}}-of-{{size}}.pt --ranks {ranks}")
    part = torch.load(f"{{run}}/00-of-{ranks}.pt")
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in part.values())
    run(f"merge {{run}}/{{rank:02d}}-of-{{size}}.pt again.pt --ranks {ranks}")
    assert_equal(torch.load("again.pt"), state)
    assert torch.load("again.pt")._metadata == state._metadata


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_the_real_libraries_state_dicts(path):
    run(f"split {shutil.copy(path, 'real.pt')} {{rank}}.pt --ranks 2")
    run("merge {rank}.pt again.pt --ranks 2")
    assert_equal(torch.load("again.pt")["state_dict"], torch.load(path)["state_dict"])
    assert Path("0.pt").stat().st_size < path.stat().st_size


def test_fastmoes_experts_are_numbered_from_zero_on_each_rank():
    state = model("per_expert", experts=12).state_dict()
    torch.save(state, "whole.pt")
    run("split whole.pt {rank}.pt --ranks 3")
    assert torch.equal(torch.load("2.pt")["1.experts.3.h4toh.weight"], state["1.experts.11.h4toh.weight"])


def test_what_a_training_loop_saves_beside_the_model():
    net = model("ffn")
    optimizer = torch.optim.AdamW(net.parameters()).state_dict()
    extras = {"step": 7, "args": argparse.Namespace(lr=0.1)}
    torch.save({"net": {"model": net.state_dict()}, "optimizer": optimizer, **extras}, "whole.pt")
    assert "Left out optimizer" in run("split whole.pt {rank}.pt --ranks 2")
    for rank in range(2):
        content = {**torch.load(f"{rank}.pt", weights_only=False), "rng": torch.rand(2)}
        torch.save(content, f"{rank}.pt", _use_new_zipfile_serialization=False)
    merge = "merge {rank}.pt again.pt --ranks 2"
    try:
        output = run(merge)
    except AssertionError as refusal:  # Newer releases of torch have no safe reader for that format.
        assert "the old one can run code. If you trust the file, pass --trust" in str(refusal)
        output = run(merge + " --trust")
    assert "Left out rng, which differs" in output
    again = torch.load("again.pt", weights_only=False)
    assert_equal(again.pop("net")["model"], net.state_dict())
    assert again == extras


def test_older_tutel_files_with_a_master():
    state = {key: value for key, value in model("ffn", experts=2).state_dict().items() if "_num_" not in key}
    older = {key: value.unsqueeze(1) if key.endswith("_bias") else value for key, value in state.items()}
    torch.save({"model": older, "config": fractions.Fraction(1, 3)}, "whole.pt")
    assert "holds a fractions.Fraction" in run("split whole.pt rank{rank} --ranks 4", 1)
    run("split whole.pt rank{rank} --ranks 4 --master master --trust")
    assert all(".experts." in key for key in torch.load("rank3")["model"])
    run("merge rank{rank} again.pt --ranks 4 --master master --trust")
    torch.testing.assert_close(torch.load("again.pt", weights_only=False)["model"], state, rtol=0, atol=0)


def change(path, key, function):
    state = torch.load(path)
    state[key] = function(state.get(key))
    torch.save(state, path)


MERGE = "merge {rank}.pt new.pt --ranks 4"


@pytest.mark.parametrize(
    ("damage", "command", "words"),
    [
        (lambda: Path("2.pt").unlink(), MERGE, "missing: 2.pt"),
        (lambda: Path("1.pt").write_bytes(Path("1.pt").read_bytes()[:900]), MERGE, "1.pt cannot be read"),
        (lambda: Path("1.pt").write_text(""), MERGE, "1.pt cannot be read"),
        (lambda: Path("1.pt").write_text("version https://git-lfs"), MERGE, "1.pt cannot be read"),
        (lambda: torch.save([1], "3.pt"), MERGE, "3.pt holds a list"),
        (lambda: torch.save(nn.Linear(1, 1).state_dict(), "3.pt"), MERGE, "3.pt holds no experts"),
        (lambda: change("0.pt", "0.bias", lambda bias: bias + 1), MERGE, "0.bias in 0.pt differs from 1.pt"),
        (lambda: change("3.pt", "1.experts.batched_fc1_w", torch.Tensor.half), MERGE, "float16 in 3.pt, but"),
        (lambda: change("3.pt", "extra", lambda _: 1), MERGE, "3.pt does not match 0.pt: only one of them has extra"),
        (lambda: shutil.copy("1.pt", "2.pt"), MERGE, "2.pt has the same experts as 1.pt"),
        (None, "merge {rank}.pt new.pt --ranks 2", "2.pt exists too"),
        (None, "merge {rank}.pt new.pt --ranks 2 --allow-mismatch", "4 experts, but each of the 2 files has 1"),
        (None, "merge 0.pt new.pt --ranks 4", "needs {rank}"),
        (None, "merge {rank}.pt ./3.pt --ranks 4", "3.pt is an input"),
        (lambda: Path("link").symlink_to("0.pt"), "merge {rank}.pt link --ranks 4", "link is an input"),
        (None, "merge {rank}.pt whole.pt --ranks 4", "whole.pt exists"),
        (None, "merge {rank}.pt whole.pt/new.pt --ranks 4", "cannot be written"),
        (None, "split 1.pt {rank}.pt --ranks 2", "never overwritten"),
        (None, "split 1.pt new{rank}.pt --ranks 2", "4 experts, but this file has 1"),
        (None, "split whole.pt new{rank}.pt --ranks 3", "cannot divide among 3 ranks"),
        (None, "split whole.pt new{rank}.pt --ranks 20", "5 ranks cannot share"),
    ],
)
def test_a_refusal_names_the_file_and_changes_nothing(damage, command, words):
    torch.save(model("ffn").state_dict(), "whole.pt")
    run("split whole.pt {rank}.pt --ranks 4")
    if damage:
        damage()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert words in run(command, status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_allow_mismatch_takes_the_first_ranks_values():
    state = model("fused").state_dict()
    torch.save(state, "whole.pt")
    run("split whole.pt {rank}.pt --ranks 4")
    change("2.pt", "0.bias", lambda bias: bias + 1)
    assert "Warning: 0.bias in 2.pt" in run(f"{MERGE} --allow-mismatch")
    assert_equal(torch.load("new.pt"), state)


def test_runs_as_a_module():
    command = [sys.executable, "-m", "moecore.checkpoint", "--help"]
    assert "merge" in subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


def test_a_file_whose_checksum_fails_is_refused():
    torch.save(model("ffn").state_dict(), "whole.pt")
    run("split whole.pt {rank}.pt --ranks 2")
    expert = torch.load("1.pt")["1.experts.batched_fc1_w"].numpy().tobytes()
    Path("1.pt").write_bytes(Path("1.pt").read_bytes().replace(expert, bytes(len(expert))))
    for command in "merge {rank}.pt new.pt --ranks 2", "split 1.pt new{rank}.pt --ranks 1":
        assert "1.pt is damaged" in run(command, status=1)
    assert not list(Path().glob("new*"))


def test_no_entry_is_dropped_without_a_word():
    torch.save({"model": model("ffn").state_dict(), "step": 1}, "whole.pt")
    run("split whole.pt {rank}.pt --ranks 2 --master rest.pt")
    torch.save(torch.load("1.pt") | {"sampler": 7, "step": 2}, "1.pt")
    said = run("merge {rank}.pt again.pt --ranks 2 --master rest.pt")
    assert torch.load("again.pt")["sampler"] == 7 and "master file's step" in said and "Left out step" in said

"""The real library, without a GPU."""

import os
import re
import shutil
import subprocess

import pytest
import torch

import moecore
from moecore.backends.cuda import call, library, shapes
from moedoctor import store


def new_call(tokens, top_k, *widths_and_experts, keeps=True, layout=""):
    sizes = shapes.Sizes(tokens, top_k, *widths_and_experts, 0, most_rows=tokens * top_k, rank_in=0, rank_out=0)
    swiglu = shapes.Settings(1, True, False, 1.0, float("inf"), 0.0, False, layout, 1.0, layout, 1.0)
    return call.Call(False, keeps, 0, torch.bfloat16, sizes, swiglu, shapes.RouterSettings())


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.delenv("MOECORE_LIBRARY", raising=False)
    monkeypatch.setattr(library, "_by_device", {})


@pytest.fixture
def loaded(built_store, monkeypatch):
    monkeypatch.setenv("MOECORE_HOME", str(built_store))
    library._by_device[0] = library.Library(None)
    return library._by_device[0]


def test_a_running_process_takes_up_a_new_build(built_store, tmp_path, monkeypatch):
    monkeypatch.setenv("MOECORE_HOME", str(tmp_path / "store"))
    missing = moecore.backend_info()
    assert missing["library"] is None and missing["command"].startswith("moedoctor build")
    shutil.copytree(built_store, tmp_path / "store", symlinks=True)
    found = moecore.backend_info()
    assert found["reason"] is None and found["sha256"] == store.find(None).sha256


def test_a_truncated_library_is_named_and_not_loaded(loaded, tmp_path, monkeypatch):
    (tmp_path / "cut.so").write_bytes(loaded.build.library.read_bytes()[:100_000])
    monkeypatch.setenv("MOECORE_LIBRARY", str(tmp_path / "cut.so"))
    library._by_device.clear()
    assert "truncated" in moecore.backend_info()["reason"]


def test_both_sides_agree_on_the_sizes_past_32_bits(loaded):
    tokens, top_k, hidden, intermediate = 2**20, 8, 4096, 512
    asked = new_call(tokens, top_k, hidden, intermediate, 64).workspace_bytes
    assert 0 < asked - 2 * tokens * top_k * (hidden + intermediate) < 2**20


def test_inference_needs_bounded_memory_for_any_number_of_tokens(loaded):
    assert all(new_call(2**power, 8, 2048, 768, 128, keeps=False).workspace_bytes < 2**30 for power in range(24))


@pytest.mark.parametrize(
    "widths_and_experts", [(2048, 768, 128), (7168, 2048, 256), (4096, 14336, 8), (256, 256, 4096)]
)
def test_decoded_weights_take_at_most_512_mib(loaded, widths_and_experts):
    sizes = 1024 * widths_and_experts[2], 2, *widths_and_experts
    layout = moecore.quantize(torch.ones(1, 64, 64), "nf4").layout
    assert 2**28 < new_call(*sizes, layout=layout).workspace_bytes - new_call(*sizes).workspace_bytes <= 2**29


def test_a_field_that_the_library_lacks_cannot_be_set(loaded):
    with pytest.raises(AttributeError):
        loaded.call_type().first.matrices = 0


def test_too_many_slots_are_refused(loaded):
    with pytest.raises(ValueError, match="T=536870912 and K=4"):
        new_call(2**29, 4, 8, 8, 8)


def test_the_compiler_left_the_tensor_cores_asynchronous(built_store):
    """Where it cannot keep the sums in place, ptxas waits after every product, and only says so."""
    logs = [path.read_text() for path in (built_store / "logs").iterdir()]
    assert logs and not any("Performance Loss" in log for log in logs)


def test_no_copy_is_encoded_as_an_illegal_instruction(loaded):
    """A memory descriptor is a pair of registers, so an odd one faults. ptxas has written such, with no warning."""
    tools = os.pathsep.join(
        (os.path.join(os.environ.get("TEST_TOOLCHAINS", ""), "disassembler/bin"), os.environ["PATH"])
    )
    if not (shutil.which("cuobjdump", path=tools) and shutil.which("nvdisasm", path=tools)):
        pytest.skip("needs cuobjdump and nvdisasm on PATH")
    command = ["cuobjdump", "--dump-sass", "--gpu-architecture=sm_90", loaded.build.library]
    code = subprocess.run(command, env={"PATH": tools}, capture_output=True, text=True, check=True).stdout
    descriptors = {int(register) for register in re.findall(r"LDGSTS.*desc\[UR(\d+)\]", code)}
    if "sm_90" in loaded.build.archs:
        assert descriptors
    assert not any(register % 2 for register in descriptors)

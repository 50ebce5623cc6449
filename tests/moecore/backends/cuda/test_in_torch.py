"""The kernels among torch's strides, streams, graphs, compiler and allocator."""

import ctypes
import math
import threading

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.flop_counter import FlopCounterMode

from moecore.backends.cuda import ops
from moecore.backends.cuda.shapes import RouterSettings, Settings
from tests.moecore.backends.cuda import cases
from tests.moecore.backends.cuda.cases import Case, assert_accurate, assert_same, on_kernels, poisoned, results

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[cases.DECODE, cases.LARGE], ids=["decode", "large"])
def inputs(request):
    return Case(*request.param, biased=True).inputs()


def padded(tensor, before, after):
    return torch.nn.functional.pad(tensor, (before, after))[..., before : before + tensor.shape[-1]]


def test_strided_inputs(inputs):
    expected = results(on_kernels, inputs)
    assert_same(results(on_kernels, {name: padded(value, 8, 16) for name, value in inputs.items()}), expected)
    awkward = {name: padded(value, 1, 2) for name, value in inputs.items()}
    with pytest.warns(RuntimeWarning, match="copies an expert weight"):
        assert_same(results(on_kernels, awkward), expected)
    assert_same(results(on_kernels, {**inputs, "x": inputs["x"].T.contiguous().T}), expected)


@pytest.mark.parametrize("tokens", [1, 3, 500])
@pytest.mark.parametrize("activation", ["relu", torch.sin])
def test_the_matrices_may_start_at_any_expert(tokens, activation):
    inputs = Case(tokens, *cases.LARGE[1:], "relu", routing="holes").inputs()
    later = inputs | {"expert_ids": padded(inputs["expert_ids"] + 5, 8, 3), "weights": padded(inputs["weights"], 4, 1)}
    expected = results(on_kernels, inputs, activation=activation)
    assert_same(results(on_kernels, later, activation=activation, first_expert=5), expected)


def test_chunks_of_a_long_input_follow_strided_ids_and_weights():
    inputs = Case(70001, 2048, 64, 16, 8).inputs()
    with torch.no_grad():
        strided = {name: padded(inputs[name], 8, 16) for name in ("expert_ids", "weights")}
        assert_same(on_kernels(**inputs | strided), on_kernels(**inputs))


def test_narrow_ids_and_weights(inputs):
    inputs.update(expert_ids=inputs["expert_ids"].int(), weights=inputs["weights"].bfloat16())
    found = results(on_kernels, inputs)
    assert found["weights"].dtype == torch.bfloat16
    assert_accurate(found, inputs)


def test_the_gradient_of_a_sum(inputs):
    x = inputs["x"].requires_grad_()
    (broadcast,) = torch.autograd.grad(on_kernels(**inputs).sum(), x)
    assert_same(broadcast, torch.autograd.grad(on_kernels(**inputs), x, torch.ones_like(x))[0])


def test_a_transposed_weight_gets_a_transposed_gradient():
    inputs = Case(*cases.LARGE, transposed=True).inputs()
    found = results(on_kernels, inputs)
    assert [found[name].stride() for name in ("w_in", "w_out")] == [inputs[name].stride() for name in ("w_in", "w_out")]


@pytest.mark.parametrize("frozen", [("w_in", "w_out", "b_in", "b_out"), ("x", "weights"), ("x", "w_in", "b_out")])
def test_frozen_inputs_change_no_other_gradient(inputs, frozen):
    expected = {name: value for name, value in results(on_kernels, inputs).items() if name not in frozen}
    assert_same(poisoned(results, on_kernels, inputs, frozen), expected)


def test_frozen_experts_get_no_gradient_buffers():
    inputs = Case(64, 1024, 1024, 32, 2).inputs()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results(on_kernels, inputs, frozen=("w_in", "w_out"))
    assert torch.cuda.max_memory_allocated() - before < inputs["w_out"].nbytes / 4


def test_keeps_only_z_for_backward_and_nothing_without_it():
    inputs = Case(4096, 512, 256, 8, 4).inputs()
    inputs["x"].requires_grad_()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with torch.no_grad():
        y = on_kernels(**inputs)
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] - before == y.nbytes
    y = on_kernels(**inputs)
    z_bytes = 4096 * 4 * 512 * 2
    assert z_bytes <= torch.cuda.memory_stats()["requested_bytes.all.current"] - before - y.nbytes <= 1.02 * z_bytes


def test_autocast(inputs):
    with torch.autocast("cuda", torch.bfloat16):
        found = results(on_kernels, cases.in_float32(inputs))
    assert found["w_in"].dtype == torch.float32 and not torch.equal(found["w_in"], found["w_in"].bfloat16().float())
    expected = results(on_kernels, inputs)
    assert_same({name: value.to(expected[name].dtype) for name, value in found.items()}, expected)


def test_any_argument_may_be_a_subclass_with_no_memory_of_its_own(inputs):
    for name, value in inputs.items():
        assert_same(on_kernels(**{**inputs, name: AsyncCollectiveTensor(value)}), on_kernels(**inputs))


@pytest.mark.parametrize("trains", [False, True])
def test_a_call_that_ran_before_does_not_excuse_a_wrong_one(inputs, trains):
    inputs["x"].requires_grad_(trains)
    with torch.autocast("cuda", torch.bfloat16):
        on_kernels(**inputs | {"w_in": inputs["w_in"].float()})
    assert_same(on_kernels(**inputs), on_kernels(**inputs))
    for wrong in inputs["w_in"].float(), inputs["w_in"].cpu(), inputs["w_in"][1:], None:
        with pytest.raises((TypeError, ValueError), match="w_in"):
            on_kernels(**inputs | {"w_in": wrong})


def test_the_flop_counter_sees_the_experts(inputs):
    with FlopCounterMode(display=False) as counter:
        results(on_kernels, inputs)
    assert counter.get_total_flops() == 3 * 2 * inputs["expert_ids"].numel() * 3 * inputs["w_out"][0].numel()


def test_leaves_the_current_context_as_it_found_it(inputs):
    driver, original, other, after = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_void_p() for _ in range(3))
    expected = on_kernels(**inputs)
    driver.cuCtxGetCurrent(ctypes.byref(original))
    assert driver.cuCtxCreate_v2(ctypes.byref(other), 0, torch.cuda.current_device()) == 0
    try:
        found = on_kernels(**inputs)
        driver.cuCtxGetCurrent(ctypes.byref(after))
    finally:
        driver.cuCtxDestroy_v2(other)
        driver.cuCtxSetCurrent(original)
    assert after.value == other.value
    assert_same(found, expected)


def test_a_side_stream(inputs):
    expected = results(on_kernels, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(inputs["x"])
        torch.cuda._sleep(20_000_000)
        found = results(on_kernels, {**inputs, "x": late.copy_(inputs["x"])})
    torch.cuda.synchronize()
    assert_same(found, expected)


def test_a_new_thread(inputs):
    found = []
    thread = threading.Thread(target=lambda: found.append(on_kernels(**inputs)))
    thread.start()
    thread.join()
    assert_same(found, [on_kernels(**inputs)])


def test_a_cuda_graph_follows_new_routing(inputs):
    def step():
        leaves = {name: inputs[name].detach().requires_grad_() for name in ("x", "weights", "w_in", "w_out")}
        y = on_kernels(**{**inputs, **leaves})
        return y.detach(), *torch.autograd.grad(y, list(leaves.values()), inputs["x"])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        inputs["expert_ids"].random_(0, len(inputs["w_in"]))
        graph.replay()
        assert_same(captured, step())


def test_compiles_once_for_any_token_count():
    compiled = torch.compile(lambda **inputs: on_kernels(**inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for place, tokens in enumerate((37, 701, 2000)):
        inputs = Case(tokens, *cases.LARGE[1:], transposed=True).inputs()
        with torch._dynamo.config.patch(error_on_recompile=place > 0):
            assert_same(results(compiled, inputs), results(on_kernels, inputs))


def check_operator(operands, gated, router=RouterSettings()):  # noqa: B008
    tensors = [value.detach().requires_grad_(value.is_floating_point()) for value in operands.values()]
    settings = Settings(int(gated), gated, False, 1.0, math.inf, 0.0, False, "", 1.0, "", 1.0)
    arguments = tensors, " ".join(operands), True, *settings, *router
    # Poisoned, the unused parts of what is kept are the same in every run. Those parts have no gradient to check.
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    poisoned(torch.library.opcheck, ops.experts, arguments, test_utils=checks)
    return ops.experts(*arguments)


def test_opcheck(inputs):
    check_operator(inputs, gated=True)
    del inputs["expert_ids"], inputs["weights"]
    router = RouterSettings(top_k=2, counts=True, balance_loss=0.01)
    check_operator({**inputs, "router_weight": inputs["w_in"][:, 0].contiguous()}, True, router)


def test_opcheck_of_the_two_halves():
    inputs = Case(*cases.LARGE, "relu", biased=True).inputs()
    second = {name: inputs.pop(name) for name in ("w_out", "b_out")}
    z, plan = check_operator(inputs, gated=False)
    check_operator({"z": z, "plan": plan, "weights": inputs["weights"], **second}, gated=False)


def test_a_second_derivative_is_refused(inputs):
    x = inputs["x"].requires_grad_()
    (dx,) = torch.autograd.grad(on_kernels(**inputs).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dx.sum().backward()

"""Gradients that the kernels add in place must be those that autograd would have made, to whoever looks."""

import pytest
import torch

import moecore
from moecore import reference
from tests.moecore.backends.cuda import cases
from tests.moecore.backends.cuda.cases import Case, on_kernels

pytestmark = pytest.mark.gpu
MATRICES = ("w_in", "w_out")


def trainable(case, dtype=None):
    inputs = case.inputs()
    return inputs | {name: inputs[name].to(dtype).requires_grad_() for name in MATRICES}


def backward(inputs, /, **options):
    with torch.autocast("cuda", inputs["x"].dtype):
        y = on_kernels(**inputs)
    torch.autograd.backward(y, inputs["x"], **options)


def assert_twice(total, once):
    assert reference.relative_errors(total, 2 * once.float())[0] < (1e-6 if total.dtype == torch.float32 else 0.003)


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("sizes", [cases.DECODE, cases.LARGE, (2300, 136, 264, 2, 1)], ids=str)
def test_adds_into_an_existing_gradient(sizes, dtype):
    inputs = trainable(Case(*sizes), dtype)
    backward(inputs)
    first = {name: inputs[name].grad.clone() for name in MATRICES}
    backward(inputs)
    for name in MATRICES:
        assert_twice(inputs[name].grad, first[name])


def test_allocates_no_second_gradient():
    inputs = trainable(Case(64, 1024, 1024, 32, 2))
    backward(inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    backward(inputs)
    assert torch.cuda.max_memory_allocated() - before < inputs["w_out"].nbytes / 4


@pytest.mark.parametrize("megatron", [False, True])
def test_adds_into_a_float32_main_grad(megatron):
    inputs, wide = trainable(Case(*cases.LARGE)), trainable(Case(*cases.LARGE), torch.float32)
    backward(wide)
    for name in MATRICES:
        inputs[name].main_grad = wide[name].grad.clone()
        if megatron:
            inputs[name].grad_added_to_main_grad = False
    backward(inputs)
    for name in MATRICES:
        assert_twice(inputs[name].main_grad, wide[name].grad)
        assert inputs[name].grad_added_to_main_grad if megatron else inputs[name].grad is None


@pytest.mark.parametrize("hook", ["tensor", "accumulated", "before_node", "after_node"])
def test_a_hook_sees_its_gradient(hook):
    inputs, seen = trainable(Case(*cases.LARGE)), []
    weight = inputs["w_in"]
    backward(inputs)
    once, node = weight.grad.clone(), torch.autograd.graph.get_gradient_edge(weight).node
    {
        "tensor": lambda: weight.register_hook(lambda gradient: seen.append(2 * gradient)),
        "accumulated": lambda: weight.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone())),
        "before_node": lambda: node.register_prehook(lambda gradients: seen.append(2 * gradients[0])),
        "after_node": lambda: node.register_hook(lambda _, gradients: seen.append(2 * gradients[0])),
    }[hook]()
    backward(inputs)
    assert len(seen) == 1
    assert_twice(seen[0], once)
    assert_twice(weight.grad, once)


def test_a_pass_that_is_not_meant_to_accumulate_does_not():
    inputs = trainable(Case(*cases.LARGE))
    backward(inputs)
    once = {name: inputs[name].grad.clone() for name in MATRICES}
    (found,) = torch.autograd.grad(on_kernels(**inputs), inputs["w_in"], inputs["x"])
    backward(inputs, inputs=[inputs["w_out"]])
    assert torch.equal(found, once["w_in"]) and torch.equal(inputs["w_in"].grad, once["w_in"])
    assert_twice(inputs["w_out"].grad, once["w_out"])


@pytest.mark.parametrize("wrapper", [None, "ddp", "ddp-views", "fsdp"])
@pytest.mark.parametrize("shared", [1, 2])
def test_a_layer_accumulates_under_data_parallelism(wrapper, shared, request):
    layer = moecore.MoE(136, 72, 6, 2, shared_experts=shared, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(900, 136, device="cuda", dtype=torch.bfloat16)
    once = torch.autograd.grad(layer(x), list(layer.parameters()), x)
    model = layer
    if wrapper:
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(layer).set_requires_gradient_sync(False)
    elif wrapper:
        model = torch.nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=wrapper == "ddp-views")
    model(x).backward(x)
    if wrapper == "fsdp":
        layer.set_requires_gradient_sync(True)
    model(x).backward(x)
    for parameter, gradient in zip(layer.parameters(), once, strict=True):
        assert_twice(parameter.grad.to_local() if wrapper == "fsdp" else parameter.grad, gradient)

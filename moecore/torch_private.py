"""The private names of torch that moecore uses. When a new torch breaks moecore, look here first.

No other file may name one, except for what every subclass of ``nn.Module`` builds on: the tables ``_parameters``,
``_buffers`` and ``_modules``, and the methods ``_apply`` and ``_load_from_state_dict``. Functions are bound here once,
so a call costs no more than it would through torch's name.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection
from datetime import timedelta
from types import FrameType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _all_modules
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Autograd

backward_pass_id = torch._C._current_graph_task_id  # -1 outside a backward pass.
running_node = torch._C._current_autograd_node
will_execute_node = torch._C._will_engine_execute_node
pass_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
pass_wants_all_gradients = torch.autograd._is_checkpoint_valid  # False under autograd.grad, and with ``inputs``.
next_node_number = torch._C._autograd._get_sequence_nr
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled


def node_number(node: Any) -> int:
    """Autograd numbers a thread's nodes in the order in which they are made."""
    return node._sequence_nr()


def enclosing_node() -> Any:
    """The node of the autograd function whose ``forward`` is running, as in a reentrant checkpoint or compiled code.

    None if no such function is a part of a graph. torch hands the node to that ``forward`` alone, as ``ctx``.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            ctx = frame.f_locals.get("ctx")
            if isinstance(ctx, torch.autograd.function.BackwardCFunction) and ctx.next_functions:
                return ctx
        frame = frame.f_back
    return None


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


# Tensors and dispatch

count_dispatch_modes = torch._C._len_torch_dispatch_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
jit_tracing_state = torch._C._get_tracing_state
in_functorch_transform = torch._C._are_functorch_transforms_active
no_torch_function = torch._C._disabled_torch_function_impl
assert_on_device = torch._assert_async
multiply_each = torch._foreach_mul_
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # A torch without CUDA has none.


class CountsAsParameter:
    """A subclass of ``Tensor`` with this base passes ``isinstance(tensor, nn.Parameter)``."""

    _is_param = True


# Modules


def parameter(module: nn.Module, name: str) -> Any:
    """``getattr``, which on a module takes a microsecond."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def trained_parameters(module: nn.Module) -> list[nn.Parameter]:
    """``parameters()`` takes ten microseconds, so a module with no children is read directly."""
    held = module.parameters() if module._modules else module._parameters.values()
    return [each for each in held if each is not None and each.requires_grad]


def runs_only_its_class(module: nn.Module) -> bool:
    """Whether a call would run the class's ``forward`` and nothing else. A hook expects its call too."""
    return "forward" not in module.__dict__ and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _all_modules._global_forward_hooks
        or _all_modules._global_forward_pre_hooks
        or _all_modules._global_backward_hooks
        or _all_modules._global_backward_pre_hooks
    )


def is_unaltered(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether this is exactly a ``kind``, on which no subclass, wrapper or hook has a say."""
    return type(module) is kind and runs_only_its_class(module)


def forward_hooks(module: nn.Module) -> Collection[Callable[..., Any]]:
    return module._forward_hooks.values()


def forward_pre_hooks(module: nn.Module) -> Collection[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def has_other_than_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


COMPILED_CALL = "_compiled_call_impl"  # The attribute that ``Module.compile`` sets, which cannot be pickled.

# The compiler, which takes seconds to import


def constant_when_compiled(function: _Function) -> _Function:
    """Makes torch.compile call it while tracing, and keep the result.

    ``torch.compiler.assume_constant_result`` sets the same mark, but imports the whole compiler to do so.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def with_own_gradient(output: Tensor) -> Tensor:
    """For what an autograd function returns. Compiled by torch 2.11, it would get a gradient of zero if its last step
    had returned its own input, as ``to``, ``contiguous`` and all that works in place can."""
    return output.detach() if torch.compiler.is_compiling() else output


def is_exporting() -> bool:
    """Under torch.compile, some releases' own ``is_exporting`` is always true, and torch 2.6 has no flag."""
    if not torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_compiling()
    return getattr(torch.compiler, "_is_exporting_flag", False) or _dynamo_is_exporting()


@constant_when_compiled
def _dynamo_is_exporting() -> bool:
    return _graph_being_traced().export


@constant_when_compiled
def is_tracing_a_checkpoint() -> bool:
    """Whether Dynamo is tracing a checkpoint or a like region, in which it allows no assignment."""
    return _graph_being_traced().current_tracer.parent is not None


def _graph_being_traced() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


# Distributed training


def symmetric_memory() -> ModuleType:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory


def group_of_whole_mesh(mesh: Any) -> Any:
    return mesh._flatten().get_group()


def timeout_of(group: Any, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout


def also_ignore_in_ddp(model: nn.Module, names: set[str]) -> set[str]:
    """Add to the names that a later DistributedDataParallel of ``model`` leaves alone, and return them all."""
    names = names | set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(names))
    return names


def set_ddp_parameters(ddp: Any, parameters: list[nn.Parameter]) -> None:
    """Replace the list that a DistributedDataParallel has made, while its constructor runs."""
    ddp._module_parameters = parameters


class GradScalerWithUnscaleStep(torch.amp.GradScaler):
    """A subclass's ``unscale_with`` stands in for the step that unscales gradients and looks for infinities."""

    def unscale_with(self, original: Callable[..., Any], optimizer: Any, *arguments: Any) -> Any:
        raise NotImplementedError

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        return self.unscale_with(super()._unscale_grads_, optimizer, inv_scale, found_inf, allow_fp16)


def wrap_training_steps(
    *,
    group_tensors: Callable[..., Any],
    total_norm: Callable[..., Any],
    unscale: Callable[..., Any],
    take_fsdp_parameter: Callable[..., Any],
) -> None:
    """Wrap four steps of torch's training tools that have no hook."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    wrap(torch._C, "_group_tensors_by_device_and_dtype", group_tensors)
    wrap(nn.utils.clip_grad, "_get_total_norm", total_norm)
    wrap(nn.utils, "get_total_norm", total_norm)
    wrap(torch.amp.GradScaler, "_unscale_grads_", unscale)
    wrap(FSDPParam, "__init__", take_fsdp_parameter)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of ``owner.name`` to ``wrapper``, with the original function as one more argument in front."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

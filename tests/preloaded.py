"""What the fork server of ranks.py imports once, since each rank would take seconds to."""

import contextlib
import gc
import importlib

for name in (
    "pytest",
    "moecore.compat",
    "moecore.parallel",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "peft",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
gc.freeze()

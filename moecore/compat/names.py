"""Makes ``import tutel`` and ``import fmoe`` give moecore's, under those libraries' own module paths."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

IMPORTABLE = str(Path(__file__).with_name("importable"))

_GATES = ("base", "naive", "noisy", "gshard", "switch", "dc", "swipe", "faster", "zero")
# Each module of those libraries, and the module in moecore.compat whose names it has, if it has any.
_MODULES = {
    **dict.fromkeys(("tutel", "tutel.impls", "tutel.gates", "tutel.experts", "tutel.jit_kernels", "fmoe.megatron")),
    "tutel.moe": "tutel",
    "tutel.system": "tutel.system",
    "tutel.system_init": "tutel.system",
    "tutel.net": "tutel.net",
    "tutel.impls.communicate": "tutel.net",
    "tutel.impls.moe_layer": "tutel.layer",
    "tutel.impls.fast_dispatch": "tutel.routing",
    "tutel.impls.losses": "tutel.routing",
    "tutel.jit_kernels.gating": "tutel.routing",
    "tutel.gates.top": "tutel.gates",
    "tutel.gates.cosine_top": "tutel.gates",
    "tutel.experts.ffn": "tutel.experts",
    "tutel.experts.llama_ffn": "tutel.experts",
    "fmoe": "fastmoe",
    "fmoe.layers": "fastmoe.layers",
    "fmoe.linear": "fastmoe.linear",
    "fmoe.transformer": "fastmoe.transformer",
    "fmoe.functions": "fastmoe.functions",
    "fmoe.distributed": "fastmoe.distributed",
    "fmoe.utils": "fastmoe.distributed",
    "fmoe.gates": "fastmoe.gates",
    "fmoe.gates.utils": "fastmoe.gates",
    **{f"fmoe.gates.{kind}_gate": "fastmoe.gates" for kind in _GATES},
    **dict.fromkeys(("fmoe.megatron.layers", "fmoe.fastermoe", "fmoe.fastermoe.config")),
}
# A name that a module has under another name, or from elsewhere.
_SYNONYMS = {
    "tutel.gates.top.Gate": "tutel.gates.LinearTopKGate",
    "tutel.gates.cosine_top.Gate": "tutel.gates.CosineTopKGate",
    "tutel.experts.ffn.ExpertModule": "tutel.experts.FusedExpertsNetwork",
    "tutel.experts.llama_ffn.ExpertModule": "tutel.experts.LlamaFFNNetwork",
    "fmoe.fastermoe.config.switch_from_env": "fastmoe.layers.switch_from_env",
    "fmoe.megatron.layers._megatron_init_method": "fastmoe.linear.normal_from_numpy_",
}
# What to use for each name that is left out. The longest match counts.
_ALTERNATIVES = {
    "tutel": "moecore.MoE or moecore.experts",
    "tutel.jit": "Triton or torch.utils.cpp_extension for your own kernels",
    "tutel.jit_kernels": "fast_encode and fast_decode, from tutel.moe",
    "tutel.impls.jit_compiler": "Triton or torch.utils.cpp_extension for your own kernels",
    "tutel.impls.overlap": "moe_layer(..., a2a_ffn_overlap_degree=...)",
    "tutel.impls.fast_dispatch": "fast_encode and fast_decode",
    "tutel.impls.communicate": "the functions of tutel.net, or torch.distributed",
    "tutel.net": "torch.distributed",
    "tutel.system": "torch and the standard library",
    "tutel.checkpoint": "python -m moecore.checkpoint",
    "tutel.launcher": "torchrun -m moecore.compat SCRIPT",
    "tutel.parted": "torch.distributed.tensor",
    "tutel.ops": "moecore.experts, with moecore.quantize for low precision",
    "tutel_custom_kernel": "the functions of tutel.moe and tutel.net",
    "fmoe": "moecore.MoE or moecore.experts",
    "fmoe.balance": "moecore.expert_load",
    "fmoe.megatron": "Megatron-Core with moecore.integrations.megatron",
    "fmoe.fastermoe": "moecore.parallel.shard_experts, which overlaps the exchange with the computation",
    "fmoe_cuda": "fmoe.functions, fmoe.gates.utils and fmoe.linear, which need no extension",
}


def install() -> None:
    """From now on ``import tutel`` and ``import fmoe`` give moecore's, even where those libraries are installed."""
    if _Importer not in sys.meta_path:
        for name in [name for name in sys.modules if _is_ours(name)]:
            del sys.modules[name]
        sys.meta_path.insert(0, _Importer)  # type: ignore[arg-type]
        sys.path.insert(0, IMPORTABLE)  # For the processes that multiprocessing spawns.


def replace_module(name: str) -> None:
    """Put moecore's module in the place of the one that is being imported."""
    install()
    sys.modules.pop(name, None)
    importlib.import_module(name)


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in _ALTERNATIVES


class _Importer:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == "tutel.examples":  # They are only programs, so an installed copy's will do.
            installed = PathFinder.find_spec("tutel", [entry for entry in sys.path if entry != IMPORTABLE])
            return PathFinder.find_spec(name, list((installed and installed.submodule_search_locations) or ()))
        if not _is_ours(name) or name.startswith("tutel.examples."):
            return None
        return ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType:
        if spec.name not in _MODULES:
            raise _left_out(spec.name)
        return _Alias(spec.name)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if (source := _MODULES[module.__name__]) is not None:
            names = vars(importlib.import_module(f"moecore.compat.{source}"))
            for name, value in names.items():
                if not name.startswith("__") and f"{module.__name__}.{name}" not in _MODULES:
                    setattr(module, name, value)


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if path in _MODULES:
            return importlib.import_module(path)
        if path in _SYNONYMS:
            module, _, attribute = _SYNONYMS[path].rpartition(".")
            return getattr(importlib.import_module(f"moecore.compat.{module}"), attribute)
        # `from module import name` drops this message, but then tries `import module.name`, which repeats it.
        raise AttributeError(str(_left_out(path)))


def _left_out(name: str) -> ImportError:
    known = max((each for each in _ALTERNATIVES if f"{name}.".startswith(f"{each}.")), key=len)
    return ImportError(f"moecore.compat has no {name}; use {_ALTERNATIVES[known]}", name=name)

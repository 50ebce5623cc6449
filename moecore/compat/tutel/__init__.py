"""In place of ``tutel.moe``, with ``tutel.net`` and ``tutel.system`` beside it."""

from moecore.compat.tutel import net, system
from moecore.compat.tutel.layer import MOELayer, moe_layer
from moecore.compat.tutel.routing import (
    extract_critical,
    fast_cumsum_sub_one,
    fast_decode,
    fast_dispatcher,
    fast_encode,
    get_reversed_sample_ids,
    get_topk_selection,
)

top_k_routing = extract_critical

__all__ = [
    "MOELayer",
    "extract_critical",
    "fast_cumsum_sub_one",
    "fast_decode",
    "fast_dispatcher",
    "fast_encode",
    "get_reversed_sample_ids",
    "get_topk_selection",
    "moe_layer",
    "net",
    "system",
    "top_k_routing",
]

"""A key-value cache that one way through attention has filled, and the other reads.

The sharded way stores this rank's heads, and the gathered way all of them. This uses `layers` of transformers' caches,
and each layer's `keys`, `values` and `num_heads`.
"""

from typing import Any

import torch
import torch.nn.functional as F

from tpembed.distributed._collectives import ReduceFromShards
from tpembed.distributed._layout import Layout
from tpembed.ops.attention._heads import Heads


def filled_layer(cache: Any, index: int | None) -> Any:
    """The cache's layer with this index, if it has keys."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    if index is None or index >= len(layers):
        return None
    keys = getattr(layers[index], "keys", None)
    return layers[index] if isinstance(keys, torch.Tensor) and keys.ndim == 4 else None


def needs_all_heads(layer: Any, key_value_heads: int) -> bool:
    if key_value_heads > 1:
        return layer.keys.shape[1] == key_value_heads
    # Every rank has the only head, but the sharded way would give it only a part of its gradient.
    return gets_gradient(layer)


def gets_gradient(layer: Any) -> bool:
    return torch.is_grad_enabled() and (layer.keys.requires_grad or layer.values.requires_grad)


def gather_heads(cache: Any, index: int | None, own: Heads, key_value_heads: int, layout: Layout) -> None:
    """Give a layer that holds this rank's heads all of them, in place."""
    layer = filled_layer(cache, index)
    is_partial = layer is not None and layer.keys.shape[1] != key_value_heads
    if type(cache).__name__ == "PagedAttentionCache" or (is_partial and getattr(cache, "offloading", False)):
        raise NotImplementedError(
            "this cache holds only this rank's heads, but attention that is hooked or changed needs all of them; use "
            "a dynamic or static cache, or parallelize with attention=False"
        )
    if not is_partial:
        return
    padding = (0, 0, 0, 0, own.key_values.start, key_value_heads - own.key_values.stop)
    layer.keys, layer.values = (
        ReduceFromShards.apply(F.pad(each * int(own.first_sharer), padding), layout)
        for each in (layer.keys, layer.values)
    )
    if hasattr(layer, "num_heads"):
        layer.num_heads = key_value_heads


def share_gradient(layer: Any, layout: Layout) -> None:
    """For a sole head from the sharded way. A later call gives each rank its whole gradient, and the ranks sum that."""
    layer.keys, layer.values = (
        torch.lerp(each.detach(), each, 1 / layout.size) if each.requires_grad else each
        for each in (layer.keys, layer.values)
    )

"""A key-value cache that one way through attention has filled, and the other reads.

The sharded way stores this rank's heads, and the gathered way all of them. This uses `layers` of transformers' caches,
and each layer's `keys`, `values` and `num_heads`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tpembed.distributed._collectives import ReduceFromShards
from tpembed.distributed._layout import Layout
from tpembed.ops.attention._heads import Heads

ONLY_OWN_HEADS = (
    "this cache holds only this rank's heads, but hooked or changed attention, and code that reads the cache, need all "
    "of them; use a dynamic or static cache, or parallelize with attention=False"
)


class Share(NamedTuple):
    """Which of the `total` key-value heads this rank's layer of a cache holds."""

    heads: Heads
    total: int
    layout: Layout
    is_offloaded: bool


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


def gather_heads(own: torch.Tensor, share: Share) -> torch.Tensor:
    """All the heads, from each rank's keys or values."""
    heads = share.heads.key_values
    padded = F.pad(own * int(share.heads.first_sharer), (0, 0, 0, 0, heads.start, share.total - heads.stop))
    return ReduceFromShards.apply(padded, share.layout)


def share_gradient(layer: Any, layout: Layout) -> None:
    """For a sole head from the sharded way. A later call gives each rank its whole gradient, and the ranks sum that."""
    layer.keys, layer.values = (
        torch.lerp(each.detach(), each, 1 / layout.size) if each.requires_grad else each
        for each in (layer.keys, layer.values)
    )

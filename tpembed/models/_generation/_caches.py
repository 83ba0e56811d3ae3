"""Sizing caches that hold only this rank's heads. This uses transformers' private `_get_static_cache_init_shape`."""

from typing import Any

from torch import nn

from tpembed.models._attention import ShardedAttention


def own_key_value_heads(model: nn.Module) -> set[int]:
    """This rank's counts over the layers, which is nothing if attention is replicated."""
    return {len(each._heads.key_values) for each in model.modules() if isinstance(each, ShardedAttention)}


def own_cache_shape(model: Any) -> Any:
    """The heads and their width for a static cache. With `None`, the cache takes its shape from the first keys."""
    shape, counts = type(model)._get_static_cache_init_shape(model), own_key_value_heads(model)
    if shape is None or not counts:
        return shape
    return (*counts, shape[1]) if len(counts) == 1 else None

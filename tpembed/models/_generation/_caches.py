"""Sizing caches that hold only this rank's heads. This uses transformers' private `_get_static_cache_init_shape`."""

from typing import Any

from torch import nn

from tpembed.models._attention import ShardedAttention


def own_key_value_heads(model: nn.Module) -> set[int]:
    """This rank's counts over the layers, which is nothing if attention is replicated."""
    sharded = [each for each in model.modules() if isinstance(each, ShardedAttention)]
    return {len(each._heads.key_values) for each in sharded if each._plan.caches_heads}


def own_cache_shape(model: Any) -> Any:
    """The heads and their width for a static cache. With `None`, the cache takes its shape from the first keys."""
    shape, counts = type(model)._get_static_cache_init_shape(model), own_key_value_heads(model)
    if shape is None or not counts:
        return shape
    # Outside the families, some layers' attention may be replicated.
    is_uniform = len(counts) == 1 and all(
        each._code is None for each in model.modules() if isinstance(each, ShardedAttention)
    )
    return (*counts, shape[1]) if is_uniform else None

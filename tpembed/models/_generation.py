"""Keeping TP peers together in `generate`, with caches that hold only this rank's heads.

This uses transformers' private `_get_static_cache_init_shape`, `_device_mesh`, `_tp_plan` and
`_create_batch_processor`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._random import share_random_state
from tpembed.models._attention import ShardedAttention
from tpembed.models._patches import surround


def adapt(model: nn.Module, layout: Layout) -> None:
    """Changes only the methods that the model has."""
    surround(model, "generate", partial(_with_shared_random_state, layout))
    surround(model, "_get_static_cache_init_shape", _own_cache_shape)
    surround(model, "init_continuous_batching", partial(_batching_with_peers, layout))


def _with_shared_random_state(
    layout: Layout, model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Ranks that drew different tokens would add up parts of different sequences."""
    share_random_state(layout)
    return generate(*args, **kwargs)


def _own_key_value_heads(model: nn.Module) -> set[int]:
    """This rank's counts over the layers, which is nothing if attention is replicated."""
    return {len(each._heads.key_values) for each in model.modules() if isinstance(each, ShardedAttention)}


def _own_cache_shape(model: nn.Module, whole_shape: Callable[[], Any]) -> Any:
    """The heads and their width for a static cache. With `None`, the cache takes its shape from the first keys."""
    shape, counts = whole_shape(), _own_key_value_heads(model)
    if shape is None or not counts:
        return shape
    return (*counts, shape[1]) if len(counts) == 1 else None


def _batching_with_peers(layout: Layout, model: Any, start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For the paged cache. Given the mesh, transformers schedules the same batches on all TP ranks."""
    with _attributes(model, _device_mesh=layout.mesh):
        manager = start(*args, **kwargs)
    vars(manager)["_create_batch_processor"] = partial(_create_with_own_heads, manager)
    return manager


def _create_with_own_heads(manager: Any) -> Any:
    """transformers 5.17 sizes the paged cache from the config, and divides the heads if its own TP plan says so."""
    model = manager.model
    counts = _own_key_value_heads(model)
    heads = {"num_key_value_heads": max(counts)} if counts else {}
    with _attributes(model, _tp_plan={}), _attributes(model.config, **heads):
        return type(manager)._create_batch_processor(manager)


@contextmanager
def _attributes(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)

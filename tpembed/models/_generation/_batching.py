"""Continuous batching on TP peers, with a paged cache that holds only this rank's heads.

This uses transformers' private `_device_mesh`, `_tp_plan`, the model runner's `_sample`, and the manager's
`_get_batch_processor`, which in 5.17 is `_create_batch_processor`.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from tpembed.distributed._collectives import broadcast
from tpembed.distributed._layout import Layout
from tpembed.models._generation._caches import own_key_value_heads
from tpembed.models._generation._replicas import fsdp_group
from tpembed.models._generation._settings import check_same, options_of
from tpembed.models._scope import attributes


def generate_batch(
    layout: Layout, model: Any, stock: Callable[..., Any], /, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers would give every peer the answers to the first one's prompts."""
    prompts = [np.array([len(ids), *map(int, ids)], dtype=np.int64).tobytes() for ids in inputs or ()]
    summary = f"{len(prompts)} with checksum {zlib.crc32(b''.join(prompts)):x}"
    check_same(
        "generate_batch", {"the list of prompts": summary, "max_new_tokens": kwargs.get("max_new_tokens")}, layout
    )
    return stock(inputs, *args, **kwargs)


def start(
    layout: Layout, model: Any, stock: Callable[..., Any], /, generation_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Given the mesh, transformers schedules the same batches on all TP peers."""
    if fsdp_group(model, layout) is not None:
        raise NotImplementedError(
            "continuous batching cannot keep replicas in step, as weights that dp_shard has split need; "
            "use generate with another cache, or a mesh with dp_shard=1"
        )
    check_same("continuous batching", options_of(generation_config or model.generation_config), layout)
    with attributes(model, _device_mesh=layout.mesh):
        manager = stock(generation_config, *args, **kwargs)
    vars(manager).update(
        _create_batch_processor=partial(_create_with_own_heads, manager, layout),
        _get_batch_processor=partial(_get_processor, manager, layout),
    )
    return manager


def _get_processor(manager: Any, layout: Layout) -> Any:
    return _sharing_tokens(type(manager)._get_batch_processor(manager), layout)


def _create_with_own_heads(manager: Any, layout: Layout) -> Any:
    """transformers 5.17 sizes the paged cache from the config, and divides the heads if its own TP plan says so."""
    model = manager.model
    counts = own_key_value_heads(model)
    heads = {"num_key_value_heads": max(counts)} if counts else {}
    with attributes(model, _tp_plan={}), attributes(model.config, **heads):
        return _sharing_tokens(type(manager)._create_batch_processor(manager), layout)


def _sharing_tokens(processor: Any, layout: Layout) -> Any:
    """transformers seeds the peers alike, but samples in a thread, while the program may draw on one of them."""
    if (runner := processor.model_runner).do_sample:
        runner._sample = partial(_sample_as_first_peer, runner, layout)
    return processor


def _sample_as_first_peer(runner: Any, layout: Layout, scores: torch.Tensor, output_ids: torch.Tensor) -> None:
    type(runner)._sample(runner, scores, output_ids)
    output_ids.copy_(broadcast(output_ids, layout))

"""Frozen weights that a checkpoint leaves out, and the checksums by which `load` knows that a model has the same.

A tensor's checksum is the sum of its elements' bits, each times a number for its position, modulo 2^64. So the
checksums of its shards add up to it, however it is sharded.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tpembed.checkpoint._model import is_transformers_model, plain_key
from tpembed.checkpoint._source import source_of, vocab_size
from tpembed.checkpoint._storage._files import Progress, row_blocks
from tpembed.distributed._layout import local
from tpembed.distributed._parameters import shard_offsets

# Each finds parameters that loading the base model would not bring back, such as those of a frozen adapter.
FINDERS_OF_OWN: list[Callable[[nn.Module], Iterable[nn.Parameter]]] = []


def keys_to_leave_out(model: nn.Module, optimizers: Sequence[Optimizer]) -> set[str]:
    own = {id(each) for find in (_resized_vocabulary, *FINDERS_OF_OWN) for each in find(model)}
    # One with state has been trained, and was frozen later.
    own.update(id(each) for optimizer in optimizers for each, state in getattr(optimizer, "state", {}).items() if state)
    return {
        plain_key(key)
        for key, each in model.named_parameters(remove_duplicate=False)
        if not (each.requires_grad or id(each) in own or each.is_complex())
        and (type(each) is nn.Parameter or isinstance(each, DTensor))
    }


def _resized_vocabulary(model: nn.Module) -> list[nn.Parameter]:
    """New rows are random."""
    base: Any = next(filter(is_transformers_model, model.modules()), None)
    if base is None or (source := source_of(base)) is None:
        return []
    if (size := source["vocab_size"]) is None:
        with suppress(OSError, ValueError):
            size = vocab_size(type(base.config).get_config_dict(source["name"], local_files_only=True)[0])
    if size in (None, vocab_size(base.config)):
        return []
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    return [each for layer in layers if layer is not None for each in layer.parameters()]


def own_share(tensor: torch.Tensor, progress: Progress) -> list[Any]:
    """Where this rank's part of the tensor lies, and its checksum."""
    shard, offsets = torch.atleast_1d(local(tensor.detach())), shard_offsets(tensor) or [0]
    total = torch.zeros((), dtype=torch.int64, device=shard.device)
    if shard.numel():
        rows, *others = (_multipliers(dim, offsets[dim], size).to(shard.device) for dim, size in enumerate(shard.shape))
        within_row = functools.reduce(lambda a, b: torch.outer(a, b).flatten(), others, rows.new_ones(1))
        for first, count in row_blocks(shard.shape, torch.int64):
            sums = (_bits(shard[first : first + count]).reshape(count, -1) * within_row).sum(1)
            total += (sums * rows[first : first + count]).sum()
            progress(count * shard[0].nbytes)
    return [[*offsets, *shard.shape], int(total)]


def checksum_of(name: str, shares: Iterable[list[Any]]) -> str:
    """The whole tensor's checksum, from every rank's `own_share`."""
    parts: dict[tuple[int, ...], int] = {}
    for place, value in shares:
        if parts.setdefault(tuple(place), value) != value:
            raise ValueError(f"{name} is frozen, but the ranks' copies of it differ; load the same base model on all")
    return f"{sum(parts.values()) % 2**64:016x}"


def _bits(values: torch.Tensor) -> torch.Tensor:
    """Floats count as fp32, so a model matches after a cast that keeps its values."""
    return (values.float().view(torch.int32) if values.is_floating_point() else values).long()


def _multipliers(dim: int, start: int, length: int) -> torch.Tensor:
    """Odd numbers from SplitMix64, so that a change to any one element changes the sum. They are part of the format."""
    counters = np.arange(start, start + length, dtype=np.uint64) + np.uint64((dim + 1) << 48)
    mixed = counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(mixed.view(np.int64)) | 1

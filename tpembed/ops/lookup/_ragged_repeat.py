"""The fast path of a ragged lookup, for a call like an earlier one that passed the checks and ran on a GPU.

A decode step's kernel takes a few microseconds, which is less than the checks and the general launch do. Whatever is
unusual here gives `None`, and the caller falls back to the general path, which reports bad input.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops.lookup._ragged_batch import RaggedBatch
from tpembed.ops.lookup._ragged_updates import running_node

# The first row of the shard, the size of the vocabulary, the position offset, and whether ids are checked.
Settings = tuple[int, int, int, bool]


_repeaters: dict[tuple[object, ...], tuple[Callable[..., bool], int]] = {}


def _signature(
    ids: Tensor, counts: Tensor, shard: Tensor, positions: Tensor | None, settings: Settings
) -> tuple[object, ...]:
    """The cache key: everything that the checks and the choice of kernel depend on, except the number of tokens."""
    tokens = (settings, ids.dtype, ids.device, counts.device, shard.dtype, shard.device, shard.shape, shard.stride())
    if positions is None:
        return tokens
    return tokens, positions.dtype, positions.device, positions.shape, positions.stride()


def remember(ids: Tensor, batch: RaggedBatch, shard: Tensor, positions: Tensor | None, settings: Settings) -> None:
    from tpembed_kernels.lookup.ragged_repeat import repeater

    start, vocab_size, offset, strict = settings
    if launch := repeater(ids.dtype, shard, positions, start, vocab_size if strict else None, offset):
        _repeaters[_signature(ids, batch.batch_metadata, shard, positions, settings)] = launch, shard.shape[1]


def repeat(
    ids: Tensor, batch: RaggedBatch, shard: Tensor, positions: Tensor | None, out: Tensor | None, settings: Settings
) -> Tensor | None:
    """Look up this rank's rows through the cached launch, or return `None` if the fast path does not apply."""
    if type(ids) is not Tensor or type(batch) is not RaggedBatch or type(shard) not in PLAIN_TYPES:
        return None
    if (positions is not None and type(positions) not in PLAIN_TYPES) or running_node() is not None:
        return None
    counts, sequences, token_sequence = batch._buffers
    known = _repeaters.get(_signature(ids, counts, shard, positions, settings))
    tokens = ids.numel()
    if known is None or tokens == 0 or tokens != token_sequence.numel() or not ids.is_contiguous():
        return None
    launch, width = known
    if out is None:
        out = shard.new_empty(*ids.shape, width)
    elif _takes_rows(out, ids, shard, width):
        torch.autograd.graph.increment_version(out)
    else:
        return None
    launched = launch(
        ids.data_ptr(),
        shard.data_ptr(),
        out.data_ptr(),
        counts.data_ptr(),
        sequences.data_ptr(),
        token_sequence.data_ptr(),
        0 if positions is None else positions.data_ptr(),
        tokens,
        sequences.numel() // 4,
    )
    return out if launched else None


def _takes_rows(out: Tensor, ids: Tensor, shard: Tensor, width: int) -> bool:
    return (
        type(out) is Tensor
        and (out.dtype, out.device, out.shape) == (shard.dtype, shard.device, (*ids.shape, width))
        and out.is_contiguous()
        and not out.requires_grad
    )

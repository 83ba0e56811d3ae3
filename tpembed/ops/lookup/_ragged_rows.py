"""One rank's step of the ragged lookup, by kernel or in PyTorch, and its gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpembed.distributed._collectives import broadcast, reduce, refuse_second_derivative
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_in_range
from tpembed.ops._dispatch import as_rows, operator
from tpembed.ops.lookup._ragged_updates import refuse_stale_recomputation
from tpembed.ops.lookup._rows import kernels, scatter, take_rows


def _locate(
    ids: Tensor, positions: Tensor | None, buffers: tuple[Tensor, ...], vocab_size: int, offset: int
) -> tuple[Tensor, Tensor]:
    """Each token's row and its position's row, flat. Both are -1 for padding and for an invalid token."""
    counts, sequences, token_sequence = buffers
    ids = ids.reshape(-1).long()
    token = position = torch.arange(len(ids), device=ids.device)
    valid = (token < counts[0]) & (ids >= 0) & (ids < vocab_size)
    if positions is not None:
        valid = valid & (token_sequence >= 0) & (token_sequence < len(sequences))
        # The extra row gives invalid tokens something to read, even if there are no sequences.
        first, _, seen, _ = F.pad(sequences, (0, 0, 0, 1))[token_sequence.where(valid, 0)].unbind(1)
        position = (token - first + seen + offset).clamp(0, len(positions) - 1)
    return ids.where(valid, -1), position.where(valid, -1)


def _lookup(out: Tensor | None, ids: Tensor, shard: Tensor, positions: Tensor | None, *rest: Any) -> Tensor:
    counts, sequences, token_sequence, start, vocab_size, offset, strict = rest
    buffers = (counts, sequences, token_sequence)
    refuse_stale_recomputation(counts)
    if strict and not ids.is_cuda:
        _check_tokens(ids, positions, buffers, vocab_size)
    if _dispatch.uses_kernels(shard):
        batch = (*buffers, positions, offset)
        return kernels("gather").gather_rows(ids, shard, out, start, vocab_size if strict else None, None, batch)
    rows, position = (flat.view(ids.shape) for flat in _locate(ids, positions, buffers, vocab_size, offset))
    result = take_rows(shard, rows - start)
    if positions is not None:
        result += take_rows(positions, position.where((rows >= start) & (rows < start + len(shard)), -1))
    return result if out is None else out.copy_(result)


def _check_tokens(ids: Tensor, positions: Tensor | None, buffers: tuple[Tensor, ...], vocab_size: int) -> None:
    """Check on the CPU what the kernel asserts on a GPU."""
    count = int(buffers[0][0])
    if not 0 <= count <= ids.numel():
        raise ValueError(f"the batch counts {count} tokens, but there are {ids.numel()} ids")
    real, sequence = ids.reshape(-1)[:count], buffers[2][:count]
    check_in_range("id", real, (real >= 0) & (real < vocab_size), vocab_size)
    if positions is not None:
        check_in_range("sequence", sequence, (sequence >= 0) & (sequence < len(buffers[1])), len(buffers[1]))


@operator("ragged_rows", fake=lambda ids, shard, *_: shard.new_empty((*ids.shape, shard.shape[1])))
def ragged_rows(
    ids: Tensor,
    shard: Tensor,
    positions: Tensor | None,
    counts: Tensor,
    sequences: Tensor,
    token_sequence: Tensor,
    start: int,
    vocab_size: int,
    offset: int,
    strict: bool,
) -> Tensor:
    return _lookup(None, ids, shard, positions, counts, sequences, token_sequence, start, vocab_size, offset, strict)


@operator("ragged_rows_into", fake=lambda *_: None, mutates=("out",))
def ragged_rows_into(
    out: Tensor,
    ids: Tensor,
    shard: Tensor,
    positions: Tensor | None,
    counts: Tensor,
    sequences: Tensor,
    token_sequence: Tensor,
    start: int,
    vocab_size: int,
    offset: int,
    strict: bool,
) -> None:
    _lookup(out, ids, shard, positions, counts, sequences, token_sequence, start, vocab_size, offset, strict)
    # Autograd cannot see a kernel's writes, and `out` may be saved for some other backward pass.
    torch.autograd.graph.increment_version(out)


class RaggedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, shard: Tensor, positions: Tensor | None, *rest: Any) -> Tensor:
        *buffers, start, vocab_size, offset, _, ctx.layout, ctx.padding_rows = rest
        # Save the rows and positions now, since the ids and the batch may be updated in place before the backward pass.
        ctx.save_for_backward(*_locate(ids, positions, tuple(buffers), vocab_size, offset))
        ctx.sizes = (start, shard.shape[0], 0 if positions is None else positions.shape[0])
        return reduce(ragged_rows(ids, shard, positions, *rest[:-2]), ctx.layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the ragged embedding")
        rows, position = ctx.saved_tensors
        start, owned_rows, position_rows = ctx.sizes
        grad, (padding_row, padding_position) = as_rows(grad), ctx.padding_rows
        _, needs_shard, needs_positions, *_ = ctx.needs_input_grad
        grad_shard = scatter(grad, rows, start, owned_rows, padding_row - start, None) if needs_shard else None
        grad_positions = None
        if needs_positions:
            # Broadcast, since later layers' nondeterministic kernels could make the table's copies drift apart.
            grad_positions = scatter(grad, position, 0, position_rows, padding_position, None)
            grad_positions = broadcast(grad_positions, ctx.layout)
        return None, grad_shard, grad_positions, *[None] * 9

"""The ragged lookup: token rows plus position rows, for a flat batch of many sequences."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpembed.distributed._collectives import reduce, refuse_second_derivative
from tpembed.distributed._layout import Layout
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_float, check_ids, check_in_range, check_same_device
from tpembed.ops._dispatch import as_rows, needs_grad, operator
from tpembed.ops._embedding import ONE_DEVICE, _scatter, check_table, gather_kernel, take_rows
from tpembed.ops._ragged_batch import RaggedBatch


def ragged_embedding(
    input_ids: Tensor,
    batch: RaggedBatch,
    weight: Tensor,
    position_weight: Tensor | None = None,
    *,
    position_offset: int = 0,
    on_invalid: str = "error",
    out: Tensor | None = None,
) -> Tensor:
    """Each token's row of `weight`, plus its position's row of `position_weight`. See `RaggedEmbedding`."""
    check_options(position_offset, on_invalid)
    check_table("the weight", weight)
    strict = on_invalid == "error"
    return ragged(input_ids, batch, weight, position_weight, out, 0, len(weight), position_offset, strict, ONE_DEVICE)


def check_options(position_offset: int, on_invalid: str) -> None:
    if not isinstance(position_offset, int) or not -(2**31) <= position_offset < 2**31:
        raise ValueError(f"position_offset must be an integer that fits in int32, not {position_offset!r}")
    if on_invalid not in ("error", "zeros"):
        raise ValueError(f"on_invalid must be 'error' or 'zeros', not {on_invalid!r}")


def check_position_table(positions: Tensor, weight: Tensor) -> None:
    check_table("the position table", positions)
    if positions.dtype != weight.dtype:
        raise TypeError(f"the two tables must have one dtype, not {weight.dtype} and {positions.dtype}")
    if positions.shape[1] != weight.shape[1] or positions.shape[0] == 0:
        raise ValueError(f"the position table needs rows of {weight.shape[1]}, but is {tuple(positions.shape)}")
    check_same_device("the position table", positions, "the weight", weight)


def ragged(
    ids: Tensor,
    batch: RaggedBatch,
    shard: Tensor,
    positions: Tensor | None,
    out: Tensor | None,
    start: int,
    vocab_size: int,
    offset: int,
    strict: bool,
    layout: Layout,
) -> Tensor:
    """The lookup summed over the layout's ranks. Unless `strict`, an invalid token gives zeros."""
    _check(ids, batch, shard, positions, out)
    arguments = (ids, shard, positions, *batch._buffers, start, vocab_size, offset, strict)
    if needs_grad(shard, positions):
        result = _Ragged.apply(*arguments, layout)
        if out is not None:
            # Kept out of the graph: a buffer that is used again would chain every step's history.
            out.copy_(result.detach())
        return result
    if out is None:
        return reduce(_ragged_rows(*arguments), layout)
    if not out.is_contiguous() or (layout.size > 1 and torch.compiler.is_compiling()):
        return out.copy_(reduce(_ragged_rows(*arguments), layout))
    _ragged_rows_into(out, *arguments)
    return reduce(out, layout)


def _check(ids: Tensor, batch: RaggedBatch, shard: Tensor, positions: Tensor | None, out: Tensor | None) -> None:
    check_ids("input_ids", ids)
    check_table("the weight", shard)
    if not isinstance(batch, RaggedBatch):
        raise TypeError(f"batch must be a RaggedBatch, not {type(batch).__name__}")
    if ids.numel() != batch.tokens_to_seq.numel():
        raise ValueError(f"there are {ids.numel()} ids, but the batch holds {batch.tokens_to_seq.numel()} tokens")
    check_same_device("input_ids", ids, "the weight", shard)
    check_same_device("the batch", batch.tokens_to_seq, "the weight", shard)
    if positions is not None:
        check_position_table(positions, shard)
    if out is not None:
        check_float("out", out)
        check_same_device("out", out, "the weight", shard)
        if out.dtype != shard.dtype:
            raise TypeError(f"out must be {shard.dtype}, as the weight is, not {out.dtype}")
        if out.shape != (*ids.shape, shard.shape[1]):
            raise ValueError(f"out must have shape {(*ids.shape, shard.shape[1])}, not {tuple(out.shape)}")
        if needs_grad(out):
            raise ValueError("out must not require a gradient")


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
    if strict and not ids.is_cuda:
        _check_tokens(ids, positions, (counts, sequences, token_sequence), vocab_size)
    if _dispatch.uses_kernels(shard):
        batch = (counts, sequences, token_sequence, positions, offset)
        return gather_kernel().gather_rows(ids, shard, out, start, vocab_size if strict else None, None, batch)
    rows, position = _locate(ids, positions, (counts, sequences, token_sequence), vocab_size, offset)
    result = take_rows(shard, rows - start)
    if positions is not None:
        result += take_rows(positions, position.where((rows >= start) & (rows < start + len(shard)), -1))
    result = result.view(*ids.shape, shard.shape[1])
    return result if out is None else out.copy_(result)


def _check_tokens(ids: Tensor, positions: Tensor | None, buffers: tuple[Tensor, ...], vocab_size: int) -> None:
    """What the kernel asserts on a GPU."""
    count = int(buffers[0][0])
    if not 0 <= count <= ids.numel():
        raise ValueError(f"the batch counts {count} tokens, but there are {ids.numel()} ids")
    real, sequence = ids.reshape(-1)[:count], buffers[2][:count]
    check_in_range("id", real, (real >= 0) & (real < vocab_size), vocab_size)
    if positions is not None:
        check_in_range("sequence", sequence, (sequence >= 0) & (sequence < len(buffers[1])), len(buffers[1]))


@operator("ragged_rows", fake=lambda ids, shard, *_: shard.new_empty((*ids.shape, shard.shape[1])))
def _ragged_rows(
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
def _ragged_rows_into(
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


class _Ragged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, shard: Tensor, positions: Tensor | None, *rest: Any) -> Tensor:
        *buffers, start, vocab_size, offset, strict, layout = rest
        # Located now, since the ids and the batch may be updated in place before the backward pass.
        ctx.save_for_backward(*_locate(ids, positions, tuple(buffers), vocab_size, offset))
        ctx.sizes = (start, shard.shape[0], 0 if positions is None else positions.shape[0])
        return reduce(_ragged_rows(ids, shard, positions, *buffers, start, vocab_size, offset, strict), layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the ragged embedding")
        rows, position = ctx.saved_tensors
        start, owned_rows, position_rows = ctx.sizes
        grad = as_rows(grad)
        grad_shard = _scatter(grad, rows, start, owned_rows, -1, None) if ctx.needs_input_grad[1] else None
        # Every rank has the whole upstream gradient, so each computes the replicated table's to the same bits.
        grad_positions = _scatter(grad, position, 0, position_rows, -1, None) if ctx.needs_input_grad[2] else None
        return None, grad_shard, grad_positions, *[None] * 8

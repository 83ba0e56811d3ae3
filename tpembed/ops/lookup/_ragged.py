"""The ragged lookup: token rows plus position rows, for a flat batch of many sequences."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tpembed.distributed._collectives import reduce
from tpembed.distributed._layout import Layout
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_float, check_ids, check_same_device, check_shard, check_table
from tpembed.ops._dispatch import needs_grad
from tpembed.ops.lookup._embedding import ONE_DEVICE
from tpembed.ops.lookup._ragged_batch import RaggedBatch
from tpembed.ops.lookup._ragged_repeat import remember, repeat
from tpembed.ops.lookup._ragged_rows import RaggedRows, ragged_rows, ragged_rows_into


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
    weight: Tensor,
    positions: Tensor | None,
    out: Tensor | None,
    start: int,
    vocab_size: int,
    offset: int,
    strict: bool,
    layout: Layout,
    padding_rows: tuple[int, int] = (-1, -1),
) -> Tensor:
    """Look up in this rank's shard, and sum over the TP ranks. Unless `strict`, an invalid token gives zeros.

    `padding_rows` is a row of each table that gets no gradient, or -1.
    """
    shard, settings = layout.unwrap(weight), (start, vocab_size, offset, strict)
    recording = torch.is_grad_enabled() and (shard.requires_grad or getattr(positions, "requires_grad", False))
    # The kernel would drop a forward-mode tangent, which the autograd function refuses.
    recording = recording or forward_ad._current_level >= 0
    plain_eager = not (recording or _dispatch.is_traced())
    if plain_eager and (rows := repeat(ids, batch, shard, positions, out, settings)) is not None:
        return rows if layout.size == 1 else reduce(rows, layout)

    _check(ids, batch, shard, positions, out)
    check_shard("the weight", weight, shard, (vocab_size, shard.shape[1]), 0, layout)
    arguments = (ids, shard, positions, *batch._buffers, *settings)
    if recording:
        rows = RaggedRows.apply(*arguments, layout, padding_rows)
        if out is not None:
            # Kept out of the graph: a buffer that is used again would chain every step's history.
            out.copy_(rows.detach())
        return rows
    if out is not None and out.is_contiguous() and (plain_eager or layout.size == 1):
        ragged_rows_into(out, *arguments)
        rows = reduce(out, layout)
    else:
        rows = reduce(ragged_rows(*arguments), layout)
    if plain_eager and _dispatch.uses_kernels(shard):
        remember(ids, batch, shard, positions, settings)
    return rows if out is None or rows is out else out.copy_(rows)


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

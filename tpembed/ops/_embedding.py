"""The vocabulary-sharded lookup."""

import functools
import importlib
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from tpembed.distributed._collectives import check_sequence_splits, collect, reduce, refuse_second_derivative
from tpembed.distributed._layout import Layout
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_float, check_ids, check_in_range, check_same_device
from tpembed.ops._dispatch import as_rows, math_dtype, needs_grad, operator

ONE_DEVICE = Layout()


def sharded_embedding(ids: torch.Tensor, weight: torch.Tensor, start_index: int = 0) -> torch.Tensor:
    """One rank's step of a sharded lookup: row `id - start_index` of `weight` if there is one, and zeros if not."""
    if not isinstance(start_index, int) or start_index < 0:
        raise ValueError(f"start_index must be an integer that is not negative, not {start_index!r}")
    return embedding(ids, weight, start_index, None, None, None, ONE_DEVICE)


def embedding(
    ids: torch.Tensor,
    shard: torch.Tensor,
    start: int,
    vocab_size: int | None,
    padding_idx: int | None,
    scale: float | None,
    layout: Layout,
    dedupe: bool = False,
) -> torch.Tensor:
    """The lookup summed over the layout's ranks. Given `vocab_size`, an id outside it is an error."""
    check_lookup(ids, shard, layout)
    if needs_grad(shard):
        return _Embedding.apply(ids, shard, start, vocab_size, padding_idx, scale, layout, dedupe)
    return look_up(ids, shard, start, vocab_size, scale, layout, dedupe)


def look_up(
    ids: torch.Tensor,
    shard: torch.Tensor,
    start: int,
    vocab_size: int | None,
    scale: float | None,
    layout: Layout,
    dedupe: bool,
) -> torch.Tensor:
    # A compiled graph cannot size a collective by the data, and the plain exchange gives the same bits.
    if not dedupe or layout.size == 1 or torch.compiler.is_compiling():
        return reduce(_gather(ids, shard, start, vocab_size, scale), layout)
    distinct, places = ids.unique(return_inverse=True)
    rows = reduce(_gather(distinct, shard, start, vocab_size, scale), replace(layout, sequence_parallel=False))
    if layout.sequence_parallel:
        places = places.narrow(-1, *layout.span(places.shape[-1]))
    return _gather(places, rows, 0, None, None)


def check_lookup(ids: torch.Tensor, shard: torch.Tensor, layout: Layout) -> None:
    check_ids("ids", ids)
    check_table("the weight", shard)
    check_same_device("ids", ids, "the weight", shard)
    check_sequence_splits(ids.shape[-1] if ids.ndim else None, layout)


def check_table(name: str, table: torch.Tensor) -> None:
    check_float(name, table)
    if table.ndim != 2:
        raise ValueError(f"{name} must be a matrix, but its shape is {tuple(table.shape)}")


def check_padding(padding_idx: int | None, limit: int) -> None:
    """For tables that may come from Paddle, where -1 means no padding and not the last row."""
    if padding_idx is None:
        return
    if not isinstance(padding_idx, int) or padding_idx < 0:
        raise ValueError(f"padding_idx must be an integer that is not negative, or None for none, not {padding_idx!r}")
    if padding_idx >= limit:
        raise ValueError(f"padding_idx {padding_idx} is outside [0, {limit})")


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ids: torch.Tensor,
        shard: torch.Tensor,
        start: int,
        vocab_size: int | None,
        padding_idx: int | None,
        scale: float | None,
        layout: Layout,
        dedupe: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.layout = layout
        ctx.settings = scatter_settings(shard, start, padding_idx, scale)
        return look_up(ids, shard, start, vocab_size, scale, layout, dedupe)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative("the embedding")
        (ids,) = ctx.saved_tensors
        grad_shard = scatter(as_rows(collect(grad, ctx.layout)), ids.reshape(-1), *ctx.settings)
        return None, grad_shard, None, None, None, None, None, None


@operator("gather_rows", fake=lambda ids, shard, *_: shard.new_empty((*ids.shape, shard.shape[1])))
def _gather(
    ids: torch.Tensor, shard: torch.Tensor, start: int, vocab_size: int | None, scale: float | None
) -> torch.Tensor:
    if vocab_size is not None and not ids.is_cuda:
        check_in_range("id", ids, (ids >= 0) & (ids < vocab_size), vocab_size)
    if _dispatch.uses_kernels(shard):
        return gather_kernel().gather_rows(ids, shard, None, start, vocab_size, scale)
    out = take_rows(shard, ids.long() - start)
    return out if scale is None else out.mul_(scale)


def take_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """The gather in PyTorch: zeros for a row that `table` does not have."""
    if len(table) == 0:
        return table.new_zeros((*rows.shape, table.shape[1]))
    nearest = rows.clamp(0, len(table) - 1)
    out = table.new_empty((*rows.shape, table.shape[1]))
    torch.index_select(table, 0, nearest.reshape(-1), out=as_rows(out))
    out[nearest != rows] = 0
    return out


@functools.cache
def gather_kernel() -> ModuleType:
    """Triton may be absent, and an `import` statement in each call would cost a microsecond."""
    return importlib.import_module("tpembed_kernels.gather")


def scatter_settings(
    shard: torch.Tensor, start: int, padding_idx: int | None, scale: float | None
) -> tuple[int, int, int, float | None]:
    """The arguments of `scatter` after the ids."""
    return start, shard.shape[0], -1 if padding_idx is None else padding_idx - start, scale


@operator("scatter_rows", fake=lambda grad, ids, start, owned_rows, *_: grad.new_empty((owned_rows, grad.shape[1])))
def scatter(
    grad: torch.Tensor, ids: torch.Tensor, start: int, owned_rows: int, padding_row: int, scale: float | None
) -> torch.Tensor:
    return scatter_into(grad.new_zeros((owned_rows, grad.shape[1])), grad, ids, start, owned_rows, padding_row, scale)


def scatter_into(
    table: torch.Tensor,
    grad: torch.Tensor,
    ids: torch.Tensor,
    start: int,
    owned_rows: int,
    padding_row: int,
    scale: float | None,
) -> torch.Tensor:
    """Add each token's gradient to its row of the contiguous `table`, rounding once and touching no other row."""
    if _dispatch.uses_kernels(grad):
        from tpembed_kernels.scatter import scatter_rows

        return scatter_rows(table, grad, ids, start, padding_row, scale)
    rows = ids.long() - start
    owned = (rows >= 0) & (rows < owned_rows) & (rows != padding_row)
    touched, places = rows[owned].unique(return_inverse=True)
    sums = grad.new_zeros((len(touched), grad.shape[1]), dtype=math_dtype(grad.dtype))
    sums.index_add_(0, places, grad[owned].to(sums.dtype))
    table[touched] = (table[touched] + (sums if scale is None else sums * scale)).to(table.dtype)
    return table

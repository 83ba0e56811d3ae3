"""Gathering or pooling a keyed table's rows once the index has found them. Row -1 gives zeros and gets no gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpembed.distributed._collectives import reduce, refuse_second_derivative
from tpembed.distributed._layout import Layout
from tpembed.ops._dispatch import as_rows, needs_grad
from tpembed.ops.lookup._rows import gather, scatter
from tpembed.ops.lookup.keyed._bags import Bags
from tpembed.ops.lookup.keyed._gradients import sparse_rows
from tpembed.ops.lookup.keyed._removals import stamp_rows, surviving_rows
from tpembed.ops.lookup.keyed._segments import Runs, dot_rows, sort_rows, sum_segments

# From a call's distinct rows and their gradients, to those that this rank adds to the table's gradient.
Delivery = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Read(NamedTuple):
    """What one call reads. Each rank of `layout` takes rows `rows - start` of its shard, and the results are summed."""

    rows: Tensor
    start: int
    layout: Layout
    bags: Bags | None


def read_rows(shard: Tensor, read: Read, slots: Tensor | None = None) -> Tensor:
    """The rows, or each bag's sum in at least fp32. The shard gets a dense gradient.

    Args:
        slots: For a compiled call, the table's index. Rows that it frees before the backward pass get no gradient.
    """
    (rows, start, layout, bags), stamp = read, None
    weights = None if bags is None else bags.weights
    if not needs_grad(shard, weights):
        return _read(shard, read)
    if slots is not None:
        rows, stamp = stamp_rows(rows, slots)
    pooling = (None, 0, 0) if bags is None else (bags.of_key, bags.number, bags.length)
    return _DenselyRead.apply(shard, weights, rows, stamp, *pooling, start, layout)


def read_sparsely(weight: Tensor, shard: Tensor, read: Read, deliver: Delivery) -> Tensor:
    """As `read_rows`, but `weight` gets a sparse gradient. `shard` holds rows of it, outside autograd."""
    return _SparselyRead.apply(weight, read.bags and read.bags.weights, shard, read, deliver)


def _read(shard: Tensor, read: Read) -> Tensor:
    rows, start, layout, bags = read
    if bags is not None:
        sums = sum_segments(shard, rows, start, bags.of_key, bags.weights, bags.number, bags.length > 0, bags.length)
        return reduce(sums, layout)
    partial = gather(rows, shard, start, None, None)
    if shard.is_floating_point() or layout.size == 1:
        return reduce(partial, layout)
    # Neither NCCL nor gloo sums int16. All ranks but one hold zeros, so summing bytes is exact.
    return reduce(partial.view(torch.uint8), layout).view(shard.dtype)


class _DenselyRead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        shard: Tensor,
        weights: Tensor | None,
        rows: Tensor,
        stamp: Tensor | None,
        of_key: Tensor | None,
        number: int,
        length: int,
        start: int,
        layout: Layout,
    ) -> Tensor:
        ctx.save_for_backward(shard if ctx.needs_input_grad[1] else None, weights, rows, stamp, of_key)
        ctx.start, ctx.owned_rows, ctx.dtype, ctx.layout = start, shard.shape[0], shard.dtype, layout
        return _read(
            shard, Read(rows, start, layout, None if of_key is None else Bags(of_key, weights, number, length))
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the keyed embedding")
        shard, weights, rows, stamp, of_key = ctx.saved_tensors
        grad_shard = grad_weights = None
        if stamp is not None:
            rows = surviving_rows(rows, stamp, grad)
        if of_key is None:
            grad_shard = scatter(as_rows(grad), rows.reshape(-1), ctx.start, ctx.owned_rows, -1, None)
        elif ctx.needs_input_grad[0]:
            ordered, order = sort_rows(rows, ctx.start, ctx.owned_rows)
            scales = None if weights is None else weights[order]
            grad_shard = sum_segments(grad, of_key[order], 0, ordered, scales, ctx.owned_rows, False, 0).to(ctx.dtype)
        if weights is not None and ctx.needs_input_grad[1]:
            grad_weights = reduce(dot_rows(shard, rows, ctx.start, of_key, grad), ctx.layout).to(weights.dtype)
        return grad_shard, grad_weights, *[None] * 7


class _SparselyRead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, weights: Tensor | None, shard: Tensor, read: Read, deliver: Delivery
    ) -> Tensor:
        of_key = read.bags and read.bags.of_key
        wanted = weights is not None and ctx.needs_input_grad[1]
        ctx.save_for_backward(shard if wanted else None, weights, read.rows, of_key)
        ctx.start, ctx.layout, ctx.shape, ctx.deliver = read.start, read.layout, weight.shape, deliver
        # Before the gather, which then runs while the host learns the gradient's size.
        ctx.runs = Runs(read.rows.flatten(), read.start, shard.shape[0])
        return _read(shard, read)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the keyed embedding")
        shard, weights, rows, of_key = ctx.saved_tensors
        # Only rows that were used may be listed: Adam moves every listed row, even one whose gradient is zero.
        listed, sums = ctx.deliver(*ctx.runs.sum(as_rows(grad), of_key, weights))
        if not keeps_graph():
            ctx.runs = ctx.deliver = None
        grad_weights = None if shard is None else reduce(dot_rows(shard, rows, ctx.start, of_key, grad), ctx.layout)
        # Autograd rounds both to their tensors' dtypes, unless a row optimizer has asked it to keep the first.
        return sparse_rows(listed, sums, ctx.shape), grad_weights, None, None, None


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]

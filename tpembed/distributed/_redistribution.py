"""Giving each rank the rows of a weight that it computes with, where those are not the rows that it stores.

A DTensor is cut into equal chunks, but attention is split by whole heads. With 28 heads on 8 ranks, a rank stores 3.5
heads and computes 3 or 4. So the ranks exchange the rows in question at each call, and send their gradients back.
Several ranks may compute with the same rows, as with a shared key-value head, and their gradients are then summed.
"""

from dataclasses import dataclass
from typing import Any

import torch

from tpembed._dtypes import math_dtype
from tpembed.distributed._collectives import all_to_all, refuse_second_derivative
from tpembed.distributed._layout import Layout

# Each is the start and length of a run of rows. They are in ascending order and do not overlap.
Spans = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Redistribution:
    """One rank's part in the exchange. Rows are the slices along `dim`."""

    layout: Layout
    dim: int
    # The rows of the whole weight that this rank computes with.
    spans: Spans
    # The runs of this rank's shard that it sends, ordered by receiver. It is among the receivers itself.
    pieces: Spans
    # How many rows go to each rank, and come from each.
    sent: tuple[int, ...]
    received: tuple[int, ...]

    @classmethod
    def plan(cls, wanted: list[Spans], rows: int, dim: int, layout: Layout) -> "Redistribution | None":
        """`wanted` has each rank's spans. Returns `None` if every rank stores exactly those."""
        stored = [layout.span(rows, rank) for rank in range(layout.size)]
        if wanted == [(span,) for span in stored]:
            return None
        own = stored[layout.rank]
        outgoing = [_overlaps(spans, own) for spans in wanted]
        pieces = _merged(tuple((start - own[0], length) for spans in outgoing for start, length in spans))
        received = tuple(total_length(_overlaps(wanted[layout.rank], span)) for span in stored)
        return cls(layout, dim, wanted[layout.rank], pieces, tuple(map(total_length, outgoing)), received)

    def rows_for(self, shard: torch.Tensor) -> torch.Tensor:
        """The rows that this rank computes with, given the shard that it stores. Every rank must call it."""
        return _Redistribute.apply(shard, self)


def total_length(spans: Spans) -> int:
    return sum(length for _, length in spans)


def take_spans(tensor: torch.Tensor, dim: int, spans: Spans) -> torch.Tensor:
    parts = [tensor.narrow(dim, start, length) for start, length in spans or ((0, 0),)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _merged(spans: Spans) -> Spans:
    """Runs that follow each other become one, which is sent without a copy."""
    merged: list[tuple[int, int]] = []
    for start, length in spans:
        if merged and sum(merged[-1]) == start:
            start, length = merged[-1][0], merged.pop()[1] + length
        merged.append((start, length))
    return tuple(merged)


def _overlaps(spans: Spans, other: tuple[int, int]) -> Spans:
    bounds = [(max(start, other[0]), min(start + length, sum(other))) for start, length in spans]
    return tuple((start, stop - start) for start, stop in bounds if start < stop)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, plan: Redistribution) -> torch.Tensor:
        ctx.plan, ctx.shape = plan, shard.shape
        rows = take_spans(shard.movedim(plan.dim, 0), 0, plan.pieces).contiguous()
        return all_to_all(rows, list(plan.sent), list(plan.received), plan.layout).movedim(0, plan.dim)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        refuse_second_derivative("a sharded layer")
        plan = ctx.plan
        rows = all_to_all(grad.movedim(plan.dim, 0).contiguous(), list(plan.received), list(plan.sent), plan.layout)
        if plan.pieces == ((0, ctx.shape[plan.dim]),):
            return rows.movedim(0, plan.dim), None
        total, first = grad.new_zeros(ctx.shape, dtype=math_dtype(grad.dtype)), 0
        for start, length in plan.pieces:
            total.narrow(plan.dim, start, length).add_(rows[first : first + length].movedim(0, plan.dim))
            first += length
        return total.to(grad.dtype), None

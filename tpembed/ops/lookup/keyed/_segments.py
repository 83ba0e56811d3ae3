"""Sums over segments of a list, in at least fp32 and in a fixed order: of a bag's rows, or of one row's gradients."""

import torch
from torch import Tensor

from tpembed._dtypes import math_dtype
from tpembed.ops import _dispatch
from tpembed.ops._dispatch import operator
from tpembed.ops.lookup._rows import kernels

# The PyTorch path takes this many values at a time, so that it never holds a row for each item.
_BLOCK_ELEMENTS = 1 << 20


def _fake_sums(
    source: Tensor, picks: Tensor, start: int, segments: Tensor, scales: object, count: int, *_: object
) -> Tensor:
    return source.new_empty((count, source.shape[1]), dtype=math_dtype(source.dtype))


@operator("sum_segments", fake=_fake_sums)
def sum_segments(
    source: Tensor,
    picks: Tensor,
    start: int,
    segments: Tensor,
    scales: Tensor | None,
    count: int,
    all_filled: bool,
    length: int,
) -> Tensor:
    """For each of `count` segments, the sum of `source[picks[i] - start] * scales[i]` over its items `i`.

    Equal `segments` must be adjacent. A row outside `source` is zeros, and a segment outside `[0, count)` is skipped.

    Args:
        all_filled: Every segment is known to have an item, so the result needs no clearing.
        length: The number of items in every segment, or 0 if that varies.
    """
    shape, dtype = (count, source.shape[1]), math_dtype(source.dtype)
    if _dispatch.uses_kernels(source):
        out = (source.new_empty if all_filled else source.new_zeros)(shape, dtype=dtype)
        kernels("segments").sum_segments(out, source, picks, start, segments, scales, length)
        return out
    out, rows = source.new_zeros(shape, dtype=dtype), picks.long() - start
    for items in _blocks((rows >= 0) & (rows < len(source)) & (segments >= 0) & (segments < count), source):
        values = source[rows[items]].to(dtype)
        out.index_add_(0, segments[items], values if scales is None else values * scales[items, None].to(dtype))
    return out


@operator("dot_rows", fake=lambda source, picks, start, segments, grad: grad.new_empty(picks.shape))
def dot_rows(source: Tensor, picks: Tensor, start: int, segments: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `sum_segments` for its scales."""
    if _dispatch.uses_kernels(source):
        return kernels("segments").dot_rows(source, picks, start, segments, grad)
    out, rows = grad.new_zeros(picks.shape), picks.long() - start
    for items in _blocks((rows >= 0) & (rows < len(source)), source):
        out[items] = (source[rows[items]].to(grad.dtype) * grad[segments[items]]).sum(1)
    return out


def _blocks(wanted: Tensor, source: Tensor) -> tuple[Tensor, ...]:
    return wanted.nonzero().squeeze(1).split(max(_BLOCK_ELEMENTS // source.shape[1], 1))


def _fake_order(rows: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape, dtype=torch.int32), rows.new_empty(rows.shape, dtype=torch.int64)


@operator("sort_rows", fake=_fake_order)
def sort_rows(rows: Tensor, start: int, owned_rows: int) -> tuple[Tensor, Tensor]:
    """Stably sort `rows - start`, and return them and their places. Those outside the shard stay outside it."""
    if _dispatch.uses_kernels(rows):
        ordered, order = kernels("token_order").order_by_row(rows, start, owned_rows)
    else:
        ordered, order = (rows.long() - start).clamp(-1, owned_rows).sort(stable=True)
    return ordered if ordered.dtype == torch.int32 else ordered.int(), order


class Runs:
    """A list of rows, sorted into runs of equal ones. Only those in `[start, start + owned_rows)` count.

    On a GPU the number of runs is copied to the host in the background. So work that is queued between building this
    and calling `sum` keeps the device busy while the host waits.
    """

    def __init__(self, rows: Tensor, start: int, owned_rows: int) -> None:
        ordered, self.order = sort_rows(rows, start, owned_rows)
        self._arrival: torch.cuda.Event | None = None
        if _dispatch.uses_kernels(rows) and rows.numel():
            self._runs, self._distinct, count = kernels("runs").number_runs(ordered, start, owned_rows)
            self._count = count.to("cpu", non_blocking=True)
            if rows.is_cuda:
                self._arrival = torch.cuda.current_stream(rows.get_device()).record_event()
        else:
            owned = (ordered >= 0) & (ordered < owned_rows)
            begins = owned & (ordered.diff(prepend=ordered[:1] - 1) != 0)
            self._runs, self._count = (begins.cumsum(0) - 1).where(owned, -1), begins.sum()
            self._distinct = ordered[begins].long() + start

    def sum(self, source: Tensor, picks: Tensor | None = None, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The distinct rows in order, and for each the sum of `source[picks[i]] * scales[i]` over its places `i`."""
        picks = self.order if picks is None else picks.index_select(0, self.order)
        scales = None if scales is None else scales.index_select(0, self.order)
        if self._arrival is not None:
            self._arrival.synchronize()
        count = int(self._count)
        return self._distinct[:count], sum_segments(source, picks, 0, self._runs, scales, count, True, 0)

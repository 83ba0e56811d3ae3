"""Numbering the runs of equal rows in a sorted list, without making the host wait for their count."""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import ceil_div

_BLOCK = 1024


@triton.jit(do_not_specialize=["items", "span", "start", "owned_rows"])
def _runs_kernel(
    sorted_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    distinct_ptr: tl.tensor,
    total_ptr: tl.tensor,
    items: tl.int64,
    span: tl.int64,
    start: tl.int64,
    owned_rows: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes `span` blocks. The first launch counts its runs, and the second numbers them."""
    program, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    count = tl.zeros((), tl.int32)
    if runs_ptr is not None:
        count += tl.sum(tl.load(counts_ptr + lanes, mask=lanes < program, other=0))
    for block in range(span.to(tl.int32)):
        item = (program.to(tl.int64) * span + block) * BLOCK + lanes
        row = tl.load(sorted_ptr + item, mask=item < items, other=-1)
        owned = (row >= 0) & (row < owned_rows)
        begins = owned & (row != tl.load(sorted_ptr + item - 1, mask=(item > 0) & (item < items), other=-1))
        if runs_ptr is not None:
            run = count + tl.cumsum(begins.to(tl.int32), 0) - 1
            tl.store(runs_ptr + item, tl.where(owned, run, -1), mask=item < items)
            tl.store(distinct_ptr + run, row.to(tl.int64) + start, mask=begins)
        count += tl.sum(begins.to(tl.int32))
    if runs_ptr is None:
        tl.store(counts_ptr + program, count)
    else:
        tl.store(total_ptr, count, mask=program == tl.num_programs(0) - 1)


_launch = Launcher(_runs_kernel, BLOCK=_BLOCK)


def number_runs(
    sorted_rows: torch.Tensor, start: int, owned_rows: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each item's run, or -1 outside `[0, owned_rows)`; each run's row plus `start`; and the number of runs.

    The second result has room for a run for every item. `sorted_rows` must be contiguous int32, and not empty.
    """
    items, device = sorted_rows.numel(), sorted_rows.device
    # Few enough programs that one block holds all their counts.
    span = ceil_div(items, _BLOCK * _BLOCK)
    programs, sizes = ceil_div(items, span * _BLOCK), (items, span, start, owned_rows)
    counts, runs, total = sorted_rows.new_empty(programs), sorted_rows.new_empty(items), sorted_rows.new_empty(())
    distinct = sorted_rows.new_empty(items, dtype=torch.int64)
    _launch(programs, device, (sorted_rows, counts, None, None, None), sizes)
    _launch(programs, device, (sorted_rows, counts, runs, distinct, total), sizes)
    return runs, distinct, total

"""Numbering the runs of equal rows in a sorted list, without making the host wait for their count."""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import ceil_div

_BLOCK = 1024


@triton.jit(do_not_specialize=["items", "start", "owned_rows"])
def _runs_kernel(
    sorted_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    distinct_ptr: tl.tensor,
    items: tl.int64,
    start: tl.int64,
    owned_rows: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    item = block * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(sorted_ptr + item, mask=item < items, other=-1)
    owned = (row >= 0) & (row < owned_rows)
    begins = owned & (row != tl.load(sorted_ptr + item - 1, mask=(item > 0) & (item < items), other=-1))
    if runs_ptr is None:
        tl.store(counts_ptr + block, tl.sum(begins.to(tl.int32)))
    else:
        run = tl.load(counts_ptr + block - 1, mask=block > 0, other=0) + tl.cumsum(begins.to(tl.int32), 0) - 1
        tl.store(runs_ptr + item, tl.where(owned, run, -1), mask=item < items)
        tl.store(distinct_ptr + run, row.to(tl.int64) + start, mask=begins)


_launch = Launcher(_runs_kernel, BLOCK=_BLOCK)


def number_runs(
    sorted_rows: torch.Tensor, start: int, owned_rows: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each item's run, or -1 outside `[0, owned_rows)`; each run's row plus `start`; and the number of runs.

    The second result has room for a run for every item. `sorted_rows` must be contiguous and not empty.
    """
    items, blocks = len(sorted_rows), ceil_div(len(sorted_rows), _BLOCK)
    counts, runs = (sorted_rows.new_empty(size, dtype=torch.int32) for size in (blocks, items))
    distinct, sizes = sorted_rows.new_empty(items, dtype=torch.int64), (items, start, owned_rows)
    _launch(blocks, runs.device, (sorted_rows, counts, None, None), sizes)
    counts = counts.cumsum(0, dtype=torch.int32)
    _launch(blocks, runs.device, (sorted_rows, counts, runs, distinct), sizes)
    return runs, distinct, counts[-1]

"""The gather's gradient: each row is the sum of its tokens' gradients, in a fixed order and without atomics.

Tokens are sorted by row, so that a row's tokens form one run. Real text has very long runs, so the sorted list is cut
into segments: one kernel sums the part of a run that spills into each segment, and another finishes every run.
"""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.lookup.token_order import order_by_row
from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import as_matrix, block_width, ceil_div, math_dtype

_SEGMENT = tl.constexpr(32)
_TOKENS_A_LOAD = tl.constexpr(4)


@triton.jit
def _sum_to_segment_end(
    grad_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    cols: tl.tensor,
    tokens: tl.int64,
    WIDTH: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tl.tensor:
    window = first // _SEGMENT * _SEGMENT + tl.arange(0, _SEGMENT)
    in_run = tl.load(rows_ptr + window, mask=(window >= first) & (window < tokens), other=-1) == row
    length = tl.sum(in_run.to(tl.int32))
    total = tl.zeros((_TOKENS_A_LOAD, BLOCK_COLS), MATH)
    for done in range(0, length, _TOKENS_A_LOAD):
        step = done + tl.arange(0, _TOKENS_A_LOAD)
        token = tl.load(order_ptr + first + step, mask=step < length, other=0)
        mask = (step < length)[:, None] & (cols < WIDTH)[None, :]
        total += tl.load(grad_ptr + token[:, None] * WIDTH + cols[None, :], mask=mask, other=0.0).to(MATH)
    return tl.sum(total, axis=0)


@triton.jit(do_not_specialize=["tokens", "owned_rows", "padding_row"])
def _scatter_kernel(
    grad_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    spills_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.int64,
    owned_rows: tl.int64,
    padding_row: tl.int64,
    WIDTH: tl.constexpr,
    SPILLS: tl.constexpr,
    SCALE: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(WIDTH, BLOCK_COLS)
    index = (tl.program_id(0) // tiles_across).to(tl.int64)
    cols = (tl.program_id(0) % tiles_across) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    first = index * (_SEGMENT if SPILLS else 1)
    row = tl.load(rows_ptr + first)
    continues_run = tl.load(rows_ptr + first - 1, mask=first > 0, other=-1) == row
    if (row >= 0) & (row < owned_rows) & (row != padding_row) & (continues_run == SPILLS):
        total = _sum_to_segment_end(grad_ptr, rows_ptr, order_ptr, first, row, cols, tokens, WIDTH, MATH, BLOCK_COLS)
        if SPILLS:
            tl.store(spills_ptr + index * WIDTH + cols, total, mask=cols < WIDTH)
        else:
            segment = first // _SEGMENT + 1
            while tl.load(rows_ptr + segment * _SEGMENT, mask=segment * _SEGMENT < tokens, other=-1) == row:
                total += tl.load(spills_ptr + segment * WIDTH + cols, mask=cols < WIDTH, other=0.0)
                segment += 1
            if SCALE is not None:
                total *= SCALE
            row_ptrs = out_ptr + row.to(tl.int64) * WIDTH + cols
            tl.store(row_ptrs, tl.load(row_ptrs, mask=cols < WIDTH).to(MATH) + total, mask=cols < WIDTH)


@functools.cache
def _plan(width: int, dtype: torch.dtype, scale: float | None) -> tuple[Launcher, Launcher, int]:
    """Return the launcher that sums the spills, the one that finishes the runs, and the tiles across a row."""
    cols = block_width(width, 1024)
    shared = {"WIDTH": width, "SCALE": scale, "MATH": math_dtype(dtype), "BLOCK_COLS": cols}
    spill, finish = (
        Launcher(_scatter_kernel, SPILLS=flag, num_warps=max(cols // 256, 1), **shared) for flag in (True, False)
    )
    return spill, finish, ceil_div(width, cols)


def scatter_rows(
    out: torch.Tensor, grad: torch.Tensor, ids: torch.Tensor, start: int, padding_row: int, scale: float | None
) -> torch.Tensor:
    """Add `grad[t]` to row `ids[t] - start` of the contiguous `out`, skipping `padding_row` and rows outside `out`."""
    grad = as_matrix(grad).contiguous()
    tokens, width = grad.shape
    owned_rows = out.shape[0]
    sorted_rows, order = order_by_row(ids, start, owned_rows)
    segments = ceil_div(tokens, _SEGMENT.value)
    spills = grad.new_empty((segments, width), dtype=torch.promote_types(grad.dtype, torch.float32))
    sum_spills, finish_runs, tiles_across = _plan(width, grad.dtype, scale)
    arguments = grad.device, (grad, sorted_rows, order, spills, out), (tokens, owned_rows, padding_row)
    sum_spills(segments * tiles_across, *arguments)
    finish_runs(tokens * tiles_across, *arguments)
    return out

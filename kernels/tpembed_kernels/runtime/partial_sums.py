"""Adds up the partial gradients that the programs of another kernel wrote, in a fixed order."""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import ceil_div

_BLOCK_ROWS, _BLOCK_COLS = 256, 16


@triton.jit(do_not_specialize=["first_rows", "rows"])
def _sum_kernel(
    partials_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    first_rows: tl.int64,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK_COLS - 1) // BLOCK_COLS
    is_first = tl.program_id(0) < ACROSS
    cols = tl.program_id(0) % ACROSS * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    start, stop = tl.where(is_first, 0, first_rows), tl.where(is_first, first_rows, rows)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), partials_ptr.dtype.element_ty)
    while start < stop:
        own = start + tl.arange(0, BLOCK_ROWS)[:, None]
        total += tl.load(partials_ptr + own * WIDTH + cols[None, :], mask=(own < stop) & (cols < WIDTH), other=0.0)
        start += BLOCK_ROWS
    sums = tl.sum(total, 0)
    tl.store(first_ptr + cols, sums, mask=is_first & (cols < WIDTH))
    if second_ptr is not None:
        tl.store(second_ptr + cols, sums, mask=~is_first & (cols < WIDTH))


@functools.cache
def _launcher(width: int) -> Launcher:
    return Launcher(_sum_kernel, WIDTH=width, BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLS=_BLOCK_COLS)


def empty_partials(like: torch.Tensor, rows: int, width: int) -> torch.Tensor:
    return like.new_empty(rows, width, dtype=torch.float64 if like.dtype == torch.float64 else torch.float32)


def sum_partials(partials: torch.Tensor, first: torch.Tensor, second: torch.Tensor | None, first_rows: int) -> None:
    """Write the sum of the `first_rows` to `first`, and that of the others to `second`, each rounded once."""
    rows, width = partials.shape
    programs = ceil_div(width, _BLOCK_COLS) * (1 if second is None else 2)
    _launcher(width)(programs, partials.device, (partials, first, second), (first_rows, rows))

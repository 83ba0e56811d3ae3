"""The gradients of the experts' weights and biases. See `grouped.py` for the words.

One program sums all of an expert's rows for its tile, in order, so an expert with no rows gets zeros.
"""

import torch
import triton
import triton.language as tl

from tpembed_kernels.experts.grouped import tile_options
from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import ceil_div, math_dtype

Tensor = torch.Tensor
_BIAS_ROWS, _BIAS_COLS = 32, 128


@triton.jit
def _weight_kernel(
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = (FIRST + BLOCK_ROWS - 1) // BLOCK_ROWS
    ACROSS: tl.constexpr = (SECOND + BLOCK_COLS - 1) // BLOCK_COLS
    tile = tl.program_id(0)
    expert = (tile // (DOWN * ACROSS)).to(tl.int64)
    firsts = tile // ACROSS % DOWN * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    seconds = tile % ACROSS * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    has_first, has_second = (firsts < FIRST)[:, None], (seconds < SECOND)[None, :]
    start, stop = tl.load(offsets_ptr + expert), tl.load(offsets_ptr + expert + 1)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), MATH)
    for done in range(start, stop, BLOCK_TERMS):
        rows = done + tl.arange(0, BLOCK_TERMS)
        has_row = rows < stop
        tokens = tl.load(order_ptr + rows, mask=has_row, other=0) // TOP_K
        left_ptrs = first_ptr + (rows if ROWS_FIRST else tokens)[None, :] * FIRST + firsts[:, None]
        right_ptrs = second_ptr + (tokens if ROWS_FIRST else rows)[:, None] * SECOND + seconds[None, :]
        left = tl.load(left_ptrs, mask=has_first & has_row[None, :], other=0.0)
        right = tl.load(right_ptrs, mask=has_row[:, None] & has_second, other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=MATH)
    out_ptrs = out_ptr + (expert * FIRST + firsts[:, None]) * SECOND + seconds[None, :]
    tl.store(out_ptrs, total, mask=has_first & has_second)


@triton.jit
def _bias_kernel(
    grad_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK_COLS - 1) // BLOCK_COLS
    expert = (tl.program_id(0) // ACROSS).to(tl.int64)
    cols = tl.program_id(0) % ACROSS * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    start, stop = tl.load(offsets_ptr + expert), tl.load(offsets_ptr + expert + 1)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), MATH)
    for done in range(start, stop, BLOCK_ROWS):
        rows = (done + tl.arange(0, BLOCK_ROWS))[:, None]
        has_row = rows < stop
        inside = has_row & (cols < WIDTH)[None, :]
        if scales_ptr is None:
            total += tl.load(grad_ptr + rows * WIDTH + cols[None, :], mask=inside, other=0.0).to(MATH)
        else:
            slots = tl.load(order_ptr + rows, mask=has_row, other=0)
            grad = tl.load(grad_ptr + slots // TOP_K * WIDTH + cols[None, :], mask=inside, other=0.0).to(MATH)
            total += grad * tl.load(scales_ptr + slots, mask=has_row, other=0.0)
    tl.store(out_ptr + expert * WIDTH + cols, tl.sum(total, 0), mask=cols < WIDTH)


def weight_gradient(
    rows: Tensor, by_token: Tensor, order: Tensor, offsets: Tensor, rows_first: bool, out: Tensor
) -> None:
    """For each expert, write `its rows.T @ its tokens' rows`, or without `rows_first` the transpose of that."""
    (experts, first, second), options = out.shape, tile_options(rows)
    # Triton divides the stages between loading the tokens' numbers and loading their rows, which get three.
    options["num_stages"] = 5
    operands = (rows, by_token) if rows_first else (by_token, rows)
    launch(
        _weight_kernel,
        experts * ceil_div(first, options["BLOCK_ROWS"]) * ceil_div(second, options["BLOCK_COLS"]),
        rows.device,
        *(each.contiguous() for each in operands),
        order,
        offsets,
        out,
        TOP_K=order.shape[1],
        FIRST=first,
        SECOND=second,
        ROWS_FIRST=rows_first,
        **options,
    )


def bias_gradient(grad: Tensor, scales: Tensor | None, order: Tensor, offsets: Tensor, out: Tensor) -> None:
    """Write the sum of each expert's rows. With `scales`, `grad` has a row for each token, which each slot scales."""
    experts, width = out.shape
    launch(
        _bias_kernel,
        experts * ceil_div(width, _BIAS_COLS),
        grad.device,
        grad.contiguous(),
        None if scales is None else scales.contiguous(),
        order,
        offsets,
        out,
        TOP_K=order.shape[1],
        WIDTH=width,
        MATH=math_dtype(grad.dtype),
        BLOCK_ROWS=_BIAS_ROWS,
        BLOCK_COLS=_BIAS_COLS,
    )

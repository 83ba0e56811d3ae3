"""The gather's gradient: each row is the sum of its tokens' gradients, in a fixed order and without atomics.

Tokens are sorted by row, so that a row's tokens form one run. Real text has very long runs, so the sorted list is cut
into segments: one kernel sums the part of a run that spills into each segment, and another finishes every run.
"""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime import as_matrix, block_width, ceil_div, launch, math_dtype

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
    width: int,
    grad_stride: tl.int64,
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
        mask = (step < length)[:, None] & (cols < width)[None, :]
        total += tl.load(grad_ptr + token[:, None] * grad_stride + cols[None, :], mask=mask, other=0.0).to(MATH)
    return tl.sum(total, axis=0)


@triton.jit(do_not_specialize=["tokens", "owned_rows", "padding_row"])
def _scatter_kernel(
    grad_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    spills_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.int64,
    width: int,
    grad_stride: tl.int64,
    owned_rows: tl.int64,
    padding_row: tl.int64,
    SPILLS: tl.constexpr,
    SCALE: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(width, BLOCK_COLS)
    index = (tl.program_id(0) // tiles_across).to(tl.int64)
    cols = (tl.program_id(0) % tiles_across) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    first = index * (_SEGMENT if SPILLS else 1)
    row = tl.load(rows_ptr + first)
    continues_run = tl.load(rows_ptr + first - 1, mask=first > 0, other=-1) == row
    if (row >= 0) & (row < owned_rows) & (row != padding_row) & (continues_run == SPILLS):
        total = _sum_to_segment_end(
            grad_ptr, rows_ptr, order_ptr, first, row, cols, tokens, width, grad_stride, MATH, BLOCK_COLS
        )
        if SPILLS:
            tl.store(spills_ptr + index * width + cols, total, mask=cols < width)
        else:
            segment = first // _SEGMENT + 1
            while tl.load(rows_ptr + segment * _SEGMENT, mask=segment * _SEGMENT < tokens, other=-1) == row:
                total += tl.load(spills_ptr + segment * width + cols, mask=cols < width, other=0.0)
                segment += 1
            if SCALE is not None:
                total *= SCALE
            row_ptrs = out_ptr + row.to(tl.int64) * width + cols
            tl.store(row_ptrs, tl.load(row_ptrs, mask=cols < width).to(MATH) + total, mask=cols < width)


def scatter_rows(
    out: torch.Tensor, grad: torch.Tensor, rows: torch.Tensor, padding_row: int, scale: float | None
) -> torch.Tensor:
    """Add `grad[t]` to row `rows[t]` of the contiguous `out`, but for `padding_row` and rows that it does not have."""
    grad = as_matrix(grad)
    tokens, width = grad.shape
    owned_rows = out.shape[0]
    if owned_rows < 2**31:
        # Narrow keys halve the radix sort's passes.
        rows = rows.clamp(-1, owned_rows).int()
    sorted_rows, order = rows.sort(stable=True)
    segments = ceil_div(tokens, _SEGMENT.value)
    spills = grad.new_empty((segments, width), dtype=torch.promote_types(grad.dtype, torch.float32))
    block_cols = block_width(width, 1024)
    for summing_spills, starts in ((True, segments), (False, tokens)):
        launch(
            _scatter_kernel,
            starts * ceil_div(width, block_cols),
            grad.device,
            grad,
            sorted_rows,
            order,
            spills,
            out,
            tokens,
            width,
            grad.stride(0),
            owned_rows,
            padding_row,
            SPILLS=summing_spills,
            SCALE=scale,
            MATH=math_dtype(grad.dtype),
            BLOCK_COLS=block_cols,
            num_warps=max(block_cols // 256, 1),
        )
    return out

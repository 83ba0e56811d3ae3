"""The grouped matmul whose rows are summed for each token. See `grouped.py` for the words.

The matmul writes each slot's result, and a second kernel adds a token's slots in a fixed order, with no atomics.
"""

import torch
import triton
import triton.language as tl

from tpembed_kernels.experts.grouped import find_rows, multiply, row_tiles, tile_options
from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import ceil_div, tile_indices, tiling

Tensor = torch.Tensor


@triton.jit
def _project_kernel(
    rows_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    results_ptr: tl.tensor,
    written_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK_COLS - 1) // BLOCK_COLS
    expert, first_row, stop = find_rows(offsets_ptr, tl.program_id(0) // ACROSS, EXPERTS, BLOCK_ROWS)
    if first_row >= stop:
        return
    rows, across = first_row + tl.arange(0, BLOCK_ROWS), tl.program_id(0) % ACROSS
    cols = across * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    has_row, has_col = rows < stop, cols < OUTPUTS
    row_ptrs = rows_ptr + tl.minimum(rows, stop - 1) * INPUTS
    col_ptrs = weight_ptr + expert * EXPERT_STRIDE + cols.to(tl.int64) * OUTPUT_STRIDE
    result = multiply(row_ptrs, col_ptrs, has_col, INPUTS, INPUT_STRIDE, MATH, PRECISION, BLOCK_TERMS)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + expert * OUTPUTS + cols, mask=has_col, other=0.0).to(MATH)[None, :]
    slots = tl.load(order_ptr + rows, mask=has_row, other=0)
    tl.store(results_ptr + slots[:, None] * OUTPUTS + cols[None, :], result, mask=has_row[:, None] & has_col[None, :])
    tl.store(written_ptr + slots, 1, mask=has_row & (across == 0))


@triton.jit(do_not_specialize=["tokens"])
def _sum_kernel(
    results_ptr: tl.tensor,
    written_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.int64,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows, cols = tile_indices(OUTPUTS, BLOCK_ROWS, BLOCK_COLS)
    has_col = (cols < OUTPUTS)[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), MATH)
    for choice in tl.static_range(TOP_K):
        slots = (rows * TOP_K + choice)[:, None]
        written = tl.load(written_ptr + slots, mask=(rows < tokens)[:, None], other=0) != 0
        result = tl.load(results_ptr + slots * OUTPUTS + cols[None, :], mask=written & has_col, other=0.0).to(MATH)
        if scales_ptr is not None:
            result *= tl.load(scales_ptr + slots, mask=written, other=0.0)
        total += result
    tl.store(out_ptr + rows[:, None] * OUTPUTS + cols[None, :], total, mask=(rows < tokens)[:, None] & has_col)


def project_to_tokens(
    rows: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, order: Tensor, offsets: Tensor
) -> Tensor:
    """Project each row by its expert, multiply it by its slot's scale, and sum each token's rows."""
    (experts, outputs, inputs), (tokens, top_k), slots = weight.shape, order.shape, order.numel()
    results, out = rows.new_empty(slots, outputs), rows.new_empty(tokens, outputs)
    # Other ranks' slots get no result.
    written = rows.new_zeros(slots, dtype=torch.int8)
    options = tile_options(rows, slots, experts)
    launch(
        _project_kernel,
        row_tiles(slots, experts, options["BLOCK_ROWS"]) * ceil_div(outputs, options["BLOCK_COLS"]),
        rows.device,
        rows.contiguous(),
        weight,
        None if bias is None else bias.contiguous(),
        order,
        offsets,
        results,
        written,
        EXPERTS=experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        EXPERT_STRIDE=weight.stride(0),
        OUTPUT_STRIDE=weight.stride(1),
        INPUT_STRIDE=weight.stride(2),
        **options,
    )
    programs, block_rows, block_cols = tiling(tokens, outputs, tile_size=1024, max_width=1024)
    launch(
        _sum_kernel,
        programs,
        rows.device,
        results,
        written,
        None if scales is None else scales.contiguous(),
        out,
        tokens,
        TOP_K=top_k,
        OUTPUTS=outputs,
        MATH=options["MATH"],
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
    )
    return out

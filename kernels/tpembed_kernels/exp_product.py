"""The head's matrix product on Hopper, with `exp(logit - reference)` and its row sums taken in the epilogue."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tpembed_kernels.logit_transform import transform_logits
from tpembed_kernels.products import TILE_COLS, TILE_DEPTH, TILE_ROWS, halves, multiprocessors, tile_origin
from tpembed_kernels.runtime import ceil_div, launch

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _exponentiate(
    raw: tl.tensor,
    out: tl.tensor_descriptor,
    first_row: tl.tensor,
    first_col: tl.tensor,
    column: tl.tensor,
    reference: tl.tensor,
    width: int,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    cols = tl.arange(0, raw.shape[1])[None, :]
    logits, slope = transform_logits(raw, SCALE, SOFTCAP)
    others = tl.where((cols < width - first_col) & (cols != (column - first_col)[:, None]), logits, float("-inf"))
    exps = tl.exp2(others * _LOG2_E - (reference * _LOG2_E)[:, None])
    if out is not None:
        out.store([first_row, first_col], (exps * slope).to(out.dtype))
    return tl.sum(exps, axis=1), tl.max(others, axis=1)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["wanted_ptr"])
def _exp_product_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    columns_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    wanted_ptr: tl.tensor,
    tokens: int,
    width: int,
    depth: int,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, BLOCK_ROWS) * tl.cdiv(width, BLOCK_COLS) * tl.load(wanted_ptr)
    # The epilogue counts tiles by itself, which lets the next tile's loads start before it.
    finished_tile = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        top, left = tile_origin(tile, tokens, width, BLOCK_ROWS, BLOCK_COLS)
        raw = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        for step in range(tl.cdiv(depth, BLOCK_DEPTH)):
            x_tile = x.load([top, step * BLOCK_DEPTH])
            weight_tile = weight.load([left, step * BLOCK_DEPTH])
            raw = tl.dot(x_tile, weight_tile.T, raw)

        finished_tile += PROGRAMS
        top, left = tile_origin(finished_tile, tokens, width, BLOCK_ROWS, BLOCK_COLS)
        token = top + tl.arange(0, BLOCK_ROWS)
        column = tl.load(columns_ptr + token, mask=token < tokens, other=-1).to(tl.int32)
        reference = tl.load(reference_ptr + token, mask=token < tokens, other=0.0)
        first, second = halves(raw)
        sum_a, max_a = _exponentiate(first, out, top, left, column, reference, width, SCALE, SOFTCAP)
        sum_b, max_b = _exponentiate(second, out, top, left + BLOCK_COLS // 2, column, reference, width, SCALE, SOFTCAP)
        partial = left // BLOCK_COLS * tokens + token
        tl.store(sums_ptr + partial, sum_a + sum_b, mask=token < tokens)
        tl.store(maxima_ptr + partial, tl.maximum(max_a, max_b), mask=token < tokens)


def exp_product(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor | None,
    columns: torch.Tensor,
    reference: torch.Tensor,
    partials: list[torch.Tensor],
    wanted: torch.Tensor,
    scale: float,
    softcap: float | None,
) -> None:
    """Fill `out` with `exp(logit - reference)` times the transform's slope, and zero in each label's column.

    `partials[0]` and `partials[1]` get each tile's row sums of the exponentials and its largest logits, the label left
    out. The launch does nothing if `wanted`, on the device, is 0.
    """
    (tokens, depth), width = x.shape, weight.shape[0]
    programs = multiprocessors(x.device)
    launch(
        _exp_product_kernel,
        min(programs, ceil_div(tokens, TILE_ROWS) * ceil_div(width, TILE_COLS)),
        x.device,
        TensorDescriptor.from_tensor(x, [TILE_ROWS, TILE_DEPTH]),
        TensorDescriptor.from_tensor(weight, [TILE_COLS, TILE_DEPTH]),
        None if out is None else TensorDescriptor.from_tensor(out, [TILE_ROWS, TILE_COLS // 2]),
        columns,
        reference,
        partials[0],
        partials[1],
        wanted,
        tokens,
        width,
        depth,
        SCALE=scale,
        SOFTCAP=softcap,
        PROGRAMS=programs,
        BLOCK_ROWS=TILE_ROWS,
        BLOCK_COLS=TILE_COLS,
        BLOCK_DEPTH=TILE_DEPTH,
        num_warps=8,
        num_stages=4,
    )

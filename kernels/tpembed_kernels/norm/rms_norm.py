"""RMSNorm of rows, after an optional residual add, and its gradient. A program holds whole rows."""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.partial_sums import empty_partials, sum_partials
from tpembed_kernels.runtime.tiles import as_matrix, block_width, ceil_div, math_dtype

WIDEST = 1 << 15
_TILE = 2048
# The backward pass writes one partial gradient of the weight for each program, so a program takes many rows.
_MOST_PROGRAMS, _LEAST_ROWS = 1024, 8


@triton.jit(do_not_specialize=["tokens"])
def _forward_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total_ptr: tl.tensor,
    tokens: tl.int64,
    x_stride: tl.int64,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    SCALE: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    cols = tl.arange(0, BLOCK_COLS)[None, :]
    inside, places = (rows < tokens) & (cols < WIDTH), rows * WIDTH + cols
    x = tl.load(x_ptr + rows * x_stride + cols, mask=inside, other=0.0).to(MATH)
    if residual_ptr is not None:
        total = x * SCALE + tl.load(residual_ptr + places, mask=inside, other=0.0).to(MATH)
        # The backward pass reads the rounded sum, so that is what is normalized.
        rounded = total.to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + places, rounded, mask=inside)
        x = rounded.to(MATH)
    weight = tl.load(weight_ptr + cols, mask=cols < WIDTH, other=0.0).to(MATH) + OFFSET
    inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS)
    tl.store(out_ptr + places, x * inverse * weight, mask=inside)


@triton.jit(do_not_specialize=["tokens", "rows_each"])
def _backward_kernel(
    grad_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_branch_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: tl.int64,
    rows_each: tl.int64,
    x_stride: tl.int64,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    SCALE: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK_COLS)[None, :]
    weight = tl.load(weight_ptr + cols, mask=cols < WIDTH, other=0.0).to(MATH) + OFFSET
    partial = tl.zeros((BLOCK_ROWS, BLOCK_COLS), MATH)
    first = program * rows_each
    stop = tl.minimum(first + rows_each, tokens)
    while first < stop:
        rows = first + tl.arange(0, BLOCK_ROWS)[:, None]
        inside, places = (rows < stop) & (cols < WIDTH), rows * WIDTH + cols
        x = tl.load(x_ptr + rows * x_stride + cols, mask=inside, other=0.0).to(MATH)
        grad = tl.load(grad_ptr + places, mask=inside, other=0.0).to(MATH)
        if grad_total_ptr is not None:
            # Loaded before the sums, which would otherwise hold it up.
            bypass = tl.load(grad_total_ptr + places, mask=inside, other=0.0).to(MATH)
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS)
        # With no epsilon, the rows past the end would be 0 / 0.
        unit = tl.where(inside, x * inverse, 0.0)
        weighted = grad * weight
        grad_x = (weighted - unit * (tl.sum(weighted * unit, 1, keep_dims=True) / WIDTH)) * inverse
        if grad_total_ptr is not None:
            grad_x += bypass
        tl.store(grad_x_ptr + places, grad_x, mask=inside)
        if grad_branch_ptr is not None:
            tl.store(grad_branch_ptr + places, grad_x * SCALE, mask=inside)
        partial += grad * unit
        first += BLOCK_ROWS
    if partials_ptr is not None:
        tl.store(partials_ptr + program * WIDTH + cols, tl.sum(partial, 0, keep_dims=True), mask=cols < WIDTH)


@functools.cache
def _launchers(
    width: int, dtype: torch.dtype, eps: float, offset: float, scale: float
) -> tuple[Launcher, Launcher, int]:
    """The two kernels, and the rows of their tile."""
    columns = block_width(width, WIDEST)
    rows = max(_TILE // columns, 1)
    options = {"WIDTH": width, "EPS": eps, "OFFSET": offset, "SCALE": scale, "MATH": math_dtype(dtype)}
    options |= {"BLOCK_ROWS": rows, "BLOCK_COLS": columns, "num_warps": min(max(columns, _TILE) // 512, 32)}
    return Launcher(_forward_kernel, **options), Launcher(_backward_kernel, **options), rows


def _with_row_stride(x: torch.Tensor, width: int) -> tuple[torch.Tensor, int]:
    if x.is_contiguous():
        return x, width
    matrix = as_matrix(x)
    return matrix, matrix.stride(0)


def forward(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    out: torch.Tensor,
    total: torch.Tensor | None,
    eps: float,
    offset: float,
    scale: float,
) -> None:
    """Fill `total` with `x * scale + residual`, and `out` with the norm of that, or of `x` if there is no residual.

    All but `x` are contiguous.
    """
    width = weight.numel()
    (x, stride), tokens = _with_row_stride(x, width), x.numel() // width
    kernel, _, tile_rows = _launchers(width, x.dtype, eps, offset, scale)
    kernel(ceil_div(tokens, tile_rows), x.device, (x, residual, weight, out, total), (tokens,), (stride,))


def backward(
    grad: torch.Tensor,
    grad_total: torch.Tensor | None,
    x: torch.Tensor,
    weight: torch.Tensor,
    grad_x: torch.Tensor,
    grad_branch: torch.Tensor | None,
    grad_weight: torch.Tensor | None,
    eps: float,
    offset: float,
    scale: float,
) -> None:
    """Fill `grad_x` for the `x` that was normalized, `grad_branch` with `scale` times that, and `grad_weight`."""
    width = weight.numel()
    (x, stride), tokens = _with_row_stride(x, width), x.numel() // width
    _, kernel, tile_rows = _launchers(width, x.dtype, eps, offset, scale)
    rows_each = ceil_div(max(ceil_div(tokens, _MOST_PROGRAMS), _LEAST_ROWS), tile_rows) * tile_rows
    programs = ceil_div(tokens, rows_each)
    partials = None if grad_weight is None else empty_partials(x, programs, width)
    tensors = grad, grad_total, x, weight, grad_x, grad_branch, partials
    kernel(programs, x.device, tensors, (tokens, rows_each), (stride,))
    if partials is not None and grad_weight is not None:
        sum_partials(partials, grad_weight, None, programs)

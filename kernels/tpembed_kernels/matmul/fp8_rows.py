"""Casts to e4m3 with a scale for each row. The source is one matrix, two stacked ones, or the activation's output."""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.activation.swiglu import activate
from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import block_width, ceil_div, largest_magnitude_bits, tile_indices

# The fp32 bits of 2**-100: a floor on a row's maximum, so that a row of zeros gets a nonzero scale.
SMALLEST_BITS = tl.constexpr(27 << 23)
_LONGEST_ROW_IN_REGISTERS = 16384
_TILE_ROWS, _TILE_COLS = 128, 64


@triton.jit
def _row_starts(
    upper_ptr: tl.tensor, lower_ptr: tl.tensor, rows: tl.tensor, height: tl.int64, WIDTH: tl.constexpr
) -> tl.tensor:
    starts = upper_ptr + rows * WIDTH
    if lower_ptr is not None:
        starts = tl.where(rows < height // 2, starts, lower_ptr + (rows - height // 2) * WIDTH)
    return starts


@triton.jit
def _row_values(row_ptr: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    values = tl.load(row_ptr + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        activated, _ = activate(values, ACTIVATION)
        values = activated * tl.load(row_ptr + WIDTH + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["height"])
def _cast_kernel(
    upper_ptr: tl.tensor,
    lower_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    height: tl.int64,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_ptr = _row_starts(upper_ptr, lower_ptr, row, height, WIDTH if ACTIVATION is None else 2 * WIDTH)
    out_ptr += row * WIDTH
    cols = tl.arange(0, BLOCK_COLS)
    # The first block stays in registers. The rest of a longer row is read again, from L2.
    head = _row_values(row_ptr, cols, WIDTH, ACTIVATION)
    largest = tl.maximum(largest_magnitude_bits(head), SMALLEST_BITS)
    for first in range(BLOCK_COLS, WIDTH, BLOCK_COLS):
        largest = tl.maximum(largest, largest_magnitude_bits(_row_values(row_ptr, first + cols, WIDTH, ACTIVATION)))
    scale = largest.to(tl.float32, bitcast=True) / 448
    tl.store(scales_ptr + row, scale)
    tl.store(out_ptr + cols, head * (1 / scale), mask=cols < WIDTH)
    for first in range(BLOCK_COLS, WIDTH, BLOCK_COLS):
        values = _row_values(row_ptr, first + cols, WIDTH, ACTIVATION)
        tl.store(out_ptr + first + cols, values * (1 / scale), mask=first + cols < WIDTH)


@triton.jit
def store_transposed(
    out_ptr: tl.tensor, values: tl.tensor, rows: tl.tensor, cols: tl.tensor, height: tl.int64, width: int
) -> None:
    """Store a tile transposed, into a matrix whose row length is `height` rounded up to a multiple of 16."""
    length = tl.cdiv(height, 16) * 16
    transposed = tl.trans(values.to(out_ptr.dtype.element_ty))
    inside = (cols < width)[:, None] & (rows < length)[None, :]
    tl.store(out_ptr + cols[:, None] * length + rows[None, :], transposed, mask=inside)


@triton.jit(do_not_specialize=["height"])
def _transpose_kernel(
    upper_ptr: tl.tensor,
    lower_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows, cols = tile_indices(WIDTH, BLOCK_ROWS, BLOCK_COLS)
    inside = (rows < height)[:, None] & (cols < WIDTH)[None, :]
    places = _row_starts(upper_ptr, lower_ptr, rows, height, WIDTH)[:, None] + cols[None, :]
    values = tl.load(places, mask=inside, other=0.0).to(tl.float32)
    scales = tl.load(scales_ptr + rows, mask=rows < height, other=1.0)
    store_transposed(out_ptr, values * (1 / scales)[:, None], rows, cols, height, WIDTH)


@functools.cache
def _cast(width: int, activation: str | None) -> Launcher:
    cols = block_width(width, _LONGEST_ROW_IN_REGISTERS)
    return Launcher(_cast_kernel, WIDTH=width, ACTIVATION=activation, BLOCK_COLS=cols, num_warps=max(cols // 1024, 1))


@functools.cache
def _transpose(width: int) -> Launcher:
    return Launcher(_transpose_kernel, WIDTH=width, BLOCK_ROWS=_TILE_ROWS, BLOCK_COLS=_TILE_COLS)


def cast_rows(
    upper: torch.Tensor, lower: torch.Tensor | None, out: torch.Tensor, scales: torch.Tensor, activation: str | None
) -> None:
    """Cast `upper` stacked on `lower`, or with `activation` their gated output, to `out * scales[:, None]`."""
    height, width = out.shape
    sources = upper.contiguous(), None if lower is None else lower.contiguous()
    _cast(width, activation)(height, out.device, (*sources, out, scales), (height,))


def cast_transposed(upper: torch.Tensor, lower: torch.Tensor | None, scales: torch.Tensor, out: torch.Tensor) -> None:
    """Fill `out` with the transpose of what `cast_rows` gave, and with zeros up to a multiple of 16 columns."""
    (height,), width = scales.shape, upper.shape[1]
    sources = upper.contiguous(), None if lower is None else lower.contiguous()
    tiles = ceil_div(height, _TILE_ROWS) * ceil_div(width, _TILE_COLS)
    _transpose(width)(tiles, out.device, (*sources, scales, out), (height,))

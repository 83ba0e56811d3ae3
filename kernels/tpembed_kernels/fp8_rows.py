"""Casts to e4m3 with a scale for each row, of a matrix or of the activation's result."""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime import block_width, ceil_div, launch
from tpembed_kernels.swiglu import activate
from tpembed_kernels.tiles import largest_magnitude_bits, tile_indices

# The bits of 2**-100. A row of zeros needs a scale too.
_SMALLEST_BITS = tl.constexpr(27 << 23)
_LONGEST_ROW_IN_REGISTERS = 16384


@triton.jit
def _row_values(row_ptr: tl.tensor, cols: tl.tensor, width: int, ACTIVATION: tl.constexpr) -> tl.tensor:
    values = tl.load(row_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        activated, _ = activate(values, ACTIVATION)
        values = activated * tl.load(row_ptr + width + cols, mask=cols < width, other=0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize_on_alignment=["scales_ptr"])
def _cast_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    width: int,
    ACTIVATION: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * width * (1 if ACTIVATION is None else 2)
    out_ptr += row * width
    cols = tl.arange(0, BLOCK_COLS)
    # The first block waits in registers. The rest of a longer row is read again, from L2.
    head = _row_values(x_ptr, cols, width, ACTIVATION)
    largest = tl.maximum(largest_magnitude_bits(head), _SMALLEST_BITS)
    for first in range(BLOCK_COLS, width, BLOCK_COLS):
        largest = tl.maximum(largest, largest_magnitude_bits(_row_values(x_ptr, first + cols, width, ACTIVATION)))
    scale = largest.to(tl.float32, bitcast=True) / 448
    tl.store(scales_ptr + row, scale)
    tl.store(out_ptr + cols, head * (1 / scale), mask=cols < width)
    for first in range(BLOCK_COLS, width, BLOCK_COLS):
        values = _row_values(x_ptr, first + cols, width, ACTIVATION)
        tl.store(out_ptr + first + cols, values * (1 / scale), mask=first + cols < width)


@triton.jit
def store_transposed(
    out_ptr: tl.tensor, values: tl.tensor, rows: tl.tensor, cols: tl.tensor, length: int, width: int, stride: int
) -> None:
    """Rows from `length` on are not stored. Pass a multiple of 16, so that the stores are wide."""
    transposed = tl.trans(values.to(out_ptr.dtype.element_ty))
    inside = (cols < width)[:, None] & (rows < length)[None, :]
    tl.store(out_ptr + cols.to(tl.int64)[:, None] * stride + rows[None, :], transposed, mask=inside)


@triton.jit(do_not_specialize=["height"], do_not_specialize_on_alignment=["scales_ptr"])
def _transpose_kernel(
    x_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: int,
    width: int,
    length: int,
    out_stride: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows, cols = tile_indices(width, BLOCK_ROWS, BLOCK_COLS)
    inside = (rows < height)[:, None] & (cols < width)[None, :]
    values = tl.load(x_ptr + rows[:, None] * width + cols[None, :], mask=inside, other=0.0).to(tl.float32)
    scales = tl.load(scales_ptr + rows, mask=rows < height, other=1.0)
    store_transposed(out_ptr, values * (1 / scales)[:, None], rows, cols, length, width, out_stride)


def cast_rows(x: torch.Tensor, out: torch.Tensor, scales: torch.Tensor, activation: str | None) -> None:
    """Make `out * scales[:, None]` equal `x` or, given `activation`, its gated result. All are contiguous."""
    height, width = out.shape
    block_cols = block_width(width, _LONGEST_ROW_IN_REGISTERS)
    launch(
        _cast_kernel,
        height,
        x.device,
        *(x, out, scales, width),
        ACTIVATION=activation,
        BLOCK_COLS=block_cols,
        num_warps=max(block_cols // 1024, 1),
    )


def cast_transposed(x: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    """Fill `out` with the transpose of what `cast_rows` gave for `x`, and its further columns with zeros."""
    width, length = out.shape
    block_rows, block_cols = 128, 64
    launch(
        _transpose_kernel,
        ceil_div(length, block_rows) * ceil_div(width, block_cols),
        x.device,
        *(x, scales, out, len(x), width, length, out.stride(0)),
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
    )

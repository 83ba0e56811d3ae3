"""Covering a matrix with tiles, on the host and on the device."""

import torch
import triton
import triton.language as tl


@triton.jit
def tile_indices(width: int, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, in 64 bits so that offsets cannot overflow, and its columns."""
    tiles_across = tl.cdiv(width, BLOCK_COLS)
    tile = tl.program_id(0)
    rows = (tile // tiles_across).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    cols = (tile % tiles_across) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    return rows, cols


@triton.jit
def largest_magnitude_bits(values: tl.tensor) -> tl.tensor:
    """The bits of the largest magnitude among fp32 values. Comparing bits keeps a NaN, which sorts above infinity."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


def ceil_div(size: int, block: int) -> int:
    # triton.cdiv costs microseconds on the host.
    return -(-size // block)


def block_width(width: int, limit: int) -> int:
    """The smallest power of two that covers `width`, up to `limit`."""
    return min(1 << max(width - 1, 0).bit_length(), limit)


def tiling(rows: int, width: int, tile_size: int, max_width: int) -> tuple[int, int, int]:
    """Cover a matrix with tiles of `tile_size` elements: the number of tiles, and a tile's rows and columns."""
    tile_width = block_width(width, max_width)
    tile_rows = tile_size // tile_width
    return ceil_div(rows, tile_rows) * ceil_div(width, tile_width), tile_rows, tile_width


def math_dtype(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Flatten `x` to a matrix with a column stride of 1, which kernels need. They take any row stride."""
    matrix = x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()

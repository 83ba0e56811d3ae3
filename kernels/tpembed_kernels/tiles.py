"""Device-side helpers shared by the kernels that `runtime.tiling` lays out."""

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
    """Of fp32 values. Magnitudes order as their bits do, and NaN comes last, so it is not lost."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)

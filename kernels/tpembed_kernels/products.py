"""What the Hopper matrix products share: the size and order of their tiles, and how many programs walk through them."""

import functools

import torch
import triton
import triton.language as tl

TILE_ROWS, TILE_COLS, TILE_DEPTH = 128, 256, 64
_BAND = tl.constexpr(16)


@triton.jit
def tile_origin(
    tile: tl.tensor, height: int, width: int, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. Walking down bands lets programs that run together share operands in L2."""
    tiles_in_band = _BAND * tl.cdiv(width, BLOCK_COLS)
    band_top = tile // tiles_in_band * _BAND
    band_height = tl.minimum(tl.cdiv(height, BLOCK_ROWS) - band_top, _BAND)
    within = tile % tiles_in_band
    return (band_top + within % band_height) * BLOCK_ROWS, within // band_height * BLOCK_COLS


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and right halves. An epilogue that stores them in turn leaves shared memory for one more stage."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@functools.cache
def multiprocessors(device: torch.device) -> int:
    # Without a GPU, this is Triton's interpreter.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2

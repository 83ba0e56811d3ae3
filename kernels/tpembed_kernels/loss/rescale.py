"""Apply the upstream gradient to gradients that were computed during the forward pass."""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import tile_indices, tiling


@triton.jit(do_not_specialize=["height"])
def _rescale_kernel(
    matrix_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    row_factors_ptr: tl.tensor,
    height: int,
    width: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    factor = tl.load(factor_ptr)
    if (factor != 1) | (row_factors_ptr is not None):
        rows, cols = tile_indices(width, BLOCK_ROWS, BLOCK_COLS)
        offsets = rows[:, None] * width + cols[None, :]
        inside = (rows < height)[:, None] & (cols < width)[None, :]
        values = tl.load(matrix_ptr + offsets, mask=inside, other=0.0).to(factor.dtype)
        if row_factors_ptr is not None:
            values *= tl.load(row_factors_ptr + rows, mask=rows < height, other=0.0)[:, None]
        tl.store(matrix_ptr + offsets, values * factor, mask=inside)


def rescale_(matrix: torch.Tensor, factor: torch.Tensor, row_factors: torch.Tensor | None) -> torch.Tensor:
    """Multiply the contiguous `matrix` by `row_factors[:, None] * factor`, in place.

    The factor is usually 1. The kernel tests that on the device and then moves no data, with no host synchronization.
    """
    height, width = matrix.shape
    programs, block_rows, block_cols = tiling(height, width, tile_size=16384, max_width=1024)
    launch(
        _rescale_kernel,
        programs,
        matrix.device,
        *(matrix, factor, row_factors, height, width),
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
        num_warps=8,
    )
    return matrix

"""What every launcher shares: the launch itself, tile shapes and the dtype of the arithmetic."""

from typing import Any

import torch
import triton.language as tl


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` on a one-dimensional grid, on `device` even if that is not the current one."""
    if programs == 0:
        return
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[(programs,)](*args, **options)
    else:
        kernel[(programs,)](*args, **options)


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
    """`x` as rows of its last dimension. Kernels take any row stride, but adjacent columns."""
    matrix = x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()

"""What the experts' kernels share: their tiles, finding a tile's expert, and the matmul's loop.

A *slot* is one of a token's choices, numbered `token * top_k + choice`. `order` lists the slots by expert, and expert e
has the entries from `offsets[e]` to `offsets[e + 1]`. A matrix of *rows* has one row for each entry.

Only the device knows the offsets. So a launch has enough tiles for any routing, and a tile with no rows ends at once.
The layer's sizes are compiled in, and the number of tokens is not.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.tiles import math_dtype

# Rows, columns and terms of a tile, by the bytes of an element. Three stages of the first take 96 KiB, so it fits every
# GPU.
_TILES = {2: (128, 128, 64), 4: (64, 64, 32), 8: (32, 32, 16)}
# Measured on an H200 with 16-bit elements. Four stages take 192 KiB.
_ON_HOPPER = {"BLOCK_COLS": 256, "num_warps": 8, "num_stages": 4}
# The rows of a tile when experts have no more than that on average, as in decoding.
_FEW_ROWS = 16


def tile_options(matrix: torch.Tensor, slots: int | None = None, experts: int = 0) -> dict[str, Any]:
    """The constants and compiler options of a matmul by `matrix`. Give `slots` if its tiles' rows are slots."""
    (rows, cols, terms), few = _TILES[matrix.itemsize], slots is not None and slots <= _FEW_ROWS * experts
    tf32 = matrix.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    options = {
        "MATH": math_dtype(matrix.dtype),
        "PRECISION": "tf32" if tf32 else "ieee",
        "BLOCK_ROWS": _FEW_ROWS if few else rows,
        "BLOCK_COLS": cols,
        "BLOCK_TERMS": terms,
        "num_warps": 4,
        "num_stages": 3,
    }
    return options | _ON_HOPPER if matrix.itemsize == 2 and not few and _is_hopper(matrix.device) else options


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9


def row_tiles(slots: int, experts: int, block_rows: int) -> int:
    return slots // block_rows + experts if slots and experts else 0


@triton.jit
def find_rows(
    offsets_ptr: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first row, and the end of that expert's rows.

    Expert e's tiles are numbered from `offsets[e] // BLOCK_ROWS + e`, which leaves room for all of them.
    """
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    firsts = tl.load(offsets_ptr + experts, mask=experts < EXPERTS, other=0) // BLOCK_ROWS + experts
    expert = tl.sum(((experts < EXPERTS) & (firsts <= tile)).to(tl.int32)).to(tl.int64) - 1
    start, stop = tl.load(offsets_ptr + expert), tl.load(offsets_ptr + expert + 1)
    return expert, start + (tile - start // BLOCK_ROWS - expert) * BLOCK_ROWS, stop


@triton.jit
def multiply(
    row_ptrs: tl.tensor,
    col_ptrs: tl.tensor,
    has_col: tl.tensor,
    TERMS: tl.constexpr,
    TERM_STRIDE: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
) -> tl.tensor:
    """The product of the contiguous rows and the strided columns that start at these addresses."""
    terms = tl.arange(0, BLOCK_TERMS)
    left_ptrs = row_ptrs[:, None] + terms[None, :]
    right_ptrs = col_ptrs[None, :] + terms.to(tl.int64)[:, None] * TERM_STRIDE
    total = tl.zeros((row_ptrs.shape[0], col_ptrs.shape[0]), MATH)
    for done in range(0, TERMS, BLOCK_TERMS):
        if TERMS % BLOCK_TERMS == 0:
            left, right = tl.load(left_ptrs), tl.load(right_ptrs, mask=has_col[None, :], other=0.0)
        else:
            has_term = terms < TERMS - done
            left = tl.load(left_ptrs, mask=has_term[None, :], other=0.0)
            right = tl.load(right_ptrs, mask=has_term[:, None] & has_col[None, :], other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=MATH)
        left_ptrs += BLOCK_TERMS
        right_ptrs += BLOCK_TERMS * TERM_STRIDE
    return total

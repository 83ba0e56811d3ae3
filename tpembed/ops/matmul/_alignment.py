"""When a matmul's matrices are aligned, and when it pays to make them so.

cuBLAS's fast kernels, the Hopper matmul and Triton's wide loads move 16 bytes at a time. So each matrix must start on
such a boundary, and both the length and the stride of its rows (or columns, if it is transposed) must be multiples of
16 bytes. Other sizes, such as the number of tokens, are free. Unaligned matmuls run several times slower.
"""

from typing import NamedTuple

import torch

from tpembed.ops import _dispatch

Tensor = torch.Tensor

# 16 bytes of the narrowest dtype that is multiplied as it is.
ALIGNMENT = 8
# Sizes are cut or padded to a multiple of this, so that rows are whole cache lines.
BLOCK = 64
# The multiply-adds in which each element of a copy must take part. With fewer, the copy costs more than it saves.
LEAST_REUSE = 256
# The multiply-adds of the smallest matmul that saves as much time as a few more launches take.
LEAST_WORK = 1 << 31


class Body(NamedTuple):
    """The sizes of the leading part of `out = a @ b` that is multiplied aligned."""

    rows: int
    columns: int
    depth: int


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def is_in_place(matrix: Tensor) -> bool:
    """Whether each row, or each column of a transposed matrix, starts on a boundary."""
    inner, outer = sorted(matrix.stride())
    return inner == 1 and outer % ALIGNMENT == matrix.storage_offset() % ALIGNMENT == 0


def aligned_body(out: Tensor, a: Tensor, b: Tensor) -> Body | None:
    """The part of `out = a @ b` to align, or `None` if it is aligned already or would not gain."""
    (rows, depth), columns = a.shape, b.shape[1]
    # The compiler pads its own matmuls.
    if torch.compiler.is_compiling() or (rows | columns | depth) % ALIGNMENT == 0 or not _dispatch.uses_kernels(a):
        return None
    # A few rows, as in decoding, take as long as a whole tile. cuBLAS has other kernels for a single one.
    if rows == 1 or max(rows, BLOCK) * columns * depth < LEAST_WORK:
        return None
    sizes, body, copies = (rows, columns, depth), [rows, columns, depth], False
    for matrix, down, across, other in ((out, 0, 1, 2), (a, 0, 2, 1), (b, 2, 1, 0)):
        contiguous = across if matrix.stride(1) == 1 else down
        if sizes[contiguous] % ALIGNMENT:
            body[contiguous] = sizes[contiguous] // BLOCK * BLOCK
        if not is_in_place(matrix):
            if sizes[other] < LEAST_REUSE:
                return None
            copies = True
    return Body(*body) if all(body) and (copies or tuple(body) != sizes) else None


def pays_to_pad(x: Tensor, width: int) -> bool:
    """Whether to multiply the matrix `x` by padded copies of weights that have `width` features."""
    if width % ALIGNMENT == 0 or x.shape[1] % ALIGNMENT or not _dispatch.uses_kernels(x):
        return False
    # One comparison of the tokens, since compiled code is compiled again on each side of every one.
    return x.shape[0] >= max(LEAST_REUSE, -(-LEAST_WORK // max(x.shape[1] * width, 1)))


def padded_copy(parts: list[Tensor], dim: int, size: int, dtype: torch.dtype) -> Tensor:
    """Tensors of one shape, stacked along a new first dimension, with zeros added to their `dim` up to `size`."""
    shape, length = list(parts[0].shape), parts[0].shape[dim]
    shape[dim] = size
    stacked = parts[0].new_empty((len(parts), *shape), dtype=dtype)
    # Not F.pad, which writes everything twice and cannot cast.
    stacked.narrow(dim + 1, length, size - length).zero_()
    for index, part in enumerate(parts):
        stacked[index].narrow(dim, 0, length).copy_(part)
    return stacked

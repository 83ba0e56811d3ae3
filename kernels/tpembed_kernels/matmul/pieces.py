"""Copies several matrices from one flat buffer to another in one launch, as when LoRA's factors are packed."""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import ceil_div

_BLOCK = 1024
# A matrix's rows and columns, and then its offset and row stride in each of the two buffers.
Piece = tuple[int, int, int, int, int, int]


@triton.jit
def _copy_kernel(
    first_ptr: tl.tensor, second_ptr: tl.tensor, PIECES: tl.constexpr, BACK: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # Each piece's six numbers follow the last one's.
    for at in tl.static_range(0, len(PIECES), 6):
        rows, cols, inside = index // PIECES[at + 1], index % PIECES[at + 1], index < PIECES[at] * PIECES[at + 1]
        first = first_ptr + PIECES[at + 2] + rows * PIECES[at + 3] + cols
        second = second_ptr + PIECES[at + 4] + rows * PIECES[at + 5] + cols
        if BACK:
            tl.store(first, tl.load(second, mask=inside), mask=inside)
        else:
            tl.store(second, tl.load(first, mask=inside), mask=inside)


@functools.cache
def _launcher(pieces: tuple[Piece, ...], back: bool) -> tuple[Launcher, int]:
    programs = ceil_div(max((each[0] * each[1] for each in pieces), default=0), _BLOCK)
    return Launcher(_copy_kernel, PIECES=sum(pieces, ()), BACK=back, BLOCK=_BLOCK), programs


def copy_pieces(first: torch.Tensor, second: torch.Tensor, pieces: tuple[Piece, ...], back: bool) -> None:
    """Copy each piece from `first` to `second`, or with `back` the other way. No piece may be empty."""
    launcher, programs = _launcher(pieces, back)
    launcher(programs, first.device, (first, second))

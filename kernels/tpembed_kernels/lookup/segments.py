"""Summing rows in segments, in a fixed order and without atomics: a bag's rows, or the gradients of one key.

The items are cut into chunks of equal length, so the work is even however long the segments are. One kernel sums each
chunk's part of each segment. A part that continues an earlier chunk's segment is a spill, which a second kernel adds.
"""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.lookup.gather import with_adjacent_columns
from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import block_width, ceil_div, tile_indices

_CHUNK = tl.constexpr(64)
_MOST_COLS = 512
# The elements in a tile, and its warps: of the chunks that a program walks side by side, of spills, and of products.
_SUM_TILE, _SUM_WARPS = 1024, 2
_SPILL_TILE, _SPILL_WARPS = 4096, 4
_DOT_TILE, _DOT_WARPS = 2048, 4


@triton.jit(do_not_specialize=["items", "start", "source_rows", "out_rows"])
def _sum_chunks_kernel(
    source_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    spills_ptr: tl.tensor,
    out_ptr: tl.tensor,
    items: tl.int64,
    start: tl.int64,
    source_rows: tl.int64,
    out_rows: tl.int64,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    MATH: tl.constexpr = out_ptr.dtype.element_ty
    chunk, cols = tile_indices(WIDTH, BLOCK_CHUNKS, BLOCK_COLS)
    chunk, cols = chunk[:, None], cols[None, :]
    first = chunk * _CHUNK
    continued = tl.load(segments_ptr + first - 1, mask=(first > 0) & (first < items), other=-1)
    segment = tl.load(segments_ptr + first, mask=first < items, other=-1)
    pick = tl.load(picks_ptr + first, mask=first < items, other=0)
    total = tl.zeros((BLOCK_CHUNKS, BLOCK_COLS), MATH)
    for step in range(tl.minimum(items, _CHUNK).to(tl.int32)):
        row = pick.to(tl.int64) - start
        counts = (segment >= 0) & (segment < out_rows)
        owned = counts & (row >= 0) & (row < source_rows)
        values = tl.load(source_ptr + row * STRIDE + cols, mask=owned & (cols < WIDTH), other=0.0).to(MATH)
        # A step ahead, so that the next row's load need not wait for its address.
        more = (first + step + 1 < items) & (step + 1 < _CHUNK)
        following = tl.load(segments_ptr + first + step + 1, mask=more, other=-1)
        pick = tl.load(picks_ptr + first + step + 1, mask=more, other=0)
        if scales_ptr is not None:
            values *= tl.load(scales_ptr + first + step, mask=owned, other=0.0).to(MATH)
        total += values
        ends = following != segment
        stored = ends & counts & (cols < WIDTH)
        tl.store(spills_ptr + chunk * WIDTH + cols, total, mask=stored & (segment == continued))
        tl.store(out_ptr + segment.to(tl.int64) * WIDTH + cols, total, mask=stored & (segment != continued))
        total = tl.where(ends, 0.0, total)
        segment = following


@triton.jit(do_not_specialize=["items", "out_rows"])
def _add_spills_kernel(
    segments_ptr: tl.tensor,
    spills_ptr: tl.tensor,
    out_ptr: tl.tensor,
    items: tl.int64,
    out_rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    strips = tl.cdiv(WIDTH, BLOCK_COLS)
    chunk = (tl.program_id(0) // strips).to(tl.int64) + 1
    cols = (tl.program_id(0) % strips) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    segment = tl.load(segments_ptr + chunk * _CHUNK)
    spills = tl.load(segments_ptr + chunk * _CHUNK - 1) == segment
    spilled_before = tl.load(segments_ptr + (chunk - 1) * _CHUNK - 1, mask=chunk > 1, other=-1) == segment
    # The program of a segment's first spill adds them all.
    if spills & (spilled_before == 0) & (segment >= 0) & (segment < out_rows):
        total = tl.zeros((BLOCK_CHUNKS, BLOCK_COLS), out_ptr.dtype.element_ty)
        while tl.load(segments_ptr + chunk * _CHUNK, mask=chunk * _CHUNK < items, other=-1) == segment:
            chunks = (chunk + tl.arange(0, BLOCK_CHUNKS))[:, None]
            same = tl.load(segments_ptr + chunks * _CHUNK, mask=chunks * _CHUNK < items, other=-1) == segment
            total += tl.load(spills_ptr + chunks * WIDTH + cols[None, :], mask=same & (cols < WIDTH)[None, :], other=0)
            chunk += BLOCK_CHUNKS
        row_ptrs = out_ptr + segment.to(tl.int64) * WIDTH + cols
        tl.store(row_ptrs, tl.load(row_ptrs, mask=cols < WIDTH) + tl.sum(total, axis=0), mask=cols < WIDTH)


@triton.jit(do_not_specialize=["items", "start", "source_rows"])
def _dot_kernel(
    source_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    items: tl.int64,
    start: tl.int64,
    source_rows: tl.int64,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * BLOCK_ITEMS + tl.arange(0, BLOCK_ITEMS)
    row = tl.load(picks_ptr + item, mask=item < items, other=-1).to(tl.int64) - start
    segment = tl.load(segments_ptr + item, mask=item < items, other=0).to(tl.int64)
    owned = (row >= 0) & (row < source_rows)
    total = tl.zeros((BLOCK_ITEMS, BLOCK_COLS), out_ptr.dtype.element_ty)
    for first in range(0, WIDTH, BLOCK_COLS):
        cols = (first + tl.arange(0, BLOCK_COLS))[None, :]
        mask = owned[:, None] & (cols < WIDTH)
        values = tl.load(source_ptr + row[:, None] * STRIDE + cols, mask=mask, other=0.0).to(total.dtype)
        total += values * tl.load(grad_ptr + segment[:, None] * WIDTH + cols, mask=mask, other=0.0)
    tl.store(out_ptr + item, tl.sum(total, axis=1), mask=item < items)


@functools.cache
def _plan(width: int, stride: int) -> tuple[Launcher, Launcher, int, int]:
    """Return the two launchers, the chunks that a program sums, and the strips across a row."""
    cols = block_width(width, _MOST_COLS)
    chunks, shared = min(_SUM_TILE // cols, 16 * _SUM_WARPS), {"WIDTH": width, "BLOCK_COLS": cols}
    return (
        Launcher(_sum_chunks_kernel, STRIDE=stride, BLOCK_CHUNKS=chunks, num_warps=_SUM_WARPS, **shared),
        Launcher(_add_spills_kernel, BLOCK_CHUNKS=min(_SPILL_TILE // cols, 128), num_warps=_SPILL_WARPS, **shared),
        chunks,
        ceil_div(width, cols),
    )


def sum_segments(
    out: torch.Tensor,
    source: torch.Tensor,
    picks: torch.Tensor,
    start: int,
    segments: torch.Tensor,
    scales: torch.Tensor | None,
    length: int = 0,
) -> None:
    """Set `out[s]` to the sum of `source[picks[i] - start] * scales[i]` over the items `i` with `segments[i] == s`.

    Equal `segments` must be adjacent, and `out` contiguous. Rows outside `source` are zeros, segments outside `out` are
    skipped, and a row of `out` that has no item is left as it is. The sums are in the dtype of `out`.

    Args:
        length: The number of items in every segment, or 0 if that varies.
    """
    (source, stride), items, (count, width) = with_adjacent_columns(source), picks.shape[0], out.shape
    sum_chunks, add_spills, chunks_a_program, strips = _plan(width, stride)
    chunks, segments = ceil_div(items, _CHUNK.value), segments.contiguous()
    spills = out.new_empty(chunks, width)
    sum_chunks(
        ceil_div(chunks, chunks_a_program) * strips,
        out.device,
        (source, picks.contiguous(), segments, None if scales is None else scales.contiguous(), spills, out),
        (items, start, source.shape[0], count),
    )
    if length == 0 or _CHUNK.value % length:
        add_spills(max(chunks - 1, 0) * strips, out.device, (segments, spills, out), (items, count))


@functools.cache
def _dot_plan(width: int, stride: int) -> tuple[Launcher, int]:
    cols = block_width(width, _MOST_COLS)
    items = _DOT_TILE // cols
    constants = {"WIDTH": width, "STRIDE": stride, "BLOCK_ITEMS": items, "BLOCK_COLS": cols}
    return Launcher(_dot_kernel, num_warps=_DOT_WARPS, **constants), items


def dot_rows(
    source: torch.Tensor, picks: torch.Tensor, start: int, segments: torch.Tensor, grad: torch.Tensor
) -> torch.Tensor:
    """The gradient of `sum_segments` for its scales: each item's row of `source` times its segment's row of `grad`."""
    (source, stride), out = with_adjacent_columns(source), grad.new_empty(len(picks))
    launch, items_a_program = _dot_plan(source.shape[1], stride)
    launch(
        ceil_div(len(picks), items_a_program),
        out.device,
        (source, picks.contiguous(), segments.contiguous(), grad.contiguous(), out),
        (len(picks), start, len(source)),
    )
    return out

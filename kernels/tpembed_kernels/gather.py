"""The masked gather: an id's row if this shard owns it, zeros if not."""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime import as_matrix, launch, math_dtype, tiling
from tpembed_kernels.tiles import tile_indices


@triton.jit(do_not_specialize=["tokens", "start", "owned_rows", "vocab_size"])
def _gather_kernel(
    ids_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.int64,
    width: int,
    table_stride: tl.int64,
    start: tl.int64,
    owned_rows: tl.int64,
    vocab_size: tl.int64,
    CHECK_IDS: tl.constexpr,
    SCALE: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    token, cols = tile_indices(width, BLOCK_ROWS, BLOCK_COLS)
    ids = tl.load(ids_ptr + token, mask=token < tokens, other=0).to(tl.int64)
    row = ids - start
    inside = (token < tokens)[:, None] & (cols < width)[None, :]
    owned = ((row >= 0) & (row < owned_rows))[:, None]
    values = tl.load(table_ptr + row[:, None] * table_stride + cols[None, :], mask=inside & owned, other=0.0)
    if SCALE is not None:
        values = values.to(MATH) * SCALE
    tl.store(out_ptr + token[:, None] * width + cols[None, :], values, mask=inside)
    if CHECK_IDS:
        tl.device_assert((ids >= 0) & (ids < vocab_size), "tpembed: an id is outside [0, num_embeddings)")


def gather_rows(
    ids: torch.Tensor, table: torch.Tensor, start: int, vocab_size: int | None, scale: float | None
) -> torch.Tensor:
    """Row `id - start` of `table` for each id. Given `vocab_size`, an id outside it is a device-side assertion."""
    table = as_matrix(table)
    owned_rows, width = table.shape
    out = table.new_empty((*ids.shape, width))
    programs, block_rows, block_cols = tiling(ids.numel(), width, tile_size=4096, max_width=4096)
    launch(
        _gather_kernel,
        programs,
        table.device,
        ids.contiguous(),
        table,
        out,
        ids.numel(),
        width,
        table.stride(0),
        start,
        owned_rows,
        vocab_size or 0,
        CHECK_IDS=vocab_size is not None,
        SCALE=scale,
        MATH=math_dtype(table.dtype),
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
        # Triton drops assertions outside debug mode, which would otherwise also check every integer sum.
        debug=True,
        sanitize_overflow=False,
    )
    return out

"""The gather behind every lookup: an id's row if this shard owns it, zeros if not.

Features are chosen at compile time, so a lookup pays only for its own: a ragged batch's token count and position rows,
a quantized table's decoder, a scale, and the range check.
"""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.lookup.packed_rows import decode_rows
from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import block_width, ceil_div, math_dtype

# A `RaggedBatch`'s three buffers, the position table if there is one, and the position offset.
Ragged = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, int]

_SIZES = ["tokens", "start", "owned_rows", "vocab_size", "padding_id", "sequences", "positions", "position_offset"]


@triton.jit(do_not_specialize=_SIZES)
def _gather_kernel(
    ids_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    token_sequence_ptr: tl.tensor,
    position_table_ptr: tl.tensor,
    tokens: tl.int64,
    start: tl.int64,
    owned_rows: tl.int64,
    vocab_size: tl.int64,
    padding_id: tl.int64,
    sequences: tl.int64,
    positions: tl.int64,
    position_offset: tl.int64,
    WIDTH: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALIGNED_ROWS: tl.constexpr,
    CHECK_IDS: tl.constexpr,
    SCALE: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (WIDTH + BLOCK_COLS - 1) // BLOCK_COLS
    if position_table_ptr is None:
        down, strip = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS
    else:
        # A strip of columns at a time, so that a position's row is still in L2 when the next sequence needs it.
        tiles_down = tl.num_programs(0) // STRIPS
        down, strip = tl.program_id(0) % tiles_down, tl.program_id(0) // tiles_down
    token = (down.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    cols = strip * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    in_width = (cols < WIDTH)[None, :]
    in_batch = token < tokens
    ids = tl.load(ids_ptr + token, mask=in_batch, other=0).to(tl.int64)
    real = in_batch
    if counts_ptr is not None:
        count = tl.load(counts_ptr)
        real &= token < count
    row = ids - start
    owned = real & (row >= 0) & (row < owned_rows)
    if position_table_ptr is not None:
        sequence = tl.load(token_sequence_ptr + token, mask=in_batch, other=0).to(tl.int64)
        in_sequence = (sequence >= 0) & (sequence < sequences)
        owned &= in_sequence
        first = tl.load(sequences_ptr + sequence * 4, mask=owned, other=0)
        seen = tl.load(sequences_ptr + sequence * 4 + 2, mask=owned, other=0)

    row_ptr = table_ptr + row * TABLE_STRIDE
    if LAYOUT is None:
        values = tl.load(row_ptr + cols[None, :], mask=owned & in_width, other=0)
    else:
        COLS_A_STORE: tl.constexpr = 128 // out_ptr.dtype.element_ty.primitive_bitwidth
        owned &= ids != padding_id
        values = decode_rows(row_ptr, owned, strip, WIDTH, LAYOUT, ALIGNED_ROWS, MATH, BLOCK_COLS, COLS_A_STORE)
    if position_table_ptr is not None:
        # Only the rank that owns the token adds the position's row, so the all-reduce counts it once and rounds once.
        position = tl.minimum(tl.maximum(token - first + seen + position_offset, 0), positions - 1)
        position_ptr = position_table_ptr + position * POSITION_STRIDE
        values = values.to(MATH) + tl.load(position_ptr + cols[None, :], mask=owned & in_width, other=0).to(MATH)
    if SCALE is not None:
        values = values.to(MATH) * SCALE
    # Evict the output first, so that frequent table rows stay in L2. Wide rows with positions are faster without this.
    EVICTION: tl.constexpr = "" if position_table_ptr is not None and WIDTH > 1024 else "evict_first"
    tl.store(out_ptr + token * WIDTH + cols[None, :], values, mask=in_batch & in_width, eviction_policy=EVICTION)

    if CHECK_IDS:
        tl.device_assert(~real | ((ids >= 0) & (ids < vocab_size)), "tpembed: an id is outside [0, num_embeddings)")
        if counts_ptr is not None:
            tl.device_assert((count >= 0) & (count <= tokens), "tpembed: the batch's token count does not fit its ids")
        if position_table_ptr is not None:
            tl.device_assert(~real | in_sequence, "tpembed: a token belongs to no sequence of the batch")


def _tile(width: int, itemsize: int, with_positions: bool) -> tuple[int, int, int]:
    """Choose a tile's rows and columns, and the number of warps."""
    if with_positions:
        cols = block_width(width, 256)
        return 2048 // cols, cols, 4
    cols = block_width(width, 4096)
    # Widths such as 768 and 5120 are cut evenly, so that no thread idles.
    if 128 <= width & -width < cols:
        cols = width & -width
    return max(8192 // itemsize // cols, 1), cols, 4


@functools.cache
def plan(
    width: int,
    dtype: torch.dtype,
    table_stride: int,
    position_stride: int,
    layout: str | None,
    aligned_rows: bool,
    check_ids: bool,
    scale: float | None,
) -> tuple[Launcher, int, int]:
    """Return the gather's `Launcher` for these settings, the rows in a tile, and the tiles across a row."""
    rows, cols, warps = _tile(width, dtype.itemsize, position_stride > 0)
    launch = Launcher(
        _gather_kernel,
        WIDTH=width,
        TABLE_STRIDE=table_stride,
        POSITION_STRIDE=position_stride,
        LAYOUT=layout,
        ALIGNED_ROWS=aligned_rows,
        CHECK_IDS=check_ids,
        SCALE=scale,
        MATH=math_dtype(dtype),
        BLOCK_ROWS=rows,
        BLOCK_COLS=cols,
        num_warps=warps,
        # Triton keeps assertions only in debug mode, which by default also checks integer arithmetic for overflow.
        debug=True,
        sanitize_overflow=False,
    )
    return launch, rows, ceil_div(width, cols)


def gather_rows(
    ids: torch.Tensor,
    table: torch.Tensor,
    out: torch.Tensor | None,
    start: int,
    vocab_size: int | None,
    scale: float | None = None,
    ragged: Ragged | None = None,
    layout: str | None = None,
    padding_id: int = -1,
) -> torch.Tensor:
    """Gather row `id - start` of `table` for each id. Given `vocab_size`, a device-side assertion checks the ids.

    `out` must be contiguous. With a `layout` the table is packed bytes, `out` is needed, and `padding_id` gives zeros.
    """
    owned_rows, width = table.shape
    table, table_stride = with_adjacent_columns(table)
    if out is None:
        out = table.new_empty(*ids.shape, width)
    aligned_rows = True
    if layout is not None:
        aligned_rows = (table.data_ptr() | table_stride | width) % (2 if layout == "torch4" else 4) == 0
        width = out.shape[-1]
    counts = sequences = token_sequence = position_table = None
    sequence_count = positions = position_stride = offset = 0
    if ragged is not None:
        counts, all_sequences, all_token_sequences, position_table, offset = ragged
        if position_table is not None:
            sequences, token_sequence = all_sequences, all_token_sequences
            sequence_count, positions = sequences.numel() // 4, position_table.shape[0]
            position_table, position_stride = with_adjacent_columns(position_table)
    launch, tile_rows, tiles_across = plan(
        width, out.dtype, table_stride, position_stride, layout, aligned_rows, vocab_size is not None, scale
    )
    tokens = ids.numel()
    launch(
        -(-tokens // tile_rows) * tiles_across,
        table.device,
        (ids.contiguous(), table, out, counts, sequences, token_sequence, position_table),
        (tokens, start, owned_rows, vocab_size or 0, padding_id, sequence_count, positions, offset),
    )
    return out


def with_adjacent_columns(table: torch.Tensor) -> tuple[torch.Tensor, int]:
    row_stride, column_stride = table.stride()
    return (table, row_stride) if column_stride == 1 else (table.contiguous(), table.shape[1])

"""Casts a matmul's output gradient to e5m2, once for each of the two backward matmuls, in one pass.

Each copy has one scale, a power of two. It is guessed from a sample of the tiles with room to spare, the pass measures
the true maximum as it casts, and a last launch casts again only if the guess was too small. No value ever saturates.
"""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.activation.swiglu import activate
from tpembed_kernels.matmul.fp8_rows import SMALLEST_BITS, store_transposed
from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import ceil_div, largest_magnitude_bits

_SAMPLE, _CAST, _CORRECT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_SAMPLE_EVERY = tl.constexpr(37)
# e5m2 spans 30 powers of two, of which the guess may leave 6 unused.
_HEADROOM = tl.constexpr(64.0)
_LARGEST_POWER = tl.constexpr(32768.0)
_TILE_ROWS, _TILE_COLS = 64, 32


@triton.jit
def _power_above(bits: tl.tensor) -> tl.tensor:
    """The next power of two above a magnitude, given its bits. Infinity and NaN give infinity, so matmuls give NaN."""
    return 2 * tl.maximum(bits & 0x7F800000, SMALLEST_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _cast_tile(
    grad: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    end: int,
    matrices: tl.tuple,
    sizes: tl.tuple,
    limits: tl.tensor,
    STAGE: tl.constexpr,
) -> tl.tensor:
    """Store one tile of both copies, in the columns before `end`, and return the bits of their largest values."""
    row_scales_ptr, col_scales_ptr, out_ptr, transposed_ptr = matrices
    tokens, out_width = sizes
    by_column = grad * tl.load(col_scales_ptr + cols, mask=cols < end, other=0.0)[None, :]
    by_row = grad * tl.load(row_scales_ptr + rows, mask=rows < tokens, other=0.0)[:, None]
    if STAGE != _SAMPLE:
        column_factor, row_factor = tl.split(1 / (limits / _LARGEST_POWER))
        inside = (rows < tokens)[:, None] & (cols < end)[None, :]
        tl.store(out_ptr + rows[:, None] * out_width + cols[None, :], by_column * column_factor, mask=inside)
        store_transposed(transposed_ptr, by_row * row_factor, rows, cols, tokens, end)
    return tl.join(largest_magnitude_bits(by_column), largest_magnitude_bits(by_row))


@triton.jit(do_not_specialize=["tokens"])
def _gradient_kernel(
    grad_ptr: tl.tensor,
    both_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    col_scales_ptr: tl.tensor,
    hidden_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tokens: tl.int64,
    WIDTH: tl.constexpr,
    STAGE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, BLOCK_ROWS).to(tl.int32) * tl.cdiv(WIDTH, BLOCK_COLS)
    copies = tl.arange(0, 2)
    # Scratch: the two copies' sampled maxima, then their true maxima if those exceed the guess.
    maxima_ptr = (scales_ptr + 12).to(tl.pointer_type(tl.int32))
    limits = _power_above(tl.load(maxima_ptr + copies)) * _HEADROOM
    if STAGE == _CORRECT:
        needed = _power_above(tl.load(maxima_ptr + 2 + copies))
        tiles *= tl.max((needed > limits).to(tl.int32))
        limits = tl.maximum(limits, needed)
        if tl.program_id(0) == 0:
            tl.store(scales_ptr + 4 * copies, limits / _LARGEST_POWER)
            tl.store(scales_ptr + 8, 1.0)

    matrices = row_scales_ptr, col_scales_ptr, out_ptr, transposed_ptr
    sizes = tokens, WIDTH * (1 if both_ptr is None else 2)
    every: tl.constexpr = _SAMPLE_EVERY if STAGE == _SAMPLE else 1
    for tile in range(tl.program_id(0) * every, tiles, tl.num_programs(0) * every):
        band = tl.cast(tile // tl.cdiv(WIDTH, BLOCK_COLS), tl.int64)
        rows = band * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        cols = tile % tl.cdiv(WIDTH, BLOCK_COLS) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
        inside = (rows < tokens)[:, None] & (cols < WIDTH)[None, :]
        grad = tl.load(grad_ptr + rows[:, None] * WIDTH + cols[None, :], mask=inside, other=0.0).to(tl.float32)
        if both_ptr is None:
            largest = _cast_tile(grad, rows, cols, WIDTH, matrices, sizes, limits, STAGE)
        else:
            a_ptrs = both_ptr + rows[:, None] * 2 * WIDTH + cols[None, :]
            a = tl.load(a_ptrs, mask=inside, other=0.0).to(tl.float32)
            b = tl.load(a_ptrs + WIDTH, mask=inside, other=0.0).to(tl.float32)
            activated, slope = activate(a, ACTIVATION)
            grad_a, grad_b = grad * b * slope, grad * activated
            if STAGE == _CAST:
                factors = 1 / tl.load(hidden_scales_ptr + rows, mask=rows < tokens, other=1.0)
                store_transposed(hidden_ptr, activated * b * factors[:, None], rows, cols, tokens, WIDTH)
                if sums_ptr is not None:
                    tl.store(sums_ptr + band * 2 * WIDTH + cols, tl.sum(grad_a, 0), mask=cols < WIDTH)
                    tl.store(sums_ptr + band * 2 * WIDTH + WIDTH + cols, tl.sum(grad_b, 0), mask=cols < WIDTH)
            largest = tl.maximum(
                _cast_tile(grad_a, rows, cols, WIDTH, matrices, sizes, limits, STAGE),
                _cast_tile(grad_b, rows, WIDTH + cols, 2 * WIDTH, matrices, sizes, limits, STAGE),
            )
        if STAGE == _SAMPLE:
            tl.atomic_max(maxima_ptr + copies, largest, sem="relaxed")
        elif STAGE == _CAST:
            tl.atomic_max(maxima_ptr + 2 + copies, largest, mask=_power_above(largest) > limits, sem="relaxed")


@functools.cache
def _stages(width: int, activation: str | None) -> list[Launcher]:
    shared = {"WIDTH": width, "ACTIVATION": activation, "BLOCK_ROWS": _TILE_ROWS, "BLOCK_COLS": _TILE_COLS}
    return [Launcher(_gradient_kernel, STAGE=stage.value, **shared) for stage in (_SAMPLE, _CAST, _CORRECT)]


def cast_gradient(
    grad: torch.Tensor,
    row_scales: torch.Tensor,
    col_scales: torch.Tensor,
    out: torch.Tensor,
    transposed: torch.Tensor,
    scales: torch.Tensor,
    *,
    activation: str | None = None,
    both: torch.Tensor | None = None,
    hidden_scales: torch.Tensor | None = None,
    hidden: torch.Tensor | None = None,
    sum_columns: bool = False,
) -> torch.Tensor | None:
    """Cast `grad * col_scales` into `out`, and `(grad * row_scales[:, None]).T` into the zero-padded `transposed`.

    `scales` must be 4 x 4 zeros. Its first column gets the two copies' scales and a 1, and its last row is scratch.
    Given the pre-activations `both`, first backpropagate `grad` through the activation, and write the activation's
    output to `hidden` as `cast_transposed` would. With `sum_columns`, return that gradient's column sums.
    """
    tokens, width = grad.shape
    bands = ceil_div(tokens, _TILE_ROWS)
    tiles = bands * ceil_div(width, _TILE_COLS)
    sums = grad.new_empty((bands, 2 * width), dtype=torch.float32) if sum_columns else None
    tensors = grad, both, row_scales, col_scales, hidden_scales, out, transposed, hidden, sums, scales
    sample, cast, correct = _stages(width, activation)
    sample(ceil_div(tiles, _SAMPLE_EVERY.value), grad.device, tensors, (tokens,))
    cast(tiles, grad.device, tensors, (tokens,))
    # The correction usually has nothing to do, and a small grid exits sooner.
    correct(min(tiles, 1024), grad.device, tensors, (tokens,))
    return None if sums is None else sums.sum(0)

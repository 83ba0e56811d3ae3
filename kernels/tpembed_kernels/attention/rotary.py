"""From rows `[queries | keys | values]` to three tensors of heads, with per-head RMSNorm and RoPE, and back.

A program takes a tile of tokens and heads. RoPE turns a head's feature `i` with feature `i + HALF`, so a head is read
in three pieces: the low half, the high half, and the rest, which a partial RoPE leaves as it is.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.partial_sums import empty_partials, sum_partials
from tpembed_kernels.runtime.tiles import ceil_div, math_dtype

_TILE, _MOST_HEADS = 2048, 8
# With norms, a program of the backward pass writes a partial gradient of their weight, so it takes many tiles.
_MOST_PROGRAMS = 4096


@triton.jit
def _load_piece(ptrs: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, MATH: tl.constexpr) -> tl.tensor:
    if SIZE == 0:
        piece = tl.zeros((1, 1, 1), MATH)
    else:
        cols = tl.arange(0, triton.next_power_of_2(SIZE))[None, None, :]
        piece = tl.load(ptrs + cols, mask=inside & (cols < SIZE), other=0.0).to(MATH)
    return piece


@triton.jit
def _store_piece(ptrs: tl.tensor, piece: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> None:
    if SIZE > 0:
        cols = tl.arange(0, triton.next_power_of_2(SIZE))[None, None, :]
        tl.store(ptrs + cols, piece, mask=inside & (cols < SIZE))


@triton.jit
def _load(
    ptrs: tl.tensor, inside: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr, MATH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    low, high = _load_piece(ptrs, inside, HALF, MATH), _load_piece(ptrs + HALF, inside, HALF, MATH)
    return low, high, _load_piece(ptrs + 2 * HALF, inside, DIM - 2 * HALF, MATH)


@triton.jit
def _store(
    ptrs: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    rest: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    _store_piece(ptrs, low, inside, HALF)
    _store_piece(ptrs + HALF, high, inside, HALF)
    _store_piece(ptrs + 2 * HALF, rest, inside, DIM - 2 * HALF)


@triton.jit
def _mean(halves: tl.tensor, rest: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return (tl.sum(halves, 2, keep_dims=True) + tl.sum(rest, 2, keep_dims=True)) / DIM


@triton.jit
def _over_heads(piece: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(piece, 0, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _tile(ALL_HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's band of tokens, its first head, and its heads. They are all queries, all keys or all values."""
    program = tl.program_id(0)
    first = program % (ALL_HEADS // BLOCK_HEADS) * BLOCK_HEADS
    return (program // (ALL_HEADS // BLOCK_HEADS)).to(tl.int64), first, first + tl.arange(0, BLOCK_HEADS)[None, :, None]


@triton.jit
def _angles(rows: tl.tensor, positions: tl.tensor, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr) -> tl.tensor:
    """Where the tokens' angles start. Each head loads its own copy, which spares a trip through shared memory."""
    return rows % positions * (2 * HALF) + tl.zeros((1, BLOCK_HEADS, 1), tl.int64)


@triton.jit
def _turn(
    x_ptrs: tl.tensor,
    out_ptrs: tl.tensor,
    weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    angles: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    low, high, rest = _load(x_ptrs, inside, DIM, HALF, MATH)
    if HALF > 0:
        cos_low, cos_high, _ = _load(cos_ptr + angles, inside, 2 * HALF, HALF, MATH)
        sin_low, sin_high, _ = _load(sin_ptr + angles, inside, 2 * HALF, HALF, MATH)
    if weight_ptr is not None:
        weight_low, weight_high, weight_rest = _load(weight_ptr, tl.full((1, 1, 1), 1, tl.int1), DIM, HALF, MATH)
        inverse = tl.rsqrt(_mean(low * low + high * high, rest * rest, DIM) + EPS)
        low = low * inverse * (weight_low + OFFSET)
        high = high * inverse * (weight_high + OFFSET)
        rest = rest * inverse * (weight_rest + OFFSET)
    if HALF > 0:
        low, high = low * cos_low - high * sin_low, high * cos_high + low * sin_high
    _store(out_ptrs, low, high, rest, inside, DIM, HALF)


@triton.jit
def _zeros(rows: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr, MATH: tl.constexpr) -> tl.tensor:
    """In the shape of a piece's products."""
    return tl.zeros((rows.shape[0], heads.shape[1], triton.next_power_of_2(max(SIZE, 1))), MATH)


@triton.jit
def _turn_back(
    grad_ptrs: tl.tensor,
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    place: tl.tuple,
    GRAD_HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    start, stop, steps, heads, positions, partial_row = place
    always = tl.full((1, 1, 1), 1, tl.int1)
    sum_low, sum_high = _zeros(steps, heads, HALF, MATH), _zeros(steps, heads, HALF, MATH)
    sum_rest = _zeros(steps, heads, DIM - 2 * HALF, MATH)
    if weight_ptr is not None:
        weight_low, weight_high, weight_rest = _load(weight_ptr, always, DIM, HALF, MATH)
    while start < stop:
        rows = start + steps
        places, inside = (rows * ALL_HEADS + heads) * DIM, rows < stop
        low, high, rest = _load(grad_ptrs + rows * (GRAD_HEADS * DIM), inside, DIM, HALF, MATH)
        if weight_ptr is not None:
            x_low, x_high, x_rest = _load(x_ptr + places, inside, DIM, HALF, MATH)
        if HALF > 0:
            angles = _angles(rows, positions, HALF, heads.shape[1])
            cos_low, cos_high, _ = _load(cos_ptr + angles, inside, 2 * HALF, HALF, MATH)
            sin_low, sin_high, _ = _load(sin_ptr + angles, inside, 2 * HALF, HALF, MATH)
            low, high = low * cos_low + high * sin_high, high * cos_high - low * sin_low
        if weight_ptr is not None:
            # With no epsilon, the tokens past the end would be 0 / 0.
            squares = _mean(x_low * x_low + x_high * x_high, x_rest * x_rest, DIM)
            inverse = tl.where(inside, tl.rsqrt(squares + EPS), 0.0)
            x_low, x_high, x_rest = x_low * inverse, x_high * inverse, x_rest * inverse
            sum_low, sum_high, sum_rest = sum_low + low * x_low, sum_high + high * x_high, sum_rest + rest * x_rest
            low, high, rest = low * (weight_low + OFFSET), high * (weight_high + OFFSET), rest * (weight_rest + OFFSET)
            along = _mean(low * x_low + high * x_high, rest * x_rest, DIM)
            low = (low - x_low * along) * inverse
            high = (high - x_high * along) * inverse
            rest = (rest - x_rest * along) * inverse
        _store(out_ptr + places, low, high, rest, inside, DIM, HALF)
        start += steps.shape[0]
    if partials_ptr is not None:
        sums = _over_heads(sum_low), _over_heads(sum_high), _over_heads(sum_rest)
        _store(partials_ptr + partial_row * DIM, sums[0], sums[1], sums[2], always, DIM, HALF)


@triton.jit(do_not_specialize=["tokens", "positions"])
def _forward_kernel(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    tokens: tl.int64,
    positions: tl.int64,
    Q: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    band, first, heads = _tile(Q + 2 * KV, BLOCK_HEADS)
    rows = band * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None, None]
    x_ptrs, inside = x_ptr + (rows * (Q + 2 * KV) + heads) * DIM, rows < tokens
    angles = _angles(rows, positions, HALF, BLOCK_HEADS)
    if first < Q:
        q_ptrs = q_ptr + (rows * Q + heads) * DIM
        _turn(x_ptrs, q_ptrs, q_weight_ptr, cos_ptr, sin_ptr, angles, inside, DIM, HALF, EPS, OFFSET, MATH)
    elif first < Q + KV:
        k_ptrs = k_ptr + (rows * KV + heads - Q) * DIM
        _turn(x_ptrs, k_ptrs, k_weight_ptr, cos_ptr, sin_ptr, angles, inside, DIM, HALF, EPS, OFFSET, MATH)
    else:
        _store_piece(v_ptr + (rows * KV + heads - Q - KV) * DIM, _load_piece(x_ptrs, inside, DIM, MATH), inside, DIM)


@triton.jit(do_not_specialize=["tokens", "positions", "tokens_each"])
def _backward_kernel(
    grad_x_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    tokens: tl.int64,
    positions: tl.int64,
    tokens_each: tl.int64,
    Q: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    ALL: tl.constexpr = Q + 2 * KV
    band, first, heads = _tile(ALL, BLOCK_HEADS)
    start, steps = band * tokens_each, tl.arange(0, BLOCK_TOKENS)[:, None, None]
    stop = tl.minimum(start + tokens_each, tokens)
    # The queries' partial gradients come first.
    place = start, stop, steps, heads, positions, first // BLOCK_HEADS * tl.cdiv(tokens, tokens_each) + band
    # fmt: off
    if first < Q:
        _turn_back(grad_q_ptr + heads * DIM, grad_x_ptr, x_ptr, q_weight_ptr, partials_ptr, cos_ptr, sin_ptr, place,
                   Q, ALL, DIM, HALF, EPS, OFFSET, MATH)
    elif first < Q + KV:
        _turn_back(grad_k_ptr + (heads - Q) * DIM, grad_x_ptr, x_ptr, k_weight_ptr, partials_ptr, cos_ptr, sin_ptr,
                   place, KV, ALL, DIM, HALF, EPS, OFFSET, MATH)
    else:
        _turn_back(grad_v_ptr + (heads - Q - KV) * DIM, grad_x_ptr, None, None, None, None, None, place,
                   KV, ALL, DIM, 0, EPS, OFFSET, MATH)
    # fmt: on


Tensors = list[torch.Tensor]


class _Tiling(NamedTuple):
    forward: Launcher
    backward: Launcher
    tile_tokens: int
    # How many tiles across the queries have, and how many the keys or the values.
    query_tiles: int
    key_tiles: int


@functools.cache
def _tiling(heads: int, shared: int, dim: int, half: int, dtype: torch.dtype, eps: float, offset: float) -> _Tiling:
    tile_heads = math.gcd(heads, shared, _MOST_HEADS)
    tokens = max(_TILE // (tile_heads << (dim - 1).bit_length()), 1)
    options = {"Q": heads, "KV": shared, "DIM": dim, "HALF": half, "EPS": eps, "OFFSET": offset}
    options |= {"MATH": math_dtype(dtype), "BLOCK_TOKENS": tokens, "BLOCK_HEADS": tile_heads}
    launchers = Launcher(_forward_kernel, **options), Launcher(_backward_kernel, **options)
    return _Tiling(*launchers, tokens, heads // tile_heads, shared // tile_heads)


def _plan(heads: Tensors, angles: Tensors, eps: float, offset: float) -> tuple[_Tiling, int, int]:
    """The tiling, and the numbers of tokens and of rows of angles."""
    (batch, length, count, dim), width = heads[0].shape, angles[0].shape[-1] if angles else 0
    tiling = _tiling(count, heads[1].shape[2], dim, width // 2, heads[0].dtype, eps, offset)
    return tiling, batch * length, angles[0].numel() // width if angles else 1


def forward(x: torch.Tensor, heads: Tensors, weights: Tensors, angles: Tensors, eps: float, offset: float) -> None:
    """Fill `heads`, which are the queries, keys and values. All tensors are contiguous.

    `weights` are the two norms', and `angles` the cosines and sines, whose rows repeat. Either list may be empty.
    """
    tiling, tokens, positions = _plan(heads, angles, eps, offset)
    programs = ceil_div(tokens, tiling.tile_tokens) * (tiling.query_tiles + 2 * tiling.key_tiles)
    tensors = x, *heads, *(weights or (None, None)), *(angles or (None, None))
    tiling.forward(programs, x.device, tensors, (tokens, positions))


def backward(
    grad_x: torch.Tensor,
    grad_weights: Tensors,
    grads: Tensors,
    x: torch.Tensor | None,
    weights: Tensors,
    angles: Tensors,
    eps: float,
    offset: float,
) -> None:
    """Fill `grad_x`, and `grad_weights` unless that list is empty. `x` is needed only with norms."""
    tiling, tokens, positions = _plan(grads, angles, eps, offset)
    across, tokens_each, partials = tiling.query_tiles + 2 * tiling.key_tiles, tiling.tile_tokens, None
    if grad_weights:
        tokens_each *= max(ceil_div(tokens * across, tokens_each * _MOST_PROGRAMS), 1)
    bands = ceil_div(tokens, tokens_each)
    if grad_weights:
        partials = empty_partials(grad_x, bands * (across - tiling.key_tiles), grads[0].shape[3])
    tensors = grad_x, *grads, x, partials, *(weights or (None, None)), *(angles or (None, None))
    tiling.backward(bands * across, grad_x.device, tensors, (tokens, positions, tokens_each))
    if partials is not None:
        sum_partials(partials, grad_weights[0], grad_weights[1], bands * tiling.query_tiles)

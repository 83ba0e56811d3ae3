"""From rows `[queries | keys | values]` to three tensors of heads, with per-head RMSNorm and RoPE, and back.

A program takes a tile of tokens and heads. RoPE turns a head's feature `i` with feature `i + HALF`, so a head is read
in three pieces: the low half, the high half, and the rest, which a partial RoPE leaves as it is.
"""

import math

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import ceil_div, math_dtype

_TILE, _MOST_HEADS = 2048, 8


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
def _tile(
    ALL_HEADS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens, its first head, and its heads. They are all queries, all keys or all values."""
    program = tl.program_id(0)
    rows = (program // (ALL_HEADS // BLOCK_HEADS)).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    first = program % (ALL_HEADS // BLOCK_HEADS) * BLOCK_HEADS
    return rows[:, None, None], first, first + tl.arange(0, BLOCK_HEADS)[None, :, None]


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
def _turn_back(
    grad_ptrs: tl.tensor,
    out_ptrs: tl.tensor,
    x_ptr: tl.tensor,
    places: tl.tensor,
    weight_ptr: tl.tensor,
    partials_ptr: tl.tensor,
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
    low, high, rest = _load(grad_ptrs, inside, DIM, HALF, MATH)
    if HALF > 0:
        cos_low, cos_high, _ = _load(cos_ptr + angles, inside, 2 * HALF, HALF, MATH)
        sin_low, sin_high, _ = _load(sin_ptr + angles, inside, 2 * HALF, HALF, MATH)
        low, high = low * cos_low + high * sin_high, high * cos_high - low * sin_low
    if weight_ptr is not None:
        always = tl.full((1, 1, 1), 1, tl.int1)
        x_low, x_high, x_rest = _load(x_ptr + places, inside, DIM, HALF, MATH)
        weight_low, weight_high, weight_rest = _load(weight_ptr, always, DIM, HALF, MATH)
        # With no epsilon, the tokens past the end would be 0 / 0.
        inverse = tl.where(inside, tl.rsqrt(_mean(x_low * x_low + x_high * x_high, x_rest * x_rest, DIM) + EPS), 0.0)
        x_low, x_high, x_rest = x_low * inverse, x_high * inverse, x_rest * inverse
        if partials_ptr is not None:
            sums = _over_heads(low * x_low), _over_heads(high * x_high), _over_heads(rest * x_rest)
            _store(partials_ptr + tl.program_id(0).to(tl.int64) * DIM, sums[0], sums[1], sums[2], always, DIM, HALF)
        low, high, rest = low * (weight_low + OFFSET), high * (weight_high + OFFSET), rest * (weight_rest + OFFSET)
        along = _mean(low * x_low + high * x_high, rest * x_rest, DIM)
        low = (low - x_low * along) * inverse
        high = (high - x_high * along) * inverse
        rest = (rest - x_rest * along) * inverse
    _store(out_ptrs, low, high, rest, inside, DIM, HALF)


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
    rows, first, heads = _tile(Q + 2 * KV, BLOCK_TOKENS, BLOCK_HEADS)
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


@triton.jit(do_not_specialize=["tokens", "positions"])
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
    rows, first, heads = _tile(Q + 2 * KV, BLOCK_TOKENS, BLOCK_HEADS)
    places, inside = (rows * (Q + 2 * KV) + heads) * DIM, rows < tokens
    out_ptrs, angles = grad_x_ptr + places, _angles(rows, positions, HALF, BLOCK_HEADS)
    # fmt: off
    if first < Q:
        _turn_back(grad_q_ptr + (rows * Q + heads) * DIM, out_ptrs, x_ptr, places, q_weight_ptr, partials_ptr,
                   cos_ptr, sin_ptr, angles, inside, DIM, HALF, EPS, OFFSET, MATH)
    elif first < Q + KV:
        _turn_back(grad_k_ptr + (rows * KV + heads - Q) * DIM, out_ptrs, x_ptr, places, k_weight_ptr, partials_ptr,
                   cos_ptr, sin_ptr, angles, inside, DIM, HALF, EPS, OFFSET, MATH)
    else:
        grad_v_ptrs = grad_v_ptr + (rows * KV + heads - Q - KV) * DIM
        _store_piece(out_ptrs, _load_piece(grad_v_ptrs, inside, DIM, MATH), inside, DIM)
    # fmt: on


Tensors = list[torch.Tensor]


class _Tiling:
    def __init__(self, heads: Tensors, angles: Tensors) -> None:
        self.heads, (self.key_value_heads, self.dim) = heads[0].shape[-2], heads[1].shape[-2:]
        self.tokens = heads[0].numel() // (self.heads * self.dim)
        self.half = angles[0].shape[-1] // 2 if angles else 0
        self.positions = angles[0].numel() // (2 * self.half) if angles else 1
        self.tile_heads = math.gcd(self.heads, self.key_value_heads, _MOST_HEADS)
        self.tile_tokens = max(_TILE // (self.tile_heads << (self.dim - 1).bit_length()), 1)
        self.grid = ceil_div(self.tokens, self.tile_tokens), (self.heads + 2 * self.key_value_heads) // self.tile_heads

    def launch(self, kernel: object, tensors: list[torch.Tensor | None], eps: float, offset: float) -> None:
        assert tensors[0] is not None
        launch(
            kernel,
            math.prod(self.grid),
            tensors[0].device,
            *(*tensors, self.tokens, self.positions),
            Q=self.heads,
            KV=self.key_value_heads,
            DIM=self.dim,
            HALF=self.half,
            EPS=eps,
            OFFSET=offset,
            MATH=math_dtype(tensors[0].dtype),
            BLOCK_TOKENS=self.tile_tokens,
            BLOCK_HEADS=self.tile_heads,
        )


def forward(x: torch.Tensor, heads: Tensors, weights: Tensors, angles: Tensors, eps: float, offset: float) -> None:
    """Fill `heads`, which are the queries, keys and values. All tensors are contiguous.

    `weights` are the two norms', and `angles` the cosines and sines, whose rows repeat. Either list may be empty.
    """
    tensors = [x, *heads, *(weights or (None, None)), *(angles or (None, None))]
    _Tiling(heads, angles).launch(_forward_kernel, tensors, eps, offset)


def backward(
    grad_x: torch.Tensor,
    grads: Tensors,
    x: torch.Tensor | None,
    weights: Tensors,
    angles: Tensors,
    eps: float,
    offset: float,
    wants_weights: bool,
) -> Tensors:
    """Fill `grad_x`. Returns the gradients of the weights, summed in a fixed order. `x` is needed only with norms."""
    tiling, wide = _Tiling(grads, angles), torch.promote_types(grad_x.dtype, torch.float32)
    partials = grad_x.new_empty((*tiling.grid, tiling.dim), dtype=wide) if wants_weights else None
    tensors = [grad_x, *grads, x, partials, *(weights or (None, None)), *(angles or (None, None))]
    tiling.launch(_backward_kernel, tensors, eps, offset)
    if partials is None:
        return []
    queries, keys = tiling.heads // tiling.tile_heads, tiling.key_value_heads // tiling.tile_heads
    return [partials[:, :queries].sum((0, 1)), partials[:, queries : queries + keys].sum((0, 1))]

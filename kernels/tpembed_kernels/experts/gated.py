"""The two grouped matmuls that gather their tokens, and have the gate or its gradient in the epilogue.

See `grouped.py` for the words. Weights are `[experts, outputs, inputs]`, with any strides.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tpembed_kernels.activation.swiglu import activate
from tpembed_kernels.experts.grouped import find_rows, multiply, row_tiles, tile_options
from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import ceil_div

Tensor = torch.Tensor
_GATE = ("ACTIVATION", "COLUMNS", "ALPHA", "LIMIT", "LIMIT_AFTER_ACTIVATION", "UP_OFFSET")


@triton.jit
def _columns(
    first: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns with the gate's inputs for `FEATURES` features from `first` on, and which of them exist."""
    if COLUMNS == "ungated":
        cols = first + tl.arange(0, FEATURES)
        inside = cols < WIDTH
    elif COLUMNS == "interleaved":
        cols = 2 * first + tl.arange(0, 2 * FEATURES)
        inside = cols < 2 * WIDTH
    else:
        both = tl.arange(0, 2 * FEATURES)
        features = first + both % FEATURES
        cols, inside = features + both // FEATURES * WIDTH, features < WIDTH
    return cols, inside


@triton.jit
def _split(pre: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if COLUMNS == "interleaved":
        pairs = tl.reshape(pre, (pre.shape[0], pre.shape[1] // 2, 2))
    else:
        pairs = tl.permute(tl.reshape(pre, (pre.shape[0], 2, pre.shape[1] // 2)), (0, 2, 1))
    return tl.split(pairs)


@triton.jit
def _join(a: tl.tensor, b: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    pairs = tl.join(a, b)
    if COLUMNS == "halves":
        pairs = tl.permute(pairs, (0, 2, 1))
    return tl.reshape(pairs, (a.shape[0], 2 * a.shape[1]))


@triton.jit
def _first_factor(
    a: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, AFTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The clamped activation and its derivative. The comparisons are such that a NaN passes."""
    if LIMIT is not None:
        limit = tl.full(a.shape, LIMIT, a.dtype)
        if not AFTER:
            clamped = a > limit
            a = tl.where(clamped, limit, a)
    if ACTIVATION == "relu":
        value, slope = tl.where(a < 0, 0.0, a), (a > 0).to(a.dtype)
    elif ACTIVATION == "relu2":
        positive = tl.where(a < 0, 0.0, a)
        value, slope = positive * positive, 2 * positive
    elif ALPHA == 1:
        value, slope = activate(a, ACTIVATION)
    else:
        value, slope = activate(a * ALPHA, ACTIVATION)
        value *= 1 / ALPHA
    if LIMIT is not None:
        if AFTER:
            clamped = value > limit
            value = tl.where(clamped, limit, value)
        slope = tl.where(clamped, 0.0, slope)
    return value, slope


@triton.jit
def _second_factor(b: tl.tensor, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr) -> tl.tensor:
    if LIMIT is not None:
        limit = tl.full(b.shape, LIMIT, b.dtype)
        b = tl.where(b > limit, limit, tl.where(b < -limit, -limit, b))
    if UP_OFFSET != 0:
        b += UP_OFFSET
    return b


@triton.jit
def _up_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    LIMIT_AFTER_ACTIVATION: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 1 if COLUMNS == "ungated" else 2
    FEATURES: tl.constexpr = BLOCK_COLS // PARTS
    ACROSS: tl.constexpr = (WIDTH + FEATURES - 1) // FEATURES
    expert, first_row, stop = find_rows(offsets_ptr, tl.program_id(0) // ACROSS, EXPERTS, BLOCK_ROWS)
    if first_row >= stop:
        return
    rows, first = first_row + tl.arange(0, BLOCK_ROWS), tl.program_id(0) % ACROSS * FEATURES
    # Rows past the end repeat the last one, so that the loop needs no mask for them.
    tokens = tl.load(order_ptr + tl.minimum(rows, stop - 1)) // TOP_K
    cols, has_col = _columns(first, WIDTH, COLUMNS, FEATURES)
    col_ptrs = weight_ptr + expert * EXPERT_STRIDE + cols.to(tl.int64) * OUTPUT_STRIDE
    pre = multiply(x_ptr + tokens * HIDDEN, col_ptrs, has_col, HIDDEN, INPUT_STRIDE, MATH, PRECISION, BLOCK_TERMS)
    if bias_ptr is not None:
        pre += tl.load(bias_ptr + expert * PARTS * WIDTH + cols, mask=has_col, other=0.0).to(MATH)[None, :]
    # Rounded first, so that the backward pass clamps the same values.
    pre = pre.to(hidden_ptr.dtype.element_ty)
    has_row = (rows < stop)[:, None]
    if pre_ptr is not None:
        tl.store(pre_ptr + rows[:, None] * (PARTS * WIDTH) + cols[None, :], pre, mask=has_row & has_col[None, :])
    if COLUMNS == "ungated":
        hidden, _ = _first_factor(pre.to(MATH), ACTIVATION, ALPHA, LIMIT, LIMIT_AFTER_ACTIVATION)
    else:
        a, b = _split(pre, COLUMNS)
        hidden, _ = _first_factor(a.to(MATH), ACTIVATION, ALPHA, LIMIT, LIMIT_AFTER_ACTIVATION)
        hidden *= _second_factor(b.to(MATH), LIMIT, UP_OFFSET)
    features = (first + tl.arange(0, FEATURES))[None, :]
    tl.store(hidden_ptr + rows[:, None] * WIDTH + features, hidden, mask=has_row & (features < WIDTH))


@triton.jit
def _down_backward_kernel(
    grad_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    grad_pre_ptr: tl.tensor,
    scaled_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    LIMIT_AFTER_ACTIVATION: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 1 if COLUMNS == "ungated" else 2
    ACROSS: tl.constexpr = (WIDTH + BLOCK_COLS - 1) // BLOCK_COLS
    expert, first_row, stop = find_rows(offsets_ptr, tl.program_id(0) // ACROSS, EXPERTS, BLOCK_ROWS)
    if first_row >= stop:
        return
    rows, across = first_row + tl.arange(0, BLOCK_ROWS), tl.program_id(0) % ACROSS
    slots = tl.load(order_ptr + tl.minimum(rows, stop - 1))
    row_ptrs = grad_ptr + slots // TOP_K * HIDDEN
    features = across * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    has_row, has_feature = rows < stop, features < WIDTH
    col_ptrs = weight_ptr + expert * EXPERT_STRIDE + features.to(tl.int64) * INPUT_STRIDE
    product = multiply(row_ptrs, col_ptrs, has_feature, HIDDEN, OUTPUT_STRIDE, MATH, PRECISION, BLOCK_TERMS)

    # A quarter of the columns at a time, since the values for all of them would not fit in registers.
    QUARTER: tl.constexpr = BLOCK_COLS // 4
    left, right = _split(product, "halves")
    first, second = _split(left, "halves")
    third, fourth = _split(right, "halves")
    quarters = first, second, third, fourth
    scale, sums = tl.load(scales_ptr + slots)[:, None], tl.zeros((BLOCK_ROWS,), MATH)
    for quarter in tl.static_range(4):
        grad, start = quarters[quarter], across * BLOCK_COLS + quarter * QUARTER
        cols, has_col = _columns(start, WIDTH, COLUMNS, QUARTER)
        places, inside = rows[:, None] * (PARTS * WIDTH) + cols[None, :], has_row[:, None] & has_col[None, :]
        pre = tl.load(pre_ptr + places, mask=inside, other=0.0)
        if COLUMNS == "ungated":
            hidden, slope = _first_factor(pre.to(MATH), ACTIVATION, ALPHA, LIMIT, LIMIT_AFTER_ACTIVATION)
            grad_pre = grad * scale * slope
        else:
            a, b = _split(pre, COLUMNS)
            activated, slope = _first_factor(a.to(MATH), ACTIVATION, ALPHA, LIMIT, LIMIT_AFTER_ACTIVATION)
            up = _second_factor(b.to(MATH), LIMIT, UP_OFFSET)
            hidden, grad_b = activated * up, grad * scale * activated
            if LIMIT is not None:
                grad_b = tl.where(tl.abs(b.to(MATH)) > tl.full(b.shape, LIMIT, MATH), 0.0, grad_b)
            grad_pre = _join((grad * scale * up * slope).to(pre.dtype), grad_b.to(pre.dtype), COLUMNS)
        tl.store(grad_pre_ptr + places, grad_pre, mask=inside)
        own = (start + tl.arange(0, QUARTER))[None, :]
        tl.store(scaled_ptr + rows[:, None] * WIDTH + own, hidden * scale, mask=has_row[:, None] & (own < WIDTH))
        sums += tl.sum(grad * hidden, 1)

    # `sums` is this tile's part of the scale's gradient. The tiles across also divide the bias's part between them.
    if bias_ptr is not None:
        for done in tl.range(across * BLOCK_TERMS, HIDDEN, ACROSS * BLOCK_TERMS, num_stages=1):
            terms = done + tl.arange(0, BLOCK_TERMS)
            bias = tl.load(bias_ptr + expert * HIDDEN + terms, mask=terms < HIDDEN, other=0.0).to(MATH)
            upstream = tl.load(row_ptrs[:, None] + terms[None, :], mask=(terms < HIDDEN)[None, :], other=0.0)
            sums += tl.sum(upstream.to(MATH) * bias[None, :], 1)
    tl.store(sums_ptr + slots * ACROSS + across, sums, mask=has_row)


def _constants(weight: Tensor, order: Tensor, hidden: int, width: int, gate: Sequence[Any]) -> dict[str, Any]:
    strides = zip(("EXPERT_STRIDE", "OUTPUT_STRIDE", "INPUT_STRIDE"), weight.stride(), strict=True)
    sizes = {"EXPERTS": weight.shape[0], "TOP_K": order.shape[1], "HIDDEN": hidden, "WIDTH": width}
    tiles = tile_options(weight, order.numel(), weight.shape[0])
    return sizes | dict(strides) | dict(zip(_GATE, gate, strict=True)) | tiles


def project_up(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    gate: Sequence[Any],
    hidden: Tensor,
    pre: Tensor | None,
) -> None:
    """Write the rows of activations to `hidden`, and those of the gate's inputs to `pre`."""
    options = _constants(weight, order, x.shape[1], hidden.shape[1], gate)
    tiles = row_tiles(order.numel(), weight.shape[0], options["BLOCK_ROWS"])
    programs = tiles * ceil_div(weight.shape[1], options["BLOCK_COLS"])
    bias = None if bias is None else bias.contiguous()
    launch(_up_kernel, programs, x.device, x.contiguous(), weight, bias, order, offsets, hidden, pre, **options)


def project_down_backward(
    grad: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pre: Tensor,
    scales: Tensor,
    order: Tensor,
    offsets: Tensor,
    gate: Sequence[Any],
    grad_pre: Tensor,
    scaled: Tensor,
) -> Tensor:
    """Write the gradient of `pre`, and the activations times their scales. Returns the gradient of `scales`."""
    options = _constants(weight, order, grad.shape[1], scaled.shape[1], gate)
    # A wider tile's epilogue spills registers.
    options["BLOCK_COLS"] = min(options["BLOCK_COLS"], 16 * options["num_warps"])
    across = ceil_div(scaled.shape[1], options["BLOCK_COLS"])
    programs = row_tiles(order.numel(), weight.shape[0], options["BLOCK_ROWS"]) * across
    sums = scales.new_zeros(*scales.shape, across)
    inputs = (
        grad.contiguous(),
        weight,
        None if bias is None else bias.contiguous(),
        pre.contiguous(),
        scales.contiguous(),
    )
    launch(_down_backward_kernel, programs, grad.device, *inputs, order, offsets, grad_pre, scaled, sums, **options)
    return sums.sum(2)

"""An optimizer's step on some rows of a table and of its state. `ops/lookup/keyed/_updates.py` has the rules."""

import functools
import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import block_width, ceil_div, math_dtype

_TILE, _MOST_COLS, _WARPS = 1024, 1024, 4
_MULTIPLIER = tl.constexpr(0x45D9F3B)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(2):
        bits = (bits ^ (bits >> 16)) * _MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit
def _round_stochastically(x: tl.tensor, noise: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 to a value that `DTYPE` holds exactly. Every step is exact, so PyTorch's gives the same bits."""
    MANTISSA: tl.constexpr = 10 if tl.float16 == DTYPE else 7
    LEAST_EXPONENT: tl.constexpr = 113 if tl.float16 == DTYPE else 8
    exponent = tl.maximum((x.to(tl.int32, bitcast=True) >> 23) & 255, LEAST_EXPONENT) - MANTISSA
    units = x * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    below = tl.floor(units)
    up = (noise >> 8).to(tl.float32) * (1.0 / 16777216) < units - below
    return (below + up.to(tl.float32)) * (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _number(bits: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(MATH)


@triton.jit(do_not_specialize=["count", "start", "owned_rows", "step", "rate", "eps", "first_rate", "second_rate"])
def _update_kernel(
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    count: tl.int64,
    start: tl.int64,
    owned_rows: tl.int64,
    step: tl.int64,
    rate: tl.int64,
    eps: tl.int64,
    first_rate: tl.int64,
    second_rate: tl.int64,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COL_STRIDE: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = table_ptr.dtype.element_ty
    item = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    row = tl.load(rows_ptr + item, mask=item < count, other=-1) - start
    owned = (row >= 0) & (row < owned_rows)
    if RULE == "adagrad":
        squares = tl.zeros((BLOCK_ROWS, BLOCK_COLS), MATH)
        for left in range(0, WIDTH, BLOCK_COLS):
            strip = (left + tl.arange(0, BLOCK_COLS))[None, :]
            part = tl.load(grad_ptr + item * WIDTH + strip, mask=owned & (strip < WIDTH), other=0.0).to(MATH)
            squares += part * part
        total = tl.load(first_ptr + row, mask=owned, other=1.0) + tl.sum(squares, axis=1)[:, None] / WIDTH
    for left in range(0, WIDTH, BLOCK_COLS):
        cols = (left + tl.arange(0, BLOCK_COLS))[None, :]
        mask = owned & (cols < WIDTH)
        table_ptrs = table_ptr + row * ROW_STRIDE + cols.to(tl.int64) * COL_STRIDE
        direction = tl.load(grad_ptr + item * WIDTH + cols, mask=mask, other=0.0).to(MATH)
        weight = tl.load(table_ptrs, mask=mask, other=0.0).to(MATH)
        if RULE == "adagrad":
            direction /= tl.sqrt(total) + _number(eps, MATH)
        if RULE == "adam":
            first = tl.load(first_ptr + row * WIDTH + cols, mask=mask, other=0.0)
            second = tl.load(second_ptr + row * WIDTH + cols, mask=mask, other=1.0)
            first += (direction - first) * _number(first_rate, MATH)
            second += (direction * direction - second) * _number(second_rate, MATH)
            tl.store(first_ptr + row * WIDTH + cols, first, mask=mask)
            tl.store(second_ptr + row * WIDTH + cols, second, mask=mask)
            direction = first / (tl.sqrt(second) + _number(eps, MATH))
        weight -= _number(rate, MATH) * direction
        if DTYPE.primitive_bitwidth == 16:
            seed = _mix((row + start).to(tl.uint32) ^ _mix(step.to(tl.uint32)))
            weight = _round_stochastically(weight, _mix(seed + cols.to(tl.uint32)), DTYPE)
        tl.store(table_ptrs, weight.to(DTYPE), mask=mask)
    if RULE == "adagrad":
        # Several warps may share a row, and all of them must have read its old sum.
        tl.debug_barrier()
        tl.store(first_ptr + row, total, mask=owned)


@functools.cache
def _plan(rule: str, width: int, strides: tuple[int, ...], dtype: torch.dtype) -> tuple[Launcher, int]:
    cols = block_width(width, _MOST_COLS)
    launch = Launcher(
        _update_kernel,
        RULE=rule,
        WIDTH=width,
        ROW_STRIDE=strides[0],
        COL_STRIDE=strides[1],
        MATH=math_dtype(dtype),
        BLOCK_ROWS=_TILE // cols,
        BLOCK_COLS=cols,
        num_warps=_WARPS,
    )
    return launch, _TILE // cols


def update_rows(
    rule: str,
    table: torch.Tensor,
    start: int,
    rows: torch.Tensor,
    grad: torch.Tensor,
    state: Sequence[torch.Tensor],
    step: int,
    numbers: tuple[float, float, float, float],
) -> None:
    """Update the distinct rows `rows - start` of `table` and of its contiguous `state`, by "sgd", "adam" or "adagrad".

    Args:
        numbers: The step size, epsilon, and one minus each of Adam's betas.
    """
    launch, rows_a_program = _plan(rule, table.shape[1], table.stride(), table.dtype)
    # As bits, since Triton would round a float argument to fp32.
    bits = struct.unpack("4q", struct.pack("4d", *numbers))
    launch(
        ceil_div(rows.shape[0], rows_a_program),
        table.device,
        (table, rows.contiguous(), grad.contiguous(), *state, *[None] * (2 - len(state))),
        (rows.shape[0], start, table.shape[0], step, *bits),
    )

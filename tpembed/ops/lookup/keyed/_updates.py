"""An optimizer's step on some rows of a table, computed in at least fp32.

A 16-bit row is rounded stochastically, so that updates below half of its last place add up on average. The noise is a
hash of the step, the row and the column: it is the same on every run, on every replica and with any number of ranks.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tpembed._dtypes import math_dtype
from tpembed.ops import _dispatch
from tpembed.ops.lookup._rows import kernels

_MULTIPLIER, _LOW_BITS = 0x45D9F3B, 0xFFFFFFFF
# The bits of each dtype's mantissa, and the fp32 exponent below which its values are evenly spaced or negligible.
_FORMATS = {torch.float16: (10, 113), torch.bfloat16: (7, 8)}


class Update(NamedTuple):
    """One step's settings."""

    rule: Literal["sgd", "adam", "adagrad"]
    step: int
    rate: float
    eps: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)


def update_rows(table: Tensor, start: int, rows: Tensor, grad: Tensor, state: Sequence[Tensor], update: Update) -> None:
    """Update the distinct rows `rows - start` of `table` and of its contiguous `state`. Other ranks' are skipped.

    Args:
        state: Nothing for SGD, the two moments for Adam, and each row's sum of mean squares for Adagrad.
    """
    rule, step, rate, eps, (beta1, beta2) = update
    if _dispatch.uses_kernels(table):
        kernels("row_updates").update_rows(
            rule, table, start, rows, grad, state, step, (rate, eps, 1 - beta1, 1 - beta2)
        )
        return
    owned = (rows >= start) & (rows < start + len(table))
    rows, direction = rows[owned] - start, grad[owned].to(math_dtype(table.dtype))
    if rule == "adagrad":
        total = state[0][rows] = state[0][rows] + direction.square().mean(1)
        direction /= total.sqrt()[:, None] + eps
    elif rule == "adam":
        first, second = state[0][rows], state[1][rows]
        state[0][rows] = first.add_(direction - first, alpha=1 - beta1)
        state[1][rows] = second.add_(direction.square() - second, alpha=1 - beta2)
        direction = first / (second.sqrt() + eps)
    weight = table[rows].to(direction.dtype).sub_(direction, alpha=rate)
    if table.dtype in _FORMATS:
        seeds = _mix((rows[:, None] + start) & _LOW_BITS ^ _mix(step & _LOW_BITS))
        noise = _mix(seeds + torch.arange(table.shape[1], device=table.device) & _LOW_BITS)
        weight = _round_stochastically(weight, noise, *_FORMATS[table.dtype])
    table[rows] = weight.to(table.dtype)


def _mix(bits: Any) -> Any:
    for _ in range(2):
        bits = (bits ^ bits >> 16) * _MULTIPLIER & _LOW_BITS
    return bits ^ bits >> 16


def _round_stochastically(x: Tensor, noise: Tensor, mantissa: int, least_exponent: int) -> Tensor:
    exponent = (x.view(torch.int32) >> 23 & 255).clamp(min=least_exponent) - mantissa
    last_place = (exponent << 23).view(torch.float32)
    units = x / last_place
    below = units.floor()
    return (below + ((noise >> 8).float() / 2**24 < units - below)) * last_place

"""One rank's work for its experts, as operators.

A *slot* is one of a token's choices, numbered `token * top_k + choice`. `order` lists the slots by expert, and expert e
has the entries from `offsets[e]` to `offsets[e + 1]`. A matrix of *rows* has one row for each entry. The slots of other
ranks' experts come last, and their rows are neither written nor read, so no size depends on the routing.

Weights are `[experts, outputs, inputs]`, with any strides.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from tpembed._dtypes import math_dtype
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_in_range
from tpembed.ops._dispatch import operator
from tpembed.ops.experts._gate import Gate

Tensor = torch.Tensor


def _fake_sort(ids: Tensor, first: int, count: int, total: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.shape, dtype=torch.int64), ids.new_empty(count + 1, dtype=torch.int64)


@operator("experts_sort", fake=_fake_sort)
def sort_slots(ids: Tensor, first: int, count: int, total: int) -> tuple[Tensor, Tensor]:
    """`order`, in the shape of `ids`, and `offsets`, for `count` experts from `first` on. The id `total` is none."""
    check_in_range("chosen expert", ids, (ids >= 0) & (ids <= total), total + 1)
    # Narrow keys take fewer passes of a radix sort.
    keys = (ids.flatten() - first).remainder(total + 1).to(torch.int16 if total < 1 << 15 else torch.int32)
    keys, order = keys.sort(stable=True)
    return order.view(ids.shape), torch.searchsorted(keys, torch.arange(count + 1, dtype=keys.dtype, device=ids.device))


def _groups(order: Tensor, offsets: Tensor) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """Each expert that has tokens, with its rows, its slots and its tokens."""
    for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
        if start < stop:
            slots = order.flatten()[start:stop]
            yield expert, slice(start, stop), slots, slots // order.shape[1]


def _empty_up(
    x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor, offsets: Tensor, keep: bool, *gate: Any
) -> tuple[Tensor, Tensor]:
    rows, columns = order.numel(), weight.shape[1]
    return x.new_empty(rows, Gate(*gate).width(columns)), x.new_empty(rows if keep else 0, columns)


@operator("experts_up", fake=_empty_up)
def project_up(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    keep: bool,
    activation: str,
    columns: str,
    alpha: float,
    limit: float | None,
    limit_after_activation: bool,
    up_offset: float,
) -> tuple[Tensor, Tensor]:
    """The rows of activations, and with `keep` those of the gate's inputs."""
    gate = Gate(activation, columns, alpha, limit, limit_after_activation, up_offset)
    hidden, pre = _empty_up(x, weight, bias, order, offsets, keep, *gate)
    if _dispatch.uses_kernels(x):
        from tpembed_kernels.experts import gated

        gated.project_up(x, weight, bias, order, offsets, gate, hidden, pre if keep else None)
        return hidden, pre
    for expert, rows, _, tokens in _groups(order, offsets):
        own = F.linear(x[tokens], weight[expert], None if bias is None else bias[expert])
        hidden[rows] = gate.apply(own.to(math_dtype(x.dtype)))
        if keep:
            pre[rows] = own
    return hidden, pre


def _empty_sums(rows: Tensor, weight: Tensor, bias: Any, scales: Any, order: Tensor, offsets: Tensor) -> Tensor:
    return rows.new_empty(order.shape[0], weight.shape[1])


@operator("experts_to_tokens", fake=_empty_sums)
def project_to_tokens(
    rows: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, order: Tensor, offsets: Tensor
) -> Tensor:
    """Project each row by its expert, multiply it by its slot's scale, and sum each token's rows."""
    if _dispatch.uses_kernels(rows):
        from tpembed_kernels.experts import to_tokens

        return to_tokens.project_to_tokens(rows, weight, bias, scales, order, offsets)
    out = rows.new_zeros(order.shape[0], weight.shape[1], dtype=math_dtype(rows.dtype))
    for expert, own, slots, tokens in _groups(order, offsets):
        projected = F.linear(rows[own], weight[expert], None if bias is None else bias[expert]).to(out.dtype)
        out.index_add_(0, tokens, projected if scales is None else projected * scales.flatten()[slots, None])
    return out.to(rows.dtype)


def _empty_down_backward(
    grad: Tensor, weight: Tensor, bias: Tensor | None, pre: Tensor, scales: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return pre.new_empty(pre.shape), pre.new_empty(pre.shape[0], weight.shape[2]), scales.new_empty(scales.shape)


@operator("experts_down_backward", fake=_empty_down_backward)
def project_down_backward(
    grad: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pre: Tensor,
    scales: Tensor,
    order: Tensor,
    offsets: Tensor,
    activation: str,
    columns: str,
    alpha: float,
    limit: float | None,
    limit_after_activation: bool,
    up_offset: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `pre`, the activations times their scales, and the gradient of `scales`."""
    gate = Gate(activation, columns, alpha, limit, limit_after_activation, up_offset)
    grad_pre, scaled, grad_scales = _empty_down_backward(grad, weight, bias, pre, scales)
    if _dispatch.uses_kernels(grad):
        from tpembed_kernels.experts import gated

        inputs = grad, weight, bias, pre, scales, order, offsets
        return grad_pre, scaled, gated.project_down_backward(*inputs, gate, grad_pre, scaled)
    grad_scales.zero_()
    for expert, rows, slots, tokens in _groups(order, offsets):
        own_grad, own_pre, scale = grad[tokens], pre[rows].to(scales.dtype), scales.flatten()[slots, None]
        grad_hidden, hidden = (own_grad @ weight[expert]).to(scales.dtype), gate.apply(own_pre)
        grad_pre[rows], scaled[rows] = gate.backward(grad_hidden * scale, own_pre), hidden * scale
        # Equal to the gradient times the expert's output, which therefore need not be kept.
        grad_scale = (grad_hidden * hidden).sum(1)
        if bias is not None:
            grad_scale += own_grad.to(scales.dtype) @ bias[expert].to(scales.dtype)
        grad_scales.view(-1)[slots] = grad_scale
    return grad_pre, scaled, grad_scales


def _empty_weight_gradient(
    rows: Tensor, by_token: Tensor, order: Tensor, offsets: Tensor, rows_first: bool, dtype: torch.dtype
) -> Tensor:
    first, second = (rows, by_token) if rows_first else (by_token, rows)
    return rows.new_empty(offsets.shape[0] - 1, first.shape[1], second.shape[1], dtype=dtype)


@operator("experts_weight_gradient", fake=_empty_weight_gradient)
def weight_gradient(
    rows: Tensor, by_token: Tensor, order: Tensor, offsets: Tensor, rows_first: bool, dtype: torch.dtype
) -> Tensor:
    """For each expert, `its rows.T @ its tokens' rows`, or without `rows_first` the transpose of that."""
    out = _empty_weight_gradient(rows, by_token, order, offsets, rows_first, dtype)
    if _dispatch.uses_kernels(rows):
        from tpembed_kernels.experts import gradients

        gradients.weight_gradient(rows, by_token, order, offsets, rows_first, out)
        return out
    out.zero_()
    for expert, own, _, tokens in _groups(order, offsets):
        out[expert] = rows[own].T @ by_token[tokens] if rows_first else by_token[tokens].T @ rows[own]
    return out


def _empty_bias_gradient(grad: Tensor, scales: Tensor | None, order: Tensor, offsets: Tensor) -> Tensor:
    return grad.new_empty(offsets.shape[0] - 1, grad.shape[1], dtype=math_dtype(grad.dtype))


@operator("experts_bias_gradient", fake=_empty_bias_gradient)
def bias_gradient(grad: Tensor, scales: Tensor | None, order: Tensor, offsets: Tensor) -> Tensor:
    """Sum each expert's rows of `grad`. With `scales`, `grad` has a row for each token, to be scaled for each slot."""
    out = _empty_bias_gradient(grad, scales, order, offsets)
    if _dispatch.uses_kernels(grad):
        from tpembed_kernels.experts import gradients

        gradients.bias_gradient(grad, scales, order, offsets, out)
        return out
    out.zero_()
    for expert, rows, slots, tokens in _groups(order, offsets):
        own = grad[rows] if scales is None else grad[tokens] * scales.flatten()[slots, None]
        out[expert] = own.sum(0, dtype=out.dtype)
    return out

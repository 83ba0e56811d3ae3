"""From the joined projection's output to attention's heads: the split, per-head RMSNorm and RoPE in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tpembed._dtypes import math_dtype
from tpembed.distributed._collectives import refuse_second_derivative
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_float, check_same_device
from tpembed.ops._dispatch import needs_grad, operator
from tpembed.ops.norm._rms_norm import Form, normalize

Tensor = torch.Tensor


class _Settings(NamedTuple):
    heads: int
    key_value_heads: int
    eps: float
    offset: float


def rotary_qkv(
    qkv: Tensor,
    num_heads: int,
    num_key_value_heads: int,
    cos_sin: Sequence[Tensor] | None = None,
    *,
    norm_weights: Sequence[Tensor] | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split `[batch, length, queries | keys | values]` into three tensors `[batch, length, heads, head_dim]`.

    Queries and keys are normalized, and then rotated. Each result is rounded once, to the dtype of `qkv`.

    Args:
        cos_sin: RoPE's cosines and sines, each `[length, r]`, `[1, length, r]` or `[batch, length, r]`. Of a head's
            first `r` features, feature `i` turns with feature `i + r / 2`, as in transformers.
        norm_weights: The weights of an RMSNorm of each query head and of each key head, with `eps` and `offset`.
    """
    angles, weights = [] if cos_sin is None else list(cos_sin), [] if norm_weights is None else list(norm_weights)
    _check(qkv, num_heads, num_key_value_heads, angles, weights)
    if _dispatch.uses_kernels(qkv) and not needs_grad(*angles):
        settings = _Settings(num_heads, num_key_value_heads, eps, offset)
        return _Rotary.apply(qkv, settings, *(weights or (None, None)), *(angles or (None, None)))
    counts = num_heads, num_key_value_heads, num_key_value_heads
    *turned, values = qkv.unflatten(-1, (num_heads + 2 * num_key_value_heads, -1)).split(counts, -2)
    wide = math_dtype(qkv.dtype)
    if weights:
        turned = [normalize(x, weight, Form(eps, offset, wide)) for x, weight in zip(turned, weights, strict=True)]
    if angles:
        turned = [_rotated(x.to(wide), *(each.to(wide).unsqueeze(-2) for each in angles)) for x in turned]
    return turned[0].to(qkv.dtype), turned[1].to(qkv.dtype), values


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    low, high, rest = x.split((half, half, x.shape[-1] - 2 * half), -1)
    turned = low * cos[..., :half] - high * sin[..., :half], high * cos[..., half:] + low * sin[..., half:]
    return torch.cat((*turned, rest), -1)


def fits_angles(angles: Sequence[Tensor], tokens: Sequence[int], head_dim: int) -> bool:
    """Whether these are cosines and sines that `rotary_qkv` takes, for a batch whose first dimensions are `tokens`."""
    if len(angles) != 2 or angles[0].shape != angles[1].shape or angles[0].ndim not in (2, 3):
        return False
    *rows, length, width = angles[0].shape
    return (not rows or rows[0] in (1, tokens[0])) and length == tokens[1] and 0 < width <= head_dim and width % 2 == 0


def _check(qkv: Tensor, heads: int, key_value_heads: int, angles: list[Tensor], weights: list[Tensor]) -> None:
    for each in (qkv, *angles, *weights):
        check_float("each tensor", each)
        check_same_device("qkv", qkv, "another tensor", each)
    if min(heads, key_value_heads) < 1 or qkv.ndim != 3 or qkv.shape[2] % (heads + 2 * key_value_heads):
        raise ValueError(
            f"qkv must be [batch, length, ({heads} + 2 * {key_value_heads}) * head_dim], not {tuple(qkv.shape)}"
        )
    head_dim = qkv.shape[2] // (heads + 2 * key_value_heads)
    if angles and not fits_angles(angles, qkv.shape, head_dim):
        raise ValueError(
            f"cos_sin must be two tensors [1 or {qkv.shape[0]}, {qkv.shape[1]}, r], with an even r up to {head_dim}, "
            f"not {[tuple(each.shape) for each in angles]}"
        )
    if weights and [each.shape for each in weights] != [(head_dim,)] * 2:
        raise ValueError(f"norm_weights must be two vectors of {head_dim}, not {[tuple(w.shape) for w in weights]}")


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, settings: _Settings, q_weight: Any, k_weight: Any, cos: Any, sin: Any
    ) -> tuple[Tensor, ...]:
        # A rotation alone can be undone without its input.
        ctx.save_for_backward(None if q_weight is None else qkv, q_weight, k_weight, cos, sin)
        ctx.settings = settings
        return tuple(_forward(qkv, _pair(q_weight, k_weight), _pair(cos, sin), *settings))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("rotary_qkv")
        (qkv, q_weight, k_weight, cos, sin), settings = ctx.saved_tensors, ctx.settings
        wants_weights = ctx.needs_input_grad[2] or ctx.needs_input_grad[3]
        grad_qkv, *grad_weights = _backward(
            list(grads), qkv, _pair(q_weight, k_weight), _pair(cos, sin), settings.eps, settings.offset, wants_weights
        )
        return grad_qkv, None, *(grad_weights or (None, None)), None, None


def _pair(first: Tensor | None, second: Any) -> list[Tensor]:
    return [] if first is None else [first, second]


def _contiguous(tensors: list[Tensor]) -> list[Tensor]:
    return [each.contiguous() for each in tensors]


def _empty_heads(qkv: Tensor, _: Any, __: Any, heads: int, key_value_heads: int, *___: Any) -> list[Tensor]:
    batch, length, width = qkv.shape
    query = qkv.new_empty(batch, length, heads, width // (heads + 2 * key_value_heads))
    key = qkv.new_empty(batch, length, key_value_heads, query.shape[3])
    return [query, key, torch.empty_like(key)]


@operator("rotary_forward", fake=_empty_heads)
def _forward(
    qkv: Tensor,
    weights: list[Tensor],
    angles: list[Tensor],
    heads: int,
    key_value_heads: int,
    eps: float,
    offset: float,
) -> list[Tensor]:
    from tpembed_kernels.attention import rotary

    outputs = _empty_heads(qkv, None, None, heads, key_value_heads)
    rotary.forward(qkv.contiguous(), outputs, _contiguous(weights), _contiguous(angles), eps, offset)
    return outputs


def _gradients(grads: list[Tensor], _: Any, weights: list[Tensor], *others: Any) -> list[Tensor]:
    batch, length, heads, head_dim = grads[0].shape
    joined = grads[0].new_empty(batch, length, (heads + 2 * grads[1].shape[2]) * head_dim)
    return [joined, *[each.new_empty(head_dim) for each in weights]] if others[-1] else [joined]


@operator("rotary_backward", fake=_gradients)
def _backward(
    grads: list[Tensor],
    qkv: Tensor | None,
    weights: list[Tensor],
    angles: list[Tensor],
    eps: float,
    offset: float,
    wants_weights: bool,
) -> list[Tensor]:
    """The gradient of `qkv`, and then those of the weights if they are wanted."""
    from tpembed_kernels.attention import rotary

    found, qkv = _gradients(grads, None, weights, wants_weights), None if qkv is None else qkv.contiguous()
    tensors = _contiguous(grads), qkv, _contiguous(weights), _contiguous(angles)
    rotary.backward(found[0], found[1:], *tensors, eps, offset)
    return found

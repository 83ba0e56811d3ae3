"""RMSNorm, and the residual add before it."""

from typing import Any, NamedTuple

import torch

from tpembed._dtypes import math_dtype
from tpembed.distributed._collectives import refuse_second_derivative
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_float, check_same_device
from tpembed.ops._dispatch import needs_grad, operator

Tensor = torch.Tensor


class Form(NamedTuple):
    """The norm is `x / sqrt(mean(x^2) + eps) * (offset + weight)`, and its result has this `dtype`."""

    eps: float
    offset: float
    dtype: torch.dtype


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * (offset + weight)` over the last dimension, rounded once to the dtype of `x`."""
    check_norm(x, weight)
    return normalize(x, weight, Form(eps, offset, x.dtype))


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass each way."""
    check_norm(x, weight)
    check_float("residual", residual)
    check_same_device("x", x, "residual", residual)
    if residual.shape != x.shape:
        raise ValueError(f"residual must have the shape of x, {tuple(x.shape)}, not {tuple(residual.shape)}")
    return add_and_normalize(x, residual, weight, Form(eps, offset, torch.promote_types(x.dtype, residual.dtype)))


def check_norm(x: Tensor, weight: Tensor) -> None:
    check_float("x", x)
    check_float("weight", weight)
    check_same_device("x", x, "weight", weight)
    if x.ndim == 0 or weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must be as long as a row of x, not {tuple(weight.shape)} for {tuple(x.shape)}")


def normalize(x: Tensor, weight: Tensor, form: Form) -> Tensor:
    if not _takes_kernel(x, weight):
        wide = x.to(math_dtype(x.dtype))
        inverse = torch.rsqrt(wide.square().mean(-1, keepdim=True) + form.eps)
        return (wide * inverse * (weight.to(wide.dtype) + form.offset)).to(form.dtype)
    return _Norm.apply(x, None, weight, form, 1.0, False)[0]


def add_and_normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor, form: Form, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The norm of `x * scale + residual`, and that sum.

    With no residual the sum is `x`. The backward pass still adds the two results' gradients without a pass of its own.
    """
    if residual is None and (torch.compiler.is_compiling() or not needs_grad(x)):
        return normalize(x, weight, form), x
    if _takes_kernel(x, weight) and (residual is None or residual.shape == x.shape):
        return _Norm.apply(x, residual, weight, form, scale, True)
    total = x if residual is None else torch.add(residual, x, alpha=scale)
    return normalize(total, weight, form), total


def _takes_kernel(x: Tensor, weight: Tensor) -> bool:
    # A program holds a whole row. A weight of another shape is left to PyTorch to broadcast or refuse.
    fits = 0 < x.shape[-1] <= 1 << 15 and weight.shape == x.shape[-1:] and weight.device == x.device
    return _dispatch.uses_kernels(x) and fits


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, form: Form, scale: float, returns_total: bool
    ) -> tuple[Tensor, ...]:
        out, *added = _forward(x, residual, weight, form.eps, form.offset, scale, form.dtype)
        total = added[0] if added else x
        ctx.save_for_backward(total, weight)
        ctx.form, ctx.scale, ctx.dtype, ctx.adds = form, scale, x.dtype, residual is not None
        return (out, total) if returns_total else (out,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *grad_total: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("RMSNorm")
        (total, weight), form, wants_weight = ctx.saved_tensors, ctx.form, ctx.needs_input_grad[2]
        # Otherwise one tensor is the gradient of both terms.
        differs = ctx.adds and (ctx.scale != 1 or ctx.dtype != total.dtype)
        grad_sum, *others = _backward(
            *(grad, grad_total[0] if grad_total else None, total, weight, form.eps, form.offset, ctx.scale),
            *(ctx.dtype if differs else None, wants_weight),
        )
        grads = others[0] if differs else grad_sum, grad_sum if ctx.adds else None
        return *grads, others[-1] if wants_weight else None, None, None, None


def _like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty contiguous tensor. The first form takes the host half as long."""
    return torch.empty_like(x) if dtype == x.dtype and x.is_contiguous() else x.new_empty(x.shape, dtype=dtype)


def _outputs(x: Tensor, residual: Tensor | None, *others: Any) -> list[Tensor]:
    if residual is None:
        return [_like(x, others[-1])]
    dtype = x.dtype if x.dtype == residual.dtype else torch.promote_types(x.dtype, residual.dtype)
    return [_like(x, others[-1]), _like(x, dtype)]


@operator("rms_norm_forward", fake=_outputs)
def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, scale: float, dtype: torch.dtype
) -> list[Tensor]:
    """The norm, and then the sum if there is a residual."""
    from tpembed_kernels.norm import rms_norm as kernels

    outputs = _outputs(x, residual, dtype)
    residual, total = (None, None) if residual is None else (residual.contiguous(), outputs[1])
    kernels.forward(x, residual, weight.contiguous(), outputs[0], total, eps, offset, scale)
    return outputs


def _gradients(x: Tensor, weight: Tensor, branch_dtype: torch.dtype | None, wants_weight: bool) -> list[Tensor]:
    found = [_like(x, x.dtype)] if branch_dtype is None else [_like(x, x.dtype), _like(x, branch_dtype)]
    return [*found, _like(weight, weight.dtype)] if wants_weight else found


@operator("rms_norm_backward", fake=lambda _, __, x, weight, *others: _gradients(x, weight, *others[-2:]))
def _backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    scale: float,
    branch_dtype: torch.dtype | None,
    wants_weight: bool,
) -> list[Tensor]:
    """The gradient of the normalized `x`, and then those that are wanted of the scaled term in it and of the weight."""
    from tpembed_kernels.norm import rms_norm as kernels

    found = _gradients(x, weight, branch_dtype, wants_weight)
    inputs = grad.contiguous(), None if grad_total is None else grad_total.contiguous(), x, weight.contiguous()
    outputs = found[0], None if branch_dtype is None else found[1], found[-1] if wants_weight else None
    kernels.backward(*inputs, *outputs, eps, offset, scale)
    return found

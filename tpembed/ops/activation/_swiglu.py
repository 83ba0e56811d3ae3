"""The gated activation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tpembed._dtypes import math_dtype
from tpembed.distributed._collectives import refuse_second_derivative
from tpembed.ops import _dispatch
from tpembed.ops._checks import FLOAT_DTYPES, check_float, check_fp8_device, check_same_device
from tpembed.ops._dispatch import needs_grad, operator

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
    "gelu": F.gelu,
}
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_GELU_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def swiglu(
    x: torch.Tensor,
    *,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    scale: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(a) * b`, where the last dimension of `x` is `[a | b]`.

    Args:
        activation: `"silu"`, `"gelu_tanh"` or `"gelu"`.
        out_dtype: The result's dtype, by default that of `x`. An fp8 result saturates, and is not differentiable.
        scale: For fp8, a one-element fp32 tensor that multiplies the result before the cast.
        amax: For fp8, a one-element fp32 running maximum, updated in place with the largest magnitude before scaling.
    """
    _check_input(x, activation)
    out_dtype = out_dtype or x.dtype
    if out_dtype in _FP8_DTYPES:
        _check_fp8(x, scale, amax)
        if amax is not None:
            return _activate_with_amax(x, activation, out_dtype, scale, amax)
    elif out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype must be a float dtype, float8_e4m3fn or float8_e5m2, not {out_dtype}")
    elif scale is not None or amax is not None:
        raise ValueError(f"scale and amax apply only to an fp8 out_dtype, not {out_dtype}")
    if needs_grad(x):
        return _SwiGLU.apply(x, activation, out_dtype)
    return activate(x, activation, out_dtype, scale)


def swiglu_backward(grad: torch.Tensor, x: torch.Tensor, *, activation: str = "silu") -> torch.Tensor:
    """The gradient of `swiglu` with respect to `x`, in the dtype of `x`, given the gradient of its result."""
    _check_input(x, activation)
    check_float("grad", grad)
    check_same_device("grad", grad, "x", x)
    if grad.shape != _result_shape(x):
        raise ValueError(f"grad must have the result's shape {_result_shape(x)}, not {tuple(grad.shape)}")
    return _SwiGLUBackward.apply(grad, x, activation)


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be 'silu', 'gelu_tanh' or 'gelu', not {activation!r}")


def _check_input(x: torch.Tensor, activation: str) -> None:
    check_activation(activation)
    check_float("x", x)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"the last dimension of x must be even, to hold [a | b], but its shape is {tuple(x.shape)}")


def _check_fp8(x: torch.Tensor, scale: torch.Tensor | None, amax: torch.Tensor | None) -> None:
    if needs_grad(x):
        raise NotImplementedError(
            "swiglu with an fp8 output is not differentiable, since autograd would round its gradient to fp8; "
            "call it under torch.no_grad(), and use swiglu_backward"
        )
    for name, tensor in (("scale", scale), ("amax", amax)):
        if tensor is not None:
            if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32 or tensor.numel() != 1:
                raise TypeError(f"{name} must be a float32 tensor with one element")
            check_same_device(name, tensor, "x", x)


def _result_shape(x: torch.Tensor) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] // 2)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, activation: str, out_dtype: torch.dtype) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return activate(x, activation, out_dtype, None)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        refuse_second_derivative("swiglu")
        return _input_gradient(grad, ctx.saved_tensors[0], ctx.activation), None, None


class _SwiGLUBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
        return _input_gradient(grad, x, activation)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> None:
        raise NotImplementedError("swiglu has no second derivative, so swiglu_backward cannot be differentiated")


def _fake_result(x: torch.Tensor, activation: str, out_dtype: torch.dtype, *_: object) -> torch.Tensor:
    return x.new_empty(_result_shape(x), dtype=out_dtype)


@operator("swiglu", fake=_fake_result)
def activate(x: torch.Tensor, activation: str, out_dtype: torch.dtype, scale: torch.Tensor | None) -> torch.Tensor:
    return _forward(x, activation, out_dtype, scale, None)


# An operator of its own, because Inductor fails on a mutated argument that is None.
@operator("swiglu_with_amax", fake=_fake_result, mutates=("amax",))
def _activate_with_amax(
    x: torch.Tensor, activation: str, out_dtype: torch.dtype, scale: torch.Tensor | None, amax: torch.Tensor
) -> torch.Tensor:
    return _forward(x, activation, out_dtype, scale, amax)


def _forward(
    x: torch.Tensor, activation: str, out_dtype: torch.dtype, scale: torch.Tensor | None, amax: torch.Tensor | None
) -> torch.Tensor:
    if _dispatch.uses_kernels(x):
        from tpembed_kernels.activation.swiglu import swiglu_forward

        if out_dtype in _FP8_DTYPES:
            check_fp8_device(x.device)
        return swiglu_forward(x, activation, out_dtype, scale, amax)
    a, b = _halves(x)
    y = ACTIVATIONS[activation](a) * b
    if out_dtype in _FP8_DTYPES:
        if amax is not None and y.numel():
            amax.copy_(torch.maximum(amax, y.abs().max()))
        # The CPU's cast would overflow to infinity or NaN.
        limit = torch.finfo(out_dtype).max
        y = (y if scale is None else y * scale.view(())).clamp(-limit, limit)
    return y.to(out_dtype).contiguous()


@operator("swiglu_backward", fake=lambda grad, x, _: x.new_empty(x.shape))
def _input_gradient(grad: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    return input_gradient(grad, x, activation, output_over_grad=False)


def input_gradient(grad: torch.Tensor, x: torch.Tensor, activation: str, output_over_grad: bool) -> torch.Tensor:
    """The gradient of `x`. With `output_over_grad`, also overwrite the contiguous `grad` with the forward result."""
    if _dispatch.uses_kernels(x):
        from tpembed_kernels.activation.swiglu import swiglu_backward

        return swiglu_backward(grad, x, activation, output_over_grad)
    a, b = _halves(x)
    activated = ACTIVATIONS[activation](a)
    if activation == "silu":
        grad_a = torch.ops.aten.silu_backward(grad.to(b.dtype) * b, a)
    else:
        grad_a = torch.ops.aten.gelu_backward(grad.to(b.dtype) * b, a, approximate=_GELU_APPROXIMATIONS[activation])
    grad_x = torch.cat((grad_a, grad * activated), dim=-1).to(x.dtype).contiguous()
    if output_over_grad:
        grad.copy_(activated * b)
    return grad_x


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.to(math_dtype(x.dtype)).tensor_split(2, dim=-1)

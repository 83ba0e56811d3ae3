"""The fp8 MLP's work on one rank, between its collectives."""

from typing import Any

import torch
import torch.nn.functional as F

from tpembed._dtypes import gradient_dtype
from tpembed.ops import _fp8_casts as fp8
from tpembed.ops._dispatch import as_rows, operator
from tpembed.ops._mlp_steps import LastSteps

Tensor = torch.Tensor

# Whatever the input's dtype: only this one can come out of a product with a scale for each row.
_BETWEEN_PRODUCTS = torch.bfloat16


def padded(x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """The input, the three weights, one bias for gate and up, and the down bias, in widths that cuBLAS takes."""
    (gate, up, down), (gate_bias, up_bias, down_bias) = weights, biases
    width, depth = gate.shape
    more_width, more_depth = fp8.aligned(max(width, 1)) - width, fp8.aligned(depth) - depth
    if more_width or more_depth:
        x = F.pad(x, (0, more_depth))
        gate, up = (F.pad(weight, (0, more_depth, 0, more_width)) for weight in (gate, up))
        down = F.pad(down, (0, more_width, 0, more_depth))
        down_bias = None if down_bias is None else F.pad(down_bias, (0, more_depth))
    both_bias = None
    if gate_bias is not None or up_bias is not None:
        parts = (gate.new_zeros(width) if bias is None else bias for bias in (gate_bias, up_bias))
        both_bias = F.pad(torch.stack(list(parts)), (0, more_width)).flatten()
    return x, gate, up, down, both_bias, down_bias


def forward(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, both_bias: Tensor | None, activation: str, keep: bool
) -> tuple[Tensor, ...]:
    """This rank's part of the output, the pre-activations, and four scales.

    The fp8 operands themselves are not kept, since the backward products need them transposed.
    """
    both, x_scales, weight_scales = _project_up(as_rows(x), gate, up, both_bias)
    out, hidden_scales, down_scales = _project_down(both, down, activation, list(x.shape))
    # Compiled by PyTorch 2.11, a cast that changes nothing loses the gradient.
    out = out if out.dtype == x.dtype else out.to(x.dtype)
    return out, both, x_scales, weight_scales, hidden_scales, down_scales


def backward(
    grad: Tensor, x: Tensor, both: Tensor | None, saved: list[Any], activation: str, wanted: list[bool]
) -> LastSteps:
    """Go back through the down-projection. `saved` holds the shards that `forward` took, then its scales."""
    gate, up, down, both_bias, *scales = saved
    wants_gate, wants_up, wants_down, wants_bias = wanted
    dtype = gradient_dtype(x.dtype, gate.dtype)
    if both is None:
        both = _project_up(x, gate, up, both_bias)[0]
    grad_down, grad_bias, *grad_both = _backward_through_down(
        grad, down, both, scales, activation, dtype, [wants_down, wants_bias]
    )

    def shard_gradients() -> tuple[Tensor | None, ...]:
        grad_gate = grad_up = None
        if wants_gate or wants_up:
            grad_gate, grad_up = _weight_gradient(grad_both, x, scales[0], dtype).tensor_split(2)
        return grad_gate, grad_up, grad_down if wants_down else None, grad_bias if wants_bias else None

    return lambda: _backward_to_input(grad_both, gate, up, scales[1], grad.dtype), shard_gradients


def _scales(matrix: Tensor, count: int = 1) -> Tensor:
    return matrix.new_empty(count * matrix.shape[0], dtype=torch.float32)


def _empty_preactivations(x: Tensor, gate: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], 2 * gate.shape[0]), dtype=_BETWEEN_PRODUCTS)


@operator("fp8_mlp_up", fake=lambda x, gate, *_: (_empty_preactivations(x, gate), _scales(x), _scales(gate, 2)))
def _project_up(x: Tensor, gate: Tensor, up: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The pre-activations `[gate | up]`, and the scales of the input and of the weights."""
    rows, weights = fp8.cast_rows(x), fp8.cast_rows(gate, up)
    bias = None if bias is None else bias.to(_BETWEEN_PRODUCTS)
    return fp8.forward_product(_empty_preactivations(x, gate), rows, weights, bias), rows.scales, weights.scales


@operator("fp8_mlp_down", fake=lambda both, down, _, shape: (both.new_empty(shape), _scales(both), _scales(down)))
def _project_down(both: Tensor, down: Tensor, activation: str, shape: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the scales of the activation's result and of the weight."""
    hidden, weight = fp8.cast_rows(both, activation=activation), fp8.cast_rows(down)
    out = both.new_empty(shape)
    fp8.forward_product(as_rows(out), hidden, weight, None)
    return out, hidden.scales, weight.scales


def _fake_backward_through_down(
    grad: Tensor, down: Tensor, both: Tensor, scales: list[Tensor], _: Any, dtype: torch.dtype, wanted: list[bool]
) -> list[Tensor]:
    return [
        down.new_empty(down.shape if wanted[0] else 0, dtype=dtype),
        scales[1].new_empty(both.shape[1] if wanted[1] else 0),
        *fp8.empty_gradient(*scales[:2]),
    ]


@operator("fp8_mlp_down_backward", fake=_fake_backward_through_down)
def _backward_through_down(
    grad: Tensor,
    down: Tensor,
    both: Tensor,
    scales: list[Tensor],
    activation: str,
    dtype: torch.dtype,
    wanted: list[bool],
) -> list[Tensor]:
    """The gradients of the down weight and of the up bias, as far as `wanted`, then the pre-activations' `Gradient`."""
    x_scales, weight_scales, hidden_scales, down_scales = scales
    grad_out = fp8.cast_gradient(grad, hidden_scales, down_scales)
    grad_hidden = fp8.backward_to_input(grad_out, fp8.cast_transposed(down_scales, down), _BETWEEN_PRODUCTS)
    grad_both, hidden, grad_bias = fp8.cast_gradient_through_activation(
        grad_hidden, both, activation, (x_scales, weight_scales, hidden_scales), wanted[1]
    )
    del grad_hidden
    grad_down = fp8.backward_to_weight(grad_out, hidden, dtype) if wanted[0] else down.new_empty(0, dtype=dtype)
    return [grad_down, weight_scales.new_empty(0) if grad_bias is None else grad_bias, *grad_both]


@operator(
    "fp8_mlp_up_backward",
    fake=lambda grad, gate, up, _, dtype: gate.new_empty((grad[0].shape[0], gate.shape[1]), dtype=dtype),
)
def _backward_to_input(grad: list[Tensor], gate: Tensor, up: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return fp8.backward_to_input(fp8.Gradient(*grad), fp8.cast_transposed(scales, gate, up), dtype)


@operator(
    "fp8_weight_gradient", fake=lambda grad, x, _, dtype: x.new_empty((grad[0].shape[1], x.shape[1]), dtype=dtype)
)
def _weight_gradient(grad: list[Tensor], x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return fp8.backward_to_weight(fp8.Gradient(*grad), fp8.cast_transposed(scales, x), dtype)

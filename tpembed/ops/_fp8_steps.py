"""The fp8 MLP's work on one rank, between its collectives."""

from typing import Any

import torch

from tpembed.ops import _fp8_casts as fp8
from tpembed.ops._dispatch import as_rows, operator

Tensor = torch.Tensor

# Whatever the input's dtype: only this one can come out of a product with a scale for each row.
_BETWEEN_PRODUCTS = torch.bfloat16


def _scales(matrix: Tensor, count: int = 1) -> Tensor:
    return matrix.new_empty(count * matrix.shape[0], dtype=torch.float32)


def _empty_preactivations(x: Tensor, gate: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], 2 * gate.shape[0]), dtype=_BETWEEN_PRODUCTS)


@operator("fp8_mlp_up", fake=lambda x, gate, *_: (_empty_preactivations(x, gate), _scales(x), _scales(gate, 2)))
def project_up(x: Tensor, gate: Tensor, up: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The pre-activations `[gate | up]`, and the scales of the input and of the weights."""
    rows, weights = fp8.cast_rows(x), fp8.cast_rows(gate, up)
    bias = None if bias is None else bias.to(_BETWEEN_PRODUCTS)
    return fp8.forward_product(_empty_preactivations(x, gate), rows, weights, bias), rows.scales, weights.scales


@operator("fp8_mlp_down", fake=lambda both, down, _, shape: (both.new_empty(shape), _scales(both), _scales(down)))
def project_down(both: Tensor, down: Tensor, activation: str, shape: list[int]) -> tuple[Tensor, Tensor, Tensor]:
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
def backward_through_down(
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
def backward_to_input(grad: list[Tensor], gate: Tensor, up: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return fp8.backward_to_input(fp8.Gradient(*grad), fp8.cast_transposed(scales, gate, up), dtype)


@operator(
    "fp8_weight_gradient", fake=lambda grad, x, _, dtype: x.new_empty((grad[0].shape[1], x.shape[1]), dtype=dtype)
)
def weight_gradient(grad: list[Tensor], x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return fp8.backward_to_weight(fp8.Gradient(*grad), fp8.cast_transposed(scales, x), dtype)

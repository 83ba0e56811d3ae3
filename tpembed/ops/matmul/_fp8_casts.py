"""Casting a matmul's operands to fp8, and multiplying them.

Inputs and weights are e4m3 with a scale for each row, so an outlier token costs the others no precision. The backward
matmuls sum over those rows, so there the scales move to the gradient, whose e5m2 has the range for them.
"""

from typing import NamedTuple

import torch

from tpembed.ops import _dispatch
from tpembed.ops._checks import check_fp8_device
from tpembed.ops.activation._swiglu import activate, input_gradient
from tpembed.ops.matmul._gemm import matmul_into, tail_at_risk

Tensor = torch.Tensor

# cuBLAS takes fp8 matrices only with rows of a multiple of this length.
_ALIGNMENT = 16
_SMALLEST = 2.0**-100


class Rows(NamedTuple):
    """An e4m3 matrix with a scale for each row. It stands for `values * scales[:, None]`."""

    values: Tensor
    scales: Tensor


class Gradient(NamedTuple):
    """An output gradient in e5m2, twice: times the weight's scales, and transposed times the input's scales."""

    values: Tensor
    transposed: Tensor
    # 4 x 4. Column 0 holds the scales of those two copies and then a 1, each aligned to 16 bytes for cuBLAS.
    scales: Tensor

    def scale(self, row: int) -> Tensor:
        """`scales[row, 0]`, in a fraction of the host's time."""
        return self.scales.as_strided((), (), self.scales.storage_offset() + 4 * row)


def aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def is_aligned(size: int) -> bool:
    return size > 0 and size % _ALIGNMENT == 0


def cast_rows(upper: Tensor, lower: Tensor | None = None, activation: str | None = None) -> Rows:
    """Cast `upper`, stacked on `lower` if given, to e4m3. With `activation`, cast the gated activation of `upper`."""
    check_fp8_device(upper.device)
    if not _dispatch.uses_kernels(upper):
        wide = activate(upper, activation, torch.float32, None) if activation else _stacked(upper, lower)
        scales = wide.abs().amax(1).clamp(min=_SMALLEST) / 448
        return Rows((wide / scales[:, None]).to(torch.float8_e4m3fn).contiguous(), scales)
    from tpembed_kernels.matmul import fp8_rows

    height, width = upper.shape
    height *= 1 if lower is None else 2
    values = upper.new_empty((height, width // 2 if activation else width), dtype=torch.float8_e4m3fn)
    scales = upper.new_empty(height, dtype=torch.float32)
    fp8_rows.cast_rows(upper, lower, values, scales, activation)
    return Rows(values, scales)


def cast_transposed(scales: Tensor, upper: Tensor, lower: Tensor | None = None) -> Tensor:
    """Cast again with the `scales` from `cast_rows`, but transposed, and padded with zeros to an aligned width."""
    out = scales.new_empty((upper.shape[1], aligned(scales.shape[0])), dtype=torch.float8_e4m3fn)
    if _dispatch.uses_kernels(upper):
        from tpembed_kernels.matmul import fp8_rows

        fp8_rows.cast_transposed(upper, lower, scales, out)
    else:
        _fill_transposed(out, _stacked(upper, lower) / scales[:, None])
    return out


def empty_gradient(input_scales: Tensor, weight_scales: Tensor) -> Gradient:
    tokens, width = input_scales.shape[0], weight_scales.shape[0]
    return Gradient(
        input_scales.new_empty((tokens, width), dtype=torch.float8_e5m2),
        input_scales.new_empty((width, aligned(tokens)), dtype=torch.float8_e5m2),
        input_scales.new_zeros((4, 4)),
    )


def cast_gradient(grad: Tensor, input_scales: Tensor, weight_scales: Tensor) -> Gradient:
    cast = empty_gradient(input_scales, weight_scales)
    if _dispatch.uses_kernels(grad):
        from tpembed_kernels.matmul import fp8_gradients

        fp8_gradients.cast_gradient(grad, input_scales, weight_scales, *cast)
        return cast
    copies = torch.stack((grad.float() * weight_scales, grad.float() * input_scales[:, None]))
    scales = cast.scales[:3, 0].fill_(1)
    scales[:2] = (copies.abs().amax((1, 2)).clamp(min=_SMALLEST).log2().ceil() - 15).exp2()
    cast.values.copy_(copies[0] / scales[0])
    _fill_transposed(cast.transposed, copies[1] / scales[1])
    return cast


def cast_gradient_through_activation(
    grad: Tensor, both: Tensor, activation: str, scales: tuple[Tensor, Tensor, Tensor], sum_columns: bool
) -> tuple[Gradient, Tensor, Tensor | None]:
    """Backpropagate `grad` through the activation at the pre-activations `both`, and cast the result to fp8.

    Returns that gradient, the activation's result transposed in e4m3, and if asked the gradient's column sums.
    `scales` are those of the input, the weights and the activation's result.
    """
    input_scales, weight_scales, hidden_scales = scales
    if not _dispatch.uses_kernels(grad):
        hidden = grad.to(torch.float32, copy=True)
        grad = input_gradient(hidden, both.float(), activation, output_over_grad=True)
        cast = cast_gradient(grad, input_scales, weight_scales)
        return cast, cast_transposed(hidden_scales, hidden), grad.sum(0) if sum_columns else None
    from tpembed_kernels.matmul import fp8_gradients

    cast = empty_gradient(input_scales, weight_scales)
    hidden = grad.new_empty((grad.shape[1], aligned(grad.shape[0])), dtype=torch.float8_e4m3fn)
    sums = fp8_gradients.cast_gradient(
        *(grad, input_scales, weight_scales, *cast),
        activation=activation,
        both=both,
        hidden_scales=hidden_scales,
        hidden=hidden,
        sum_columns=sum_columns,
    )
    return cast, hidden, sums


def forward_matmul(out: Tensor, x: Rows, weight: Rows, bias: Tensor | None) -> Tensor:
    """`out = F.linear(x, weight, bias)`, in bf16."""
    if out.is_cuda:
        scales = x.scales.view(-1, 1), weight.scales.view(1, -1)
        return torch._scaled_mm(x.values, weight.values.T, *scales, bias, None, out.dtype, True, out=out)
    wide = _fp32_matmul(x.values, weight.values) * x.scales[:, None] * weight.scales
    return out.copy_(wide if bias is None else wide + bias)


def backward_to_input(grad: Gradient, weight_transposed: Tensor, dtype: torch.dtype) -> Tensor:
    return _backward_matmul(grad.values, weight_transposed, grad.scale(0), grad.scale(2), dtype)


def backward_to_weight(grad: Gradient, x_transposed: Tensor, dtype: torch.dtype, rows: slice | None) -> Tensor:
    transposed = grad.transposed if rows is None else grad.transposed[rows]
    return _backward_matmul(transposed, x_transposed, grad.scale(1), grad.scale(2), dtype)


def _backward_matmul(a: Tensor, b: Tensor, scale: Tensor, one: Tensor, dtype: torch.dtype) -> Tensor:
    if not a.is_cuda:
        return (_fp32_matmul(a, b) * scale).to(dtype)
    if tail := tail_at_risk(a, b.T):
        body = _backward_matmul(a[:, :-tail], b[:, :-tail], scale, one, torch.float32)
        return body.add_(_backward_matmul(a[:, -tail:], b[:, -tail:], scale, one, torch.float32)).to(dtype)
    return torch._scaled_mm(a, b.T, scale, one, out_dtype=dtype)


def _stacked(upper: Tensor, lower: Tensor | None) -> Tensor:
    return (upper if lower is None else torch.cat((upper, lower))).float()


def _fp32_matmul(a: Tensor, b: Tensor) -> Tensor:
    return matmul_into(a.new_empty((len(a), len(b)), dtype=torch.float32), a, b.T)


def _fill_transposed(out: Tensor, values: Tensor) -> None:
    out.zero_()[:, : len(values)] = values.T

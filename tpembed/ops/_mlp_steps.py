"""The MLP's work on one rank, between its collectives. Both pre-activations share one `[gate | up]` matrix."""

import torch

from tpembed.ops._dispatch import as_rows, operator
from tpembed.ops._products import fits_epilogue_kernels, gradient_dtype, linear_into, product_into
from tpembed.ops._swiglu import activate, input_gradient

Tensor = torch.Tensor

# Tokens times intermediate size. With less, the epilogue kernels' large tiles leave much of the GPU idle.
SMALLEST_FOR_EPILOGUE = 1 << 23


def _fake_project_up(x: Tensor, gate: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    keep = others[-1]
    return x.new_empty((x.shape[0], 2 * gate.shape[0] if keep else 0)), x.new_empty((x.shape[0], gate.shape[0]))


@operator("mlp_up", fake=_fake_project_up)
def project_up(
    x: Tensor, gate: Tensor, up: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    """The pre-activations, which have no columns unless `keep`, and the activation's result."""
    tokens, width = x.shape[0], gate.shape[0]
    gate, up = gate.to(x.dtype), up.to(x.dtype)
    pays = tokens * width >= SMALLEST_FOR_EPILOGUE
    if pays and gate_bias is None and up_bias is None and width % 8 == 0 and fits_epilogue_kernels(x, gate, up):
        from tpembed_kernels import swiglu_products

        both = x.new_empty((tokens, 2 * width if keep else 0))
        return both, swiglu_products.project_up(x, gate, up, both if keep else None, activation)
    both = x.new_empty((tokens, 2 * width))
    linear_into(both[:, :width], x, gate, gate_bias)
    linear_into(both[:, width:], x, up, up_bias)
    return both if keep else x.new_empty((tokens, 0)), activate(both, activation, x.dtype, None)


@operator("mlp_down", fake=lambda hidden, down, shape: hidden.new_empty(shape))
def project_down(hidden: Tensor, down: Tensor, shape: list[int]) -> Tensor:
    # Not a view, so that the caller may add a residual in place.
    out = hidden.new_empty(shape)
    linear_into(as_rows(out), hidden, down, None)
    return out


@operator(
    "mlp_down_backward",
    fake=lambda grad, down, both, _: (both.new_empty(both.shape), both.new_empty((both.shape[0], down.shape[1]))),
)
def backward_to_preactivations(grad: Tensor, down: Tensor, both: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The pre-activations' gradient, and the activation's result again, which the forward pass did not keep."""
    tokens, down = grad.shape[0], down.to(grad.dtype)
    if tokens * down.shape[1] >= SMALLEST_FOR_EPILOGUE and fits_epilogue_kernels(grad, down, both):
        from tpembed_kernels import swiglu_products

        return swiglu_products.project_down_backward(grad, down, both, activation)
    hidden = product_into(grad.new_empty((tokens, down.shape[1])), grad, down)
    return input_gradient(hidden, both, activation, output_over_grad=True), hidden


@operator("mlp_up_backward", fake=lambda grad, gate, up: grad.new_empty((grad.shape[0], gate.shape[1])))
def backward_to_input(grad_both: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    tokens, (width, depth) = grad_both.shape[0], gate.shape
    out = grad_both.new_empty((tokens, depth))
    gate, up = gate.to(out.dtype), up.to(out.dtype)
    if 2 * width <= tokens:
        # Joining the weights then moves fewer bytes than adding a second product to the first.
        return product_into(out, grad_both, torch.cat((gate, up)))
    product_into(out, grad_both[:, :width], gate)
    return product_into(out, grad_both[:, width:], up, accumulate=True)


def _empty_weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.new_empty((grad.shape[1], x.shape[1]), dtype=gradient_dtype(x.dtype, dtype))


@operator("weight_gradient", fake=_empty_weight_gradient)
def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return product_into(_empty_weight_gradient(grad, x, dtype), grad.T, x)

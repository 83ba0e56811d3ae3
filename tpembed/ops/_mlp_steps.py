"""The MLP's work on one rank, between its collectives.

For `h = activation(a) * b`, the backward pass is left one matrix: `[a | h]` where the activation runs in the
products' epilogues, and `[a | b]` elsewhere. The choice follows from shapes alone, so both passes make the same one.
"""

from collections.abc import Callable
from typing import Any

import torch

from tpembed._dtypes import bias_gradient, gradient_dtype
from tpembed.ops import _products
from tpembed.ops._dispatch import as_rows, operator
from tpembed.ops._products import linear_into, product_into
from tpembed.ops._swiglu import activate, input_gradient

Tensor = torch.Tensor
# The rest of a backward pass: what gives the input's gradient, and what gives the shards'.
LastSteps = tuple[Callable[[], Tensor], Callable[[], tuple[Tensor | None, ...]]]

# Tokens times intermediate size. With less, the epilogue kernels' large tiles leave much of the GPU idle.
SMALLEST_FOR_EPILOGUE = 1 << 22


def _in_epilogue(x: Tensor, width: int, biased: bool) -> bool:
    pays = len(x) * width >= SMALLEST_FOR_EPILOGUE
    return pays and not biased and width % 8 == x.shape[1] % 8 == 0 and _products.has_epilogue_kernels(x)


def _project_up(
    x: Tensor, gate: Tensor, up: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None, activation: str, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """What is kept, and h if that has been computed."""
    width = gate.shape[0]
    if _in_epilogue(x, width, gate_bias is not None or up_bias is not None):
        from tpembed_kernels import swiglu_products

        kept = swiglu_products.project_up(x, gate.to(x.dtype), up.to(x.dtype), activation, keep)
        return kept, kept[:, -width:]
    both = x.new_empty((len(x), 2 * width))
    linear_into(both[:, :width], x, gate, gate_bias)
    linear_into(both[:, width:], x, up, up_bias)
    return both, None


def _fake_forward(x: Tensor, gate: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    keep = others[-1]
    return x.new_empty(x.shape), x.new_empty((as_rows(x).shape[0], 2 * gate.shape[0]) if keep else 0)


@operator("mlp_forward", fake=_fake_forward)
def forward(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """This rank's part of the output and, if `keep`, what the backward pass needs."""
    kept, hidden = _project_up(as_rows(x), gate, up, gate_bias, up_bias, activation, keep)
    if hidden is None:
        hidden = activate(kept, activation, x.dtype, None)
    if not keep:
        kept = x.new_empty(0)
    # Not a view, so that the caller may add a residual in place.
    out = x.new_empty(x.shape)
    linear_into(as_rows(out), hidden, down, None)
    return out, kept


def backward(
    grad: Tensor, x: Tensor, kept: Tensor | None, saved: list[Any], activation: str, wanted: list[bool]
) -> LastSteps:
    """Go back through the down-projection. `saved` holds the shards that `forward` took."""
    gate, up, down, gate_bias, up_bias = saved
    wants_gate, wants_up, wants_down, wants_gate_bias, wants_up_bias = wanted
    if kept is None:
        kept = _recompute(x, gate, up, gate_bias, up_bias, activation)
    biased = gate_bias is not None or up_bias is not None
    grad_both, grad_down = _backward_through_down(grad, down, kept, activation, biased, wants_down)

    def shard_gradients() -> tuple[Tensor | None, ...]:
        grad_gate, grad_up = grad_both[:, : gate.shape[0]], grad_both[:, gate.shape[0] :]
        grad_weights: tuple[Tensor | None, ...]
        if wants_gate and wants_up:
            grad_weights = _weight_gradient(grad_both, x, gate.dtype).tensor_split(2)
        else:
            grad_weights = (
                _weight_gradient(grad_gate, x, gate.dtype) if wants_gate else None,
                _weight_gradient(grad_up, x, up.dtype) if wants_up else None,
            )
        return (
            *grad_weights,
            grad_down if wants_down else None,
            bias_gradient(grad_gate) if wants_gate_bias else None,
            bias_gradient(grad_up) if wants_up_bias else None,
        )

    return lambda: _backward_to_input(grad_both, gate, up), shard_gradients


@operator("mlp_recompute", fake=lambda x, gate, *_: x.new_empty((x.shape[0], 2 * gate.shape[0])))
def _recompute(
    x: Tensor, gate: Tensor, up: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None, activation: str
) -> Tensor:
    return _project_up(x, gate, up, gate_bias, up_bias, activation, True)[0]


def _empty_down_gradient(grad: Tensor, down: Tensor, wanted: bool) -> Tensor:
    return down.new_empty(down.shape if wanted else 0, dtype=gradient_dtype(grad.dtype, down.dtype))


@operator(
    "mlp_down_backward",
    fake=lambda grad, down, kept, *rest: (kept.new_empty(kept.shape), _empty_down_gradient(grad, down, rest[-1])),
)
def _backward_through_down(
    grad: Tensor, down: Tensor, kept: Tensor, activation: str, biased: bool, wants_down: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `[a | b]` and, if wanted, that of the down weight."""
    width = down.shape[1]
    if _in_epilogue(grad, width, biased):
        from tpembed_kernels import swiglu_products

        hidden = kept[:, width:]
        grad_both = swiglu_products.project_down_backward(grad, down.to(grad.dtype), kept, activation)
    else:
        hidden = product_into(grad.new_empty((len(grad), width)), grad, down.to(grad.dtype))
        grad_both = input_gradient(hidden, kept, activation, output_over_grad=True)
    grad_down = _empty_down_gradient(grad, down, wants_down)
    return grad_both, product_into(grad_down, grad.T, hidden) if wants_down else grad_down


@operator("mlp_up_backward", fake=lambda grad, gate, up: grad.new_empty((grad.shape[0], gate.shape[1])))
def _backward_to_input(grad_both: Tensor, gate: Tensor, up: Tensor) -> Tensor:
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
def _weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return product_into(_empty_weight_gradient(grad, x, dtype), grad.T, x)

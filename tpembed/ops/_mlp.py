"""The SwiGLU MLP as one autograd operation."""

from typing import Any

import torch

from tpembed.distributed._collectives import (
    check_sequence_parts,
    collect,
    from_first_rank,
    reduce,
    refuse_second_derivative,
    start_reduce,
)
from tpembed.distributed._layout import Layout
from tpembed.ops._checks import check_hidden_states
from tpembed.ops._dispatch import as_rows, operator, product_dtype
from tpembed.ops._products import gradient_dtype, linear_into, product_into
from tpembed.ops._swiglu import activate, input_gradient

Tensor = torch.Tensor


def swiglu_mlp(
    x: Tensor,
    weights: tuple[Tensor, ...],
    biases: tuple[Tensor | None, ...],
    activation: str,
    recompute: bool,
    layout: Layout,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, given this rank's shards in the order gate, up, down."""
    check_hidden_states(x, weights[0])
    dtype = product_dtype(x, *weights, *biases)
    check_sequence_parts(x, layout)
    return _MLP.apply(x.to(dtype), *weights, *biases, activation, recompute, layout)


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        activation: str,
        recompute: bool,
        layout: Layout,
    ) -> Tensor:
        whole = collect(x, layout)
        preactivations = _project_up(as_rows(whole), gate, up, gate_bias, up_bias)
        ctx.save_for_backward(x, None if recompute else preactivations, gate, up, down, gate_bias, up_bias)
        ctx.activation, ctx.layout = activation, layout
        hidden = activate(preactivations, activation, x.dtype, None)
        out = reduce(_project_down(hidden, down, whole.shape), layout)
        return out if down_bias is None else out + down_bias.to(out.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("SwiGLUMLP")
        x, preactivations, gate, up, down, gate_bias, up_bias = ctx.saved_tensors
        wants_x, wants_gate, wants_up, wants_down, wants_gate_bias, wants_up_bias, wants_down_bias = (
            ctx.needs_input_grad[:7]
        )
        layout = ctx.layout
        whole_grad = collect(grad, layout)
        grad = as_rows(whole_grad).contiguous()
        if wants_gate or wants_up or preactivations is None:
            x = as_rows(collect(x, layout))
        if preactivations is None:
            preactivations = _project_up(x, gate, up, gate_bias, up_bias)
        grad_both, hidden = _backward_to_preactivations(grad, down, preactivations, ctx.activation)
        del preactivations
        if wants_x:
            wait_for_grad_x = start_reduce(_backward_to_input(grad_both, gate, up).view(whole_grad.shape), layout)

        # The ranks exchange the input's gradient during the three products below.
        grad_gate, grad_up = grad_both[:, : gate.shape[0]], grad_both[:, gate.shape[0] :]
        grad_down_weight = _weight_gradient(grad, hidden, down.dtype) if wants_down else None
        del hidden
        if wants_gate and wants_up:
            grad_gate_weight, grad_up_weight = _weight_gradient(grad_both, x, gate.dtype).tensor_split(2)
        else:
            grad_gate_weight = _weight_gradient(grad_gate, x, gate.dtype) if wants_gate else None
            grad_up_weight = _weight_gradient(grad_up, x, up.dtype) if wants_up else None
        grad_biases = (
            grad_gate.sum(0) if wants_gate_bias else None,
            grad_up.sum(0) if wants_up_bias else None,
            from_first_rank(grad.sum(0), layout) if wants_down_bias else None,
        )
        grad_x = wait_for_grad_x() if wants_x else None
        return grad_x, grad_gate_weight, grad_up_weight, grad_down_weight, *grad_biases, None, None, None


@operator("mlp_up", fake=lambda x, gate, *_: x.new_empty((x.shape[0], 2 * gate.shape[0])))
def _project_up(x: Tensor, gate: Tensor, up: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None) -> Tensor:
    """Both pre-activations in one buffer, so that one product later gives both weight gradients."""
    out = x.new_empty((len(x), 2 * len(gate)))
    linear_into(out[:, : len(gate)], x, gate, gate_bias)
    linear_into(out[:, len(gate) :], x, up, up_bias)
    return out


@operator("mlp_down", fake=lambda hidden, down, shape: hidden.new_empty(shape))
def _project_down(hidden: Tensor, down: Tensor, shape: list[int]) -> Tensor:
    # Not a view, so that the caller may add a residual in place.
    out = hidden.new_empty(shape)
    linear_into(as_rows(out), hidden, down, None)
    return out


@operator(
    "mlp_down_backward",
    fake=lambda grad, down, both, _: (both.new_empty(both.shape), both.new_empty((both.shape[0], down.shape[1]))),
)
def _backward_to_preactivations(
    grad: Tensor, down: Tensor, preactivations: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The pre-activations' gradient, and the activation's result again, which the forward pass did not keep."""
    hidden = product_into(grad.new_empty((len(grad), down.shape[1])), grad, down.to(grad.dtype))
    return input_gradient(hidden, preactivations, activation, output_over_grad=True), hidden


@operator("mlp_up_backward", fake=lambda grad, gate, up: grad.new_empty((grad.shape[0], gate.shape[1])))
def _backward_to_input(grad_both: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    out = grad_both.new_empty((len(grad_both), gate.shape[1]))
    product_into(out, grad_both[:, : len(gate)], gate.to(out.dtype))
    return product_into(out, grad_both[:, len(gate) :], up.to(out.dtype), accumulate=True)


def _empty_weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.new_empty((grad.shape[1], x.shape[1]), dtype=gradient_dtype(x.dtype, dtype))


@operator("weight_gradient", fake=_empty_weight_gradient)
def _weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return product_into(_empty_weight_gradient(grad, x, dtype), grad.T, x)

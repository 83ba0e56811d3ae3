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
from tpembed.ops._dispatch import as_rows, needs_grad, product_dtype
from tpembed.ops._fp8_mlp import fp8_mlp
from tpembed.ops._mlp_steps import backward_through_down, backward_to_input, forward, recompute_kept, weight_gradient

Tensor = torch.Tensor


def swiglu_mlp(
    x: Tensor,
    weights: tuple[Tensor, ...],
    biases: tuple[Tensor | None, ...],
    activation: str,
    recompute: bool,
    fp8: bool,
    layout: Layout,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, given this rank's shards in the order gate, up, down."""
    check_hidden_states(x, weights[0])
    dtype = product_dtype(x, *weights, *biases)
    check_sequence_parts(x, layout)
    keep = not recompute and needs_grad(x, *weights, *biases)
    if fp8 and x.numel():
        return fp8_mlp(x.to(dtype), weights, biases, activation, keep, layout)
    return _MLP.apply(x.to(dtype), *weights, *biases, activation, keep, layout)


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
        keep: bool,
        layout: Layout,
    ) -> Tensor:
        out, kept = forward(collect(x, layout), gate, up, down, gate_bias, up_bias, activation, keep)
        ctx.save_for_backward(x, kept if keep else None, gate, up, down, gate_bias, up_bias)
        ctx.activation, ctx.layout = activation, layout
        out = reduce(out, layout)
        return out if down_bias is None else out + down_bias.to(out.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("SwiGLUMLP")
        x, kept, gate, up, down, gate_bias, up_bias = ctx.saved_tensors
        wants_x, wants_gate, wants_up, wants_down, wants_gate_bias, wants_up_bias, wants_down_bias = (
            ctx.needs_input_grad[:7]
        )
        layout = ctx.layout
        whole_grad = collect(grad, layout)
        grad = as_rows(whole_grad).contiguous()
        if wants_gate or wants_up or kept is None:
            x = as_rows(collect(x, layout))
        if kept is None:
            kept = recompute_kept(x, gate, up, gate_bias, up_bias, ctx.activation)
        biased = gate_bias is not None or up_bias is not None
        grad_both, grad_down = backward_through_down(grad, down, kept, ctx.activation, biased, wants_down)
        del kept
        if wants_x:
            wait_for_grad_x = start_reduce(backward_to_input(grad_both, gate, up).view(whole_grad.shape), layout)

        # The ranks exchange the input's gradient during the products below.
        grad_gate, grad_up = grad_both[:, : gate.shape[0]], grad_both[:, gate.shape[0] :]
        grad_down_weight = grad_down if wants_down else None
        grad_gate_weight: Tensor | None
        grad_up_weight: Tensor | None
        if wants_gate and wants_up:
            grad_gate_weight, grad_up_weight = weight_gradient(grad_both, x, gate.dtype).tensor_split(2)
        else:
            grad_gate_weight = weight_gradient(grad_gate, x, gate.dtype) if wants_gate else None
            grad_up_weight = weight_gradient(grad_up, x, up.dtype) if wants_up else None
        grad_biases = (
            grad_gate.sum(0) if wants_gate_bias else None,
            grad_up.sum(0) if wants_up_bias else None,
            from_first_rank(grad.sum(0), layout) if wants_down_bias else None,
        )
        grad_x = wait_for_grad_x() if wants_x else None
        return grad_x, grad_gate_weight, grad_up_weight, grad_down_weight, *grad_biases, None, None, None

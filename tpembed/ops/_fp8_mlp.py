"""The SwiGLU MLP with every product in fp8, as one autograd operation."""

from typing import Any

import torch
import torch.nn.functional as F

from tpembed.distributed._collectives import collect, from_first_rank, reduce, refuse_second_derivative, start_reduce
from tpembed.distributed._layout import Layout
from tpembed.ops._dispatch import as_rows
from tpembed.ops._fp8_casts import aligned
from tpembed.ops._fp8_steps import backward_through_down, backward_to_input, project_down, project_up, weight_gradient
from tpembed.ops._products import gradient_dtype

Tensor = torch.Tensor


def fp8_mlp(
    x: Tensor,
    weights: tuple[Tensor, ...],
    biases: tuple[Tensor | None, ...],
    activation: str,
    keep: bool,
    layout: Layout,
) -> Tensor:
    if x.dtype == torch.float64:
        raise TypeError("fp8=True takes float16, bfloat16 or float32, not float64")
    (gate, up, down), (gate_bias, up_bias, down_bias) = weights, biases
    width, depth = gate.shape
    more_width, more_depth = aligned(max(width, 1)) - width, aligned(depth) - depth
    if more_width or more_depth:
        x = F.pad(x, (0, more_depth))
        gate, up = (F.pad(weight, (0, more_depth, 0, more_width)) for weight in (gate, up))
        down = F.pad(down, (0, more_width, 0, more_depth))
        down_bias = None if down_bias is None else F.pad(down_bias, (0, more_depth))
    both_bias = None
    if gate_bias is not None or up_bias is not None:
        parts = (gate.new_zeros(width) if bias is None else bias for bias in (gate_bias, up_bias))
        both_bias = F.pad(torch.stack(list(parts)), (0, more_width)).flatten()
    out = _Fp8MLP.apply(x, gate, up, down, both_bias, down_bias, activation, keep, layout)
    return out[..., :depth].contiguous() if more_depth else out


class _Fp8MLP(torch.autograd.Function):
    """Of the fp8 operands it keeps only the scales: the backward products need them transposed anyway."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        both_bias: Tensor | None,
        down_bias: Tensor | None,
        activation: str,
        keep: bool,
        layout: Layout,
    ) -> Tensor:
        whole = collect(x, layout)
        both, x_scales, weight_scales = project_up(as_rows(whole), gate, up, both_bias)
        out, hidden_scales, down_scales = project_down(both, down, activation, list(whole.shape))
        scales = x_scales, weight_scales, hidden_scales, down_scales
        ctx.save_for_backward(x, both if keep else None, gate, up, down, both_bias, *scales)
        ctx.activation, ctx.layout = activation, layout
        # Compiled by PyTorch 2.11, a cast that changes nothing loses the gradient.
        out = reduce(out if out.dtype == x.dtype else out.to(x.dtype), layout)
        return out if down_bias is None else out + down_bias.to(out.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("SwiGLUMLP")
        x, both, gate, up, down, both_bias, *scales = ctx.saved_tensors
        wants_x, wants_gate, wants_up, wants_down, wants_both_bias, wants_down_bias = ctx.needs_input_grad[:6]
        layout, weight_dtype = ctx.layout, gradient_dtype(x.dtype, gate.dtype)
        whole_grad = collect(grad, layout)
        grad = as_rows(whole_grad).contiguous()
        if wants_gate or wants_up or both is None:
            x = as_rows(collect(x, layout))
        if both is None:
            both = project_up(x, gate, up, both_bias)[0]
        grad_down, grad_both_bias, *grad_both = backward_through_down(
            grad, down, both, scales, ctx.activation, weight_dtype, [wants_down, wants_both_bias]
        )
        del both
        if wants_x:
            grad_x = backward_to_input(grad_both, gate, up, scales[1], grad.dtype)
            wait_for_grad_x = start_reduce(grad_x.view(whole_grad.shape), layout)

        # The ranks exchange the input's gradient during this product.
        grad_gate = grad_up = None
        if wants_gate or wants_up:
            grad_gate, grad_up = weight_gradient(grad_both, x, scales[0], weight_dtype).tensor_split(2)
        others = (
            grad_down if wants_down else None,
            grad_both_bias if wants_both_bias else None,
            from_first_rank(grad.sum(0), layout) if wants_down_bias else None,
        )
        return wait_for_grad_x() if wants_x else None, grad_gate, grad_up, *others, None, None, None

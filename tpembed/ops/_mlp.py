"""The SwiGLU MLP as one autograd operation: its collectives, around one rank's steps in fp8 or in the input's dtype."""

from typing import Any

import torch

from tpembed._dtypes import bias_gradient, product_dtype
from tpembed.distributed._collectives import (
    check_sequence_parts,
    collect,
    from_first_rank,
    reduce,
    refuse_second_derivative,
    start_reduce,
)
from tpembed.distributed._layout import Layout
from tpembed.ops import _fp8_steps, _mlp_steps
from tpembed.ops._checks import check_hidden_states
from tpembed.ops._dispatch import as_rows, needs_grad
from tpembed.ops._swiglu import check_activation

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
    check_activation(activation)
    check_hidden_states(x, *weights, *biases)
    dtype = product_dtype(x, *weights, *biases)
    if fp8 and dtype == torch.float64:
        raise TypeError("fp8=True takes float16, bfloat16 or float32, not float64")
    check_sequence_parts(x, layout)
    keep = not recompute and needs_grad(x, *weights, *biases)
    if not (fp8 and x.numel()):
        return _MLP.apply(False, activation, keep, layout, x.to(dtype), *weights, *biases)
    out = _MLP.apply(True, activation, keep, layout, *_fp8_steps.padded(x.to(dtype), weights, biases))
    return out if out.shape[-1] == x.shape[-1] else out[..., : x.shape[-1]].contiguous()


class _MLP(torch.autograd.Function):
    """`parameters` are the shards that the steps take, which start with gate and up, and then the down bias."""

    @staticmethod
    def forward(
        ctx: Any, fp8: bool, activation: str, keep: bool, layout: Layout, x: Tensor, *parameters: Any
    ) -> Tensor:
        *shards, down_bias = parameters
        steps = _fp8_steps if fp8 else _mlp_steps
        out, kept, *scales = steps.forward(collect(x, layout), *shards, activation, keep)
        ctx.save_for_backward(x, kept if keep else None, *shards, *scales)
        ctx.fp8, ctx.activation, ctx.layout = fp8, activation, layout
        out = reduce(out, layout)
        return out if down_bias is None else out + down_bias.to(out.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("SwiGLUMLP")
        x, kept, *saved = ctx.saved_tensors
        wants_x, *wanted, wants_down_bias = ctx.needs_input_grad[4:]
        steps, layout = _fp8_steps if ctx.fp8 else _mlp_steps, ctx.layout
        whole_grad = collect(grad, layout)
        grad = as_rows(whole_grad).contiguous()
        if any(wanted[:2]) or kept is None:
            x = as_rows(collect(x, layout))
        input_gradient, shard_gradients = steps.backward(grad, x, kept, saved, ctx.activation, wanted)
        if wants_x:
            wait_for_grad_x = start_reduce(input_gradient().view(whole_grad.shape), layout)

        # The ranks exchange the input's gradient during the products below.
        gradients = *shard_gradients(), from_first_rank(bias_gradient(grad), layout) if wants_down_bias else None
        return None, None, None, None, wait_for_grad_x() if wants_x else None, *gradients

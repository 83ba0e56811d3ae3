"""The SwiGLU activation, forward and backward."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tpembed
from benchmarks import data
from benchmarks.accuracy import fp64_forward_backward
from benchmarks.case import Case, Step, Workload
from benchmarks.records import FLOOR, OURS
from benchmarks.steps import compiled, forward_backward


def cases(smoke: bool) -> list[Case]:
    tokens, width = (24, 32) if smoke else (8192, 14336)
    return [Case(f"swiglu T={tokens} I={width}", "SwiGLU, forward and backward", partial(build, tokens, width))]


def eager_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def build(tokens: int, width: int, device: torch.device) -> Workload:
    x = data.activations(tokens, 2 * width, device=device)
    upstream = data.activations(tokens, width, device=device)

    def reference() -> dict[str, Tensor]:
        output, x_grad = fp64_forward_backward(eager_swiglu, x, [], upstream)
        return {"output": output, "input gradient": x_grad}

    def rival(activation: Callable[[Tensor], Tensor]) -> Step:
        # A private copy, refilled for each sample, since Liger can write the gradient over it.
        own = data.leaf(x.clone())
        run = forward_backward(lambda: activation(own), [own], upstream)
        return Step(run, restore=lambda: own.detach().copy_(x))

    def liger_joined(in_place: bool) -> Step:
        from liger_kernel.ops import LigerFusedGateUpSiLUMulFunction

        return rival(lambda joined: LigerFusedGateUpSiLUMulFunction.apply(joined, in_place))

    def liger_two_tensors() -> Step:
        from liger_kernel.ops import LigerSiLUMulFunction

        # Split beforehand: given views, this form would copy both halves on every call.
        halves = x.chunk(2, dim=-1)
        own = [data.leaf(half.contiguous()) for half in halves]
        return Step(
            forward_backward(lambda: LigerSiLUMulFunction.apply(*own), own, upstream),
            unpack=lambda output, *grads: (output, torch.cat(grads, dim=-1)),
            restore=lambda: [mine.detach().copy_(half) for mine, half in zip(own, halves, strict=True)],
        )

    def megatron() -> Step:
        from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl

        return rival(lambda joined: bias_swiglu_impl(joined, None))

    def copy_as_many_bytes() -> Step:
        # Forward moves 3 values for each output and backward 5, as does reading 4 and writing 4.
        source = data.activations(tokens, 4 * width, device=device)
        target = torch.empty_like(source)
        return Step(lambda _iteration: (target.copy_(source),))

    return Workload(
        reference,
        {
            OURS: lambda: rival(tpembed.functional.swiglu),
            "eager": lambda: rival(eager_swiglu),
            "compile": lambda: rival(compiled(eager_swiglu)),
            "Liger (two tensors, in place)": liger_two_tensors,
            "Liger (joined)": lambda: liger_joined(in_place=False),
            "Liger (joined, in place)": lambda: liger_joined(in_place=True),
            "Megatron": megatron,
            FLOOR: copy_as_many_bytes,
        },
    )

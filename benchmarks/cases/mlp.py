"""The SwiGLU MLP, forward and backward. The fp8 rivals take their turns among the bf16 ones."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tpembed
from benchmarks import data, fp8_rivals
from benchmarks.accuracy import fp64_forward_backward
from benchmarks.case import Case, Step, Workload
from benchmarks.records import FLOOR, FP8, FP8_FLOOR, OURS
from benchmarks.steps import compiled, forward_backward, linear_products

# Tokens, hidden size, intermediate size: Llama 3 8B, an eighth of it, and Qwen3 0.6B.
SHAPES = [(8192, 4096, 14336), (8192, 4096, 1792), (16384, 1024, 3072)]


def cases(smoke: bool) -> list[Case]:
    return [
        Case("mlp T={} H={} I={}".format(*shape), "MLP, forward and backward", partial(build, *shape), "sustained")
        for shape in ([(32, 16, 48)] if smoke else SHAPES)
    ]


def eager_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def split_joined(output: Tensor, x_grad: Tensor, joined_grad: Tensor, down_grad: Tensor) -> Sequence[Tensor]:
    return (output, x_grad, *joined_grad.chunk(2), down_grad)


def liger_mlp(hidden: int, intermediate: int, device: torch.device, *, fused_products: bool = False) -> nn.Module:
    from liger_kernel.transformers.mlp import LigerMLP
    from liger_kernel.transformers.swiglu import LigerSwiGLUMLP

    config = SimpleNamespace(hidden_size=hidden, intermediate_size=intermediate, hidden_act="silu")
    with device:
        mlp: nn.Module = LigerMLP(config) if fused_products else LigerSwiGLUMLP(config)
    return mlp.to(data.DTYPE)


def build(tokens: int, hidden: int, intermediate: int, device: torch.device) -> Workload:
    x = data.leaf(data.activations(1, tokens, hidden, device=device))
    upstream = data.activations(1, tokens, hidden, device=device)
    gate, up = (data.weights(intermediate, hidden, device=device) for _ in range(2))
    down = data.weights(hidden, intermediate, device=device)

    def reference() -> dict[str, Tensor]:
        output, x_grad, *weight_grads = fp64_forward_backward(eager_mlp, x[0], [gate, up, down], upstream[0])
        labels = ["output", "input gradient", "gate gradient", "up gradient", "down gradient"]
        return dict(zip(labels, [output[None], x_grad[None], *weight_grads], strict=True))

    def from_function(mlp: Callable[..., Tensor]) -> Step:
        leaves = [x, *map(data.leaf, (gate, up, down))]
        return Step(forward_backward(lambda: mlp(*leaves), leaves, upstream))

    def from_module(mlp: nn.Module) -> Step:
        weights = data.load_weights(mlp, {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down})
        return Step(forward_backward(lambda: mlp(x), [x, *weights], upstream))

    def ours(*, fp8: bool = False) -> Step:
        return from_module(tpembed.SwiGLUMLP(hidden, intermediate, fp8=fp8, device=device, dtype=data.DTYPE))

    def megatron() -> Step:
        from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl

        # Megatron keeps gate and up in one matrix, which saves adding their two input gradients.
        joined, own_down = data.leaf(torch.cat([gate, up])), data.leaf(down)
        run = forward_backward(
            lambda: F.linear(bias_swiglu_impl(F.linear(x, joined), None), own_down), [x, joined, own_down], upstream
        )
        return Step(run, split_joined)

    def torchao(*, joined: bool) -> Step:
        mlp = fp8_rivals.torchao_mlp([torch.cat([gate, up])] if joined else [gate, up], down)
        run = forward_backward(partial(compiled(mlp), x), [x, *mlp.parameters()], upstream)
        return Step(run, split_joined) if joined else Step(run)

    def products_alone() -> Step:
        first = (x.detach()[0], torch.cat([gate, up]), data.activations(tokens, 2 * intermediate, device=device))
        second = (data.activations(tokens, intermediate, device=device), down, upstream[0])
        return Step(lambda _iteration: (*linear_products(*first), *linear_products(*second)))

    return Workload(
        reference,
        rivals={
            OURS: ours,
            "eager": lambda: from_function(eager_mlp),
            "compile": lambda: from_function(compiled(eager_mlp)),
            "LigerSwiGLUMLP": lambda: from_module(liger_mlp(hidden, intermediate, device)),
            "Megatron": megatron,
            FLOOR: products_alone,
            f"{OURS} ({FP8})": partial(ours, fp8=True),
            f"torchao ({FP8})": partial(torchao, joined=False),
            f"torchao ({FP8}, joined)": partial(torchao, joined=True),
            FP8_FLOOR: partial(fp8_rivals.products_alone, tokens, hidden, intermediate, device),
        },
        slow_rivals={
            "compile (max-autotune)": lambda: from_function(compiled(eager_mlp, autotune=True)),
            "LigerMLP": lambda: from_module(liger_mlp(hidden, intermediate, device, fused_products=True)),
        },
    )

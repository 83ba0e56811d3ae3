"""The experts of a mixture-of-experts layer, forward and backward, for a given routing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tpembed
from benchmarks import data
from benchmarks.case import Case, Step, Workload
from benchmarks.records import FLOOR, OURS
from benchmarks.steps import forward_backward, linear_products

# Tokens, hidden size, intermediate size, experts, and experts for each token: Qwen3-30B-A3B, and Mixtral 8x7B.
SHAPES = [(8192, 2048, 768, 128, 8), (8192, 4096, 14336, 8, 2)]
_LABELS = ("output", "input gradient", "routing weights gradient", "gate and up gradient", "down gradient")


def cases(smoke: bool) -> list[Case]:
    name, heading = "experts T={} H={} I={} E={} K={}", "Experts, forward and backward"
    shapes = [(32, 16, 24, 4, 2)] if smoke else SHAPES
    return [Case(name.format(*shape), heading, partial(build, *shape), "sustained") for shape in shapes]


def exact_results(
    x: Tensor, ids: Tensor, scales: Tensor, gate_up: Tensor, down: Tensor, upstream: Tensor
) -> list[Tensor]:
    """In fp64, an expert at a time."""
    results = [torch.zeros_like(each, dtype=torch.float64) for each in (x, x, scales, gate_up, down)]
    for expert in range(len(down)):
        tokens, choices = torch.where(ids == expert)
        inputs = x[tokens], scales[tokens, choices], gate_up[expert], down[expert]
        rows, scale, first, second = leaves = [data.leaf(each.double()) for each in inputs]
        gate, up = F.linear(rows, first).chunk(2, -1)
        output = F.linear(F.silu(gate) * up, second) * scale[:, None]
        grads = torch.autograd.grad(output, leaves, upstream[tokens].double())
        results[0].index_add_(0, tokens, output.detach())
        results[1].index_add_(0, tokens, grads[0])
        results[2][tokens, choices], results[3][expert], results[4][expert] = grads[1:]
    return results


def build(tokens: int, hidden: int, intermediate: int, experts: int, top_k: int, device: torch.device) -> Workload:
    x, upstream = (data.activations(tokens, hidden, device=device) for _ in range(2))
    # Some experts are more popular than others, as after training.
    logits = torch.randn(tokens, experts, device=device) + 0.25 * torch.randn(experts, device=device)
    chosen, ids = logits.topk(top_k)
    scales = chosen.softmax(-1).to(data.DTYPE)
    gate_up = data.weights(experts, 2 * intermediate, hidden, device=device)
    down = data.weights(experts, hidden, intermediate, device=device)

    def from_module(make: Callable[[], nn.Module]) -> Step:
        with torch.device("meta"):
            module = make()
        module.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
        leaves = [data.leaf(x), data.leaf(scales), *module.parameters()]
        return Step(forward_backward(lambda: module(leaves[0], ids, leaves[1]), leaves, upstream))

    def config(implementation: str) -> Any:
        from transformers import Qwen3MoeConfig

        sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate, "num_experts": experts}
        return Qwen3MoeConfig(**sizes, experts_implementation=implementation)

    def stock(implementation: str) -> Step:
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

        return from_module(lambda: Qwen3MoeExperts(config(implementation)))

    def liger() -> Step:
        from liger_kernel.transformers.swiglu import LigerExperts

        return from_module(lambda: LigerExperts(config("eager")))

    def one_dense_mlp() -> Step:
        rows = partial(data.activations, tokens * top_k, device=device)
        first, second = (rows(hidden), gate_up[0], rows(2 * intermediate)), (rows(intermediate), down[0], rows(hidden))
        return Step(lambda _iteration: (*linear_products(*first), *linear_products(*second)))

    return Workload(
        lambda: dict(zip(_LABELS, exact_results(x, ids, scales, gate_up, down, upstream), strict=True)),
        rivals={
            OURS: lambda: from_module(lambda: tpembed.SwiGLUExperts(experts, hidden, intermediate)),
            "eager": partial(stock, "eager"),
            "transformers (grouped_mm)": partial(stock, "grouped_mm"),
            FLOOR: one_dense_mlp,
        },
        slow_rivals={"LigerExperts": liger},
    )

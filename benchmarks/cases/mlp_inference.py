"""The SwiGLU MLP without gradients, at the token counts of decoding."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import tpembed
from benchmarks import data
from benchmarks.case import Case, Step, Workload
from benchmarks.cases.mlp import eager_mlp, liger_mlp
from benchmarks.records import FLOOR, OURS
from benchmarks.steps import compiled


def cases(smoke: bool) -> list[Case]:
    counts, hidden, intermediate = ([1], 16, 48) if smoke else ([1, 8, 64, 256], 4096, 14336)
    return [
        Case(
            f"mlp-inference T={tokens} H={hidden} I={intermediate}",
            "MLP inference, under CUDA graphs",
            partial(build, tokens, hidden, intermediate),
            "graph",
        )
        for tokens in counts
    ]


def build(tokens: int, hidden: int, intermediate: int, device: torch.device) -> Workload:
    x = data.activations(tokens, hidden, device=device)
    gate, up = (data.weights(intermediate, hidden, device=device) for _ in range(2))
    down = data.weights(hidden, intermediate, device=device)

    def from_function(mlp: Callable[..., Tensor]) -> Step:
        return Step(torch.no_grad()(lambda _iteration: (mlp(x, gate, up, down),)))

    def from_module(mlp: nn.Module) -> Step:
        data.load_weights(mlp, {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down})
        return Step(torch.no_grad()(lambda _iteration: (mlp(x),)))

    def products_alone() -> Step:
        joined, activated = torch.cat([gate, up]), data.activations(tokens, intermediate, device=device)
        return Step(lambda _iteration: (x @ joined.T, activated @ down.T))

    return Workload(
        lambda: {"output": eager_mlp(x.double(), gate.double(), up.double(), down.double())},
        rivals={
            OURS: lambda: from_module(tpembed.SwiGLUMLP(hidden, intermediate, device=device, dtype=data.DTYPE)),
            "eager": lambda: from_function(eager_mlp),
            "compile": lambda: from_function(compiled(eager_mlp)),
            "LigerSwiGLUMLP": lambda: from_module(liger_mlp(hidden, intermediate, device)),
            FLOOR: products_alone,
        },
        slow_rivals={"compile (max-autotune)": lambda: from_function(compiled(eager_mlp, autotune=True))},
    )

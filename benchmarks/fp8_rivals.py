"""What fp8 is measured against: torchao's float8 training, and the MLP's matrix products alone."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import data
from benchmarks.case import Step


class LinearsMLP(nn.Module):
    """A SwiGLU MLP of `nn.Linear`s, which torchao can replace. Gate and up are two matrices, or one."""

    def __init__(self, gate_and_up: Sequence[Tensor], down: Tensor) -> None:
        super().__init__()
        self.gate_and_up = nn.ModuleList(map(_linear, gate_and_up))
        self.down = _linear(down)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [linear(x) for linear in self.gate_and_up]
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


def torchao_mlp(gate_and_up: Sequence[Tensor], down: Tensor) -> nn.Module:
    return to_float8(LinearsMLP(gate_and_up, down))


def to_float8(module: nn.Module) -> nn.Module:
    """torchao's fastest recipe, one scale a tensor, with fast accumulation in the backward products too."""
    from torchao.float8 import Float8GemmConfig, Float8LinearConfig, convert_to_float8_training

    fast = Float8GemmConfig(use_fast_accum=True)
    config = Float8LinearConfig(gemm_config_output=fast, gemm_config_grad_input=fast, gemm_config_grad_weight=fast)
    return convert_to_float8_training(module, config=config)


def products_alone(tokens: int, hidden: int, intermediate: int, device: torch.device) -> Step:
    """The MLP's six products, on operands that are already cast and laid out as cuBLAS wants them."""
    one = torch.ones((), device=device)

    def operand(rows: int, depth: int) -> Tensor:
        return data.activations(rows, depth, device=device).to(torch.float8_e4m3fn)

    pairs = [
        (operand(rows, depth), operand(columns, depth).T)
        for inputs, outputs in ((hidden, 2 * intermediate), (intermediate, hidden))
        for rows, depth, columns in ((tokens, inputs, outputs), (tokens, outputs, inputs), (outputs, tokens, inputs))
    ]

    def run(_iteration: int) -> Sequence[Tensor]:
        return [torch._scaled_mm(a, b, one, one, out_dtype=data.DTYPE, use_fast_accum=True) for a, b in pairs]

    return Step(run)


def _linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear

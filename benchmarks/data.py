"""Random inputs with realistic scales."""

import torch
from torch import Tensor, nn

DTYPE = torch.bfloat16
WEIGHT_STD = 0.02


def activations(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device, dtype=DTYPE)


def weights(*shape: int, device: torch.device) -> Tensor:
    return activations(*shape, device=device).mul_(WEIGHT_STD)


def skewed_ids(tokens: int, vocab: int, device: torch.device) -> Tensor:
    """Ids drawn with probability 1/rank, as in real text."""
    odds = torch.arange(1, vocab + 1, dtype=torch.float64).reciprocal()
    return torch.multinomial(odds, tokens, replacement=True).to(device)


def leaf(tensor: Tensor) -> Tensor:
    """The same memory under a gradient of its own, so that rivals share data and nothing else."""
    return tensor.detach().requires_grad_()


def gradient(tensor: Tensor) -> Tensor:
    if tensor.grad is None:
        raise RuntimeError("backward left no gradient")
    return tensor.grad


@torch.no_grad()
def load_weights(module: nn.Module, values: dict[str, Tensor]) -> list[Tensor]:
    """Copy `values` into the parameters of those names, and return the parameters in that order."""
    return [module.get_parameter(name).copy_(value) for name, value in values.items()]

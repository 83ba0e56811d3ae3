"""The keys of gate and up where the unsharded model has one matrix for both, as Phi-3 does."""

from typing import Any

import torch
from torch import nn

GATE, UP, GATE_UP = "gate_proj.weight", "up_proj.weight", "gate_up_proj.weight"


def with_gate_up_joined(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Whole tensors by the unsharded model's keys, where `parallelize` has split one matrix into gate and up."""
    if not any(getattr(module, "_splits_gate_up", False) for module in model.modules()):
        return state
    return {key: torch.cat(parts) if len(parts) > 1 else parts[0] for key, parts in pair_gate_up(state).items()}


def pair_gate_up(state: dict[str, Any]) -> dict[str, list[Any]]:
    """Each value alone, but gate and up together under the key of the matrix that they are the halves of."""
    paired = {}
    for key, value in state.items():
        if key.endswith(f".{GATE}"):
            prefix = key.removesuffix(GATE)
            paired[prefix + GATE_UP] = [value, state[prefix + UP]]
        elif not key.endswith(f".{UP}"):
            paired[key] = [value]
    return paired

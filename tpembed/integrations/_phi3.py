"""Phi-3's MLP, whose gate and up are the two halves of one matrix. Each half is sharded alone."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tpembed.checkpoint._stored import Stored
from tpembed.distributed._gate_up import GATE, GATE_UP, UP
from tpembed.integrations._families import is_stock
from tpembed.integrations._initialization import copy_initialized_marks
from tpembed.nn import SwiGLUMLP
from tpembed.nn._base import check_plain, check_unmodified


class SplitMLP(SwiGLUMLP):
    """It loads the joined matrix too, and `full_state_dict` gives that back."""

    _splits_gate_up = True

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + GATE_UP in state_dict:
            state_dict[prefix + GATE], state_dict[prefix + UP] = state_dict.pop(prefix + GATE_UP).chunk(2)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Halves(nn.Module):
    """A view of Phi-3's MLP as a Llama-style one."""

    def __init__(self, mlp: Any, name: str) -> None:
        super().__init__()
        check_unmodified(mlp, name)
        check_plain(mlp.gate_up_proj, nn.Linear, f"gate_up_proj of {name}")
        if mlp.gate_up_proj.bias is not None:
            raise NotImplementedError(f"gate_up_proj of {name} has a bias, which Phi-3's has not")
        joined = mlp.gate_up_proj.weight
        self.gate_proj, self.up_proj = (nn.Linear(1, 1, bias=False, device="meta") for _ in range(2))
        for half, rows in zip((self.gate_proj, self.up_proj), joined.detach().chunk(2), strict=True):
            half.weight = nn.Parameter(rows, joined.requires_grad)
            copy_initialized_marks(mlp.gate_up_proj, half)
        self.down_proj, self.activation_fn = mlp.down_proj, mlp.activation_fn
        self.training = mlp.training

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.activation_fn(self.gate_proj(x)) * self.up_proj(x))


def is_joined(mlp: nn.Module, model: Any) -> bool:
    """Only within Phi-3 itself, since an export goes by the config to join the halves again."""
    return is_stock(mlp, "Phi3MLP") and getattr(getattr(model, "config", None), "model_type", None) == "phi3"


def split_stored(stored: dict[str, Stored], model: nn.Module) -> dict[str, Stored]:
    """A file's tensors, with each joined matrix that the model has split listed as its halves."""
    stored = dict(stored)
    for path, mlp in model.named_modules():
        if isinstance(mlp, SplitMLP) and (key := f"{path}.{GATE_UP}") in stored:
            joined, half = stored.pop(key), (mlp.intermediate_size, mlp.hidden_size)
            joined.check_fits(key, torch.empty(2 * half[0], half[1], device="meta"))
            (entry,) = joined.pieces.values()
            for name, rows_before in ((GATE, 0), (UP, half[0])):
                position = entry.position + rows_before * half[1] * entry.dtype.itemsize
                stored[f"{path}.{name}"] = Stored.in_one_piece(key, replace(entry, position=position, shape=half))
    return stored

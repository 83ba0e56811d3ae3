"""The prepared models and optimizers as tpembed checkpoints, inside Accelerate's own checkpoint folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tpembed import checkpoint
from tpembed.checkpoint._rank_state import random_state, set_random_state


def save(folder: str, models: list[nn.Module], optimizers: list[Any], step: int) -> None:
    for path, model, optimizer in _checkpoints(folder, models, optimizers):
        checkpoint.save(path, model, optimizer, extra={"step": step})


def load(folder: str, models: list[nn.Module], optimizers: list[Any]) -> int:
    """Load the models and optimizers, and return the accelerator's count of micro-batches."""
    extras = [checkpoint.load(*each) for each in _checkpoints(folder, models, optimizers)]
    if not extras:
        raise ValueError("load_state has no model to restore; call prepare first")
    return extras[0]["step"]


def keep_random_state(device: torch.device) -> Callable[[], None]:
    """Return a function that restores the current random state.

    `load` gives a rank its replica's state, which the stock loaders would overwrite with one chosen by rank number.
    """
    gpu = device if device.type == "cuda" else None
    return partial(set_random_state, random_state(gpu), gpu)


def _checkpoints(
    folder: str, models: list[nn.Module], optimizers: list[Any]
) -> list[tuple[Path, nn.Module, Optimizer | None]]:
    """List the checkpoints: one for each optimizer, with the models that it trains, and one for each other model."""
    pairs: list[tuple[nn.Module, Optimizer | None]] = []
    untrained = list(models)
    for prepared in optimizers:
        trained = {id(parameter) for group in prepared.param_groups for parameter in group["params"]}
        owners = [model for model in models if any(id(parameter) in trained for parameter in model.parameters())]
        untrained = [model for model in untrained if model not in owners]
        pairs.append((owners[0] if len(owners) == 1 else nn.ModuleList(owners), prepared.optimizer))
    pairs += [(model, None) for model in untrained]
    return [(Path(folder, f"tpembed_{number}"), *pair) for number, pair in enumerate(pairs)]

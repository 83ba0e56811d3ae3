"""An exponential moving average of a model's weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tpembed._dtypes import math_dtype
from tpembed.distributed._layout import local
from tpembed.distributed.tensor._replaced import update_optimizer


class MovingAverage(Optimizer):
    """Keeps `average = decay * average + (1 - decay) * weight` for the model's trainable weights, in at least fp32.

    Call `step()` after each of the optimizer's steps. The first one starts the average at the weights, as in PyTorch's
    `AveragedModel`. It is an `Optimizer` so that checkpoints save and reshard it: pass `[optimizer, average]`.
    """

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be between 0 and 1, not {decay}")
        super().__init__(model.parameters(), {"decay": decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if self.state.get(weight):
                    average = local(self.state[weight]["average"])
                    average.lerp_(local(weight).to(average.dtype), 1 - group["decay"])
                elif weight.requires_grad:
                    self.state[weight]["average"] = weight.detach().to(math_dtype(weight.dtype), copy=True)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A context in which the model has the averaged weights, to evaluate or export it."""
        update_optimizer(self)
        with torch.no_grad():
            pairs = [(local(weight), local(state["average"])) for weight, state in self.state.items() if state]
            kept = [weight.clone() for weight, _ in pairs]
            for weight, average in pairs:
                weight.copy_(average)
        try:
            yield
        finally:
            with torch.no_grad():
                for weight, values in zip((weight for weight, state in self.state.items() if state), kept, strict=True):
                    local(weight).copy_(values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As for any optimizer, but the averages keep their dtype."""
        super().load_state_dict(state_dict)
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for number, state in state_dict["state"].items():
            self.state[weights[number]]["average"] = state["average"].to(weights[number].device)

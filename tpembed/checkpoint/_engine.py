"""The protocol for a training engine, such as DeepSpeed's, that keeps the master weights and the optimizer's state."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.checkpoint._storage._reader import Reader

# Takes a value and its name for error messages, and returns its form in the index.
Encoder = Callable[[Any, str], Any]
# Takes a stored name, a parameter's name and this rank's flattened part, if it saves one. Returns the stored name.
AddShard = Callable[[str, str, torch.Tensor | None], str]

_ATTRIBUTE = "_tpembed_engine"


class EngineSave(Protocol):
    @property
    def weights(self) -> Mapping[str, torch.Tensor | None]:
        """Flattened fp32 shards by parameter name, to store in place of the model's. `None` if another rank does."""

    def describe_optimizer(self, add_shard: AddShard, encode_state: Encoder, encode_option: Encoder) -> dict[str, Any]:
        """The index's `optimizer` section."""


class EngineLoad(Protocol):
    def apply(self, progress: Callable[[], None]) -> None: ...


class Engine(Protocol):
    @property
    def model(self) -> nn.Module: ...

    @property
    def mesh(self) -> DeviceMesh: ...

    def check_optimizer(self, optimizer: Any) -> None:
        """Raise unless `optimizer` is the engine's own."""

    def start_save(self, with_optimizer: bool) -> EngineSave:
        """Collect the state to save. This may run collectives, so call it on every rank."""

    def plan_load(self, reader: Reader, model_state: dict[str, Any], optimizer: Any) -> EngineLoad:
        """Check the checkpoint, and change nothing yet."""


def attach(module: nn.Module, engine: Engine) -> None:
    vars(module)[_ATTRIBUTE] = engine


def sole_optimizer(optimizers: list[Any]) -> Any:
    """The optimizer that was passed with an engine, or `None`."""
    if len(optimizers) > 1:
        raise ValueError("an engine has one optimizer; pass only the one that initialize or prepare returned")
    return optimizers[0] if optimizers else None


def engine_of(model: object) -> Engine | None:
    return vars(model).get(_ATTRIBUTE) if isinstance(model, nn.Module) else None

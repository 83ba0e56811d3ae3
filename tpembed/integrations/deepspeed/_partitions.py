"""How DeepSpeed's ZeRO partitions a model's weights and optimizer state over the replicas.

Each optimizer group is one flat tensor of the rank's shards, cut into a partition for each replica. The optimizer has
fp32 weights and state for its own partition only. Checkpoints store them by parameter, as for any other model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from tpembed.distributed._mesh import mesh_device


class EngineState(Protocol):
    """What the engine holds beside its optimizer: step counts, the loss scale and the scheduler."""

    def describe(self) -> dict[str, Any]: ...

    def plan(self, saved: dict[str, Any] | None) -> Callable[[], None]:
        """Check `saved`, and return a function that restores it."""


@dataclass(frozen=True)
class Span:
    """Where a parameter's shard lies in its group's flat tensor."""

    group: int
    start: int
    size: int


@dataclass(frozen=True, eq=False)
class Partitions:
    model: nn.Module
    mesh: DeviceMesh
    replicas: dist.ProcessGroup
    optimizer: Optimizer  # each group has one parameter: this replica's partition
    spans: dict[torch.Tensor, Span]
    engine: EngineState

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError(
            "a model that has a DeepSpeed engine cannot be copied or pickled; copy it before initialize or prepare"
        )

    def weights(self, group: int) -> torch.Tensor:
        return self.optimizer.param_groups[group]["params"][0]

    def own_part(self, span: Span, partition: torch.Tensor) -> tuple[int, torch.Tensor]:
        """Return where this replica's part of a shard starts in the flattened shard, and that part of `partition`."""
        offset = span.start - self.replicas.rank() * len(partition)
        return max(-offset, 0), partition.detach()[max(offset, 0) : max(offset + span.size, 0)]

    def set_weights(self, parameter: torch.Tensor, flattened: torch.Tensor) -> None:
        if span := self.spans.get(parameter):
            first, part = self.own_part(span, self.weights(span.group))
            part.copy_(flattened[first : first + len(part)])

    def gather(self, span: Span, partition: torch.Tensor) -> torch.Tensor | None:
        """Return the flattened shard on the replica that holds its start, else `None`. Call it on every replica."""
        first, part = self.own_part(span, partition)
        owner = span.start // len(partition)
        if span.start + span.size <= (owner + 1) * len(partition):
            return part if owner == self.replicas.rank() else None
        # The shard crosses the end of a partition. Few do, so this all-reduce is rare.
        joined = part.new_zeros(span.size, device=mesh_device(self.mesh))
        joined[first : first + len(part)] = part
        dist.all_reduce(joined, group=self.replicas)
        return joined.cpu() if owner == self.replicas.rank() else None

    def check_optimizer(self, optimizer: Any) -> None:
        # DeepSpeed and Accelerate each wrap it.
        while optimizer is not self.optimizer:
            if (optimizer := getattr(optimizer, "optimizer", None)) is None:
                raise ValueError("the optimizer is not this model's; pass the one that initialize or prepare returned")

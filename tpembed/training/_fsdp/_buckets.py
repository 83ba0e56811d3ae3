"""The parameters whose gradients travel together, and where each lies in their flat tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor


class Slot(Protocol):
    """A parameter's place in the model. The object in it may change."""

    @property
    def parameter(self) -> nn.Parameter: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def gathered_shape(self) -> torch.Size:
        """The shape of this TP rank's part."""

    @property
    def shard_shape(self) -> torch.Size:
        """The shape of what `dp_shard` leaves of that on this rank."""

    def wrap(self, shard: torch.Tensor) -> DTensor:
        """A DTensor with the parameter's layout."""


@dataclass(frozen=True, eq=False)
class Bucket:
    """The parameters whose gradients travel together."""

    name: str
    slots: Sequence[Slot]


class Place(NamedTuple):
    """A slot's shard in a flat tensor. `room` includes the padding of a short shard."""

    shape: torch.Size
    strides: tuple[int, ...]
    room: int

    @classmethod
    def of(cls, slot: Slot, ranks: int) -> "Place":
        rows, *rest = slot.gathered_shape
        strides = tuple(math.prod(rest[dim:]) for dim in range(len(rest) + 1))
        return cls(slot.shard_shape, strides, -(-rows // ranks) * strides[0])

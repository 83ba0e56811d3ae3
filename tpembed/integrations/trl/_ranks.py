"""What TRL does by rank, done by replica or without gathering weights."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._layout import local
from tpembed.distributed._mesh import data_rank
from tpembed.integrations.accelerate._mesh import barrier


def gather_lists(mesh: DeviceMesh, items: list[Any]) -> list[Any]:
    """All replicas' items, as the first TP peer of each has them."""
    return [item for part in _from_every_rank(items)[:: mesh["tp"].size()] for item in part]


def set_seed(mesh: DeviceMesh, seed: int, device_specific: bool = False) -> None:
    accelerate.utils.set_seed(seed + data_rank(mesh)[0] * device_specific)


def fingerprint(model: nn.Module) -> str:
    """A hash of all the weights. Each rank reads only its own shards."""
    own = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        own.update(str(tensor.dtype).encode())
        own.update(local(tensor).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashlib.sha256(b"".join(_from_every_rank(own.digest()))).hexdigest()


@contextmanager
def first_ranks_first(mesh: DeviceMesh) -> Iterator[None]:
    """The first rank fills a cache, then the first of each other host, and the rest read it."""
    state = accelerate.PartialState()
    turn = 0 if state.is_main_process else 1 if state.is_local_main_process else 2
    for _ in range(turn):
        barrier(mesh)
    try:
        yield
    finally:
        # After an error too, so that the others get their turn and raise it as well.
        for _ in range(2 - turn):
            barrier(mesh)


class MainEverywhere:
    """An accelerator for which every rank is the main process."""

    is_main_process = True

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def _from_every_rank(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values

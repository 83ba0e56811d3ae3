"""All-gathering a sharded model's weights into a plain state dict."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.checkpoint._model import groups_of, histories_of, store_group
from tpembed.distributed._layout import sharded_over
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._store import StoreGroup
from tpembed.distributed.tensor._parts import gather


@torch.no_grad()
def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """The model's state as plain CPU tensors, which the unsharded model loads. Call it on every rank.

    Tied weights stay one tensor. With `rank0_only`, the other ranks get an empty dict.
    """
    keep = not (rank0_only and dist.is_initialized() and dist.get_rank() != 0)
    gathered: dict[int, Any] = {}
    state = {}
    sharded = model.state_dict(keep_vars=True)
    _meet_and_compare(model, dict.fromkeys(group for value in sharded.values() for group in sharded_over(value)))
    for key, value in sharded.items():
        if isinstance(value, torch.Tensor):
            if id(value) not in gathered:
                full = gather(value) if isinstance(value, DTensor) else value
                gathered[id(value)] = full.detach().to("cpu", copy=True) if keep else None
            value = gathered[id(value)]
        state[key] = value
    return state if keep else {}


def write_full_state(operation: str, model: nn.Module, write: Callable[[dict[str, Any]], object]) -> None:
    """Call `write` with the whole state, on rank 0 alone. Every rank waits for it, and raises if it does."""
    ranks, state = store_group(operation, model), full_state_dict(model, rank0_only=True)

    def write_on_rank_0() -> None:
        if state:
            write(state)

    agree(ranks, write_on_rank_0)


def _meet_and_compare(model: nn.Module, groups: Iterable[dist.ProcessGroup]) -> None:
    """Meet the ranks that hold the other shards, since a collective would wait for them without saying why."""
    met = [StoreGroup.of("full_state_dict", group, groups_of(model)) for group in groups]
    check: Callable[[], None] = partial(_compare_peers, model)
    for ranks in met:
        # An error on one replica's TP peers reaches the others too.
        check = partial(agree, ranks, check)
    if met:
        check()


def _compare_peers(model: nn.Module) -> None:
    for history in histories_of(model):
        history.check()

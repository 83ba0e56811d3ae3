"""Counting the whole tensors that are written to sharded ones. Each rank keeps only its part, so all must write."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from tpembed.distributed._layout import sharded_over
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._protocol import agree

UNEVEN_WRITES = (
    "loaded or wrote to sharded weights different numbers of times. Each keeps only its own part, which no broadcast "
    "can pass on, so call load_state_dict, or make the edit, on every rank"
)
# By the name of the group that holds the tensor, since its ranks last compared.
_writes: Counter[str] = Counter()


def note_write(target: torch.Tensor) -> None:
    _writes.update(group.group_name for group in sharded_over(target))


@contextmanager
def uncounted_writes() -> Iterator[None]:
    """For a value that all ranks have, and that only those write whose part it changes."""
    before = _writes.copy()
    try:
        yield
    finally:
        _writes.clear()
        _writes.update(before)


def take_writes(group: dist.ProcessGroup) -> int:
    return _writes.pop(group.group_name, 0)


def check_same_writes(group: dist.ProcessGroup, device: torch.device) -> None:
    """Call it on all the group's ranks."""
    if agree(Ranks((group,), device), lambda: take_writes(group), lambda counts: len(set(counts.values())) > 1):
        raise ValueError(f"ranks {dist.get_process_group_ranks(group)} {UNEVEN_WRITES}")

"""A check that all of a group's ranks have come to a collective, cheap enough to run before each one."""

import json
import math
import time
import weakref

import torch.distributed as dist

from tpembed.distributed._layout import Layout
from tpembed.distributed._world import timeout_of
from tpembed.distributed.agreement import _progress
from tpembed.distributed.agreement._protocol import MissingRanksError

# For each group, the number of this rank's next collective, and the operations that have come to it.
_announced: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[int, list[str]]] = weakref.WeakKeyDictionary()


def await_peers(layout: Layout, operation: str) -> None:
    if layout.size > 1:
        await_group(layout.group, operation, "call it on all of them, and print or write the result on one")


def await_group(group: dist.ProcessGroup, operation: str, remedy: str) -> None:
    """Return once every rank of `group` has called this, for the same operation, before the group's next collective.

    A collective that only one rank starts would hang, or be paired with another one and give wrong values.
    """
    if not _progress.is_counted(group):
        return
    store, number = dist.PrefixStore("tpembed/arrived", group.get_group_store()), _progress.collectives_started(group)
    last_number, earlier = _announced.get(group, (number, []))
    passed = [each for each in earlier if last_number == number and each != operation]

    def announce(operations: list[str]) -> None:
        _announced[group] = number, operations
        store.set(str(dist.get_rank()), json.dumps(_announced[group]))

    announce([*passed, operation])
    ranks, start, deadline = dist.get_process_group_ranks(group), time.monotonic(), math.inf
    absent = [rank for rank in ranks if rank != dist.get_rank()]
    while True:
        waited = time.monotonic() - start
        # Before the arrivals are read, since a rank that has just arrived may go ahead.
        skipped = _progress.gone_ahead(absent) if waited > _progress.PAUSE else []
        for rank in list(absent):
            its_number, operations = json.loads(store.get(str(rank))) if store.check([str(rank)]) else (-1, [])
            if its_number > number or (its_number == number and operation in operations):
                absent.remove(rank)
            elif its_number == number and not set(operations) <= set(passed):
                # It is waiting for something else. The pause lets it see that too, before this rank withdraws.
                deadline = min(deadline, waited + _progress.PAUSE)
        if not absent:
            return
        is_late = waited > _progress.PAUSE and waited > min(deadline, timeout_of(group).total_seconds())
        if is_late or set(skipped) & set(absent):
            announce(passed)
            raise MissingRanksError(f"{operation} needs all of ranks {ranks}, but {absent} did not take part; {remedy}")
        time.sleep(min(waited / 10, 0.1))

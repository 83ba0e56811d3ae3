"""A check that all of a group's ranks have come to a collective, cheap enough to run before each one."""

import time

import torch.distributed as dist

from tpembed.distributed._layout import Layout
from tpembed.distributed._world import timeout_of
from tpembed.distributed.agreement import _progress
from tpembed.distributed.agreement._protocol import MissingRanksError


def await_peers(layout: Layout, operation: str) -> None:
    if layout.size > 1:
        await_group(layout.group, operation, "call it on all of them, and print or write the result on one")


def await_group(group: dist.ProcessGroup, operation: str, remedy: str) -> None:
    """Return once every rank of `group` has called this before the group's next collective.

    A collective that only one rank starts would hang, or be paired with another one and give wrong values.
    """
    if not _progress.is_counted(group):
        return
    store, number = dist.PrefixStore("tpembed/arrived", group.get_group_store()), _progress.collectives_started(group)
    ranks = dist.get_process_group_ranks(group)
    store.set(str(dist.get_rank()), str(number + 1))
    absent, start = [rank for rank in ranks if rank != dist.get_rank()], time.monotonic()
    while True:
        waited = time.monotonic() - start
        # Before the arrivals are read, since a rank that has just arrived may go ahead.
        skipped = _progress.gone_ahead(absent) if waited > _progress.PAUSE else []
        if not (absent := [rank for rank in absent if store.add(str(rank), 0) <= number]):
            return
        if set(skipped) & set(absent) or (waited > _progress.PAUSE and waited > timeout_of(group).total_seconds()):
            store.set(str(dist.get_rank()), "0")
            raise MissingRanksError(f"{operation} needs all of ranks {ranks}, but {absent} did not take part; {remedy}")
        time.sleep(min(waited / 10, 0.1))

"""Agreeing among a mesh's ranks after work of any length, such as a download."""

import json
import threading
from collections.abc import Callable

import torch.distributed as dist

from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._store import StoreGroup


class PatientRanks:
    """An agreement's `Channel` that times out on a dead rank, but not on a slow one. Use it in a `with` block.

    Reports travel through the store, along one dimension of the mesh after another. A thread sends the heartbeats,
    since another library's download reports no progress while it waits for a server or a lock.
    """

    def __init__(self, operation: str, ranks: Ranks) -> None:
        self.size, self.rank = ranks.size, dist.get_rank() if ranks.groups else 0
        self._groups = self._kept_waiting = [StoreGroup.of(operation, group) for group in ranks.groups]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._send_heartbeats, name="tpembed-heartbeat", daemon=True)

    def __enter__(self) -> "PatientRanks":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def exchange(self, report: str, decide: Callable[[dict[int, str]], str]) -> str:
        """Every rank gets all the reports, and decides for itself."""
        reports = json.dumps([[self.rank, report]])
        for index, group in enumerate(self._groups):
            # Heartbeats in the group that this rank waits for would keep it waiting for a dead rank forever.
            self._kept_waiting = self._groups[index + 1 :]
            reports = group.exchange(reports, _concatenated)
        self._kept_waiting = self._groups
        return decide(dict(json.loads(reports)))

    def _send_heartbeats(self) -> None:
        while not self._done.wait(0.1):
            for group in self._kept_waiting:
                group.heartbeat()


def _concatenated(lists: dict[int, str]) -> str:
    return json.dumps([item for text in lists.values() for item in json.loads(text)])

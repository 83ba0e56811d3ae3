"""Telling a rank that has skipped a call from one that is only slow, so that the others need not wait for the timeout.

A rank that skips a call goes on to a later collective and waits there, or ends. So a thread in each rank reports how
many collectives it has started, whenever that number has stood still for a moment. A running job reports nothing.

This uses PyTorch's private `_get_sequence_number_for_group` and `_world`.
"""

import atexit
import json
import os
import threading
import weakref
from contextlib import suppress

import torch.distributed as dist
from torch.distributed import distributed_c10d

#: How long a count stands still before it is reported, in seconds.
PAUSE = 1.0
_ENDED = "ended"


def collectives_started(group: dist.ProcessGroup) -> int:
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def gone_ahead(ranks: list[int]) -> list[int]:
    """Those of these ranks that have ended, or have started a collective that this one has not reached."""
    if _reporter is None or _reporter.world is not dist.group.WORLD:
        return []
    store, own = _reporter.store, _counts()

    def is_ahead(rank: int) -> bool:
        report = json.loads(store.get(str(rank))) if store.check([str(rank)]) else {}
        return report == _ENDED or any(count > own.get(name, count) for name, count in report.items())

    return list(filter(is_ahead, ranks))


def start_reporting() -> None:
    """Report until the default process group is closed."""
    global _reporter
    if (_reporter is None or _reporter.world is not dist.group.WORLD) and dist.get_backend() != "fake":
        if _reporter is not None:
            _reporter.stop()
        _reporter = _Reporter()


def _counts() -> dict[str, int]:
    groups = list(distributed_c10d._world.pg_names.items())
    return {name: collectives_started(group) for group, name in groups if group.size() > 1 and is_counted(group)}


def is_counted(group: dist.ProcessGroup) -> bool:
    return group._get_backend_name() in ("gloo", "nccl")


class _Reporter:
    def __init__(self) -> None:
        self._world, self._rank = weakref.ref(dist.group.WORLD), str(dist.get_rank())
        self.store = dist.PrefixStore("tpembed/progress", distributed_c10d._get_default_store())
        # The store may outlive a restart of the job.
        self.store.set(self._rank, "{}")
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tpembed-progress", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    @property
    def world(self) -> dist.ProcessGroup | None:
        return self._world()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        before = reported = None
        # The process group may be closed at any moment.
        with suppress(RuntimeError):
            while not self._stopped.wait(PAUSE) and dist.is_initialized() and self.world is dist.group.WORLD:
                if (counts := _counts()) == before and counts != reported:
                    self.store.set(self._rank, json.dumps(reported := counts))
                before = counts
            # Only torchrun's store is sure to be there still. A store in rank 0 may have ended with it.
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
                self.store.set(self._rank, json.dumps(_ENDED))


_reporter: _Reporter | None = None

"""Agreeing through the process group's key-value store, without collectives.

That works before the group exists, and from a background thread while training uses NCCL. A rank that never comes is a
`TimeoutError` that names it.
"""

import secrets
import zlib
from collections.abc import Callable, Iterable, Sequence

import torch.distributed as dist

from tpembed.distributed._world import timeout_of
from tpembed.distributed.agreement._rendezvous import Rendezvous

# A TCPStore refuses values over 8 MiB.
_PART_BYTES = 1 << 22


class StoreGroup:
    """The ranks of one operation, as an agreement's `Channel`. By default, this process alone.

    Args:
        members: The ranks' numbers in the job. `rank` is this one's place among them.
    """

    def __init__(
        self,
        operation: str,
        store: dist.Store | None = None,
        members: Sequence[int] = (0,),
        rank: int = 0,
        timeout: float = 0.0,
    ) -> None:
        self.rank, self.size, self._members, self._round = rank, len(members), members, 0
        #: The same on all the ranks, and new for each operation.
        self.token = secrets.token_hex(8)
        if store is not None and self.size > 1:
            self._rendezvous = Rendezvous(operation, store, rank, members, timeout)
            self._store, self.token = self._rendezvous.store, self._rendezvous.token

    @classmethod
    def of(
        cls, operation: str, group: dist.ProcessGroup | None, others: Iterable[dist.ProcessGroup] = ()
    ) -> "StoreGroup":
        """The ranks of `group`. They wait for the shortest timeout of that group and the `others`."""
        if group is None or group.size() == 1:
            return cls(operation)
        timeout = min(map(timeout_of, (group, *others))).total_seconds()
        return cls(operation, group.get_group_store(), dist.get_process_group_ranks(group), group.rank(), timeout)

    def exchange(self, report: str, decide: Callable[[dict[int, str]], str]) -> str:
        """Only the first rank reads the reports, which may be large, and decides."""
        self._round += 1
        if self.rank > 0:
            self._put("report", self.rank, _pack(report))
            return self._take("verdict", self.rank)
        reports = [report, *(self._take("report", rank) for rank in range(1, self.size))]
        verdict = decide(dict(zip(self._members, reports, strict=True)))
        self._announce(verdict)
        return verdict

    def heartbeat(self, amount: int = 0) -> None:
        """Call it during long work, so that the other ranks go on waiting. It also serves as a progress callback."""
        if self.size > 1:
            self._rendezvous.heartbeat()

    def _announce(self, verdict: str) -> None:
        packed = _pack(verdict)
        unread = {rank: self._put("verdict", rank, packed) for rank in range(1, self.size)}
        # This process may host the store, so it must not exit before the others have read.
        for _ in self._rendezvous.poll(lambda: list(unread)):
            for rank in [rank for rank, key in unread.items() if not self._store.check([key])]:
                del unread[rank]
            if not unread:
                return

    def _key(self, kind: str, rank: int) -> str:
        return f"{self.token}/{self._round}/{kind}/{rank}"

    def _put(self, kind: str, rank: int, packed: bytes) -> str:
        key, starts = self._key(kind, rank), range(0, len(packed), _PART_BYTES)
        for part, start in enumerate(starts):
            self._store.set(f"{key}/{part}", packed[start : start + _PART_BYTES])  # type: ignore[arg-type]
        self._store.set(key, str(len(starts)))
        return key

    def _take(self, kind: str, rank: int) -> str:
        key = self._key(kind, rank)
        for _ in self._rendezvous.poll(lambda: [rank if self.rank == 0 else 0]):
            if count := self._rendezvous.peek(key):
                break
        parts = [f"{key}/{part}" for part in range(int(count))]
        packed = b"".join(self._store.get(part) for part in parts)
        for used in (*parts, key):
            self._store.delete_key(used)
        return zlib.decompress(packed).decode()


def _pack(text: str) -> bytes:
    return zlib.compress(text.encode(), 1)

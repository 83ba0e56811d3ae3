"""How ranks agree, so that an error on one is an error on all.

They talk through the process group's key-value store and not through collectives. That is safe from a background thread
while training uses NCCL, and a rank that never comes is a `TimeoutError` that names it.
"""

import json
import secrets
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from tpembed.distributed._errors import describe_error, error_on_rank
from tpembed.distributed._meeting import Meeting
from tpembed.distributed._world import timeout_of

# A TCPStore refuses values over 8 MiB.
_PART_BYTES = 1 << 22


class Team:
    """The ranks of `group` in one operation, or this process alone if that is `None`."""

    def __init__(self, operation: str, group: dist.ProcessGroup | None, others: Iterable[dist.ProcessGroup] = ()):
        """It waits as long as the least patient of `group` and `others` would in a collective."""
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._round = 0
        if group is None or self.size == 1:
            self.token = secrets.token_hex(8)
            return
        timeout = min(map(timeout_of, (group, *others))).total_seconds()
        self._meeting = Meeting(operation, group.get_group_store(), self.rank, self.size, timeout)
        self._store, self.token = self._meeting.store, self._meeting.token

    def agree(self, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda results: None) -> Any:
        """Run `work` on every rank, then `decide` on the first with all their results, and return the decision.

        Results and decision travel as JSON. If any of the calls raises, every rank raises.
        """
        if self.size == 1:
            return decide([work()])
        self._round += 1
        report, error = self._attempt(work)
        if self.rank == 0:
            reports = [report, *(self._take("report", rank) for rank in range(1, self.size))]
            verdict = next((each for each in reports if "error" in each), None)
            if verdict is None:
                verdict, error = self._attempt(lambda: decide([each["result"] for each in reports]))
            self._announce(verdict)
        else:
            self._put("report", self.rank, _pack(report))
            verdict = self._take("verdict", self.rank)
        if error is not None:
            raise error
        if "error" in verdict:
            raise error_on_rank(verdict["rank"], verdict)
        return verdict["result"]

    def still_working(self, amount: int = 0) -> None:
        if self.size > 1:
            self._meeting.still_working()

    def _attempt(self, work: Callable[[], Any]) -> tuple[dict[str, Any], Exception | None]:
        try:
            return {"result": work()}, None
        except Exception as error:
            return {**describe_error(error), "rank": self.rank}, error

    def _announce(self, verdict: dict[str, Any]) -> None:
        packed = _pack(verdict)
        unread = {rank: self._put("verdict", rank, packed) for rank in range(1, self.size)}
        # This process may host the store, so it must not exit before the others have read.
        for _ in self._meeting.patiently(lambda: list(unread)):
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

    def _take(self, kind: str, rank: int) -> Any:
        key = self._key(kind, rank)
        for _ in self._meeting.patiently(lambda: [rank if self.rank == 0 else 0]):
            if count := self._meeting.peek(key):
                break
        parts = [f"{key}/{part}" for part in range(int(count))]
        packed = b"".join(self._store.get(part) for part in parts)
        for used in (*parts, key):
            self._store.delete_key(used)
        return json.loads(zlib.decompress(packed))


def all_ranks() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_initialized() else None


def _pack(message: dict[str, Any]) -> bytes:
    return zlib.compress(json.dumps(message).encode(), 1)

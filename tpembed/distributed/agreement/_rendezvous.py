"""A rendezvous in a key-value store, which may still hold the keys of dead or restarted ranks."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from tpembed.distributed.agreement import _progress
from tpembed.distributed.agreement._protocol import MissingRanksError


class Rendezvous:
    """A barrier: the constructor returns once all ranks have arrived. They then share a new, unique `token`."""

    def __init__(self, operation: str, store: dist.Store, rank: int, members: Sequence[int], timeout: float) -> None:
        self._operation, self._rank, self._members, self._timeout = operation, rank, members, timeout
        self._last_sign = time.monotonic()
        self.store = dist.PrefixStore("tpembed", store)
        self.token = secrets.token_hex(8)
        if rank == 0:
            self._welcome(dict.fromkeys(range(1, len(members)), ""))
        else:
            self._greet()

    def peek(self, key: str) -> str:
        # A blocking `get` would hold the store's connection, which other threads share.
        return self.store.get(key).decode() if self.store.check([key]) else ""

    def poll(self, awaited: Callable[[], list[int]]) -> Iterator[None]:
        """Yield for each polling attempt, and raise once a whole timeout passes with no heartbeat from any rank."""
        signs, since, pause = None, time.monotonic(), 0.0005
        while True:
            yield
            if (now := self.peek("heartbeat")) != signs:
                signs, since = now, time.monotonic()
            if time.monotonic() - since > self._timeout:
                raise MissingRanksError(
                    f"{self._operation} must be called on every rank, but rank {self._rank} "
                    f"heard nothing from rank(s) {awaited()} for {self._timeout:g} s"
                )
            time.sleep(pause)
            pause = min(pause * 1.3, 0.1)

    def heartbeat(self) -> None:
        """Restart the other ranks' timeouts, which should catch dead ranks and not slow disks."""
        if time.monotonic() - self._last_sign > min(self._timeout / 4, 5):
            self.store.add("heartbeat", 1)
            self._last_sign = time.monotonic()

    def _await_arrivals(self, absent: Callable[[], list[int]]) -> Iterator[None]:
        """As `poll`, but also raise soon after a rank has gone ahead without coming here."""
        start = time.monotonic()
        skipped: list[int] = []
        for _ in self.poll(absent):
            # One more attempt, since a rank that has just arrived may go ahead.
            yield
            ranks = [self._members[each] for each in absent()]
            if skipped := [rank for rank in skipped if rank in ranks]:
                raise MissingRanksError(
                    f"{self._operation} must be called on every rank, but rank(s) {skipped} went on without it"
                )
            if time.monotonic() - start > _progress.PAUSE:
                skipped = _progress.gone_ahead(ranks)

    def _greet(self) -> None:
        """Send rank 0 a random greeting, and take its token from the answer that echoes it, ignoring stale answers."""
        greeting = self.token
        self.store.set(f"hello/{self._rank}", greeting)
        for _ in self._await_arrivals(lambda: [0]):
            answered, _space, token = self.peek(f"welcome/{self._rank}").partition(" ")
            if answered == greeting:
                self.token = token
                self.store.set(f"met/{self._rank}", token)
                return

    def _welcome(self, absent: dict[int, str]) -> None:
        """On rank 0, answer greetings until all ranks confirm. `absent` has each one's last greeting, maybe stale."""
        for _ in self._await_arrivals(lambda: list(absent)):
            for rank in list(absent):
                if self.peek(f"met/{rank}") == self.token:
                    del absent[rank]
                elif (greeting := self.peek(f"hello/{rank}")) != absent[rank]:
                    absent[rank] = greeting
                    self.store.set(f"welcome/{rank}", f"{greeting} {self.token}")
            if not absent:
                return

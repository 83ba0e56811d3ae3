"""Finding a keyed table's least recently used rows, without reading the whole table at each eviction."""

from collections.abc import Callable

import torch
from torch import Tensor

# A row's age is one number: the call that last used it, and below that the row, which breaks ties.
ROW_BITS = 31
ROW_MASK = (1 << ROW_BITS) - 1
_NO_AGE = 2**63 - 1
# A scan queues this fraction of the rows, and reads at least this many at a time.
_QUEUED_ONE_IN, _SCANNED_ROWS = 64, 1 << 22


class Recency:
    """Stamps rows with the number of the call that uses them.

    A scan of the table queues the oldest rows. Any row that is used later becomes newer than all of those, so the
    queue's entries that are still true remain the oldest, and the order is exact.
    """

    @torch.inference_mode(False)
    def __init__(self, last_used: Tensor) -> None:
        self.last_used = last_used
        self.clock = int(last_used.max()) if len(last_used) else 0
        self._queue = last_used.new_empty(0)

    def touch(self, rows: Tensor) -> None:
        self.clock += 1
        self.last_used.index_fill_(0, rows.long(), self.clock)

    def oldest(self, count: int, spared: Tensor, occupied: Callable[[Tensor | slice], Tensor]) -> Tensor:
        """The sorted ages of the `count` oldest occupied rows that are not `spared`, or of as many as there are."""
        if len(ages := self._from_queue(count, spared, occupied)) < count:
            self._scan(len(self.last_used) // _QUEUED_ONE_IN + count + len(spared), occupied)
            ages = self._from_queue(count, spared, occupied)
        return ages

    def _from_queue(self, count: int, spared: Tensor, occupied: Callable[[Tensor], Tensor]) -> Tensor:
        window = 4 * count
        while True:
            ages, is_last = self._queue[:window], window >= len(self._queue)
            rows = ages & ROW_MASK
            true = ages[(self.last_used[rows] == ages >> ROW_BITS) & occupied(rows)]
            # Drop the outdated entries, by moving the others up to those behind the window.
            self._queue = self._queue[len(ages) - len(true) :]
            self._queue[: len(true)] = true
            true = true[~torch.isin(true & ROW_MASK, spared)]
            if len(true) >= count or is_last:
                return true[:count]
            window *= 2

    @torch.inference_mode(False)
    def _scan(self, size: int, occupied: Callable[[slice], Tensor]) -> None:
        oldest, block = self.last_used.new_empty(0), max(size, _SCANNED_ROWS)
        for first in range(0, len(self.last_used), block):
            stamps = self.last_used[first : first + block]
            ages = stamps << ROW_BITS | torch.arange(first, first + len(stamps), device=stamps.device)
            ages = torch.cat([oldest, ages.where(occupied(slice(first, first + block)), _NO_AGE)])
            oldest = ages.topk(min(size, len(ages)), largest=False, sorted=False).values
        self._queue = oldest[oldest != _NO_AGE].sort().values

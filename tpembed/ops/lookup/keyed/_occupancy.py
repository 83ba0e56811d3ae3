"""Which rows of a keyed table hold a key, and which are given out next.

`row_keys` holds each row's key, and -1 for a free row. Where -1 may be a key, the boolean `in_use` tells them apart.
"""

from typing import Any

import torch
from torch import Tensor

from tpembed.ops.lookup.keyed._recency import Recency


class Occupancy:
    """What follows from `row_keys`, kept so that a call need not read them all. The lowest free row is taken first."""

    def __init__(self, row_keys: Tensor, in_use: Tensor | None) -> None:
        self.row_keys, self.in_use = row_keys, in_use
        occupied = self.occupied(slice(None))
        # The free rows are the sorted `_holes`, and all from `end` on.
        self.count = self.end = 0 if row_keys.is_meta else int(occupied.sum())
        self._holes = row_keys.new_empty(0)
        if self.count and not occupied[: self.count].all():
            self.end = len(occupied) - int(occupied.flip(0).view(torch.uint8).argmax())
            self._holes = (~occupied[: self.end]).nonzero().squeeze(1)
        self._recency: Recency | None = None
        self._version = _version(row_keys)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds `None`, and its table reads its own keys again."""
        return type(None), ()

    def is_of(self, row_keys: Tensor) -> bool:
        """Whether these are the same keys, with no write in place such as `torch.distributed.checkpoint.load` makes."""
        return row_keys is self.row_keys and self._version is not None and self._version == _version(row_keys)

    def occupied(self, rows: Tensor | slice) -> Tensor:
        return self.row_keys[rows] != -1 if self.in_use is None else self.in_use[rows]

    def recency(self, last_used: Tensor) -> Recency:
        if self._recency is None or self._recency.last_used is not last_used:
            self._recency = Recency(last_used)
        return self._recency

    def insert(self, keys: Tensor) -> Tensor:
        """Give the keys free rows, of which there must be enough, and return those."""
        reused, self._holes = self._holes[: len(keys)], self._holes[len(keys) :]
        first, self.end = self.end, self.end + len(keys) - len(reused)
        rows = torch.cat([reused, torch.arange(first, self.end, device=reused.device)])
        self.row_keys[rows] = keys
        self._note(rows, True)
        return rows

    def release(self, rows: Tensor) -> Tensor:
        """Free these distinct rows, which must hold keys, and return the keys."""
        keys = self.row_keys[rows]
        self.row_keys.index_fill_(0, rows, -1)
        self._holes = torch.cat([self._holes, rows]).sort().values
        self._note(rows, False)
        return keys

    def _note(self, rows: Tensor, in_use: bool) -> None:
        if self.in_use is not None:
            self.in_use.index_fill_(0, rows, in_use)
        self.count += len(rows) if in_use else -len(rows)
        self._version = _version(self.row_keys)


def _version(row_keys: Tensor) -> tuple[int, int] | None:
    return None if row_keys.is_inference() else (row_keys.data_ptr(), row_keys._version)


def check_row_keys(row_keys: Tensor, in_use: Tensor | None) -> None:
    if row_keys.dtype != torch.int64:
        raise TypeError(f"row_keys must be int64, not {row_keys.dtype}")
    in_use = row_keys >= 0 if in_use is None else in_use
    if (~in_use & (row_keys != -1)).any():
        raise ValueError("row_keys must hold -1 for a free row, and no negative key without negative_keys=True")
    check_distinct(row_keys[in_use])


def check_distinct(keys: Tensor) -> None:
    ordered = keys.sort().values
    if (repeated := ordered[1:] == ordered[:-1]).any():
        raise ValueError(f"key {int(ordered[1:][repeated][0])} is a duplicate; each row needs a key of its own")

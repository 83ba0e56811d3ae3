"""The two ways to keep a table's keys: whole on every rank, or spread over the ranks.

Both number the rows alike and save the same tensors, so a checkpoint of one loads into the other at any number of
ranks. Their methods are collectives. Those of `KeyStore` take and return the same values on all ranks.
"""

import bisect
from typing import Protocol

import torch
from torch import Tensor

from tpembed.distributed._collectives import all_gather
from tpembed.distributed._key_exchange import Groups, Route, concatenate
from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._protocol import agree
from tpembed.ops.lookup.keyed._directory import Directory, keeper_of
from tpembed.ops.lookup.keyed._index import Index, find
from tpembed.ops.lookup.keyed._occupancy import Occupancy
from tpembed.ops.lookup.keyed._recency import ROW_MASK


class KeyStore(Protocol):
    @property
    def count(self) -> int:
        """The number of keys in the whole table."""

    def rows_of(self, keys: Tensor) -> Tensor:
        """The sorted rows of those of the distinct keys that are in the table."""

    def insert(self, keys: Tensor) -> Tensor:
        """Give distinct, unknown keys free rows, of which there must be enough, and return those."""

    def release(self, rows: Tensor) -> Tensor:
        """Free these sorted rows, and return the keys that they held."""

    def oldest(self, last_used: Tensor, count: int, spared: Tensor) -> Tensor:
        """Up to `count` of the least recently used rows, sorted. Each rank names rows to spare."""


class WholeKeys:
    """Every rank of `groups` holds all the keys, and their index."""

    def __init__(self, index: Index, groups: Groups) -> None:
        self._index, self._groups, self._occupancy = index, groups, index.occupancy()

    @property
    def count(self) -> int:
        return self._occupancy.count

    def rows_of(self, keys: Tensor) -> Tensor:
        rows = find(keys, *self._index, None, False, False)
        return rows[rows >= 0].long().sort().values

    def insert(self, keys: Tensor) -> Tensor:
        return self._index.insert(keys)

    def release(self, rows: Tensor) -> Tensor:
        return self._occupancy.release(rows)

    def oldest(self, last_used: Tensor, count: int, spared: Tensor) -> Tensor:
        (spared,) = concatenate("the rows to keep", self._groups, spared)
        ages = self._occupancy.recency(last_used).oldest(count, spared, self._occupancy.occupied)
        return (ages & ROW_MASK).sort().values


class SpreadKeys:
    """A rank holds the keys of its own rows, and the directory of the keys that hash to it.

    So a key may be in any row. That is why the table fills to its last row, and why no row moves, with its optimizer
    state, when the number of ranks changes. The price is a second round trip of eight bytes a key.
    """

    def __init__(self, row_keys: Tensor, in_use: Tensor | None, capacity: int, layout: Layout) -> None:
        self._capacity, self._layout, self._groups = capacity, layout, (layout.group,)
        self._start, self.occupancy = layout.span(capacity)[0], Occupancy(row_keys, in_use)
        self._counts = all_gather(row_keys.new_full((), self.occupancy.count), layout.group, layout.size).tolist()
        rows = self.occupancy.occupied(slice(None)).nonzero().squeeze(1)
        route, order = self._to_keepers(row_keys[rows])
        entries = route.there(row_keys[rows[order]]), route.there(rows[order] + self._start)
        self._directory = Directory(layout.longest_shard(capacity), row_keys.device)
        agree(Ranks.tp_peers(layout), lambda: self._directory.fill(*entries))
        self._clock_is_shared = False

    @property
    def count(self) -> int:
        return sum(self._counts)

    def find(self, keys: Tensor) -> Tensor:
        """The row of each of this rank's own distinct keys, or -1."""
        route, order = self._to_keepers(keys)
        rows = route.back(self._directory.find(route.there(keys[order])))
        return torch.empty_like(rows).index_copy_(0, order, rows)

    def to_owners(self, sorted_rows: Tensor) -> Route:
        return Route(sorted_rows // self._layout.longest_shard(self._capacity), self._layout)

    def touch(self, last_used: Tensor, rows: Tensor) -> None:
        """Stamp rows that this rank owns."""
        recency = self.occupancy.recency(last_used)
        if not self._clock_is_shared:
            clocks = all_gather(rows.new_full((), recency.clock), self._layout.group, self._layout.size)
            recency.clock, self._clock_is_shared = int(clocks.max()), True
        recency.touch(rows - self._start)

    def rows_of(self, keys: Tensor) -> Tensor:
        rows = self._directory.find(keys[self._keeps(keys)])
        return concatenate("the rows of keys", self._groups, rows[rows >= 0])[0].sort().values

    def insert(self, keys: Tensor) -> Tensor:
        free = [self._layout.span(self._capacity, rank)[1] - count for rank, count in enumerate(self._counts)]
        shares = _even_out(free, len(keys))
        own = self.occupancy.insert(keys.split(shares)[self._layout.rank]) + self._start
        (rows,) = concatenate("the rows of new keys", self._groups, own)
        self._counts = [count + share for count, share in zip(self._counts, shares, strict=True)]
        kept = self._keeps(keys)
        self._directory.add(keys[kept], rows[kept])
        return rows

    def release(self, rows: Tensor) -> Tensor:
        owners = rows // self._layout.longest_shard(self._capacity)
        shares = owners.bincount(minlength=self._layout.size).tolist()
        own = self.occupancy.release(rows.split(shares)[self._layout.rank] - self._start)
        (keys,) = concatenate("the keys that leave", self._groups, own)
        self._counts = [count - share for count, share in zip(self._counts, shares, strict=True)]
        self._directory.discard(keys[self._keeps(keys)])
        return keys

    def oldest(self, last_used: Tensor, count: int, spared: Tensor) -> Tensor:
        spared = self.to_owners(spared).there(spared) - self._start
        own = self.occupancy.recency(last_used).oldest(count, spared, self.occupancy.occupied) + self._start
        (ages,) = concatenate("the oldest rows", self._groups, own)
        return (ages.sort().values[:count] & ROW_MASK).sort().values

    def _keeps(self, keys: Tensor) -> Tensor:
        return keeper_of(keys, self._layout.size) == self._layout.rank

    def _to_keepers(self, keys: Tensor) -> tuple[Route, Tensor]:
        keepers, order = keeper_of(keys, self._layout.size).sort(stable=True)
        return Route(keepers, self._layout), order


def _even_out(free: list[int], count: int) -> list[int]:
    """Share `count` new rows among the ranks, so that they are left with as equal numbers of `free` rows as can be."""
    level = bisect.bisect_left(
        range(max(free) + 1), True, key=lambda left: sum(max(f - left, 0) for f in free) <= count
    )
    shares = [max(each - level, 0) for each in free]
    for rank in [rank for rank, each in enumerate(free) if each >= level][: count - sum(shares)]:
        shares[rank] += 1
    return shares

"""The hash index that maps a keyed table's keys to its rows.

`slots` is an open-addressed table of row numbers, which is searched onwards from a key's home slot. The kernels use the
same hash, so an index can move between devices. It is never saved: `row_keys` is enough to rebuild it.

A removed key keeps its slot, which then names a row with another key or none, so searches pass over it. Live keys fill
at most half of the slots, and the index is rebuilt when such leftovers have filled too many more.

`slots._occupancy` records the keys that are indexed, so every search, compiled or not, notices others.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpembed.ops import _dispatch
from tpembed.ops._dispatch import operator
from tpembed.ops.lookup._rows import kernels
from tpembed.ops.lookup.keyed._occupancy import Occupancy, check_row_keys

FREE = 2**31 - 1
_MULTIPLIER = 0x2545F4914F6CDD1D
_FULLEST = 0.7
_PLACED_AT_ONCE = 1 << 24


class Index(NamedTuple):
    """An index and the keys that it is of. Negative keys are allowed only with `in_use`."""

    row_keys: Tensor
    slots: Any
    in_use: Tensor | None = None

    def occupancy(self) -> Occupancy:
        """Rebuilds the index first, if it is out of date."""
        occupancy = getattr(self.slots, "_occupancy", None)
        return occupancy if occupancy is not None and occupancy.is_of(self.row_keys) else self.rebuild()

    def rebuild(self) -> Occupancy:
        if not self.row_keys.is_meta:
            check_row_keys(self.row_keys, self.in_use)
        occupancy = Occupancy(self.row_keys, self.in_use)
        self._place_all(occupancy)
        self.slots._occupancy = occupancy
        return occupancy

    def insert(self, keys: Tensor) -> Tensor:
        """Give distinct, unknown keys free rows, of which there must be enough, and return those."""
        occupancy = self.occupancy()
        rows = occupancy.insert(keys)
        self.slots._filled += len(rows)
        if self.slots._filled > _FULLEST * len(self.slots):
            self._place_all(occupancy)
        else:
            _place(rows, self.row_keys, self.slots)
        return rows

    def _place_all(self, occupancy: Occupancy) -> None:
        # In place, since a captured CUDA graph holds the address.
        self.slots.fill_(FREE)
        for first in range(0, occupancy.end, _PLACED_AT_ONCE):
            occupied = occupancy.occupied(slice(first, first + _PLACED_AT_ONCE))
            _place(occupied.nonzero().squeeze(1) + first, self.row_keys, self.slots)
        self.slots._filled = occupancy.count


@torch.inference_mode(False)
def empty_slots(capacity: int, device: torch.device) -> Tensor:
    return torch.full((1 << (2 * capacity - 1).bit_length(),), FREE, dtype=torch.int32, device=device)


def mix(keys: Tensor) -> Tensor:
    """Hash keys to 64 bits. All bits are mixed, so keys that share either half still spread evenly."""

    def fold(bits: Tensor) -> Tensor:
        return bits ^ ((bits >> 32) & 0xFFFFFFFF)

    return fold(fold(fold(keys) * _MULTIPLIER) * _MULTIPLIER)


def home_slots(keys: Tensor, slot_count: int) -> Tensor:
    return mix(keys) & (slot_count - 1)


@operator("find_rows", fake=lambda keys, row_keys, slots, *_: slots.new_empty(keys.shape))
def find(
    keys: Tensor,
    row_keys: Tensor,
    slots: Tensor,
    in_use: Tensor | None,
    padding_key: int | None,
    refuse_negative: bool,
    refuse_unknown: bool,
) -> Tensor:
    """Each key's row. The padding key gives -1, and so does a negative or unknown key that is not refused."""
    index = Index(row_keys, slots, in_use)
    index.occupancy()
    if _dispatch.uses_kernels(slots):
        rows = kernels("key_index").find_rows(keys, *index, padding_key, refuse_negative, refuse_unknown)
    else:
        rows = _probe(keys.reshape(-1).long(), index, padding_key).view(keys.shape)
    if not keys.is_cuda:
        if refuse_negative:
            check_not_negative(keys)
        if refuse_unknown:
            check_none_unknown(unknown_keys(keys, rows, padding_key))
    return rows


def _probe(keys: Tensor, index: Index, padding_key: int | None) -> Tensor:
    row_keys, slots, in_use = index
    found = slots.new_full(keys.shape, -1)
    wanted = keys >= 0 if in_use is None else torch.ones_like(keys, dtype=torch.bool)
    searching = (wanted if padding_key is None else wanted & (keys != padding_key)).nonzero().squeeze(1)
    slot = home_slots(keys[searching], len(slots))
    # Each iteration probes one more slot for all the keys that are still searching.
    while len(searching):
        row = slots[slot]
        taken = row != FREE
        hit = taken & (row_keys[row.where(taken, 0)] == keys[searching])
        if in_use is not None:
            hit &= in_use[row.where(taken, 0)]
        found[searching[hit]] = row[hit]
        onward = taken & ~hit
        searching, slot = searching[onward], (slot[onward] + 1) % len(slots)
    return found


def _place(rows: Tensor, row_keys: Tensor, slots: Tensor) -> None:
    """Give each of these distinct rows a slot."""
    if _dispatch.uses_kernels(slots):
        kernels("key_index").place_rows(rows, row_keys, slots)
        return
    rows, slot = rows.int(), home_slots(row_keys[rows], len(slots))
    while len(rows):
        free = slots[slot] == FREE
        slots.scatter_reduce_(0, slot[free], rows[free], "amin")
        onward = slots[slot] != rows
        rows, slot = rows[onward], (slot[onward] + 1) % len(slots)


def unknown_keys(keys: Tensor, rows: Tensor, padding_key: int | None) -> Tensor:
    """The keys for which `find` gave no row, apart from the padding key."""
    keys = keys.long()
    # A reduction takes a fraction of the launches that a selection does.
    if padding_key is None and rows.numel() and int(rows.min()) >= 0:
        return keys.new_empty(0)
    return keys[rows < 0 if padding_key is None else (rows < 0) & (keys != padding_key)]


def first_appearances(keys: Tensor) -> Tensor:
    """The distinct keys, in the order in which they first appear."""
    ordered, places = keys.sort(stable=True)
    is_first = ordered.diff(prepend=ordered[:1] - 1) != 0
    return keys[places[is_first].sort().values]


def check_not_negative(keys: Tensor) -> None:
    if (negative := keys < 0).any():
        raise IndexError(f"key {int(keys[negative][0])} is negative; see negative_keys=True")


def check_none_unknown(unknown: Tensor) -> None:
    if len(unknown):
        raise KeyError(f"key {int(unknown[0])} is not in the table; see missing='zeros' and missing='insert'")

"""The hash index that maps a keyed table's keys to its rows.

`row_keys` holds each row's key, and -1 for the free rows at its end. `slots` is an open-addressed table of row numbers,
at most half full, which is searched onwards from a key's home slot. The kernels use the same hash, so an index can
move between devices. It is never saved: `row_keys` is enough to rebuild it.
"""

import torch
from torch import Tensor

from tpembed.ops import _dispatch
from tpembed.ops._dispatch import operator

FREE = 2**31 - 1
_MULTIPLIER = 0x2545F4914F6CDD1D


def empty_slots(capacity: int, device: torch.device) -> Tensor:
    return torch.full((1 << (2 * capacity - 1).bit_length(),), FREE, dtype=torch.int32, device=device)


def home_slots(keys: Tensor, slot_count: int) -> Tensor:
    """Every bit of a key reaches every bit of its slot, so keys that share either half still spread evenly."""

    def fold(bits: Tensor) -> Tensor:
        return bits ^ ((bits >> 32) & 0xFFFFFFFF)

    return fold(fold(fold(keys) * _MULTIPLIER) * _MULTIPLIER) & (slot_count - 1)


@operator("find_rows", fake=lambda keys, row_keys, slots, *_: slots.new_empty(keys.shape))
def find(
    keys: Tensor, row_keys: Tensor, slots: Tensor, padding_key: int, refuse_negative: bool, refuse_unknown: bool
) -> Tensor:
    """Each key's row. The padding key gives -1, and so does a negative or unknown key that is not refused."""
    if _dispatch.uses_kernels(slots):
        from tpembed_kernels.key_index import find_rows

        rows = find_rows(keys, row_keys, slots, padding_key, refuse_negative, refuse_unknown)
    else:
        rows = _probe(keys.reshape(-1).long(), row_keys, slots, padding_key).view(keys.shape)
    if not keys.is_cuda:
        if refuse_negative:
            check_not_negative(keys)
        if refuse_unknown and (unknown := (rows < 0) & (keys.long() != padding_key)).any():
            raise KeyError(f"key {int(keys[unknown][0])} is not in the table; see missing='zeros' and missing='insert'")
    return rows


def _probe(keys: Tensor, row_keys: Tensor, slots: Tensor, padding_key: int) -> Tensor:
    found = slots.new_full(keys.shape, -1)
    searching = ((keys >= 0) & (keys != padding_key)).nonzero().squeeze(1)
    slot = home_slots(keys[searching], len(slots))
    # A round takes one step for all the keys that are left.
    while len(searching):
        row = slots[slot]
        taken = row != FREE
        hit = taken & (row_keys[row.where(taken, 0)] == keys[searching])
        found[searching[hit]] = row[hit]
        onward = taken & ~hit
        searching, slot = searching[onward], (slot[onward] + 1) % len(slots)
    return found


def place(row_keys: Tensor, slots: Tensor, first: int, last: int) -> None:
    """Enter rows `[first, last)`, whose keys are distinct and not yet in the index."""
    if _dispatch.uses_kernels(slots):
        from tpembed_kernels.key_index import place_rows

        place_rows(row_keys, slots, first, last)
        return
    rows = torch.arange(first, last, dtype=torch.int32, device=slots.device)
    slot = home_slots(row_keys[first:last], len(slots))
    while len(rows):
        free = slots[slot] == FREE
        slots.scatter_reduce_(0, slot[free], rows[free], "amin")
        onward = slots[slot] != rows
        rows, slot = rows[onward], (slot[onward] + 1) % len(slots)


def first_appearances(keys: Tensor) -> Tensor:
    """The distinct keys, in the order in which they first appear."""
    ordered, places = keys.sort(stable=True)
    is_first = ordered.diff(prepend=ordered[:1] - 1) != 0
    return keys[places[is_first].sort().values]


def check_not_negative(keys: Tensor) -> None:
    if (negative := keys < 0).any():
        raise IndexError(f"key {int(keys[negative][0])} is negative")


def check_distinct(keys: Tensor) -> None:
    ordered = keys.sort().values
    if (repeated := ordered[1:] == ordered[:-1]).any():
        raise ValueError(f"key {int(ordered[1:][repeated][0])} is a duplicate; each row needs a key of its own")


def count_keys(row_keys: Tensor) -> int:
    """The rows in use, once `row_keys` is known to be well formed."""
    if row_keys.dtype != torch.int64:
        raise TypeError(f"row_keys must be int64, not {row_keys.dtype}")
    count = int((row_keys >= 0).sum())
    if (row_keys[count:] != -1).any():
        raise ValueError("row_keys must hold keys that are not negative, and then -1 for each free row")
    check_distinct(row_keys[:count])
    return count

"""The hash index that maps a keyed table's keys to its rows.

`row_keys` holds each row's key, and -1 for the free rows at its end. `slots` is an open-addressed table of row numbers,
at most half full, which is searched onwards from a key's home slot. The kernels use the same hash, so an index can
move between devices. It is never saved: `row_keys` is enough to rebuild it.

`slots._built_for` records the keys' tensor and its version, so every search, compiled or not, notices other keys or
a write in place, such as `torch.distributed.checkpoint.load` makes.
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
    """Hash keys to their first slots. All bits are mixed, so keys that share either half still spread evenly."""

    def fold(bits: Tensor) -> Tensor:
        return bits ^ ((bits >> 32) & 0xFFFFFFFF)

    return fold(fold(fold(keys) * _MULTIPLIER) * _MULTIPLIER) & (slot_count - 1)


@operator("find_rows", fake=lambda keys, row_keys, slots, *_: slots.new_empty(keys.shape))
def find(
    keys: Tensor, row_keys: Tensor, slots: Tensor, padding_key: int, refuse_negative: bool, refuse_unknown: bool
) -> Tensor:
    """Each key's row. The padding key gives -1, and so does a negative or unknown key that is not refused."""
    refresh(row_keys, slots)
    if _dispatch.uses_kernels(slots):
        from tpembed_kernels.lookup.key_index import find_rows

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
    # Each iteration probes one more slot for all the keys that are still searching.
    while len(searching):
        row = slots[slot]
        taken = row != FREE
        hit = taken & (row_keys[row.where(taken, 0)] == keys[searching])
        found[searching[hit]] = row[hit]
        onward = taken & ~hit
        searching, slot = searching[onward], (slot[onward] + 1) % len(slots)
    return found


def refresh(row_keys: Tensor, slots: Tensor) -> int:
    """Rebuild the index if it is out of date, and return the number of keys."""
    indexed, version, count = getattr(slots, "_built_for", (None, None, 0))
    if indexed is row_keys and version is not None and version == _version(row_keys):
        return count
    return rebuild(row_keys, slots)


def rebuild(row_keys: Tensor, slots: Tensor) -> int:
    if row_keys.is_meta:
        return 0
    count = count_keys(row_keys)
    # In place, since a captured CUDA graph holds the address.
    _place(row_keys, slots.fill_(FREE), 0, count)
    _note_keys(row_keys, slots, count)
    return count


def clear(row_keys: Tensor, slots: Tensor) -> None:
    _note_keys(row_keys.fill_(-1), slots.fill_(FREE), 0)


def append(row_keys: Tensor, slots: Tensor, new_keys: Tensor) -> None:
    """Give distinct, unknown keys the next free rows."""
    first = refresh(row_keys, slots)
    last = first + len(new_keys)
    if last > len(row_keys):
        raise RuntimeError(
            f"the table is full: its capacity is {len(row_keys)}, it holds {first} keys, and {len(new_keys)} more "
            "are new; none was inserted"
        )
    row_keys[first:last] = new_keys
    _place(row_keys, slots, first, last)
    _note_keys(row_keys, slots, last)


def _note_keys(row_keys: Tensor, slots: Tensor, count: int) -> None:
    slots._built_for = row_keys, _version(row_keys), count  # type: ignore[attr-defined]


def _version(row_keys: Tensor) -> tuple[int, int] | None:
    return None if row_keys.is_inference() else (row_keys.data_ptr(), row_keys._version)


def _place(row_keys: Tensor, slots: Tensor, first: int, last: int) -> None:
    """Insert rows `[first, last)` into the index. Their keys must be distinct and not yet in it."""
    if _dispatch.uses_kernels(slots):
        from tpembed_kernels.lookup.key_index import place_rows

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
    """Check that `row_keys` is well formed, and return the number of keys."""
    if row_keys.dtype != torch.int64:
        raise TypeError(f"row_keys must be int64, not {row_keys.dtype}")
    count = int((row_keys >= 0).sum())
    if (row_keys[count:] != -1).any():
        raise ValueError("row_keys must hold keys that are not negative, and then -1 for each free row")
    check_distinct(row_keys[:count])
    return count

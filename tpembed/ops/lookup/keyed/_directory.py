"""One rank's part of the map from a spread table's keys to its rows. It is never saved."""

import torch
from torch import Tensor

from tpembed.ops.lookup.keyed._index import Index, empty_slots, find, mix
from tpembed.ops.lookup.keyed._occupancy import check_distinct

# Hashing never spreads keys quite evenly, so there is room for this many times the even share.
_HEADROOM = 1.0625


def keeper_of(keys: Tensor, ranks: int) -> Tensor:
    """The rank whose directory lists each key. It depends on other bits of the hash than the key's slot does."""
    return (mix(keys) >> 32 & 0xFFFFFFFF) % ranks


class Directory:
    """An index of keys whose entries name rows of the whole table. It grows if it must."""

    def __init__(self, expected: int, device: torch.device) -> None:
        self._allocate(expected, device)

    def find(self, keys: Tensor) -> Tensor:
        entries = self._entries(keys)
        return self._rows[entries].long().where(entries >= 0, -1)

    def fill(self, keys: Tensor, rows: Tensor) -> None:
        """As `add`, for keys that come from a checkpoint and so may not be distinct."""
        check_distinct(keys)
        self.add(keys, rows)

    def add(self, keys: Tensor, rows: Tensor) -> None:
        if self._index.occupancy().count + len(keys) > len(self._rows):
            listed = self._index.occupancy().occupied(slice(None))
            keys, rows = torch.cat([self._index.row_keys[listed], keys]), torch.cat([self._rows[listed].long(), rows])
            self._allocate(len(keys), keys.device)
        self._rows[self._index.insert(keys)] = rows.int()

    def discard(self, keys: Tensor) -> None:
        """The keys must be distinct, and listed."""
        self._index.occupancy().release(self._entries(keys))

    def _entries(self, keys: Tensor) -> Tensor:
        return find(keys, *self._index, None, False, False).long()

    @torch.inference_mode(False)
    def _allocate(self, expected: int, device: torch.device) -> None:
        room = int(expected * _HEADROOM) + 1
        keys, self._rows = torch.full((room,), -1, device=device), torch.zeros(room, dtype=torch.int32, device=device)
        self._index = Index(keys, empty_slots(room, device), torch.zeros(room, dtype=torch.bool, device=device))

"""The keys of a keyed embedding: keeping their index true through insertions, loads and moves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpembed.distributed._key_exchange import Replicas
from tpembed.nn._base import Layer
from tpembed.nn._tables import sparing_integers
from tpembed.ops import _key_index


class KeyedTable(Layer):
    """Every rank holds all the keys, in the buffer `row_keys`, so only the rows are resharded."""

    row_keys: Tensor
    _slots: Tensor

    def __init__(self, capacity: int, replicas: Replicas, device: torch.device) -> None:
        super().__init__()
        if capacity >= _key_index.FREE:
            raise ValueError(f"capacity must be below {_key_index.FREE}, not {capacity}")
        self.capacity = capacity
        self._replicas = replicas
        self.register_buffer("row_keys", torch.empty(capacity, dtype=torch.int64, device=device))
        self.register_buffer("_slots", _key_index.empty_slots(capacity, device), persistent=False)
        self._forget_keys()

    @property
    def num_keys(self) -> int:
        """The rows in use, which are the first ones."""
        self._refresh_index()
        return self._count

    def _forget_keys(self) -> None:
        self.row_keys.fill_(-1)
        self._slots.fill_(_key_index.FREE)
        self._count, self._indexed = 0, self._keys_version()

    def _append(self, new_keys: Tensor) -> None:
        """Give distinct, unknown keys the next free rows."""
        first, last = self._count, self._count + len(new_keys)
        if last > self.capacity:
            raise RuntimeError(
                f"the table is full: its capacity is {self.capacity}, it holds {first} keys, and {len(new_keys)} more "
                "are new; none was inserted"
            )
        self.row_keys[first:last] = new_keys
        _key_index.place(self.row_keys, self._slots, first, last)
        self._count, self._indexed = last, self._keys_version()

    @torch.compiler.disable(reason="KeyedEmbedding has missing='insert', and inserting keys cannot be compiled")
    def _insert(self, keys: Tensor, padding_key: int) -> None:
        if self._replicas.mesh is None and getattr(self, "_is_fsdp_managed_module", False):
            raise NotImplementedError("under fully_shard, missing='insert' needs mesh=; or use tpembed.data_parallel")
        self._refresh_index()
        keys = keys.reshape(-1).long()
        rows = _key_index.find(keys, self.row_keys, self._slots, padding_key, False, False)
        # Negative keys are exchanged with the new ones, so that every replica raises.
        unknown = keys[(rows < 0) & ((keys != padding_key) | (keys < 0))]
        unknown = self._replicas.concatenate(unknown)
        if len(unknown):
            _key_index.check_not_negative(unknown)
            self._append(_key_index.first_appearances(unknown))

    def _keys_version(self) -> tuple[int, int]:
        keys = self.row_keys
        return keys.data_ptr(), 0 if keys.is_inference() else keys._version

    def _refresh_index(self) -> None:
        """Notice keys that were written directly, as `torch.distributed.checkpoint.load` writes them."""
        if self._indexed != self._keys_version():
            self._rebuild_index()

    def _rebuild_index(self) -> None:
        if self.row_keys.is_meta:
            return
        count = _key_index.count_keys(self.row_keys)
        if self._slots.device != self.row_keys.device or self._slots.is_inference():
            with torch.inference_mode(False):
                self._slots = _key_index.empty_slots(self.capacity, self.row_keys.device)
        # In place where possible, since a captured CUDA graph holds the address.
        self._slots.fill_(_key_index.FREE)
        _key_index.place(self.row_keys, self._slots, 0, count)
        self._count, self._indexed = count, self._keys_version()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.row_keys.is_meta
        super()._apply(sparing_integers(fn), recurse)
        if was_meta:
            self._forget_keys()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Checked first, so that a bad checkpoint overwrites nothing.
        saved = state_dict.get(prefix + "row_keys")
        if isinstance(saved, Tensor) and saved.shape == self.row_keys.shape and not saved.is_meta:
            _key_index.count_keys(saved)
        rows, own = state_dict.get(prefix + "weight"), self._buffers.get("weight")
        if own is not None and isinstance(rows, Tensor) and torch.promote_types(rows.dtype, own.dtype) != own.dtype:
            raise TypeError(f"{prefix}weight is {rows.dtype}, which would be truncated as {own.dtype}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._rebuild_index()

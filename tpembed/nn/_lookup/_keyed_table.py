"""Keeping a keyed embedding's keys and hash index consistent through insertions, loads and device moves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpembed.distributed._key_exchange import Replicas
from tpembed.nn._base import Layer
from tpembed.nn._lookup._tables import sparing_integers
from tpembed.ops.lookup import _key_index


class KeyedTable(Layer):
    """The keys of a keyed embedding. Every rank holds them all, in the buffer `row_keys`: only the rows are sharded."""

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
        self._leave_inference_mode()

    @property
    def num_keys(self) -> int:
        """The number of keys in the table. They occupy its first rows."""
        return _key_index.refresh(*self._index())

    def _index(self) -> tuple[Tensor, Tensor]:
        row_keys, slots = self.row_keys, self._slots
        if slots.device != row_keys.device:
            # `row_keys` was replaced by assignment, as when loading into a module built on the meta device.
            with torch.inference_mode(False):
                slots = self._slots = _key_index.empty_slots(self.capacity, row_keys.device)
        return row_keys, slots

    @torch.compiler.disable(reason="KeyedEmbedding has missing='insert', and inserting keys cannot be compiled")
    def _insert(self, keys: Tensor, padding_key: int) -> None:
        if self._replicas.mesh is None and getattr(self, "_is_fsdp_managed_module", False):
            raise NotImplementedError("under fully_shard, missing='insert' needs mesh=; or use tpembed.data_parallel")
        keys, index = keys.reshape(-1).long(), self._index()
        rows = _key_index.find(keys, *index, padding_key, False, False)
        # Negative keys are exchanged with the new ones, so that every replica raises.
        unknown = keys[(rows < 0) & ((keys != padding_key) | (keys < 0))]
        unknown = self._replicas.concatenate(unknown)
        if len(unknown):
            _key_index.check_not_negative(unknown)
            _key_index.append(*index, _key_index.first_appearances(unknown))

    def _leave_inference_mode(self) -> None:
        """Replace inference tensors with copies. They have no version counter, so each call would rebuild the index."""
        with torch.inference_mode(False):
            for name in ("row_keys", "_slots"):
                if (buffer := getattr(self, name)).is_inference():
                    setattr(self, name, buffer.clone())

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._replicas.mesh is None:
            del state["_replicas"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_replicas": Replicas(), **state})
        self._leave_inference_mode()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.row_keys.is_meta
        super()._apply(sparing_integers(fn), recurse)
        self._leave_inference_mode()
        if was_meta:
            _key_index.clear(*self._index())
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
        self._leave_inference_mode()
        _key_index.rebuild(*self._index())

"""A keyed table's settings and tensors, kept consistent through loads, copies and device moves."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._collectives import broadcast
from tpembed.distributed._key_exchange import Replicas, over_every_rank
from tpembed.distributed._layout import Layout, MeshLike, local
from tpembed.distributed._parameters import empty_parameter, initialize
from tpembed.distributed.agreement._arrival import await_peers
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, Layer, check_sizes, device_for_copy
from tpembed.nn._lookup._row_reuse import RowReuse
from tpembed.nn._lookup._tables import check_sources_agree, copy_rows, sparing_integers, zero_table
from tpembed.ops._checks import FLOAT_DTYPES, check_ids, check_padding
from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops.lookup.keyed._index import FREE, Index, check_not_negative, empty_slots
from tpembed.ops.lookup.keyed._occupancy import check_distinct, check_row_keys
from tpembed.ops.lookup.keyed._stores import SpreadKeys

_Table = TypeVar("_Table", bound="KeyedTable")
INTEGER_DTYPES = (torch.int8, torch.int16)
_OPTIONS_BUFFERS = ("row_in_use", "last_used")


class KeyedTable(Layer):
    """The rows in `weight`, and each row's key in the buffer `row_keys`. `KeyedEmbedding` describes the arguments."""

    weight: Tensor
    row_keys: Tensor
    row_in_use: Tensor
    last_used: Tensor
    _slots: Tensor
    # With `batch_per_rank`, the keys' store, and the version of `row_keys` that it was built for.
    _spread: tuple[SpreadKeys, int] | None
    # A pickle holds only the options that its release had.
    evict = negative_keys = batch_per_rank = False
    init_std = 1.0
    # `data_parallel`'s `param_dtype`, for a table whose rows it does not cast.
    _output_dtype: torch.dtype | None = None

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        missing: str | None = None,
        sparse: bool = False,
        evict: bool = False,
        negative_keys: bool = False,
        batch_per_rank: bool = False,
        init_std: float = 1.0,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if negative_keys and isinstance(padding_idx, int) and 2**63 <= padding_idx < 2**64:
            padding_idx -= 2**64
        self.capacity, self.embedding_dim = capacity, embedding_dim
        self.padding_idx, self.missing = padding_idx, missing
        self.sparse, self.evict, self.negative_keys, self.batch_per_rank = sparse, evict, negative_keys, batch_per_rank
        self.init_std = init_std
        self._check_options(dtype)
        layout = self._layout = _layout_of(mesh, batch_per_rank)
        sizes = {"capacity": capacity, "embedding_dim": embedding_dim, "dtype": dtype}
        check_peers_agree("the keyed embedding", layout, **sizes, **KeyedTable._options(self))
        device = layout.device(device)
        self._replicas = Replicas.of(None if batch_per_rank else mesh)
        self._reuse, self._spread = RowReuse(), None
        if dtype is not None and dtype in INTEGER_DTYPES:
            # A buffer, because FSDP would cast a parameter to its compute dtype.
            self.register_buffer("weight", zero_table(capacity, embedding_dim, layout, device, dtype))
        else:
            self.weight = empty_parameter((capacity, embedding_dim), 0, layout, device, dtype)
        self._register_keys(device)
        self.reset_parameters()
        if self._is_spread and device.type != "meta":
            self._spread_keys()

    def _check_options(self, dtype: torch.dtype | None) -> None:
        check_sizes(capacity=self.capacity, embedding_dim=self.embedding_dim)
        if self.capacity >= FREE:
            raise ValueError(f"capacity must be below {FREE}, not {self.capacity}")
        if not (self.negative_keys and isinstance(self.padding_idx, int) and -(2**63) <= self.padding_idx < 0):
            check_padding(self.padding_idx, 2**63)
        if self.missing not in (None, "error", "zeros", "insert"):
            raise ValueError(f"missing must be 'error', 'zeros', 'insert' or None, not {self.missing!r}")
        if dtype not in (None, *FLOAT_DTYPES, *INTEGER_DTYPES):
            raise TypeError(f"the rows must be float16, bfloat16, float32, float64, int8 or int16, not {dtype}")
        if dtype in INTEGER_DTYPES and (self.sparse or self.missing == "insert"):
            raise ValueError(f"{dtype} rows are only looked up, so they take neither sparse=True nor missing='insert'")
        if self.evict and not (self.sparse and self.missing == "insert"):
            raise ValueError("evict=True needs missing='insert' and sparse=True")
        if self.batch_per_rank and not self.sparse:
            raise ValueError("batch_per_rank=True needs sparse=True")
        if not 0 <= self.init_std < torch.inf:
            raise ValueError(f"init_std must be finite and not negative, not {self.init_std}")

    @torch.inference_mode(False)
    def _register_keys(self, device: torch.device) -> None:
        """Outside inference mode, whose tensors have no version counter, so that each call would rebuild the index."""
        layout = self._layout if self._is_spread else Layout()
        wanted = {"row_keys": True, "row_in_use": self.negative_keys, "last_used": self.evict}
        for name in filter(wanted.__getitem__, wanted):
            dtype = torch.bool if name == "row_in_use" else torch.int64
            own = torch.empty(layout.span(self.capacity)[1], dtype=dtype, device=device)
            self.register_buffer(name, layout.wrap(own, (self.capacity,), 0))
        if not self._is_spread:
            self.register_buffer("_slots", empty_slots(self.capacity, device), persistent=False)

    @classmethod
    def from_rows(
        cls: type[_Table],
        keys: Tensor,
        values: Tensor,
        *,
        capacity: int | None = None,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> _Table:
        """A table with a copy of `values[i]` under `keys[i]`, as they are on the first TP rank. Call it on every rank.

        A `capacity` above `len(keys)` leaves free rows for `missing="insert"`. `options` go to the constructor.
        """
        keys = checked_keys(keys, options.get("negative_keys", False))
        if type(values) not in PLAIN_TYPES:
            raise TypeError(f"values must be a plain tensor, not {type(values).__name__}")
        if keys.ndim != 1 or values.ndim != 2 or len(keys) != len(values):
            shapes = f"{tuple(keys.shape)} and {tuple(values.shape)}"
            raise ValueError(f"keys must be a vector and values a matrix with a row for each, not {shapes}")
        capacity = len(keys) if capacity is None else capacity
        if capacity < len(keys):
            raise ValueError(f"{len(keys)} keys do not fit in a capacity of {capacity}")
        if dtype in INTEGER_DTYPES and torch.promote_types(values.dtype, dtype) != dtype:
            raise TypeError(f"{values.dtype} values would be truncated as {dtype}; cast them first")
        layout = _layout_of(mesh, options.get("batch_per_rank", False))
        device = device_for_copy(values, layout, device)
        check_sources_agree("the keyed embedding", layout, values, device)
        if device.type == "meta":
            raise ValueError("from_rows cannot keep keys on the meta device; use the constructor and load a checkpoint")
        keys = broadcast(keys.to(device, torch.int64), layout)
        if not options.get("negative_keys"):
            check_not_negative(keys)
        check_distinct(keys)
        module = cls(capacity, values.shape[1], mesh=mesh, device="meta", dtype=dtype or values.dtype, **options)
        module.to_empty(device=device)
        if capacity > len(keys):
            module.reset_parameters()
        copy_rows(module.weight, values, layout)
        module._start_with(keys)
        return module

    def _start_with(self, keys: Tensor) -> None:
        if not self._is_spread:
            self._index().insert(keys)
            return
        start, length = self._layout.span(self.capacity)
        own = keys[start : start + length]
        self._own("row_keys")[: len(own)] = own
        if self.negative_keys:
            self._own("row_in_use")[: len(own)] = True
        self._spread_keys(rebuild=True)

    def reset_parameters(self) -> None:
        """Remove every key, and initialise all the rows again."""
        self._clear_keys()
        if self.weight.is_floating_point():
            initialize(self.weight, lambda block, generator: block.normal_(std=self.init_std, generator=generator))
        else:
            local(self.weight).zero_()

    @property
    def num_keys(self) -> int:
        """The number of keys in the table."""
        if self._is_spread and self._is_outdated():
            await_peers(self._layout, "reading num_keys after a load or a move")
        return self._spread_keys().count if self._is_spread else self._index().occupancy().count

    @property
    def _is_spread(self) -> bool:
        return self.batch_per_rank and self._layout.size > 1

    def _own(self, name: str) -> Any:
        """This rank's part of one of the keys' buffers, as the same object each time, or `None` if there is none."""
        buffer = self._buffers.get(name)
        return getattr(buffer, "_local_tensor", buffer)

    def _index(self) -> Index:
        row_keys, slots = self.row_keys, self._slots
        if slots.device != row_keys.device:
            # `row_keys` was replaced by assignment, as when loading into a module built on the meta device.
            slots = self._slots = empty_slots(self.capacity, row_keys.device)
        return Index(row_keys, slots, self.row_in_use if self.negative_keys else None)

    def _is_outdated(self) -> bool:
        if self._spread is None:
            return True
        keys, version = self._spread
        # A write to a DTensor does not count as one to its local tensor, nor the other way round.
        return version != self.row_keys._version or not keys.occupancy.is_of(self._own("row_keys"))

    def _spread_keys(self, rebuild: bool = False) -> SpreadKeys:
        """Building them is a collective."""
        if rebuild or self._spread is None or self._is_outdated():
            self._spread = None
            keys = SpreadKeys(self._own("row_keys"), self._own("row_in_use"), self.capacity, self._layout)
            self._spread = keys, self.row_keys._version
        return self._spread[0]

    def _clear_keys(self) -> None:
        self._own("row_keys").fill_(-1)
        for name in filter(self._buffers.__contains__, _OPTIONS_BUFFERS):
            self._own(name).zero_()
        self._index_again()

    def _index_again(self) -> None:
        self._spread = None
        if not self._is_spread:
            self._index().rebuild()

    def _join_replicas(self, mesh: DeviceMesh) -> None:
        """Make the mesh's replicas exchange their new keys and sparse gradients. `data_parallel` calls this."""
        if not self._is_spread:
            self._replicas = Replicas.of(mesh)
        elif self._layout.size < mesh.size():
            raise ValueError(
                "a table with batch_per_rank=True must span all of data_parallel's ranks; give it that mesh"
            )

    @torch.inference_mode(False)
    def _leave_inference_mode(self) -> None:
        """Replace inference tensors with copies, as `_register_keys` explains."""
        for name in ("row_keys", "_slots", *_OPTIONS_BUFFERS):
            if (own := self._own(name)) is not None and (own.is_inference() or getattr(self, name).is_inference()):
                layout = self._layout if self._is_spread else Layout()
                self.register_buffer(name, layout.wrap(own.clone(), (self.capacity,), 0), name != "_slots")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_reuse"], state["_spread"]
        if self._replicas.mesh is None:
            del state["_replicas"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_replicas": Replicas(), "_reuse": RowReuse(), "_spread": None, **state})
        self._leave_inference_mode()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.row_keys.is_meta
        weight = self._parameters.get("weight")
        keeps_sums = weight is not None and weight.is_leaf and weight.grad_dtype is None
        super()._apply(sparing_integers(fn), recurse)
        if keeps_sums:
            # As a row optimizer has asked. A cast may make a new tensor, which would round its gradient.
            self.weight.grad_dtype = None
        self._leave_inference_mode()
        if was_meta:
            self._clear_keys()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_spread and not keep_vars:
            # A detached DTensor's part has a version counter of its own, which would hide a load in place.
            destination[prefix + "row_keys"]._local_tensor = self._own("row_keys").detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Checked first, so that a bad checkpoint overwrites nothing.
        saved = state_dict.get(prefix + "row_keys")
        if isinstance(saved, Tensor) and saved.shape == self.row_keys.shape:
            self._complete(state_dict, prefix, saved)
            if not saved.is_meta:
                in_use = local(state_dict[prefix + "row_in_use"]).bool() if self.negative_keys else None
                check_row_keys(local(saved), in_use)
        rows, own = state_dict.get(prefix + "weight"), self._buffers.get("weight")
        if own is not None and isinstance(rows, Tensor) and torch.promote_types(rows.dtype, own.dtype) != own.dtype:
            raise TypeError(f"{prefix}weight is {rows.dtype}, which would be truncated as {own.dtype}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._leave_inference_mode()
        if saved is not None:
            self._reuse.forget_freed()
            self._index_again()

    @property
    def _optional_state(self) -> tuple[str, ...]:
        """What `_complete` adds or drops, and so a checkpoint need not match."""
        return _OPTIONS_BUFFERS if self.negative_keys else ("last_used",)

    def _complete(self, state_dict: dict[str, Any], prefix: str, row_keys: Tensor) -> None:
        """Fit the state of a table with other options to this one."""
        if self.negative_keys:
            state_dict.setdefault(prefix + "row_in_use", row_keys >= 0)
        if self.evict:
            state_dict.setdefault(prefix + "last_used", torch.zeros_like(row_keys))
        else:
            state_dict.pop(prefix + "last_used", None)

    def _options(self) -> dict[str, object]:
        """The options, with `None` for those that have their default."""
        flags = {name: getattr(self, name) or None for name in ("sparse", "evict", "negative_keys", "batch_per_rank")}
        init_std = None if self.init_std == 1 else self.init_std
        return {"padding_idx": self.padding_idx, "missing": self.missing, **flags, "init_std": init_std}

    def extra_repr(self) -> str:
        options = {**self._options(), "dtype": None if self.weight.is_floating_point() else self.weight.dtype}
        described = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
        return f"{self.capacity}, {self.embedding_dim}{described}{self._layout.describe()}"


def checked_keys(keys: Tensor, negative_keys: bool) -> Tensor:
    if isinstance(keys, Tensor) and keys.dtype == torch.uint64:
        if not negative_keys:
            raise TypeError("keys must be int32 or int64; uint64 keys need negative_keys=True")
        keys = keys.view(torch.int64)
    check_ids("keys", keys)
    return keys


def _layout_of(mesh: MeshLike, batch_per_rank: bool) -> Layout:
    return over_every_rank(mesh) if batch_per_rank else Layout.of(mesh)

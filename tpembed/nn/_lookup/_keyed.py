"""An embedding whose ids are arbitrary 63-bit keys."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._collectives import broadcast
from tpembed.distributed._key_exchange import Replicas
from tpembed.distributed._layout import Layout, MeshLike, local
from tpembed.distributed._parameters import empty_parameter, initialize
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, check_sizes, device_for_copy
from tpembed.nn._lookup._keyed_table import KeyedTable
from tpembed.nn._lookup._tables import check_sources_agree, copy_rows, zero_table
from tpembed.ops._checks import FLOAT_DTYPES, check_ids, check_padding, check_same_device, checked_shard
from tpembed.ops.lookup import _key_index
from tpembed.ops.lookup._keyed import keyed_rows

_INTEGER_DTYPES = (torch.int8, torch.int16)
_NO_SHARDED_SPARSE = "KeyedEmbedding with sparse=True cannot be put on a mesh, since DTensor has no sparse gradients"


class KeyedEmbedding(KeyedTable):
    """An embedding of up to `capacity` rows, looked up by any non-negative int64 key. Rows are split over the TP ranks.

    Args:
        padding_idx: A key that gives zeros, gets no gradient and is never inserted.
        missing: What an unknown key gives: an `"error"`, `"zeros"`, or with `"insert"` the next free row in training
            and zeros in eval. `None` is an error in training and zeros in eval.
        sparse: Give `weight` a sparse gradient, for `SparseAdam` or SGD. Not with a mesh.
        mesh: A `DeviceMesh` or `ProcessGroup`. The mesh's data-parallel replicas exchange the keys that they insert.
        dtype: The rows' dtype. int8 and int16 rows can be looked up, but not trained.
    """

    weight: Tensor

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        missing: str | None = None,
        sparse: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(capacity=capacity, embedding_dim=embedding_dim)
        check_padding(padding_idx, 2**63)
        if missing not in (None, "error", "zeros", "insert"):
            raise ValueError(f"missing must be 'error', 'zeros', 'insert' or None, not {missing!r}")
        if dtype not in (None, *FLOAT_DTYPES, *_INTEGER_DTYPES):
            raise TypeError(f"the rows must be float16, bfloat16, float32, float64, int8 or int16, not {dtype}")
        if dtype in _INTEGER_DTYPES and (sparse or missing == "insert"):
            raise ValueError(f"{dtype} rows are only looked up, so they take neither sparse=True nor missing='insert'")
        if sparse and mesh is not None:
            raise NotImplementedError(_NO_SHARDED_SPARSE)
        layout = Layout.of(mesh)
        check_peers_agree(
            "the keyed embedding",
            layout,
            capacity=capacity,
            embedding_dim=embedding_dim,
            padding_idx=padding_idx,
            missing=missing,
            dtype=dtype,
        )
        device = layout.device(device)
        super().__init__(capacity, Replicas.of(mesh), device)
        self.embedding_dim, self.padding_idx, self.missing, self.sparse = embedding_dim, padding_idx, missing, sparse
        self._layout = layout
        if dtype is not None and dtype in _INTEGER_DTYPES:
            # A buffer, because FSDP would cast a parameter to its compute dtype.
            self.register_buffer("weight", zero_table(capacity, embedding_dim, layout, device, dtype))
        else:
            self.weight = empty_parameter((capacity, embedding_dim), 0, layout, device, dtype)
        self.reset_parameters()

    @classmethod
    def from_rows(
        cls,
        keys: Tensor,
        values: Tensor,
        *,
        capacity: int | None = None,
        padding_idx: int | None = None,
        missing: str | None = None,
        sparse: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "KeyedEmbedding":
        """A table with a copy of `values[i]` under `keys[i]`, as they are on the first TP rank. Call it on every rank.

        A `capacity` above `len(keys)` leaves free rows for `missing="insert"`.
        """
        check_ids("keys", keys)
        if type(values) not in (Tensor, nn.Parameter):
            raise TypeError(f"values must be a plain tensor, not {type(values).__name__}")
        if keys.ndim != 1 or values.ndim != 2 or len(keys) != len(values):
            shapes = f"{tuple(keys.shape)} and {tuple(values.shape)}"
            raise ValueError(f"keys must be a vector and values a matrix with a row for each, not {shapes}")
        capacity = len(keys) if capacity is None else capacity
        if capacity < len(keys):
            raise ValueError(f"{len(keys)} keys do not fit in a capacity of {capacity}")
        if dtype in _INTEGER_DTYPES and torch.promote_types(values.dtype, dtype) != dtype:
            raise TypeError(f"{values.dtype} values would be truncated as {dtype}; cast them first")
        layout = Layout.of(mesh)
        device = device_for_copy(values, layout, device)
        check_sources_agree("the keyed embedding", layout, values, device)
        if device.type == "meta":
            raise ValueError("from_rows cannot keep keys on the meta device; use the constructor and load a checkpoint")
        keys = broadcast(keys.to(device, torch.int64), layout)
        _key_index.check_not_negative(keys)
        _key_index.check_distinct(keys)
        module = cls(
            capacity,
            values.shape[1],
            padding_idx=padding_idx,
            missing=missing,
            sparse=sparse,
            mesh=mesh,
            device="meta",
            dtype=dtype or values.dtype,
        ).to_empty(device=device)
        if capacity > len(keys):
            module.reset_parameters()
        copy_rows(module.weight, values, layout)
        _key_index.append(module.row_keys, module._slots, keys)
        return module

    def reset_parameters(self) -> None:
        """Remove every key, and initialise all the rows again."""
        _key_index.clear(*self._index())
        if self.weight.is_floating_point():
            initialize(self.weight, lambda block, generator: block.normal_(generator=generator))
        else:
            local(self.weight).zero_()

    def forward(self, input: Tensor) -> Tensor:
        self._compare_inputs(input)
        check_ids("keys", input)
        row_keys, slots = self._index()
        check_same_device("keys", input, "the table", row_keys)
        shard = checked_shard("the weight", self.weight, (self.capacity, self.embedding_dim), 0, self._layout)
        start, _ = self._layout.span(self.capacity)
        padding_key = -1 if self.padding_idx is None else self.padding_idx
        if self.missing == "insert" and self.training:
            self._insert(input, padding_key)
        refuse_unknown = self.missing == "error" or (self.missing is None and self.training)
        rows = _key_index.find(input, row_keys, slots, padding_key, True, refuse_unknown)
        return keyed_rows(rows, shard, start, self.sparse, self._layout)

    def _join_replicas(self, mesh: DeviceMesh) -> None:
        """Make the mesh's replicas exchange the keys that they insert. `data_parallel` calls this."""
        if self.sparse:
            raise NotImplementedError(_NO_SHARDED_SPARSE)
        self._replicas = Replicas.of(mesh)

    def extra_repr(self) -> str:
        dtype = None if self.weight.is_floating_point() else self.weight.dtype
        options = {
            "padding_idx": self.padding_idx,
            "missing": self.missing,
            "sparse": self.sparse or None,
            "dtype": dtype,
        }
        described = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
        return f"{self.capacity}, {self.embedding_dim}{described}{self._layout.describe()}"

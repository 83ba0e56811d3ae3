"""A read-only embedding with 8-bit or 4-bit rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpembed.distributed._collectives import reduce
from tpembed.distributed._layout import Layout, MeshLike, local
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, Layer, check_sizes, device_for_copy
from tpembed.nn._lookup._tables import check_sources_agree, copy_rows, sparing_integers, zero_table
from tpembed.ops._checks import check_padding, check_table, checked_shard
from tpembed.ops.lookup._packing import as_packed_bytes, encode, packed_width, unpacked_width
from tpembed.ops.lookup._quantized import dequantize, output_dtype


class QuantizedEmbedding(Layer):
    """A read-only quantized embedding, split by rows over the TP ranks. Only the rows that are looked up are decoded.

    `from_float` and `from_packed` fill one. The constructor gives zeros, to load a checkpoint into.

    Args:
        layout: `"torch8"` or `"torch4"`, PyTorch's row-wise formats, or `"paddle8"`.
        padding_idx: An id that gives zeros.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
        dtype: The output's dtype, fp32 by default. Casting the module changes this, and never the table.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        layout: str = "torch8",
        padding_idx: int | None = None,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        check_padding(padding_idx, num_embeddings)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.layout, self.padding_idx = layout, padding_idx
        self._layout = Layout.of(mesh)
        check_peers_agree(
            "the quantized embedding",
            self._layout,
            num_embeddings=num_embeddings,
            embedding_dim=embedding_dim,
            layout=layout,
            padding_idx=padding_idx,
            dtype=dtype,
        )
        device = self._layout.device(device)
        self._table_shape = (num_embeddings, packed_width(embedding_dim, layout))
        table = zero_table(*self._table_shape, self._layout, device, torch.uint8)
        # Named after the layout, so that a checkpoint in another one, which may have the same shape, cannot load.
        self.register_buffer(f"{layout}_table", table)
        self._dtype = output_dtype(dtype)

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        *,
        layout: str = "torch8",
        padding_idx: int | None = None,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedEmbedding":
        """Quantize the first TP rank's `weight`, a few million values at a time. Call it on every rank."""
        check_table("the weight", weight)
        rows, width = weight.shape
        device = device_for_copy(weight, Layout.of(mesh), device)
        module = cls(rows, width, layout=layout, padding_idx=padding_idx, mesh=mesh, device=device, dtype=dtype)
        check_sources_agree("the quantized embedding", module._layout, weight, device)
        copy_rows(module.table, weight, module._layout, lambda block, first_row: encode(block, layout, first_row))
        return module

    @classmethod
    def from_packed(
        cls,
        table: Tensor,
        *,
        layout: str,
        padding_idx: int | None = None,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedEmbedding":
        """A copy of the first TP rank's packed table: uint8, or float32 as Paddle keeps it. Call it on every rank."""
        table = as_packed_bytes(table, layout)
        rows, width = len(table), unpacked_width(table.shape[1], layout)
        device = device_for_copy(table, Layout.of(mesh), device)
        module = cls(rows, width, layout=layout, padding_idx=padding_idx, mesh=mesh, device=device, dtype=dtype)
        check_sources_agree("the quantized embedding", module._layout, table, device)
        copy_rows(module.table, table, module._layout)
        return module

    @property
    def table(self) -> Tensor:
        """The packed rows, as uint8."""
        return getattr(self, f"{self.layout}_table")

    def reset_parameters(self) -> None:
        """Make every row zeros, as the constructor does."""
        local(self.table).zero_()

    def forward(self, input: Tensor) -> Tensor:
        self._compare_inputs(input)
        shard = checked_shard("the table", self.table, self._table_shape, 0, self._layout)
        start, _ = self._layout.span(self.num_embeddings)
        rows = dequantize(input, shard, self.layout, start, self.num_embeddings, self.padding_idx, self._dtype)
        return reduce(rows, self._layout)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedEmbedding":
        self._dtype = output_dtype(fn(torch.empty(0, device=self.table.device, dtype=self._dtype)).dtype)
        return super()._apply(sparing_integers(fn), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key = f"{prefix}{self.layout}_table"
        if isinstance(saved := state_dict.get(key), Tensor) and saved.dtype != torch.uint8:
            raise TypeError(f"{key} must be uint8, not {saved.dtype}; from_packed takes Paddle's float32 table")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        options = f"layout={self.layout!r}{padding}, dtype={self._dtype}"
        return f"{self.num_embeddings}, {self.embedding_dim}, {options}{self._layout.describe()}"

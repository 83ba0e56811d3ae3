"""Token and position embeddings for a flat batch of many sequences."""

import copy
from typing import Any

import torch
from torch import nn

from tpembed.distributed._collectives import broadcast
from tpembed.distributed._layout import Layout, MeshLike, local
from tpembed.distributed._parameters import copy_parameter, empty_parameter, initialize, zero_row
from tpembed.distributed.agreement._batches import check_same_batch
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, Layer, check_sizes, device_for_copy
from tpembed.nn._lookup._embedding import check_embedding
from tpembed.ops.lookup._ragged import check_options, check_position_table, ragged
from tpembed.ops.lookup._ragged_batch import RaggedBatch


class RaggedEmbedding(Layer):
    """Adds token and position embeddings for a flat batch, in one kernel. Token rows are split over the TP ranks.

    Args:
        max_positions: Rows of the position table, which every rank holds whole. `None` means no such table.
        position_offset: Added to each position, which is then clamped to the table. OPT uses 2.
        on_invalid: What an id outside the table gives: an `"error"`, or a row of `"zeros"`.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    position_weight: nn.Parameter | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        max_positions: int | None = None,
        position_offset: int = 0,
        on_invalid: str = "error",
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        if max_positions is not None:
            check_sizes(max_positions=max_positions)
        check_options(position_offset, on_invalid)
        self.num_embeddings, self.embedding_dim, self.max_positions = num_embeddings, embedding_dim, max_positions
        self.position_offset, self.on_invalid = position_offset, on_invalid
        self._layout = Layout.of(mesh)
        device = self._layout.device(device)
        check_peers_agree(
            "the ragged embedding",
            self._layout,
            num_embeddings=num_embeddings,
            embedding_dim=embedding_dim,
            max_positions=max_positions,
            position_offset=position_offset,
            on_invalid=on_invalid,
            dtype=dtype,
            device=device.type,
        )
        # The row of each table that gets no gradient, or -1.
        self._padding_rows = (-1, -1)
        self._start, _ = self._layout.span(num_embeddings)
        self.weight = empty_parameter((num_embeddings, embedding_dim), 0, self._layout, device, dtype)
        self.register_parameter("position_weight", None)
        if max_positions is not None:
            self.position_weight = empty_parameter((max_positions, embedding_dim), None, self._layout, device, dtype)
        self.reset_parameters()

    @classmethod
    def from_modules(
        cls,
        tokens: nn.Embedding,
        positions: nn.Embedding | None = None,
        *,
        position_offset: int = 0,
        on_invalid: str = "error",
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "RaggedEmbedding":
        """A copy of the two tables, as they are on the first TP rank. Call it on every rank.

        The `padding_idx` row of either table still gets no gradient. OPT's positions need `position_offset=2`.
        """
        check_embedding(tokens, "the token table")
        if positions is not None:
            _check_positions(positions, position_offset)
            check_position_table(positions.weight, tokens.weight)
        rows, width = tokens.weight.shape
        module = cls(
            rows,
            width,
            max_positions=None if positions is None else len(positions.weight),
            position_offset=position_offset,
            on_invalid=on_invalid,
            mesh=mesh,
            device="meta",
            dtype=dtype or tokens.weight.dtype,
        )
        layout, padding_rows = module._layout, (_padding_row(tokens), _padding_row(positions))
        device = device_for_copy(tokens.weight, layout, device)
        check_peers_agree("the ragged embedding", layout, padding_idx=padding_rows)
        module.weight = copy_parameter(tokens.weight, 0, layout, device, dtype)
        if positions is not None:
            module.position_weight = copy_parameter(positions.weight, None, layout, device, dtype)
        module._padding_rows = padding_rows
        return module.train(tokens.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for table, padding_row in zip((self.weight, self.position_weight), self._padding_rows, strict=True):
            if table is not None:
                initialize(table, lambda block, generator: block.normal_(generator=generator))
                if padding_row >= 0:
                    zero_row(table, padding_row)
        positions = None if self.position_weight is None else local(self.position_weight)
        if positions is not None and positions.numel() and not positions.is_meta:
            # Ranks may have been seeded differently.
            positions.copy_(broadcast(positions, self._layout))

    def forward(self, input_ids: torch.Tensor, batch: RaggedBatch, out: torch.Tensor | None = None) -> torch.Tensor:
        """A row for each id, and zeros for the batch's padding. Given `out`, the rows are written there."""
        if self._is_check_due() and isinstance(batch, RaggedBatch) and torch.is_tensor(input_ids):
            # The padding may hold anything.
            is_real = torch.arange(input_ids.numel(), device=input_ids.device) < batch.batch_metadata[0].to(
                input_ids.device
            )
            check_same_batch(input_ids.flatten() * is_real, self._layout)
        # `Module.__getattr__` is slow enough to matter in a decode call. A parametrized table is not in `_parameters`.
        tables: dict[str, Any] = self._parameters
        if "weight" not in tables or "position_weight" not in tables:
            tables = {"weight": self.weight, "position_weight": self.position_weight}
        return ragged(
            input_ids,
            batch,
            tables["weight"],
            tables["position_weight"],
            out,
            self._start,
            self.num_embeddings,
            self.position_offset,
            self.on_invalid == "error",
            self._layout,
            self._padding_rows,
        )

    def extra_repr(self) -> str:
        positions = f", max_positions={self.max_positions}, position_offset={self.position_offset}"
        options = f"{positions if self.max_positions else ''}, on_invalid={self.on_invalid!r}"
        for name, row in zip(("padding_idx", "position_padding_idx"), self._padding_rows, strict=True):
            options += f", {name}={row}" if row >= 0 else ""
        return f"{self.num_embeddings}, {self.embedding_dim}{options}{self._layout.describe()}"


def _padding_row(table: nn.Embedding | None) -> int:
    return -1 if table is None or table.padding_idx is None else table.padding_idx % len(table.weight)


def _check_positions(positions: nn.Embedding, position_offset: int) -> None:
    offset = getattr(positions, "offset", None)
    if isinstance(positions, nn.Embedding) and isinstance(offset, int) and _only_adds_offset(positions, offset):
        if offset != position_offset:
            raise ValueError(f"the position table has an offset of its own, so pass position_offset={offset}")
        positions = copy.copy(positions)
        positions.__class__ = nn.Embedding
    check_embedding(positions, "the position table")


def _only_adds_offset(positions: nn.Embedding, offset: int) -> bool:
    """Whether the table's custom `forward`, tried on one sequence of tokens, just returns the rows from `offset` on."""
    rows = max(len(positions.weight), offset)
    table, probed = torch.linspace(-1000, 1000, 4 * rows, device="cpu").view(rows, 4), copy.copy(positions)
    probed._parameters, probed.training = {"weight": table}, True  # type: ignore[dict-item]
    try:
        with torch.random.fork_rng(devices=[]):
            found = probed.forward(torch.ones(1, rows - offset, dtype=torch.long, device="cpu"))
        return torch.equal(found.reshape(-1, 4), table[offset:])
    except Exception:
        return False

"""The vocabulary-sharded lookup."""

from typing import Any, NamedTuple

import torch

from tpembed.distributed._collectives import (
    all_gather_sequence,
    check_sequence_splits,
    reduce,
    refuse_second_derivative,
)
from tpembed.distributed._layout import Layout
from tpembed.ops._checks import check_ids, check_same_device, check_table
from tpembed.ops._dispatch import as_rows, needs_grad
from tpembed.ops.lookup._rows import gather, scatter

ONE_DEVICE = Layout()


class Lookup(NamedTuple):
    """A lookup's settings."""

    # The row of the whole table at which this rank's shard starts.
    start: int
    layout: Layout = ONE_DEVICE
    # If given, an id outside the table is an error.
    vocab_size: int | None = None
    padding_idx: int | None = None
    scale: float | None = None
    dedupe: bool = False

    def scatter_settings(self, shard: torch.Tensor) -> tuple[int, int, int, float | None]:
        """The arguments of `scatter` after the ids."""
        return self.start, shard.shape[0], -1 if self.padding_idx is None else self.padding_idx - self.start, self.scale


def sharded_embedding(ids: torch.Tensor, weight: torch.Tensor, start_index: int = 0) -> torch.Tensor:
    """One rank's step of a sharded lookup: row `id - start_index` of `weight` if there is one, and zeros if not."""
    if not isinstance(start_index, int) or start_index < 0:
        raise ValueError(f"start_index must be an integer that is not negative, not {start_index!r}")
    return embedding(ids, weight, Lookup(start_index))


def embedding(ids: torch.Tensor, shard: torch.Tensor, lookup: Lookup) -> torch.Tensor:
    """Look up `ids` in this rank's shard, and sum the rows over the TP ranks, with autograd."""
    check_lookup(ids, shard, lookup.layout)
    return _Embedding.apply(ids, shard, lookup) if needs_grad(shard) else look_up(ids, shard, lookup)


def look_up(ids: torch.Tensor, shard: torch.Tensor, lookup: Lookup) -> torch.Tensor:
    start, layout, vocab_size, _, scale, dedupe = lookup
    # No dedupe when compiling: a graph cannot size a collective by the data, and the plain path gives the same bits.
    if not dedupe or layout.size == 1 or torch.compiler.is_compiling():
        return reduce(gather(ids, shard, start, vocab_size, scale), layout)
    distinct, places = ids.unique(return_inverse=True)
    rows = reduce(gather(distinct, shard, start, vocab_size, scale), layout.without_sequence_split())
    if layout.sequence_parallel:
        places = places.narrow(-1, *layout.span(places.shape[-1]))
    return gather(places, rows, 0, None, None)


def check_lookup(ids: torch.Tensor, shard: torch.Tensor, layout: Layout) -> None:
    check_ids("ids", ids)
    check_table("the weight", shard)
    check_same_device("ids", ids, "the weight", shard)
    check_sequence_splits(ids.shape[-1] if ids.ndim else None, layout)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, shard: torch.Tensor, lookup: Lookup) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.layout, ctx.settings = lookup.layout, lookup.scatter_settings(shard)
        return look_up(ids, shard, lookup)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative("the embedding")
        (ids,) = ctx.saved_tensors
        grad_shard = scatter(as_rows(all_gather_sequence(grad, ctx.layout)), ids.reshape(-1), *ctx.settings)
        return None, grad_shard, None

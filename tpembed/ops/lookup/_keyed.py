"""Gathering a keyed table's rows once the index has found them, with support for integer rows and sparse gradients."""

from typing import Any

import torch
from torch import Tensor

from tpembed.distributed._collectives import reduce, refuse_second_derivative
from tpembed.distributed._layout import Layout
from tpembed.ops._dispatch import as_rows, needs_grad
from tpembed.ops.lookup._embedding import Lookup, embedding
from tpembed.ops.lookup._rows import gather, scatter


def keyed_rows(rows: Tensor, shard: Tensor, start: int, sparse: bool, layout: Layout) -> Tensor:
    """Gather `rows` from this rank's shard, and sum over the TP ranks. Row -1 gives zeros and gets no gradient."""
    if not shard.is_floating_point():
        partial = gather(rows, shard, start, None, None)
        # Neither NCCL nor gloo sums int16. All ranks but one hold zeros, so summing bytes is exact.
        return partial if layout.size == 1 else reduce(partial.view(torch.uint8), layout).view(shard.dtype)
    if sparse and needs_grad(shard):
        return _with_sparse_gradient(rows, shard)
    return embedding(rows, shard, Lookup(start, layout))


@torch.compiler.disable(reason="KeyedEmbedding has sparse=True, and torch.compile has no sparse gradients")
def _with_sparse_gradient(rows: Tensor, table: Tensor) -> Tensor:
    return _SparseRows.apply(rows, table)


class _SparseRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = table.shape
        return gather(rows, table, 0, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        refuse_second_derivative("the keyed embedding")
        rows = ctx.saved_tensors[0].reshape(-1)
        # Only rows that were used may be listed: SparseAdam moves every listed row, even one whose gradient is zero.
        used = rows[rows >= 0].unique()
        places = torch.searchsorted(used, rows).where(rows >= 0, -1)
        sums = scatter(as_rows(grad), places, 0, len(used), -1, None)
        indices = used.long().unsqueeze(0)
        # In PyTorch 2.11, `torch.sparse_coo_tensor` warns about unchecked invariants even when told not to check.
        return None, torch.ops.aten._sparse_coo_tensor_unsafe(indices, sums, ctx.shape, is_coalesced=True)

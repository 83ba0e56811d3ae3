"""The steps under every lookup, on one rank: gathering rows, and summing gradients back into them."""

import functools
import importlib
from types import ModuleType

import torch

from tpembed._dtypes import math_dtype
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_in_range
from tpembed.ops._dispatch import as_rows, operator


@operator("gather_rows", fake=lambda ids, shard, *_: shard.new_empty((*ids.shape, shard.shape[1])))
def gather(
    ids: torch.Tensor, shard: torch.Tensor, start: int, vocab_size: int | None, scale: float | None
) -> torch.Tensor:
    if vocab_size is not None and not ids.is_cuda:
        check_in_range("id", ids, (ids >= 0) & (ids < vocab_size), vocab_size)
    if _dispatch.uses_kernels(shard):
        return kernels("gather").gather_rows(ids, shard, None, start, vocab_size, scale)
    out = take_rows(shard, ids.long() - start)
    return out if scale is None else out.mul_(scale)


def take_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """The gather in PyTorch: zeros for a row that `table` does not have."""
    if len(table) == 0:
        return table.new_zeros((*rows.shape, table.shape[1]))
    nearest = rows.clamp(0, len(table) - 1)
    out = table.new_empty((*rows.shape, table.shape[1]))
    torch.index_select(table, 0, nearest.reshape(-1), out=as_rows(out))
    out[nearest != rows] = 0
    return out


@functools.cache
def kernels(name: str) -> ModuleType:
    """Import lookup kernels on first use: Triton may be absent, and an `import` in each call costs a microsecond."""
    return importlib.import_module(f"tpembed_kernels.lookup.{name}")


@operator("scatter_rows", fake=lambda grad, ids, start, owned_rows, *_: grad.new_empty((owned_rows, grad.shape[1])))
def scatter(
    grad: torch.Tensor, ids: torch.Tensor, start: int, owned_rows: int, padding_row: int, scale: float | None
) -> torch.Tensor:
    return scatter_into(grad.new_zeros((owned_rows, grad.shape[1])), grad, ids, start, owned_rows, padding_row, scale)


def scatter_into(
    table: torch.Tensor,
    grad: torch.Tensor,
    ids: torch.Tensor,
    start: int,
    owned_rows: int,
    padding_row: int,
    scale: float | None,
) -> torch.Tensor:
    """Add each token's gradient to its row of the contiguous `table`, rounding once and touching no other row."""
    if _dispatch.uses_kernels(grad):
        from tpembed_kernels.lookup.scatter import scatter_rows

        return scatter_rows(table, grad, ids, start, padding_row, scale)
    rows = ids.long() - start
    owned = (rows >= 0) & (rows < owned_rows) & (rows != padding_row)
    touched, places = rows[owned].unique(return_inverse=True)
    sums = grad.new_zeros((len(touched), grad.shape[1]), dtype=math_dtype(grad.dtype))
    sums.index_add_(0, places, grad[owned].to(sums.dtype))
    table[touched] = (table[touched] + (sums if scale is None else sums * scale)).to(table.dtype)
    return table

"""Sparse gradients that list whole rows of a table."""

import torch
from torch import Tensor

from tpembed.ops.lookup.keyed._segments import Runs


def sparse_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """A coalesced sparse tensor with `values` in the sorted, distinct `rows`."""
    # Autograd drops `is_coalesced` when it stores a gradient, but keeps the memory. This spares a step its second sort.
    rows.untyped_storage()._distinct_rows = rows.data_ptr(), rows.numel()  # type: ignore[attr-defined]
    # In PyTorch 2.11, `torch.sparse_coo_tensor` warns about unchecked invariants even when told not to check.
    return torch.ops.aten._sparse_coo_tensor_unsafe.default(rows.unsqueeze(0), values, shape, is_coalesced=True)


def lists_rows(grad: Tensor) -> bool:
    return grad.is_sparse and grad.ndim == 2 and grad.sparse_dim() == 1 and grad.is_floating_point()


def listed_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that a sparse gradient lists, perhaps several times, and their values."""
    with torch._C.DisableTorchFunctionSubclass():
        return grad._indices()[0], grad._values()


def distinct_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """As `listed_rows`, but the values of a row that is listed several times are summed, in at least fp32."""
    rows, values = listed_rows(grad)
    if (
        getattr(rows.untyped_storage(), "_distinct_rows", None) == (rows.data_ptr(), rows.numel())
        or grad.is_coalesced()
    ):
        return rows, values
    if len(grad) >= 2**31:
        return listed_rows(grad.coalesce())
    return Runs(rows, 0, len(grad)).sum(values)


def coalesced(grad: Tensor) -> Tensor:
    """As `grad.coalesce()`, but rows are summed as in `distinct_rows`."""
    if not lists_rows(grad):
        return grad.coalesce()
    rows, values = distinct_rows(grad)
    return sparse_rows(rows, values.to(grad.dtype), grad.shape)


def without_rows(grad: Tensor, dropped: Tensor) -> Tensor:
    """A sparse tensor like `grad` that does not list the `dropped` rows."""
    rows, values = distinct_rows(grad)
    kept = ~torch.isin(rows, dropped)
    return sparse_rows(rows[kept], values[kept].to(grad.dtype), grad.shape)

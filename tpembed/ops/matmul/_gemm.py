"""Plain matmuls into a given tensor, working around a cuBLAS split-K bug that drops the last terms of a sum."""

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpembed.ops import _dispatch
from tpembed.ops._dispatch import compute_capability

# The number of 16-bit partial sums that fit in four times the workspace that PyTorch gives cuBLAS.
_MOST_PARTIAL_SUMS = 1 << 26


def fits_epilogue_kernels(*matrices: torch.Tensor) -> bool:
    """Whether the loss's Hopper matmul, and the kernels around it, can read these matrices."""
    return has_epilogue_kernels(matrices[0]) and all(
        matrix.numel() and matrix.is_contiguous() and matrix.data_ptr() % 16 == 0 and matrix.shape[1] % 8 == 0
        for matrix in matrices
    )


def has_epilogue_kernels(x: torch.Tensor) -> bool:
    # The loss's stored exponentials need bf16's range, and the tiles are sized for Hopper.
    on_nvidia = x.is_cuda and torch.version.hip is None
    return on_nvidia and x.dtype == torch.bfloat16 and compute_capability(x.device)[0] == 9


def matmul_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    """`out = a @ b`, or `out += a @ b`, rounded once to the dtype of `out`. Autocast does not apply."""
    if a.shape[1] == 0 or out.numel() == 0:
        return out if accumulate else out.zero_()
    if tail := tail_at_risk(a, b):
        # Multiply the tail first, so that the large sum is still rounded only once.
        matmul_into(out, a[:, -tail:], b[-tail:], accumulate)
        return matmul_into(out, a[:, :-tail], b[:-tail], accumulate=True)
    if out.dtype == a.dtype:
        return torch.addmm(out, a, b, out=out) if accumulate else torch.mm(a, b, out=out)
    if not a.is_cuda:
        return matmul_into(out, a.to(out.dtype), b.to(out.dtype), accumulate)
    if accumulate:
        return torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    return torch.mm(a, b, out_dtype=out.dtype, out=out)


def tail_at_risk(a: torch.Tensor, b: torch.Tensor) -> int:
    """How many of the last terms of `a @ b` cuBLAS might silently leave out.

    When split-K cuts a sum into s parts of whole 128-byte blocks, it can lose a remainder of fewer than s terms. Each
    part needs a block, and room for a result of its own in the workspace.
    """
    blocks, tail = divmod(a.shape[1], 128 // a.itemsize)
    may_split = tail < blocks and tail * a.shape[0] * b.shape[1] < _MOST_PARTIAL_SUMS
    return tail if may_split and _dispatch.uses_kernels(a) else 0


def may_drop_terms(length: int, dtype: torch.dtype) -> bool:
    """Whether `tail_at_risk` finds a tail in some sums of this length. It is true of a length that is only a symbol."""
    blocks, tail = length // (128 // dtype.itemsize), length % (128 // dtype.itemsize)
    return not (statically_known_true(tail == 0) or statically_known_true(tail >= blocks))


def linear_into(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`out = F.linear(x, weight, bias)` in the dtype of `x`."""
    if bias is None:
        return matmul_into(out, x, weight.to(x.dtype).T)
    if tail_at_risk(x, weight.T):
        return matmul_into(out.copy_(bias), x, weight.to(x.dtype).T, accumulate=True)
    return torch.addmm(bias.to(x.dtype), x, weight.to(x.dtype).T, out=out)

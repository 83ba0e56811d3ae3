"""Plain matmuls into a given tensor. They keep cuBLAS on its fast kernels, and from dropping a sum's last terms."""

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpembed.ops import _dispatch
from tpembed.ops._dispatch import compute_capability
from tpembed.ops.matmul._alignment import ALIGNMENT, BLOCK, Body, aligned_body, is_in_place

# The number of 16-bit partial sums that fit in four times the workspace that PyTorch gives cuBLAS.
_MOST_PARTIAL_SUMS = 1 << 26
# The most that an aligned copy of some rows of a matmul's left operand or result may take.
COPY_BYTES = 256 << 20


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


def is_regular(a: torch.Tensor, columns: int) -> bool:
    """Whether PyTorch's own matmul is right for `a` and a matrix of its dtype, which spares the host all the rest."""
    shape = a.shape
    aligned = shape[-1] % BLOCK == columns % ALIGNMENT == 0 and (shape[-2] % ALIGNMENT == 0 or a.stride(-1) == 1)
    return aligned and not torch._C._is_any_autocast_enabled()


def matmul(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`a @ b` in a new matrix, rounded once to `dtype`. Autocast does not apply."""
    if dtype == a.dtype and is_regular(a, b.shape[1]):
        return torch.mm(a, b)
    return matmul_into(a.new_empty(a.shape[0], b.shape[1], dtype=dtype), a, b)


def matmul_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    """`out = a @ b`, or `out += a @ b`, rounded once to the dtype of `out`. Autocast does not apply."""
    if body := aligned_body(out, a, b):
        return _matmul_in_parts(out, a, b, accumulate, body)
    return _matmul(out, a, b, accumulate)


def _matmul_in_parts(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, accumulate: bool, body: Body) -> torch.Tensor:
    """Multiply the thin remainders as they are, and then the `body`, through copies of whatever is out of place."""
    rows, columns, depth = body
    if rows < out.shape[0]:
        _matmul(out[rows:], a[rows:], b, accumulate)
    if columns < out.shape[1]:
        _matmul(out[:rows, columns:], a[:rows], b[:, columns:], accumulate)
    result = out[:rows, :columns]
    if depth < a.shape[1]:
        _matmul(result, a[:rows, depth:], b[depth:, :columns], accumulate)
        accumulate = True
    a, b = a[:rows, :depth], _in_place(b[:depth, :columns])
    copied_bytes = sum(matrix.numel() * matrix.itemsize for matrix in (a, result) if not is_in_place(matrix))
    step = -(-rows // (max(-(-copied_bytes // COPY_BYTES), 1) * BLOCK)) * BLOCK
    for part, left in zip(result.split(step), a.split(step), strict=True):
        if is_in_place(part):
            _matmul(part, _in_place(left), b, accumulate)
        else:
            part.copy_(_matmul(part.clone() if accumulate else torch.empty_like(part), _in_place(left), b, accumulate))
    return out


def _in_place(matrix: torch.Tensor) -> torch.Tensor:
    # A clone is dense, and transposed if the matrix is.
    return matrix if is_in_place(matrix) else matrix.clone()


def _matmul(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, accumulate: bool) -> torch.Tensor:
    if a.shape[1] == 0 or out.numel() == 0:
        return out if accumulate else out.zero_()
    if tail := tail_at_risk(a, b):
        # Multiply the tail first, so that the large sum is still rounded only once.
        _matmul(out, a[:, -tail:], b[-tail:], accumulate)
        return _matmul(out, a[:, :-tail], b[:-tail], accumulate=True)
    if out.dtype == a.dtype:
        return torch.addmm(out, a, b, out=out) if accumulate else torch.mm(a, b, out=out)
    if not a.is_cuda:
        return _matmul(out, a.to(out.dtype), b.to(out.dtype), accumulate)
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
    transposed = weight.to(x.dtype).T
    if bias is None:
        return matmul_into(out, x, transposed)
    if tail_at_risk(x, transposed) or aligned_body(out, x, transposed):
        return matmul_into(out.copy_(bias), x, transposed, accumulate=True)
    return torch.addmm(bias.to(x.dtype), x, transposed, out=out)

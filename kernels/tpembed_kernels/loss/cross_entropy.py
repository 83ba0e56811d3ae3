"""The portable loss kernels: one pass over stored logits for their statistics, and one for their gradient.

Rows of the logits must be padded to a multiple of 16 columns. The kernels read and write that padding, since Triton
moves one element at a time under a mask that ends elsewhere.
"""

import torch
import triton
import triton.language as tl

from tpembed_kernels.loss.logit_transform import transform_factors, transform_logits
from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import block_width, ceil_div, tile_indices, tiling


@triton.jit(do_not_specialize=["tokens"])
def _statistics_kernel(
    logits_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    width: int,
    padded_width: int,
    logits_stride: int,
    inner: tl.float64,
    outer: tl.float64,
    CAPPED: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    math = out_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + token * logits_stride
    column = tl.load(columns_ptr + token)
    # A finite start keeps a row of -inf logits from giving NaN.
    largest = tl.full((), -3e38, math)
    exp_sum = tl.zeros((), math)
    logit_sums = tl.zeros((BLOCK_COLS,), math)
    for first in range(0, width, BLOCK_COLS):
        cols = first + tl.arange(0, BLOCK_COLS)
        raw = tl.load(row_ptr + cols, mask=cols < padded_width, other=0.0).to(math)
        logits, _ = transform_logits(tl.where(cols < width, raw, 0.0), inner, outer, CAPPED)
        logit_sums += logits
        others = tl.where((cols < width) & (cols != column), logits, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(others))
        exp_sum = exp_sum * tl.exp(largest - new_largest) + tl.sum(tl.exp(others - new_largest))
        largest = new_largest
    raw_label = tl.load(row_ptr + column, mask=(column >= 0) & (column < width), other=0.0).to(math)
    label_logit, _label_slope = transform_logits(raw_label, inner, outer, CAPPED)
    tl.store(out_ptr + token, largest + tl.log(exp_sum))
    tl.store(out_ptr + token + tokens, label_logit)
    tl.store(out_ptr + token + 2 * tokens, tl.sum(logit_sums))


@triton.jit(do_not_specialize=["tokens"])
def _gradient_kernel(
    logits_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    tokens: int,
    padded_width: int,
    logits_stride: int,
    inner: tl.float64,
    outer: tl.float64,
    CAPPED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    token, cols = tile_indices(padded_width, BLOCK_ROWS, BLOCK_COLS)
    token, cols = token[:, None], cols[None, :]
    present = token < tokens
    column = tl.load(columns_ptr + token, mask=present, other=-1)
    logsumexp = tl.load(terms_ptr + token, mask=present, other=0.0)
    gain = tl.load(terms_ptr + token + tokens, mask=present, other=0.0)
    at_label = tl.load(terms_ptr + token + 2 * tokens, mask=present, other=0.0)
    weight = tl.load(terms_ptr + token + 3 * tokens, mask=present, other=0.0)
    uniform = tl.load(terms_ptr + token + 4 * tokens, mask=present, other=0.0)
    ptrs = logits_ptr + token * logits_stride + cols
    raw = tl.load(ptrs, mask=present & (cols < padded_width), other=0.0).to(logsumexp.dtype)
    logits, slope = transform_logits(raw, inner, outer, CAPPED)
    grad = tl.where(cols == column, at_label, gain * tl.exp(logits - logsumexp) - uniform)
    tl.store(ptrs, grad * slope * weight, mask=present & (cols < padded_width))


def logit_statistics(logits: torch.Tensor, columns: torch.Tensor, scale: float, softcap: float | None) -> torch.Tensor:
    """Per token: the logsumexp without the label's column, the label's logit (0 if elsewhere), and the logits' sum."""
    tokens, width = logits.shape
    out = logits.new_empty((3, tokens), dtype=torch.promote_types(logits.dtype, torch.float32))
    launch(
        _statistics_kernel,
        tokens,
        logits.device,
        logits,
        columns,
        out,
        tokens,
        width,
        padded_columns(logits),
        logits.stride(0),
        *transform_factors(scale, softcap),
        CAPPED=softcap is not None,
        BLOCK_COLS=block_width(width, 4096),
    )
    return out


def logits_to_gradient(
    logits: torch.Tensor, columns: torch.Tensor, terms: torch.Tensor, scale: float, softcap: float | None
) -> None:
    """Overwrite `logits` with their gradient.

    `terms` has a column for each token, and the rows logsumexp, gain, at_label, weight and uniform. The gradient is
    `at_label` at the label and `gain * softmax - uniform` elsewhere, times `weight` and the logit transform's slope.
    """
    tokens, width = len(logits), padded_columns(logits)
    programs, block_rows, block_cols = tiling(tokens, width, tile_size=2048, max_width=2048)
    launch(
        _gradient_kernel,
        programs,
        logits.device,
        logits,
        columns,
        terms,
        tokens,
        width,
        logits.stride(0),
        *transform_factors(scale, softcap),
        CAPPED=softcap is not None,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
    )


def padded_columns(logits: torch.Tensor) -> int:
    width = ceil_div(logits.shape[1], 16) * 16
    assert width <= logits.stride(0)
    return width

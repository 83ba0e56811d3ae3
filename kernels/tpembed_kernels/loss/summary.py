"""The portable kernels for what plain cross-entropy does not need: entropy, the largest logit, and class weights.

Rows of the logits are padded as for `cross_entropy.py`.
"""

import torch
import triton
import triton.language as tl

from tpembed_kernels.loss.cross_entropy import padded_columns
from tpembed_kernels.loss.logit_transform import transform_factors, transform_logits
from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import block_width, tile_indices, tiling


@triton.jit
def weighted(weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Their product, which is 0 at a weight of 0 even if the value is the logarithm of 0."""
    return weights * tl.where(weights == 0, 0.0, values)


@triton.jit
def add_to_softmax(
    largest: tl.tensor, exp_sum: tl.tensor, moment: tl.tensor, logits: tl.tensor, block_largest: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Add a block to the running sums of `exp(d)` and `exp(d) * d`, where `d` is a logit minus the largest so far.

    Also returns the block's exponentials, and the factor by which earlier sums have shrunk.
    """
    new_largest = tl.maximum(largest, block_largest)
    shrink, exps = tl.exp(largest - new_largest), tl.exp(logits - new_largest)
    moment = weighted(shrink, moment + weighted(exp_sum, largest - new_largest))
    moment += tl.sum(weighted(exps, logits - new_largest))
    return new_largest, exp_sum * shrink + tl.sum(exps), moment, exps, shrink


@triton.jit
def entropy_of(exp_sum: tl.tensor, moment: tl.tensor) -> tl.tensor:
    return tl.where(exp_sum == 0, 0.0, tl.log(exp_sum) - moment / exp_sum)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["columns_ptr"])
def _summary_kernel(
    logits_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    class_weights_ptr: tl.tensor,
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
    exp_sum, moment, squares = tl.zeros((), math), tl.zeros((), math), tl.zeros((), math)
    place = tl.zeros((), tl.int32)
    logit_sums = tl.zeros((BLOCK_COLS,), math)
    for first in range(0, width, BLOCK_COLS):
        cols = first + tl.arange(0, BLOCK_COLS)
        raw = tl.load(row_ptr + cols, mask=cols < padded_width, other=0.0).to(math)
        logits, _ = transform_logits(tl.where(cols < width, raw, 0.0), inner, outer, CAPPED)
        if class_weights_ptr is None:
            logit_sums += logits
        else:
            logit_sums += logits * tl.load(class_weights_ptr + cols, mask=cols < width, other=0.0)
        others = tl.where((cols < width) & (cols != column), logits, float("-inf"))
        block_largest = tl.max(others)
        if block_largest > largest:
            place = tl.min(tl.where(others == block_largest, cols, width))
        largest, exp_sum, moment, exps, shrink = add_to_softmax(largest, exp_sum, moment, others, block_largest)
        squares = squares * shrink * shrink + tl.sum(exps * exps)
    raw_label = tl.load(row_ptr + column, mask=(column >= 0) & (column < width), other=0.0).to(math)
    label_logit, _label_slope = transform_logits(raw_label, inner, outer, CAPPED)
    tl.store(out_ptr + token, largest + tl.log(exp_sum))
    tl.store(out_ptr + token + tokens, label_logit)
    tl.store(out_ptr + token + 2 * tokens, tl.sum(logit_sums))
    tl.store(out_ptr + token + 3 * tokens, entropy_of(exp_sum, moment))
    tl.store(out_ptr + token + 4 * tokens, tl.where(exp_sum == 0, float("-inf"), largest))
    tl.store(out_ptr + token + 5 * tokens, place.to(math))
    tl.store(out_ptr + token + 6 * tokens, tl.where(exp_sum == 0, 0.0, squares / (exp_sum * exp_sum)))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["columns_ptr", "tilts_ptr"])
def _general_gradient_kernel(
    logits_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    tilts_ptr: tl.tensor,
    class_weights_ptr: tl.tensor,
    tokens: int,
    width: int,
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
    probability = tl.exp(logits - logsumexp)
    grad = gain * probability
    if tilts_ptr is not None:
        grad += tl.load(tilts_ptr + token, mask=present, other=0.0) * weighted(probability, logits - logsumexp)
    if class_weights_ptr is not None:
        uniform = uniform * tl.load(class_weights_ptr + cols, mask=cols < width, other=0.0)
    grad = tl.where(cols == column, at_label, grad - uniform)
    tl.store(ptrs, grad * slope * weight, mask=present & (cols < padded_width))


def logit_summary(
    logits: torch.Tensor, columns: torch.Tensor, class_weights: torch.Tensor | None, scale: float, softcap: float | None
) -> torch.Tensor:
    """The rows of `cross_entropy.logit_statistics`, with `class_weights` in the logits' sum, and four more.

    Those describe the softmax over the columns other than the label's: its entropy, its largest logit, the first
    column that has it, and the sum of its squared probabilities.
    """
    tokens, width = logits.shape
    out = logits.new_empty((7, tokens), dtype=torch.promote_types(logits.dtype, torch.float32))
    launch(
        _summary_kernel,
        tokens,
        logits.device,
        *(logits, columns, class_weights, out, tokens, width, padded_columns(logits), logits.stride(0)),
        *transform_factors(scale, softcap),
        CAPPED=softcap is not None,
        BLOCK_COLS=block_width(width, 4096),
    )
    return out


def logits_to_general_gradient(
    logits: torch.Tensor,
    columns: torch.Tensor,
    terms: torch.Tensor,
    tilts: torch.Tensor | None,
    class_weights: torch.Tensor | None,
    scale: float,
    softcap: float | None,
) -> None:
    """As `cross_entropy.logits_to_gradient`, with `gain + tilt * log_softmax`, and `uniform * class_weight`."""
    (tokens, width), padded_width = logits.shape, padded_columns(logits)
    programs, block_rows, block_cols = tiling(tokens, padded_width, tile_size=2048, max_width=2048)
    launch(
        _general_gradient_kernel,
        programs,
        logits.device,
        *(logits, columns, terms, tilts, class_weights, tokens, width, padded_width, logits.stride(0)),
        *transform_factors(scale, softcap),
        CAPPED=softcap is not None,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
    )

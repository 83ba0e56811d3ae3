"""The fused loss's one sweep over the tokens, a chunk at a time: losses, and gradients as far as they are wanted."""

from typing import Any

import torch
import torch.distributed as dist

from tpembed.distributed._collectives import stack_ranks
from tpembed.ops._checks import check_in_range
from tpembed.ops._dispatch import math_dtype, operator
from tpembed.ops._logit_chunks import Head, stored_logits_chunk
from tpembed.ops._products import fits_epilogue_kernels, gradient_dtype, product_into

Tensor = torch.Tensor

# The most that one chunk's logits may take. The CPU path makes several fp32 temporaries of that shape.
SCRATCH_BYTES = {"cuda": 1200 << 20, "cpu": 32 << 20}
# Summing more chunks than this in 16 bits would lose more precision than dense PyTorch does.
_MOST_CHUNKS_IN_16_BITS = 2


def chunk_tokens(x: Tensor, longest_shard: int) -> int:
    """Tokens a chunk. It follows the longest shard, because the ranks must cut at the same places."""
    tokens, hidden_size = x.shape
    fitting = max(SCRATCH_BYTES[x.device.type] // ((_padded(longest_shard) + hidden_size) * x.itemsize), 1)
    tile = 128 if fitting >= 128 else 1
    chunks = max(-(-tokens // (fitting // tile * tile)), 1)
    return max(-(-tokens // (chunks * tile)), 1) * tile


def _padded(columns: int) -> int:
    """A row stride that keeps the products on their fastest kernels."""
    return -(-columns // 64) * 64


def _empty_results(x: Tensor, weight: Tensor, wanted: list[bool], weight_dtype: torch.dtype) -> list[Tensor]:
    wants_x, wants_weight, wants_bias = wanted
    wide = math_dtype(x.dtype)
    return [
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(x.shape if wants_x else 0),
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(weight.shape if wants_weight else 0, dtype=weight_dtype),
        x.new_empty(weight.shape[0] if wants_bias else 0, dtype=wide),
    ]


def _fake_sweep(x: Tensor, weight: Tensor, bias: Any, labels: Any, _: Any, wanted: list[bool], *__: Any) -> Any:
    return _empty_results(x, weight, wanted, gradient_dtype(x.dtype, weight.dtype))


@operator("cross_entropy_sweep", fake=_fake_sweep)
def sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    wanted: list[bool],
    start: int,
    vocab_size: int,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
    group_name: str | None,
) -> list[Tensor]:
    """Each token's loss, and this shard's part of the gradients of `(losses * token_weights).sum()`.

    Returns the losses; the input's gradient as a matrix and a factor for each of its rows; and the weight's and the
    bias's gradients. `wanted` says which of input, weight and bias need one. `token_weights` is 0 for ignored tokens.
    """
    counted = labels != ignore_index
    check_in_range("label", labels, (labels.clamp(0, vocab_size - 1) == labels) | ~counted, vocab_size)
    columns = (labels - start).where(counted, -1)
    # Operators take no process group, so it travels by name, as in PyTorch's functional collectives.
    group = None if group_name is None else dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    step = chunk_tokens(x, -(-vocab_size // (1 if group is None else group.size())))
    head = Head(weight.to(x.dtype), None if bias is None else bias.to(x.dtype), logit_scale, softcap)
    in_epilogue = bias is None and label_smoothing == 0 and fits_epilogue_kernels(x, head.weight)

    wants_x, wants_weight, wants_bias = wanted
    final_dtype = gradient_dtype(x.dtype, weight.dtype)
    sum_dtype = final_dtype if len(x) <= _MOST_CHUNKS_IN_16_BITS * step else math_dtype(x.dtype)
    losses, grad_x, row_factors, grad_weight, grad_bias = _empty_results(x, weight, wanted, sum_dtype)
    if not (in_epilogue and any(wanted)):
        row_factors.fill_(1)
    grad_bias.zero_()
    if len(x) == 0:
        grad_weight.zero_()
    keeps_logits = any(wanted) or not in_epilogue
    buffer = x.new_empty((min(step, len(x)), _padded(len(weight)) if keeps_logits else 0))

    for first in range(0, len(x), step):
        tokens = slice(first, first + step)
        x_chunk: Any = x[tokens]
        scratch = buffer[: len(x_chunk), : len(weight)]
        if in_epilogue:
            from tpembed_kernels.exp_cross_entropy import Exponentials

            out = scratch if keeps_logits else None
            chunk: Any = Exponentials(x_chunk, head.weight, out, columns[tokens], logit_scale, softcap)
        else:
            chunk = stored_logits_chunk(x_chunk, head, columns[tokens], scratch)
        statistics = _over_shards(chunk.statistics[: 3 if label_smoothing else 2], group)
        losses[tokens], logsumexp, label_loss = _token_losses(statistics, vocab_size, label_smoothing, z_loss)
        if token_weights is None:
            continue

        terms = _gradient_terms(logsumexp, label_loss, token_weights[tokens], vocab_size, label_smoothing, z_loss)
        if in_epilogue:
            x_chunk = chunk.factor_gradient(terms, row_factors[tokens], wants_weight)
        else:
            chunk.to_gradient(terms)
        if wants_x:
            product_into(grad_x[tokens], scratch, head.weight)
        if wants_weight:
            product_into(grad_weight, scratch.T, x_chunk, accumulate=first > 0)
        if wants_bias:
            grad_bias += scratch.sum(0, dtype=grad_bias.dtype)
    return [losses.where(counted, 0), grad_x, row_factors, grad_weight.to(final_dtype), grad_bias]


def _over_shards(statistics: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    if group is None:
        return list(statistics)
    shards = stack_ranks(statistics, group, group.size())
    return [shards[:, 0].logsumexp(0), *shards[:, 1:].sum(0)]


def _token_losses(
    statistics: list[Tensor], vocab_size: int, label_smoothing: float, z_loss: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss with its options, the logsumexp, and the label's negative log-probability."""
    others, label_logit = statistics[:2]
    logsumexp = torch.logaddexp(others, label_logit)
    # Not logsumexp - label_logit, which cancels for a confident prediction.
    losses = label_loss = torch.nn.functional.softplus(others - label_logit, threshold=40)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (logsumexp - statistics[2] / vocab_size)
    if z_loss:
        losses = losses + z_loss * logsumexp.square()
    return losses, logsumexp, label_loss


def _gradient_terms(
    logsumexp: Tensor, label_loss: Tensor, weights: Tensor, vocab_size: int, label_smoothing: float, z_loss: float
) -> Tensor:
    """Rows logsumexp, gain, at_label, weight and uniform.

    A logit's gradient is `weight * (gain * probability - uniform)`, and the label's is `weight * at_label`.
    """
    gain = torch.ones_like(logsumexp)
    uniform = torch.full_like(logsumexp, label_smoothing / vocab_size)
    at_label = torch.expm1(-label_loss)
    if z_loss:
        gain += 2 * z_loss * logsumexp
        at_label += 2 * z_loss * logsumexp * torch.exp(-label_loss)
    if label_smoothing:
        at_label += label_smoothing - uniform
    return torch.stack((logsumexp, gain, at_label, weights, uniform))

"""Combines the shards' logit statistics into each token's loss and the terms of its gradient, in one launch."""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import ceil_div

_BLOCK_TOKENS = 128


@triton.jit
def _softplus_tail(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`log(exp(a) + exp(b)) - max(a, b)`, accurate even when it is tiny."""
    ratio = tl.exp(tl.where(a == b, 0.0, -tl.abs(a - b)))
    # log1p: dividing by what was really added to 1 cancels that sum's rounding.
    added = (1 + ratio) - 1
    return tl.where(added == 0, ratio, tl.log(1 + ratio) * ratio / added)


@triton.jit(do_not_specialize=["tokens", "shards", "shard_stride"], do_not_specialize_on_alignment=["weights_ptr"])
def _terms_kernel(
    statistics_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    tokens: int,
    shards: int,
    shard_stride: int,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    present = token < tokens
    others = tl.load(statistics_ptr + token, mask=present, other=0.0)
    label_logit = tl.load(statistics_ptr + tokens + token, mask=present, other=0.0)
    for shard in range(1, shards):
        more = tl.load(statistics_ptr + shard * shard_stride + token, mask=present, other=0.0)
        others = tl.maximum(others, more) + _softplus_tail(others, more)
        label_logit += tl.load(statistics_ptr + shard * shard_stride + tokens + token, mask=present, other=0.0)
    tail, lead = _softplus_tail(others, label_logit), others - label_logit
    tl.store(terms_ptr + token, tl.maximum(others, label_logit) + tail, mask=present)
    tl.store(terms_ptr + tokens + token, 1.0, mask=present)
    tl.store(terms_ptr + 2 * tokens + token, -tl.exp(tl.minimum(lead, 0.0) - tail), mask=present)
    tl.store(terms_ptr + 3 * tokens + token, tl.load(weights_ptr + token, mask=present), mask=present)
    tl.store(terms_ptr + 4 * tokens + token, 0.0, mask=present)
    tl.store(terms_ptr + 5 * tokens + token, tl.maximum(lead, 0.0) + tail, mask=present)


def plain_terms(statistics: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The `terms` of `cross_entropy.logits_to_gradient`, plus a row of losses, without label smoothing or z-loss."""
    shards, _, tokens = statistics.shape
    terms = statistics.new_empty((6, tokens))
    launch(
        _terms_kernel,
        ceil_div(tokens, _BLOCK_TOKENS),
        terms.device,
        *(statistics, weights, terms, tokens, shards, statistics.stride(0)),
        BLOCK_TOKENS=_BLOCK_TOKENS,
    )
    return terms

"""Joining the shards' statistics into those of each token's whole distribution."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tpembed.ops.loss._chunks import Statistics, softmax_parts

Tensor = torch.Tensor

# Token ids travel as fp32, beside the other statistics.
LARGEST_VOCABULARY = 1 << 24


class Summary(NamedTuple):
    """The first rows of a cross-entropy sweep's report. The picked logits follow them."""

    logsumexp: Tensor
    entropy: Tensor
    # The first token that has the largest logit.
    prediction: Tensor
    mean_logit: Tensor
    # Only from `Statistics` that have `other_squares`.
    log_sum_sq_probs: Tensor


SUMMARY_ROWS = len(Summary._fields)


def mixture(shards: Statistics) -> tuple[Tensor, Tensor, Tensor]:
    """The logsumexp, the probability of each shard's other columns and then of the label, and the entropy."""
    parts = torch.cat([shards.other_logsumexp, shards.label_logit.sum(0, keepdim=True)])
    logsumexp, shares, entropy = softmax_parts(parts, 0)
    # No term of this sum is negative.
    return logsumexp, shares, entropy + (shares[:-1] * shards.other_entropy).sum(0)


def summarize(reports: Tensor, rows: int, labels: Tensor, vocab_size: int, longest_shard: int) -> Tensor:
    """`reports` is `[shards, rows + picked, tokens]`: the first `rows` of `Statistics`, and then the picked logits."""
    shards = Statistics(*reports[:, :rows].unbind(1))
    label_logit = shards.label_logit.sum(0, keepdim=True)
    logsumexp, shares, entropy = mixture(shards)

    largest, shard = shards.other_max.max(0, keepdim=True)
    rival = shards.other_argmax.gather(0, shard) + shard * longest_shard
    label_wins = (label_logit > largest) | ((label_logit == largest) & (labels < rival))
    prediction = labels.to(rival.dtype).where(label_wins, rival)[0]

    squares = torch.zeros_like(entropy)
    if shards.other_squares is not None:
        squares = (shares.square() * F.pad(shards.other_squares, (0, 0, 0, 1), value=1)).sum(0).log()
    summary = Summary(logsumexp, entropy, prediction, shards.logit_sum.sum(0) / vocab_size, squares)
    return torch.cat([torch.stack(summary), reports[:, rows:].sum(0)])


def check_predictable(vocab_size: int) -> None:
    if vocab_size > LARGEST_VOCABULARY:
        raise NotImplementedError(f"predictions and accuracy need at most 2**24 classes, not {vocab_size}")

"""What the sweep computes from the statistics of each token's logits."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F

from tpembed.ops import _dispatch
from tpembed.ops.loss._chunks import Statistics, Terms

Tensor = torch.Tensor


class Objective(Protocol):
    @property
    def needs_logit_sum(self) -> bool: ...

    def terms(self, statistics: Tensor, token_weights: Tensor) -> Tensor:
        """The rows of `Terms`, given the rows of `Statistics` from every shard as `[shards, rows, tokens]`."""


class CrossEntropy(NamedTuple):
    vocab_size: int
    label_smoothing: float
    z_loss: float

    @property
    def needs_logit_sum(self) -> bool:
        return self.label_smoothing > 0

    def terms(self, statistics: Tensor, token_weights: Tensor) -> Tensor:
        matrix, smoothing, z_loss = _plain_terms(statistics, token_weights), self.label_smoothing, self.z_loss
        if not (smoothing or z_loss):
            return matrix
        terms = Terms(*matrix)
        label_probability = torch.exp(-terms.loss)
        if smoothing:
            mean_logit = Statistics(*statistics.unbind(1)).logit_sum.sum(0) / self.vocab_size
            terms.loss.mul_(1 - smoothing).add_(terms.logsumexp - mean_logit, alpha=smoothing)
            terms.uniform.fill_(smoothing / self.vocab_size)
            terms.at_label.add_(smoothing - terms.uniform)
        if z_loss:
            terms.loss.add_(z_loss * terms.logsumexp.square())
            terms.gain.add_(2 * z_loss * terms.logsumexp)
            terms.at_label.add_(2 * z_loss * terms.logsumexp * label_probability)
        return matrix


def _plain_terms(statistics: Tensor, token_weights: Tensor) -> Tensor:
    """Cross-entropy with no smoothing and no z-loss."""
    if _dispatch.uses_kernels(statistics):
        from tpembed_kernels.loss.loss_terms import plain_terms

        return plain_terms(statistics, token_weights)
    shards = Statistics(*statistics.unbind(1))
    others, label_logit = shards.other_logsumexp.logsumexp(0), shards.label_logit.sum(0)
    # Not logsumexp - label_logit, which cancels for a confident prediction.
    loss = F.softplus(others - label_logit, threshold=40)
    terms = Terms(
        logsumexp=torch.logaddexp(others, label_logit),
        gain=torch.ones_like(loss),
        at_label=torch.expm1(-loss),
        weight=token_weights,
        uniform=torch.zeros_like(loss),
        loss=loss,
    )
    return torch.stack(terms)

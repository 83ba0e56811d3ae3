"""What a token's loss and its logits' gradient are made of, given a few numbers from each shard of the vocabulary."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tpembed.distributed._collectives import stack_ranks
from tpembed.ops import _dispatch

Tensor = torch.Tensor


def loss_terms(
    group: dist.ProcessGroup | None,
    vocab_size: int,
    label_smoothing: float,
    z_loss: float,
    statistics: Tensor,
    weights: Tensor,
) -> Tensor:
    """Rows logsumexp, gain, at_label, weight, uniform and loss, from this shard's `statistics` and the others'.

    A logit's gradient is `weight * (gain * probability - uniform)`, and the label's is `weight * at_label`.
    """
    statistics = statistics[: 3 if label_smoothing else 2]
    statistics = statistics[None] if group is None else stack_ranks(statistics, group, group.size())
    terms = _plain_terms(statistics, weights)
    if not (label_smoothing or z_loss):
        return terms
    logsumexp, gain, at_label, _, uniform, losses = terms
    label_probability = torch.exp(-losses)
    if label_smoothing:
        losses.mul_(1 - label_smoothing).add_(logsumexp - statistics[:, 2].sum(0) / vocab_size, alpha=label_smoothing)
        uniform.fill_(label_smoothing / vocab_size)
        at_label += label_smoothing - uniform
    if z_loss:
        losses += z_loss * logsumexp.square()
        gain += 2 * z_loss * logsumexp
        at_label += 2 * z_loss * logsumexp * label_probability
    return terms


def _plain_terms(statistics: Tensor, weights: Tensor) -> Tensor:
    if _dispatch.uses_kernels(statistics):
        from tpembed_kernels.loss_terms import plain_terms

        return plain_terms(statistics, weights)
    others, label_logit = statistics[:, 0].logsumexp(0), statistics[:, 1].sum(0)
    # Not logsumexp - label_logit, which cancels for a confident prediction.
    losses = F.softplus(others - label_logit, threshold=40)
    ones = torch.ones_like(losses)
    return torch.stack((torch.logaddexp(others, label_logit), ones, torch.expm1(-losses), weights, 0 * ones, losses))

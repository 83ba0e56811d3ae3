"""The logits of one chunk of tokens against one shard of the vocabulary, in three ways that give the same numbers.

A chunk first gives its `statistics`. From those of all shards, an objective works out the `Terms` of the logits'
gradient, and `to_gradient` then leaves that gradient in the chunk's scratch matrix.
"""

from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F

from tpembed._dtypes import math_dtype
from tpembed.ops import _dispatch
from tpembed.ops.matmul._gemm import linear_into

Tensor = torch.Tensor


class Head(NamedTuple):
    """This rank's part of the head."""

    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    softcap: float | None

    def to(self, dtype: torch.dtype) -> "Head":
        return self._replace(weight=self.weight.to(dtype), bias=None if self.bias is None else self.bias.to(dtype))


class Statistics(NamedTuple):
    """What a shard knows of each token's logits. They travel as the rows of one matrix, in this order."""

    # Without the label's column.
    other_logsumexp: Tensor
    # 0 if another shard has the label.
    label_logit: Tensor
    # The rest only if the objective asks for them.
    logit_sum: Any = None
    # Of the softmax over this shard's columns other than the label's.
    other_entropy: Any = None
    other_max: Any = None
    other_argmax: Any = None
    # The sum of its squared probabilities.
    other_squares: Any = None


# How many rows of `Statistics` an objective can ask for.
FOR_THE_LOSS, WITH_LOGIT_SUM, SUMMARY, WITH_SQUARES = 2, 3, 6, 7


class Terms(NamedTuple):
    """An objective's result for each token. The kernels read them as the rows of one matrix, in this order.

    A logit's gradient is `weight * (gain * probability - uniform)`, and the label's is `weight * at_label`.
    """

    logsumexp: Tensor
    gain: Tensor
    at_label: Tensor
    weight: Tensor
    uniform: Tensor
    loss: Tensor


class Factored(NamedTuple):
    """How to read the scratch matrix as the logits' gradient: each of its rows still needs its `row_factor`, if any."""

    row_factors: Tensor | None
    # The chunk's input times those factors, for the weight's gradient.
    x: Any


class Chunk(Protocol):
    statistics: Tensor

    def to_gradient(self, terms: Tensor, wants_weight: bool) -> Factored: ...


def transform_logits(raw: Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    if softcap is not None:
        return softcap * torch.tanh(raw * (logit_scale / softcap))
    return raw if logit_scale == 1 else raw * logit_scale


def transform_slope(logits: Tensor, head: Head) -> Tensor | float:
    """The derivative of `transform_logits`, from its result."""
    return head.logit_scale * (1 if head.softcap is None else 1 - (logits / head.softcap).square())


def weighted(weights: Tensor, values: Tensor) -> Tensor:
    """Their product, which is 0 at a weight of 0 even if the value is the logarithm of 0."""
    return weights * values.where(weights != 0, 0)


def softmax_parts(logits: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The logsumexp, the probabilities and the entropy. The last two are 0 where all the logits are -inf."""
    logsumexp = logits.logsumexp(dim)
    log_probs = logits.log_softmax(dim).masked_fill_((logsumexp == -torch.inf).unsqueeze(dim), -torch.inf)
    probabilities = log_probs.exp()
    return logsumexp, probabilities, -weighted(probabilities, log_probs).sum(dim)


def logit_gradient(
    logits: Tensor, is_label: Tensor, terms: Tensor, tilts: Tensor | None, class_weights: Tensor | None = None
) -> Tensor:
    """What `Terms` describes, before the weight. A token's tilt, times the log-probabilities, adds to its gain."""
    term = Terms(*terms[:, :, None])
    grad = (logits - term.logsumexp).exp_()
    if tilts is None:
        grad.mul_(term.gain)
    else:
        grad = weighted(grad, term.gain + tilts[:, None] * (logits - term.logsumexp))
    grad.sub_(term.uniform if class_weights is None else term.uniform * class_weights)
    return term.at_label.where(is_label, grad)


class TorchChunk:
    """Plain PyTorch, for the CPU."""

    def __init__(
        self, x: Tensor, head: Head, columns: Tensor, scratch: Tensor, rows: int, class_weights: Tensor | None
    ) -> None:
        self.x, self.head, self.scratch, self.class_weights = x, head, scratch, class_weights
        raw = linear_into(scratch, x, head.weight, head.bias)
        self.logits = transform_logits(raw.to(math_dtype(x.dtype)), head.logit_scale, head.softcap)
        self.is_label = torch.arange(len(head.weight), device=x.device) == columns[:, None]
        others = self.logits.masked_fill(self.is_label, -torch.inf)
        statistics = [others.logsumexp(1), self.logits.where(self.is_label, 0).sum(1)]
        statistics.append((self.logits if class_weights is None else self.logits * class_weights).sum(1))
        if rows > WITH_LOGIT_SUM:
            _, probabilities, entropy = softmax_parts(others, 1)
            # A shard may have no columns.
            largest, place = F.pad(others, (0, 1), value=-torch.inf).max(1)
            statistics += [entropy, largest, place, probabilities.square().sum(1)]
        self.statistics = torch.stack(statistics)

    def to_gradient(self, terms: Tensor, wants_weight: bool, tilts: Tensor | None = None) -> Factored:
        grad = logit_gradient(self.logits, self.is_label, terms, tilts, self.class_weights)
        if self.head.softcap is not None:
            grad *= 1 - (self.logits / self.head.softcap).square()
        self.scratch.copy_(grad.mul_(Terms(*terms).weight[:, None] * self.head.logit_scale))
        return Factored(None, self.x)


class PortableChunk:
    """cuBLAS and two passes over the logits, for any GPU, dtype and option."""

    def __init__(
        self, x: Tensor, head: Head, columns: Tensor, scratch: Tensor, rows: int, class_weights: Tensor | None
    ) -> None:
        from tpembed_kernels.loss.cross_entropy import logit_statistics
        from tpembed_kernels.loss.summary import logit_summary

        self.x, self.head, self.columns, self.scratch, self.class_weights = x, head, columns, scratch, class_weights
        linear_into(scratch, x, head.weight, head.bias)
        if rows > WITH_LOGIT_SUM or class_weights is not None:
            self.statistics = logit_summary(scratch, columns, class_weights, head.logit_scale, head.softcap)
        else:
            self.statistics = logit_statistics(scratch, columns, head.logit_scale, head.softcap)

    def to_gradient(self, terms: Tensor, wants_weight: bool, tilts: Tensor | None = None) -> Factored:
        from tpembed_kernels.loss.cross_entropy import logits_to_gradient
        from tpembed_kernels.loss.summary import logits_to_general_gradient

        transform = self.head.logit_scale, self.head.softcap
        if tilts is None and self.class_weights is None:
            logits_to_gradient(self.scratch, self.columns, terms, *transform)
        else:
            logits_to_general_gradient(self.scratch, self.columns, terms, tilts, self.class_weights, *transform)
        return Factored(None, self.x)


class EpilogueChunk:
    """The Hopper matmul, which stores exponentials and so needs no pass over the logits.

    It has no `other_squares`, and its gradient has no uniform part.
    """

    def __init__(
        self,
        x: Tensor,
        head: Head,
        columns: Tensor,
        scratch: Tensor | None,
        rows: int,
        only_above: tuple[Tensor, int] | None,
    ) -> None:
        """`only_above` is a count on the device and a limit. The matmul is skipped unless the count is higher."""
        from tpembed_kernels.loss.exp_cross_entropy import Exponentials

        transform = head.logit_scale, head.softcap
        self._stored = Exponentials(x, head.weight, scratch, columns, *transform, only_above, rows > FOR_THE_LOSS)
        self.statistics = self._stored.statistics

    def to_gradient(self, terms: Tensor, wants_weight: bool) -> Factored:
        scaled_x, factors = self._stored.factor_gradient(terms, wants_weight)
        return Factored(factors, scaled_x)


def stored_logits_chunk(
    x: Tensor, head: Head, columns: Tensor, scratch: Tensor, rows: int, class_weights: Tensor | None = None
) -> TorchChunk | PortableChunk:
    """A chunk with at least the first `rows` of `Statistics`, which leaves its raw logits in `scratch`."""
    return (PortableChunk if _dispatch.uses_kernels(x) else TorchChunk)(x, head, columns, scratch, rows, class_weights)

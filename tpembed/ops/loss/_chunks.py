"""The logits of one chunk of tokens against one shard of the vocabulary, in three ways that give the same numbers.

A chunk first gives its `statistics`. From those of all shards, an objective works out the `Terms` of the logits'
gradient, and `to_gradient` then leaves that gradient in the chunk's scratch matrix.
"""

from typing import Any, NamedTuple, Protocol

import torch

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


class Statistics(NamedTuple):
    """What a shard knows of each token's logits. They travel as the rows of one matrix, in this order."""

    # Without the label's column.
    other_logsumexp: Tensor
    # 0 if another shard has the label.
    label_logit: Tensor
    # Only if the objective asks for it.
    logit_sum: Any = None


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


class TorchChunk:
    """Plain PyTorch, for the CPU."""

    def __init__(self, x: Tensor, head: Head, columns: Tensor, scratch: Tensor) -> None:
        self.x, self.head, self.scratch = x, head, scratch
        raw = linear_into(scratch, x, head.weight, head.bias)
        self.logits = transform_logits(raw.to(math_dtype(x.dtype)), head.logit_scale, head.softcap)
        self.is_label = torch.arange(len(head.weight), device=x.device) == columns[:, None]
        statistics = Statistics(
            other_logsumexp=self.logits.masked_fill(self.is_label, -torch.inf).logsumexp(1),
            label_logit=self.logits.where(self.is_label, 0).sum(1),
            logit_sum=self.logits.sum(1),
        )
        self.statistics = torch.stack(statistics)

    def to_gradient(self, terms: Tensor, wants_weight: bool) -> Factored:
        term = Terms(*terms[:, :, None])
        grad = (self.logits - term.logsumexp).exp_().mul_(term.gain).sub_(term.uniform)
        grad = term.at_label.where(self.is_label, grad)
        if self.head.softcap is not None:
            grad *= 1 - (self.logits / self.head.softcap).square()
        self.scratch.copy_(grad.mul_(term.weight * self.head.logit_scale))
        return Factored(None, self.x)


class PortableChunk:
    """cuBLAS and two passes over the logits, for any GPU, dtype and option."""

    def __init__(self, x: Tensor, head: Head, columns: Tensor, scratch: Tensor) -> None:
        from tpembed_kernels.loss.cross_entropy import logit_statistics

        self.x, self.head, self.columns, self.scratch = x, head, columns, scratch
        linear_into(scratch, x, head.weight, head.bias)
        self.statistics = logit_statistics(scratch, columns, head.logit_scale, head.softcap)

    def to_gradient(self, terms: Tensor, wants_weight: bool) -> Factored:
        from tpembed_kernels.loss.cross_entropy import logits_to_gradient

        logits_to_gradient(self.scratch, self.columns, terms, self.head.logit_scale, self.head.softcap)
        return Factored(None, self.x)


class EpilogueChunk:
    """The Hopper matmul, which stores exponentials and so needs no pass over the logits. It has no `logit_sum`."""

    def __init__(
        self, x: Tensor, head: Head, columns: Tensor, scratch: Tensor | None, only_above: tuple[Tensor, int] | None
    ) -> None:
        """`only_above` is a count on the device and a limit. The matmul is skipped unless the count is higher."""
        from tpembed_kernels.loss.exp_cross_entropy import Exponentials

        self._stored = Exponentials(x, head.weight, scratch, columns, head.logit_scale, head.softcap, only_above)
        self.statistics = self._stored.statistics

    def to_gradient(self, terms: Tensor, wants_weight: bool) -> Factored:
        scaled_x, factors = self._stored.factor_gradient(terms, wants_weight)
        return Factored(factors, scaled_x)


def stored_logits_chunk(x: Tensor, head: Head, columns: Tensor, scratch: Tensor) -> Chunk:
    return (PortableChunk if _dispatch.uses_kernels(x) else TorchChunk)(x, head, columns, scratch)

"""One chunk of tokens against one shard of the vocabulary, in three ways that give the same numbers.

`statistics` has a row each for the logsumexp without the label's column, the label's logit (0 if another shard has
it) and, for label smoothing, the logits' sum. `to_gradient` then turns `scratch` into the logits' gradient.
"""

from typing import NamedTuple

import torch

from tpembed._dtypes import math_dtype
from tpembed.ops import _dispatch
from tpembed.ops._products import linear_into

Tensor = torch.Tensor


class Head(NamedTuple):
    """This rank's part of the head, in the dtype of the products."""

    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    softcap: float | None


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
        others = self.logits.masked_fill(self.is_label, -torch.inf).logsumexp(1)
        self.statistics = torch.stack((others, self.logits.where(self.is_label, 0).sum(1), self.logits.sum(1)))

    def to_gradient(self, terms: Tensor) -> None:
        logsumexp, gain, at_label, weight, uniform = terms[:, :, None]
        grad = at_label.where(self.is_label, (self.logits - logsumexp).exp_().mul_(gain).sub_(uniform))
        if self.head.softcap is not None:
            grad *= 1 - (self.logits / self.head.softcap).square()
        self.scratch.copy_(grad.mul_(weight * self.head.logit_scale))


class PortableChunk:
    """cuBLAS and two passes over the logits: any GPU, dtype and option."""

    def __init__(self, x: Tensor, head: Head, columns: Tensor, scratch: Tensor) -> None:
        from tpembed_kernels.cross_entropy import logit_statistics

        self.x, self.head, self.columns, self.scratch = x, head, columns, scratch
        linear_into(scratch, x, head.weight, head.bias)
        self.statistics = logit_statistics(scratch, columns, head.logit_scale, head.softcap)

    def to_gradient(self, terms: Tensor) -> None:
        from tpembed_kernels.cross_entropy import logits_to_gradient

        logits_to_gradient(self.scratch, self.columns, terms, self.head.logit_scale, self.head.softcap)


def stored_logits_chunk(x: Tensor, head: Head, columns: Tensor, scratch: Tensor) -> TorchChunk | PortableChunk:
    return (PortableChunk if _dispatch.uses_kernels(x) else TorchChunk)(x, head, columns, scratch)

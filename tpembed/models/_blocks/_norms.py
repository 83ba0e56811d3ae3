"""The norms of queries and keys in sharded attention. Their weights stay replicated, and their gradients are summed."""

import copy
from typing import Any

import torch
from torch import nn

from tpembed._dtypes import math_dtype
from tpembed.distributed._collectives import CopyToShards, ReduceFromShards
from tpembed.distributed._layout import Layout
from tpembed.distributed._redistribution import Spans, take_spans
from tpembed.nn._mixins import mix_in
from tpembed.nn._region import HasPartialGradients
from tpembed.nn._source import check_unmodified


class _NormOverHeads(HasPartialGradients):
    """An RMSNorm over all the heads together. The ranks sum each token's squares."""

    _spans: Spans
    # 0 where another rank has the same heads, and adds their squares.
    _share: int
    weight: torch.Tensor
    variance_epsilon: float

    def _partial_forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.to(math_dtype(x.dtype))
        squares = ReduceFromShards.apply(wide.square().sum(-1, keepdim=True) * self._share, self._layout)
        (squares,) = CopyToShards.apply(self._layout, squares)
        weight = take_spans(self.weight, 0, self._spans)
        return _rms_norm(wide, weight, squares / len(self.weight), self.variance_epsilon).to(x.dtype)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, mean_square: torch.Tensor, epsilon: float) -> torch.Tensor:
    return weight * (x * torch.rsqrt(mean_square + epsilon))


def shard_per_head(norm: nn.Module, layout: Layout) -> None:
    """A norm that treats each head alone runs unchanged. Wrappers may hold several, as `modules_to_save` does."""
    for module in norm.modules():
        if module._parameters:
            mix_in(module, HasPartialGradients)._layout = layout


def shard_over_heads(norm: nn.Module, spans: Spans, counted: bool, layout: Layout) -> None:
    for module in norm.modules():
        if module._parameters:
            vars(mix_in(module, _NormOverHeads)).update(_layout=layout, _spans=spans, _share=int(counted))


@torch.no_grad()
def check_norm_over_heads(norm: nn.Module, name: str) -> None:
    """Its `forward` is about to be replaced, so try that first on a few values."""
    for module in filter(lambda each: each._parameters, norm.modules()):
        check_unmodified(module, name)
        probed: Any = copy.copy(module)
        x, weight = torch.linspace(-1, 2, 16, device="cpu").view(2, 8), torch.linspace(3, -2, 8, device="cpu")
        probed._parameters, probed.variance_epsilon = {"weight": weight}, 0.1
        expected = _rms_norm(x, weight, x.square().mean(-1, keepdim=True), 0.1)
        is_like = list(module._parameters) == ["weight"] and hasattr(module, "variance_epsilon")
        if not (is_like and torch.allclose(probed.forward(x), expected)):
            raise NotImplementedError(f"{name} is a {type(module).__name__}, which does not compute an RMSNorm")

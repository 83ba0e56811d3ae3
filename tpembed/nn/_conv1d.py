"""Sharded forms of transformers' `Conv1D`, which is a linear layer whose weight is stored as `[in, out]`."""

from typing import Any

import torch
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import copy_parameter
from tpembed.distributed._redistribution import Redistribution, Spans
from tpembed.nn._base import device_for_copy
from tpembed.nn._linear import ColumnParallelLinear, RowParallelLinear, ShardedLinear
from tpembed.ops._checks import checked_shard


class Transposed(ShardedLinear):
    def _shards(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        shape, layout = (self.in_features, self.out_features), self._layout
        weight = checked_shard("the weight", self.weight, shape, 1 - self._dim, layout)
        return weight.T.contiguous(), checked_shard("the bias", self.bias, shape[1:], self._bias_split(), layout)

    def _compute_with(self, spans: list[Spans]) -> None:
        self._redistribution = Redistribution.plan(spans, self.weight.shape[1 - self._dim], self._dim, self._layout)


class ColumnParallelConv1D(Transposed, ColumnParallelLinear):
    pass


class RowParallelConv1D(Transposed, RowParallelLinear):
    pass


def sharded_copy(linear: Any, layout: Layout, by_inputs: bool) -> ShardedLinear:
    """A copy of an `nn.Linear` or a `Conv1D`, split by its outputs or by its inputs."""
    if isinstance(linear, nn.Linear):
        return (RowParallelLinear if by_inputs else ColumnParallelLinear).from_module(linear, mesh=layout.mesh)
    copy = (RowParallelConv1D if by_inputs else ColumnParallelConv1D)(
        linear.nx, linear.nf, mesh=layout.mesh, device="meta"
    )
    vars(copy).update(nx=linear.nx, nf=linear.nf)
    device = device_for_copy(linear.weight, layout, None)
    copy.weight = copy_parameter(linear.weight, 1 - copy._dim, layout, device, None)
    copy.bias = copy_parameter(linear.bias, copy._bias_split(), layout, device, None)
    return copy.train(linear.training)

"""The weight and bias of a sharded matrix product."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tpembed.distributed._agreement import check_peers_agree
from tpembed.distributed._collectives import LeaveShards, from_first_rank
from tpembed.distributed._layout import Layout, local
from tpembed.distributed._parameters import copy_parameter, empty_parameter, initialize
from tpembed.nn._base import Device, Layer, device_for_copy
from tpembed.ops._checks import checked_shard


class LinearShard(Layer):
    """Parameters named and initialised as in `nn.Linear`, split by output (`dim` 0) or by input (`dim` 1)."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    # Set once an adapter that knows of the sharding wraps it.
    _adapted = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        dim: int,
        layout: Layout,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._layout, self._dim = layout, dim
        # Partial sums share one bias, which every rank holds.
        self._bias_dim = 0 if dim == 0 else None
        device = layout.device(device)
        self.weight = empty_parameter((out_features, in_features), dim, layout, device, dtype)
        self.register_parameter(
            "bias", empty_parameter((out_features,), self._bias_dim, layout, device, dtype) if bias else None
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features)
        for parameter in self.parameters(recurse=False):
            initialize(parameter, lambda block, generator: block.uniform_(-bound, bound, generator=generator))
        if self.bias is not None and self._bias_dim is None and not self.bias.is_meta:
            # The ranks may have different seeds.
            local(self.bias).copy_(from_first_rank(local(self.bias), self._layout))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self._adapted:
            raise NotImplementedError("a projection holds only this rank's part; call the SwiGLUMLP that it belongs to")
        return self._project(x)

    def _project(self, x: torch.Tensor) -> torch.Tensor:
        """From input that has entered the shards to this rank's outputs, or from its inputs to the whole output."""
        weight, bias = self._shards()
        if self._dim == 0:
            return F.linear(x, weight, bias)
        return LeaveShards.apply(F.linear(x, weight), bias, self._layout)

    def _shards(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        shape, layout = (self.out_features, self.in_features), self._layout
        weight, bias = checked_shard("the weight", self.weight, shape, self._dim, layout), self.bias
        return weight, None if bias is None else checked_shard("the bias", bias, shape[:1], self._bias_dim, layout)

    def _copy_from(self, linear: nn.Linear, device: Device, dtype: torch.dtype | None) -> None:
        check_peers_agree("a projection to copy", self._layout, bias=linear.bias is not None)
        device = device_for_copy(linear.weight, self._layout, device)
        self.weight = copy_parameter(linear.weight, self._dim, self._layout, device, dtype)
        if linear.bias is not None:
            self.bias = copy_parameter(linear.bias, self._bias_dim, self._layout, device, dtype)

    def __getstate__(self) -> dict[str, Any]:
        # Gate and up get the halves of one gradient, and PyTorch cannot copy a DTensor that starts within its storage.
        weight = self._parameters.get("weight")
        if weight is not None and weight.grad is not None and local(weight.grad).storage_offset():
            weight.grad = weight.grad.clone()
        return super().__getstate__()

    def __str__(self) -> str:
        # PEFT's error for a layer that it cannot adapt quotes this, and has no other way to give the remedy.
        remedy = " (a shard, which takes adapters through tpembed.integrations.peft)"
        return repr(self) + (remedy if type(self) is LinearShard else "")

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

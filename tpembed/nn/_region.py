"""Sharded regions that are made of several modules, such as attention, or an MLP with adapters.

Inside a region each rank does a part of the work, so it gets only a part of the gradient of whatever is replicated: the
input of a column-parallel layer, and parameters such as a per-head norm's. Each such module can sum its own gradients,
and does so when it is called alone. A region saves collectives by summing them all in one all-reduce.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.stateless import _reparametrize_module

from tpembed._dtypes import matmul_dtype
from tpembed.distributed._collectives import CopyToShards
from tpembed.distributed._layout import Layout
from tpembed.nn._way import is_used_from_outside


class Part(nn.Module):
    """A module that takes and returns only this rank's features when its block calls it on the sharded way."""

    # The way of its block's last call.
    _gathered = False

    def _is_whole(self) -> bool:
        """Whether this call takes and returns all features."""
        return self._gathered or is_used_from_outside(self)


class SharesInput(nn.Module):
    """A module whose input's gradient is partial."""

    # While a region runs: its input, and the copy of that whose gradient the region sums.
    _region_input: torch.Tensor | None = None
    _summed_input: torch.Tensor | None = None

    def _shared(self, x: torch.Tensor) -> torch.Tensor | None:
        """The copy to compute with, if `x` is the region's own input. Any other input needs a sum of its own."""
        return self._summed_input if x is self._region_input else None


class HasPartialGradients(Part):
    """A module whose parameters are replicated, but see only this rank's part of the work."""

    _layout: Layout
    # Set while a region that sums their gradients runs.
    _region_input: torch.Tensor | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._is_whole():
            return self._gathered_forward(x)
        if self._region_input is not None:
            return self._partial_forward(x)
        return run_region(self, self._partial_forward, x, self._layout)

    def _partial_forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)

    def _gathered_forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)


def run_region(region: nn.Module, function: Callable[[torch.Tensor], Any], x: torch.Tensor, layout: Layout) -> Any:
    """Call `function(x)`, with one all-reduce in the backward pass for all the partial gradients in `region`."""
    if layout.size == 1 or not torch.is_grad_enabled():
        return function(x)
    # A module would register an `nn.Parameter` as its own.
    x = x.view_as(x) if isinstance(x, nn.Parameter) else x
    sharers, stand_ins, parameters = [], {}, {}
    for path, module in region.named_modules():
        prefix = path and f"{path}."
        if isinstance(module, SharesInput) and x.requires_grad:
            sharers.append(prefix)
        elif isinstance(module, HasPartialGradients):
            own = {prefix + name: each for name, each in module.named_parameters() if each.requires_grad}
            # A module that is an FSDP group of its own has yet to gather its parameters, and then sums by itself.
            if not any(isinstance(each, DTensor) for each in own.values()):
                parameters.update(own)
                stand_ins[f"{prefix}_region_input"] = x
    # Under autocast, the layers share one cast, and the all-reduce moves half the bytes.
    tensors = [x.to(matmul_dtype(x))] if sharers else []
    if tensors or parameters:
        copies = CopyToShards.apply(layout, *tensors, *parameters.values())
        stand_ins.update(zip(parameters, copies[len(tensors) :], strict=True))
        for prefix in sharers:
            stand_ins.update({f"{prefix}_region_input": x, f"{prefix}_summed_input": copies[0]})
    # What `torch.func.functional_call` uses. Unlike a swap of our own, it can be compiled under checkpointing.
    with _reparametrize_module(region, stand_ins):
        return function(x)

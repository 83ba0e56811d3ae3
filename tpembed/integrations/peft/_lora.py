"""PEFT's LoRA layers around sharded projections. PEFT's own `forward` runs them.

Both factors stay whole on every TP rank, so PEFT saves and loads them as ever. The factor on the sharded side of its
projection uses only this rank's slice, and gradients that cover part of the work are summed over the ranks.

This uses the inside of PEFT's layers: `base_layer`, `lora_A`, `lora_B`, `lora_dropout`, `lora_variant`,
`get_delta_weight` and `_mixed_batch_forward`.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._collectives import CopyToShards, ReduceFromShards
from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import shard_like
from tpembed.distributed._random import Seeding
from tpembed.distributed._redistribution import Spans, take_spans
from tpembed.models._blocks import has_dropout
from tpembed.nn import ColumnParallelLinear
from tpembed.nn._block import mark_fitted
from tpembed.nn._region import HasPartialGradients, Part, mix_in
from tpembed.nn._replicated import linear


def is_plain_lora(layer: Any) -> bool:
    import peft

    return (type(layer) is peft.tuners.lora.Linear or isinstance(layer, _ShardedLora)) and not layer.lora_variant


def check_plain_lora(layer: Any, path: str) -> None:
    if not is_plain_lora(layer):
        kinds = [type(variant) for variant in getattr(layer, "lora_variant", {}).values()] or [type(layer)]
        raise NotImplementedError(f"{path} has PEFT's {kinds[0].__name__}, but only plain LoRA can be sharded")


def fit(layer: Any, parent: nn.Module, layout: Layout) -> None:
    """Make a LoRA layer right for the sharded projection that it wraps."""
    import peft

    mark_fitted(layer.modules())
    for sibling in parent.children():
        # Its copy of a norm is as fit as the original.
        if isinstance(sibling, peft.utils.ModulesToSaveWrapper):
            mark_fitted((sibling, sibling.modules_to_save))
    if layout.mesh is None or isinstance(layer, _ShardedLora):
        return
    base, by_output = layer.base_layer, isinstance(layer.base_layer, ColumnParallelLinear)
    mix_in(layer, _ShardedLora)._layout = layout
    for name in layer.lora_A if layout.size > 1 else ():
        factor, kind = (layer.lora_B[name], _OwnOutputs) if by_output else (layer.lora_A[name], _OwnInputs)
        vars(mix_in(factor, kind)).update(_layout=layout, _spans=base._spans())
        if isinstance(dropout := layer.lora_dropout[name], nn.Dropout):
            # Not a submodule: through `vars`.
            vars(mix_in(dropout, _SeededDropout)).update(_layout=layout, _sharded=not by_output, _parent=parent)


class _ShardedLora(nn.Module):
    _layout: Layout
    base_layer: Any
    lora_A: Any
    lora_B: Any

    def get_delta_weight(self, adapter: str) -> torch.Tensor:
        """What merging adds to the base weight."""
        if isinstance(self.lora_A[adapter].weight, DTensor):
            raise NotImplementedError(
                "adapters cannot be merged after data_parallel; save them, and merge them elsewhere"
            )
        if self.lora_B[adapter].bias is not None:
            raise NotImplementedError(
                "lora_bias cannot be merged into shards; save the adapter, and merge it elsewhere"
            )
        return shard_like(super().get_delta_weight(adapter), self.base_layer.weight)  # type: ignore[misc]

    def _mixed_batch_forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # PEFT walks a set of the names, whose order differs between processes, so ranks would sum different adapters.
        if self._layout.size > 1:
            raise NotImplementedError(
                "adapter_names is not supported on sharded projections; use set_adapter for each batch"
            )
        return super()._mixed_batch_forward(*args, **kwargs)  # type: ignore[misc]


class _Factor(HasPartialGradients):
    """A factor of which this rank uses only the features that its part of the projection has."""

    _spans: Spans
    weight: torch.Tensor
    bias: torch.Tensor | None

    def _gathered_forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias)


class _OwnOutputs(_Factor):
    def _partial_forward(self, x: torch.Tensor) -> torch.Tensor:
        # Summing the gradient here, at the adapter's small rank, gives the other factor and the input whole ones.
        (x,) = CopyToShards.apply(self._layout, x)
        bias = None if self.bias is None else take_spans(self.bias, 0, self._spans)
        return linear(x, take_spans(self.weight, 0, self._spans), bias)


class _OwnInputs(_Factor):
    def _partial_forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = take_spans(self.weight, 1, self._spans)
        # A spare rank's input is a repeated head, and it has no columns for that.
        return ReduceFromShards.apply(linear(x[..., : weight.shape[1]], weight), self._layout)


class _SeededDropout(Part):
    _layout: Layout
    _sharded: bool
    _parent: nn.Module

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # A replicated input needs the same mask on all ranks. They draw the same numbers, except within attention that
        # has dropout of its own.
        if not (self._sharded or has_dropout(self._parent)):
            return super().forward(input)
        with Seeding(self._layout, self._sharded and not self._gathered).during(self):
            return super().forward(input)

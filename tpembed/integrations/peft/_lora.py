"""PEFT's LoRA layers around sharded projections.

Both factors stay whole on every TP rank, so PEFT saves and loads them as ever. The factor on the sharded side of its
projection uses only this rank's slice, and gradients that cover part of the work are summed over the ranks. Fused
attention and the MLP take the factors into their own matmuls; elsewhere PEFT's `forward` runs them.

This uses the inside of PEFT's layers: `base_layer`, `lora_A`, `lora_B`, `lora_dropout`, `lora_variant`, `scaling`,
`update_layer`, `get_delta_weight`, `_get_in_out_features` and `_mixed_batch_forward`.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tpembed._provenance import is_from
from tpembed.distributed._collectives import CopyToShards, ReduceFromShards
from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import shard_like
from tpembed.distributed._random import Seeding
from tpembed.distributed._redistribution import Spans, take_spans
from tpembed.integrations.peft._mixin import PeftMixin
from tpembed.models._blocks import has_dropout
from tpembed.nn import ColumnParallelLinear
from tpembed.nn._block import mark_fitted
from tpembed.nn._conv1d import Transposed
from tpembed.nn._mixins import mix_in, unmixed
from tpembed.nn._projections import AdaptedLinear
from tpembed.nn._region import HasPartialGradients, Part
from tpembed.nn._replicated import linear
from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops.matmul._factors import Adapter

ADAPT_FIRST = "add the adapter with PEFT before tpembed.parallelize"
# The `forward` methods of a LoRA layer and its parts that have been found to be their libraries' own.
_stock_forwards: set[tuple[object, ...]] = set()


def is_plain_lora(layer: Any) -> bool:
    from peft.tuners import lora

    return unmixed(type(layer)) in (lora.Linear, lora.Embedding) and not layer.lora_variant


def check_plain_lora(layer: Any, path: str) -> None:
    if not is_plain_lora(layer):
        kinds = [type(variant) for variant in getattr(layer, "lora_variant", {}).values()] or [type(layer)]
        raise NotImplementedError(f"{path} has PEFT's {kinds[0].__name__}, but only plain LoRA can be sharded")


def plain_parts(layer: Any) -> list[nn.Module]:
    kinds = (unmixed(type(layer)), nn.Linear, nn.Dropout, nn.Identity, nn.ModuleDict, nn.ParameterDict)
    return [each for each in layer.modules() if unmixed(type(each)) in kinds]


def fit(layer: Any, parent: nn.Module, layout: Layout) -> None:
    """Make a LoRA layer, with the adapters that it has now, right for the sharded projection that it wraps."""
    import peft

    base, by_output = layer.base_layer, isinstance(layer.base_layer, ColumnParallelLinear)
    mark_fitted((base, *plain_parts(layer)))
    for sibling in parent.children():
        # Its copy of a norm is as fit as the original.
        if isinstance(sibling, peft.utils.ModulesToSaveWrapper):
            mark_fitted((sibling, sibling.modules_to_save))
    LoraProjection.put_on(layer, layout)
    # PEFT takes a sharded `Conv1D` for the `nn.Linear` that it subclasses.
    layer.fan_in_fan_out = isinstance(base, Transposed)
    for name in layer.lora_A if layout.size > 1 else ():
        factor, kind = (layer.lora_B[name], _OwnOutputs) if by_output else (layer.lora_A[name], _OwnInputs)
        if unmixed(type(factor)) is nn.Linear and not isinstance(factor, kind):
            vars(mix_in(factor, kind)).update(_layout=layout, _spans=base._spans())
        if type(dropout := layer.lora_dropout[name]) is nn.Dropout:
            # Not a submodule: through `vars`.
            vars(mix_in(dropout, _SeededDropout)).update(_layout=layout, _sharded=not by_output, _parent=parent)


def whole_features(layer: Any) -> tuple[int, int]:
    """The sizes of a layer's input and output over all ranks."""
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    return layer.in_features, layer.out_features


class _Lora(PeftMixin):
    base_layer: Any
    lora_A: Any
    lora_B: Any
    lora_dropout: Any
    scaling: dict[str, float]
    active_adapters: list[str]
    disable_adapters: bool
    merged: bool
    lora_variant: dict[str, object]

    def _applied(self) -> list[str]:
        """The adapters that a call adds to the base layer's result."""
        if self.disable_adapters or self.merged:
            return []
        return [name for name in self.active_adapters if name in self.lora_A]


class FusableLora(_Lora, AdaptedLinear):
    """A LoRA layer around a linear layer, sharded or not."""

    def _fusable_adapters(self, ungathered: bool = False) -> list[Adapter] | None:
        # PEFT's `forward` unmerges a layer that is both merged and disabled.
        if (self.disable_adapters and self.merged) or self.lora_variant or not _has_stock_code(type(self)):
            return None
        adapters = []
        for name in self._applied():
            first, second, dropout = self.lora_A[name], self.lora_B[name], self.lora_dropout[name]
            a, b, scale = first.weight, second.weight, self.scaling[name]
            rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0
            is_plain = type(a) in PLAIN_TYPES and type(b) in PLAIN_TYPES
            if not (is_plain or (ungathered and _is_gathered_from_outside(first, second))):
                return None
            if not isinstance(scale, int | float):
                return None
            if first.bias is not None or second.bias is not None or rate == 1:
                return None
            adapters.append(Adapter(a, b, scale / (1 - rate), partial(_draw_mask, dropout) if rate else None))
        return adapters


def _is_gathered_from_outside(*factors: Any) -> bool:
    return all(isinstance(each.weight, DTensor) and not isinstance(each, FSDPModule) for each in factors)


@torch.compiler.assume_constant_result
def _has_stock_code(kind: type[nn.Module]) -> bool:
    forwards = kind.forward, nn.Linear.forward, nn.Dropout.forward
    if forwards not in _stock_forwards and all(is_from(each, ("peft", "torch")) for each in forwards):
        _stock_forwards.add(forwards)
    return forwards in _stock_forwards


def _draw_mask(dropout: nn.Dropout, shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    with dropout._seeding(is_whole=False) if isinstance(dropout, _SeededDropout) else nullcontext():
        return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - dropout.p)


class ShardedLora(_Lora):
    """A LoRA layer around any of tpembed's layers."""

    def _get_in_out_features(self, module: nn.Module) -> tuple[int, int]:
        # PEFT would size the factors for one rank's shard.
        return whole_features(module)

    def update_layer(self, *args: Any, config: Any, **kwargs: Any) -> None:
        if self._layout.size > 1 and config.init_lora_weights not in (True, False, "gaussian"):
            raise NotImplementedError(
                f"init_lora_weights={config.init_lora_weights!r} needs whole weights; {ADAPT_FIRST}"
            )
        super().update_layer(*args, config=config, **kwargs)  # type: ignore[misc]

    def get_delta_weight(self, adapter: str) -> torch.Tensor:
        """What merging adds to the base weight."""
        if self._layout.mesh is None:
            return super().get_delta_weight(adapter)  # type: ignore[misc]
        if any(isinstance(each, DTensor) for name, each in self.named_parameters() if name.startswith("lora_")):
            raise NotImplementedError(
                "adapters cannot be merged after data_parallel; save them, and merge them elsewhere"
            )
        if adapter in self.lora_B and self.lora_B[adapter].bias is not None:
            raise NotImplementedError(
                "lora_bias cannot be merged into shards; save the adapter, and merge it elsewhere"
            )
        return shard_like(super().get_delta_weight(adapter), self.base_layer.weight)  # type: ignore[misc]


class LoraProjection(ShardedLora, FusableLora):
    pass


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
        with self._seeding(self._is_whole()):
            return super().forward(input)

    def _seeding(self, is_whole: bool) -> AbstractContextManager[None]:
        # A replicated input needs the same mask on all ranks. They draw the same numbers, except within attention that
        # has dropout of its own.
        if not (self._sharded or has_dropout(self._parent)):
            return nullcontext()
        return Seeding(self._layout, self._sharded and not is_whole).during(self)

"""LoRA on sharded experts, which PEFT's `target_parameters` adds, and its `"all-linear"` too in most such models.

As in PEFT, each call adds the factors' product to the weights. A rank does so for its own experts. The factors are
whole on every TP rank.

This uses the inside of PEFT's `ParamWrapper`: `parameter_name`, `get_delta_factors` and `_activate_lora`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module

from tpembed._optional import is_instance
from tpembed.distributed._collectives import CopyToShards
from tpembed.integrations.peft._mixin import PeftMixin
from tpembed.models._scope import attributes


def wraps_a_parameter(layer: object) -> bool:
    return is_instance(layer, "peft.tuners.lora.layer", "ParamWrapper")


def nested(layer: Any) -> Iterator[Any]:
    """PEFT puts one wrapper around another for each parameter of a module."""
    while wraps_a_parameter(layer):
        yield layer
        layer = layer.base_layer


def check(layer: Any, path: str) -> None:
    if not wraps_a_parameter(layer):
        raise NotImplementedError(f"{path} has PEFT's {type(layer).__name__}, but sharded experts take only LoRA")
    for each in nested(layer):
        if each.get_param().ndim != 3:
            raise NotImplementedError(f"{path}.{each.parameter_name} is a bias of sharded experts, and takes no LoRA")


class LoraExperts(PeftMixin):
    parameter_name: str
    lora_A: Any
    get_base_layer: Any
    get_delta_factors: Any

    @contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        experts, name = self.get_base_layer(), self.parameter_name
        weight, own = experts._shard(name), self._layout.span(experts.num_experts)
        for adapter in (each for each in active_adapters if each in self.lora_A):
            *factors, scale = self.get_delta_factors(adapter)
            if self._layout.size > 1:
                factors = CopyToShards.apply(self._layout, *factors)
            left, right = (each.narrow(0, *own) for each in factors)
            with torch.autocast(weight.device.type, enabled=False):
                weight = torch.baddbmm(weight, left, right, alpha=scale)
        with attributes(experts, _stand_ins={**experts._stand_ins, name: weight}):
            yield


class LoraParameter(PeftMixin):
    """For a replicated parameter, such as a router's. PEFT's own way counts as an edit of FSDP's gathered copy."""

    parameter_name: str
    lora_A: Any
    get_base_layer: Any
    get_param: Any
    get_delta_weight: Any

    @contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        deltas = (self.get_delta_weight(each) for each in active_adapters if each in self.lora_A)
        with _reparametrize_module(self.get_base_layer(), {self.parameter_name: sum(deltas, self.get_param())}):
            yield

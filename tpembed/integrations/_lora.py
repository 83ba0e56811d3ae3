"""PEFT's LoRA layers around sharded projections. PEFT's own `forward` runs them.

Both factors stay whole on every TP rank, so PEFT saves and loads them as ever. The factor on the sharded side of its
projection uses only this rank's slice, and gradients that cover part of the work are summed over the ranks.

All use of the inside of PEFT's layers is here: `base_layer`, `lora_A`, `lora_B`, `lora_dropout`, `lora_variant`,
`get_delta_weight` and `_mixed_batch_forward`. So are a `PeftModel`'s `_is_prompt_learning`, and the `peft_config` that
PEFT leaves on the model that it adapts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial

from tpembed.distributed._collectives import LeaveShards
from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import shard_like
from tpembed.distributed._random import seed_dropout
from tpembed.distributed._replicated import sum_gradients_over_tp
from tpembed.integrations import _attention
from tpembed.integrations._parts import Parts
from tpembed.nn._linear import LinearShard


def base_model(model: Any) -> Any:
    """The model within a `PeftModel`, or else `model` itself."""
    if not any(is_from_peft(kind) for kind in type(model).__mro__):
        return model
    if not hasattr(type(model), "get_base_model"):
        raise NotImplementedError(f"parallelize takes the PeftModel from get_peft_model, not a {type(model).__name__}")
    for config in model.peft_config.values():
        check_method(config)
    return model.get_base_model()


def check_method(config: Any) -> None:
    if config.peft_type != "LORA":
        raise NotImplementedError(f"of PEFT's methods tpembed supports only LoRA, not {type(config).__name__}")


def learns_a_prompt(module: nn.Module) -> bool:
    """It is known from the start of a `PeftModel`'s constructor."""
    return vars(module).get("_is_prompt_learning", False)


def late_adapters(model: Any) -> dict[str, Any]:
    """The configs of the adapters that tpembed has not seen yet, by name."""
    known = getattr(model, "_tpembed_adapters", ())
    configs = getattr(model, "peft_config", {})
    return {name: config for name, config in configs.items() if not any(config is each for each in known)}


def projection_paths(parts: Parts) -> list[str]:
    owners = ((parts.mlps, parts.projections), (parts.attentions, _attention.PROJECTIONS))
    return [f"{path}.{name}" for paths, names in owners for path in paths for name in names]


class Adapters:
    """The LoRA layers on a model's `parts`. Building this refuses those that cannot be sharded."""

    def __init__(self, model: Any, parts: Parts, fp8: bool) -> None:
        self._model, self._configs = model, list(getattr(model, "peft_config", {}).values())
        self._layers: dict[str, Any] = {}
        if not self._configs:
            return
        import peft

        for config in self._configs:
            check_method(config)
        modules = dict(model.named_modules())
        for path in (parts.embedding, parts.head):
            if path is not None and is_from_peft(type(modules.get(path))):
                raise NotImplementedError(
                    f"PEFT adapts {path}, but the sharded embedding and head take no adapter; leave it out of "
                    "target_modules, modules_to_save and trainable_token_indices"
                )
        if joined := [path for path in parts.mlps if is_from_peft(type(modules.get(f"{path}.gate_up_proj")))]:
            parts.mlps = [path for path in parts.mlps if path not in joined]
            parts.left_alone["an MLP with LoRA on gate_up_proj"] = "gate and up are sharded as two matrices"
        for path in projection_paths(parts):
            if not is_from_peft(type(layer := modules.get(path))):
                continue
            if type(layer) is not peft.tuners.lora.Linear or layer.lora_variant:
                kinds = [type(variant) for variant in getattr(layer, "lora_variant", {}).values()] or [type(layer)]
                raise NotImplementedError(f"{path} has PEFT's {kinds[0].__name__}, but only plain LoRA can be sharded")
            if fp8 and path.rpartition(".")[0] in parts.mlps:
                raise NotImplementedError(f"{path} has an adapter, and an MLP with adapters has no fp8=True")
            self._layers[path] = layer

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Show the bare projections, and afterwards put the adapters around whichever are there by then."""
        for path, layer in self._layers.items():
            self._model.set_submodule(path, layer.base_layer)
        try:
            yield
        finally:
            for path, layer in self._layers.items():
                layer.base_layer = self._model.get_submodule(path)
                self._model.set_submodule(path, layer)

    def fit_to_shards(self, layout: Layout) -> None:
        for path, layer in self._layers.items():
            base, owner = layer.base_layer, self._model.get_submodule(path.rpartition(".")[0])
            if isinstance(base, LinearShard):
                base._adapted = layer._adapts_a_shard = True
            if isinstance(base.weight, DTensor):
                layer.get_delta_weight = MethodType(_sharded_delta, layer)
                if layout.size > 1:
                    layer._mixed_batch_forward = _refuse_mixed_batch
                    for name in layer.lora_A:
                        _fit_factors(layer, name, owner, layout)
        vars(self._model)["_tpembed_adapters"] = self._configs


def _fit_factors(layer: Any, name: str, owner: nn.Module, layout: Layout) -> None:
    dropout = layer.lora_dropout[name]
    split_by_output = layer.base_layer.weight.placements[0].is_shard(0)
    # Attention with dropout of its own gives each rank other random numbers, but its input is replicated.
    if isinstance(dropout, nn.Dropout) and (not split_by_output or _attention.has_dropout(owner)):
        seed_dropout(dropout, layout, sharded=not split_by_output)
    if split_by_output:
        dropout.register_forward_pre_hook(_as_plain_tensor)
        layer.lora_B[name] = _SlicedFactor(layer.lora_B[name], 0, layout)
        sum_gradients_over_tp(layer.lora_B[name], layout.mesh)
    else:
        layer.lora_A[name] = _SlicedFactor(layer.lora_A[name], 1, layout)
    sum_gradients_over_tp(layer.lora_A[name], layout.mesh)


class _SlicedFactor(nn.Linear):
    """A whole factor, of which this rank uses its own outputs (`dim` 0) or inputs (`dim` 1)."""

    def __init__(self, factor: nn.Linear, dim: int, layout: Layout) -> None:
        # With the factor's own state, so that its parameters and hooks carry over.
        vars(self).update(vars(factor))
        self._dim, self._layout, self._span = dim, layout, layout.span(factor.weight.shape[dim])

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight.narrow(self._dim, *self._span)
        if self._dim == 1:
            return LeaveShards.apply(F.linear(input, weight), self.bias, self._layout)
        return F.linear(input, weight, None if self.bias is None else self.bias.narrow(0, *self._span))


def _as_plain_tensor(dropout: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    """Attention's input is a DTensor, and the adapter's share of its gradient joins the projections' one all-reduce."""
    (x,) = args
    return x.to_local(grad_placements=[Partial()]) if isinstance(x, DTensor) else x


def _refuse_mixed_batch(*args: object, **kwargs: object) -> None:
    """PEFT walks a set of the names, whose order differs between processes, so ranks would sum different adapters."""
    raise NotImplementedError("adapter_names is not supported on sharded projections; use set_adapter for each batch")


def _sharded_delta(layer: Any, adapter: str) -> torch.Tensor:
    """What merging adds to the base weight."""
    if isinstance(layer.lora_A[adapter].weight, DTensor):
        raise NotImplementedError("adapters cannot be merged after data_parallel; save them, and merge them elsewhere")
    if layer.lora_B[adapter].bias is not None:
        raise NotImplementedError("lora_bias cannot be merged into shards; save the adapter, and merge it elsewhere")
    return shard_like(type(layer).get_delta_weight(layer, adapter), layer.base_layer.weight)


def is_from_peft(kind: type) -> bool:
    return kind.__module__.startswith("peft.")

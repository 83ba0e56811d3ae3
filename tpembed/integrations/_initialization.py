"""Initialising a model after it has been sharded, with code that was written for whole tensors.

This uses transformers' private `_init_weights` and `_is_hf_initialized`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tpembed.checkpoint._model import groups_of
from tpembed.distributed._layout import Layout, local
from tpembed.distributed._parameters import initialize, shard_offsets, zero_row
from tpembed.integrations._overrides import surround
from tpembed.nn._base import Layer

_INITIALIZERS = ("init_weights", "initialize_weights", "reset_parameters")
_DRAWS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


def draw_as_one(module: nn.Module, layout: Layout) -> None:
    """Make the module's own ways to initialise give one model, whatever the ranks' seeds."""
    for name in _INITIALIZERS:
        surround(module, name, partial(_from_one_seed, layout))
    # One rank may call this alone, so it does not communicate.
    surround(module, "apply", _on_whole_tensors)


@torch.no_grad()
def init_weights(self: Any, module: Any) -> None:
    """In place of a transformers model's `_init_weights`."""
    if not isinstance(module, Layer):
        with _WholeTensorWrites():
            type(self)._init_weights(self, module)
    elif module is (embedding := self.get_input_embeddings()) or module.weight is not embedding.weight:
        # The stock method would skip tpembed's layers.
        deviation = getattr(self.config, "initializer_range", None) or getattr(self.config, "init_std", 0.02)
        _as_transformers_does(module, deviation)


def copy_initialized_marks(source: nn.Module, replacement: nn.Module) -> None:
    """`init_weights` skips marked modules, and would otherwise overwrite pretrained weights in their replacements."""
    for name, module in replacement.named_modules():
        if getattr(source.get_submodule(name), "_is_hf_initialized", False):
            module._is_hf_initialized = True  # type: ignore[assignment]


def _as_transformers_does(layer: Any, deviation: float) -> None:
    initialize(layer.weight, lambda block, generator: block.normal_(std=deviation, generator=generator))
    if getattr(layer, "bias", None) is not None:
        local(layer.bias).zero_()
    if getattr(layer, "padding_idx", None) is not None:
        zero_row(layer.weight, layer.padding_idx)
    if hasattr(layer, "_initial_scale"):
        layer.scale = layer._initial_scale


class _WholeTensorWrites(TorchDispatchMode):
    """Otherwise `normal_` on a CPU gives every rank the same shard, and `weight[1].zero_()` changes only a copy."""

    def __init__(self) -> None:
        super().__init__()
        # By the copy's id: the copy, which keeps that id taken, the shard, and the row's place in the shard.
        self._copied_rows: dict[int, tuple[DTensor, torch.Tensor, int]] = {}

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not args or not isinstance(tensor := args[0], DTensor) or tensor.ndim not in (1, 2):
            return func(*args, **kwargs)
        if func in _DRAWS and kwargs.get("generator") is None:
            initialize(tensor, lambda block, generator: func(block, *args[1:], generator=generator))
            result = tensor
        else:
            result = func(*args, **kwargs)
        if func is torch.ops.aten.select.int and args[1] == 0 and tensor.ndim == 2:
            if all(placement.is_replicate() for placement in result.placements):
                row = args[2] % len(tensor) - shard_offsets(tensor)[0]
                self._copied_rows[id(result)] = result, local(tensor.detach()), row
        elif func._schema.is_mutable and id(tensor) in self._copied_rows:
            _, shard, row = self._copied_rows[id(tensor)]
            if 0 <= row < len(shard):
                shard[row] = local(tensor.detach())
        return result


def _on_whole_tensors(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _WholeTensorWrites():
        return method(*args, **kwargs)


def _from_one_seed(layout: Layout, module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """After `data_parallel`, the replicas share the seed too, since nothing would make their weights equal later."""
    device = layout.device(None)
    seed = torch.randint(1 << 62, (1,), device="cpu").to(device)
    for group in groups_of(module):
        if group.size() > 1:
            dist.broadcast(seed, group=group, group_src=0)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), _WholeTensorWrites():
        torch.default_generator.manual_seed(int(seed))
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(int(seed))
        return method(*args, **kwargs)

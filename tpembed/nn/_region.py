"""Sharded regions that are made of several modules, such as attention, or an MLP with adapters.

Inside a region each rank does a part of the work, so it gets only a part of the gradient of whatever is replicated: the
input, and parameters such as a per-head norm's or a LoRA factor. Each member can sum its own gradients. But when a
region runs, it does that for all of its members, in one all-reduce.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.stateless import _reparametrize_module

from tpembed._dtypes import matmul_dtype
from tpembed.distributed._collectives import CopyToShards
from tpembed.distributed._layout import Layout


class RegionMember(nn.Module):
    """A module that can run inside a sharded region, or be one."""

    _layout: Layout
    # The input of the region that is running around this module, if one is.
    _region_input: torch.Tensor | None = None
    # Whether a parent module normally runs it within a region.
    _belongs_to_region = False

    def _partial_parameters(self) -> Iterable[str]:
        """The names of its own replicated parameters whose gradients cover only this rank's part of the work."""
        return ()

    def _sums_input_gradient(self) -> bool:
        if self._region_input is not None:
            return False
        # Reentrant checkpointing calls a member again during the backward pass, and its region still sums the result.
        return not (self._belongs_to_region and _in_backward_pass())

    def _run_region(self, function: Callable[[torch.Tensor], Any], x: torch.Tensor, whole_input: bool = True) -> Any:
        """Call `function(x)` as a region, unless one is running already. `x` is replicated if `whole_input`."""
        if self._region_input is not None or self._layout.size == 1:
            return function(x)
        members = [(path and f"{path}.", each) for path, each in self.named_modules() if isinstance(each, RegionMember)]
        parameters = _trainable_partial_parameters(members) if torch.is_grad_enabled() else {}
        enters = whole_input and self._sums_input_gradient()
        if enters:
            # Under autocast, the members then share one cast, and the all-reduce moves half the bytes.
            x = x.to(matmul_dtype(x))
        stand_ins: dict[str, Any] = {}
        if enters and x.requires_grad:
            x, *copies = CopyToShards.apply(self._layout, x, *parameters.values())
            stand_ins.update(zip(parameters, copies, strict=True))
        elif parameters:
            stand_ins.update(zip(parameters, CopyToShards.apply(self._layout, *parameters.values()), strict=True))
        # A view, since a module would register an `nn.Parameter` as its own.
        marker = x.view_as(x) if isinstance(x, nn.Parameter) else x
        stand_ins.update({f"{prefix}_region_input": marker for prefix, _ in members})
        # What `torch.func.functional_call` uses. Unlike a swap of our own, it can be compiled under checkpointing.
        with _reparametrize_module(self, stand_ins):
            return function(x)


def _trainable_partial_parameters(members: list[tuple[str, RegionMember]]) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for prefix, member in members:
        for name in member._partial_parameters():
            if (parameter := member._parameters[name]) is None or not parameter.requires_grad:
                continue
            if isinstance(parameter, DTensor):
                raise NotImplementedError(
                    f"FSDP has not gathered {prefix}{name}; apply fully_shard to whole attention modules, MLPs or "
                    "layers, and not to a norm or an adapter within them"
                )
            found[prefix + name] = parameter
    return found


def _in_backward_pass() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def mix_in(module: nn.Module, mixin: type[nn.Module]) -> Any:
    """Give the module a further base class in place, as FSDP does. It keeps its state and its class's name."""
    key = mixin, type(module)
    if key not in _mixed_classes:
        _mixed_classes[key] = type(type(module).__name__, key, {})
    module.__class__ = _mixed_classes[key]
    return module


# One class for all the layers of a model, so that they share their compiled code.
_mixed_classes: dict[tuple[type, type], Any] = {}

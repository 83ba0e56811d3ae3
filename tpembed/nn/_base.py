"""What the layers share: loading and using their parameters, and checking a module before replacing it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import take_own_parts
from tpembed.distributed._sharded_module import ShardedModule

Device = torch.device | str | int | None


class Layer(ShardedModule):
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, own in (*self._parameters.items(), *self._buffers.items()):
            if _is_another_ranks(state_dict.get(prefix + name), own):
                raise ValueError(
                    f"{prefix}{name} is another rank's shard, since torch.save writes only its own rank's part; "
                    "save tpembed.full_state_dict(model), or use tpembed.checkpoint"
                )
        take_own_parts(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _is_another_ranks(value: object, own: object) -> bool:
    """A pickled mesh keeps the place of the rank that saved it, which comparing meshes ignores."""
    if not (isinstance(value, DTensor) and isinstance(own, DTensor)):
        return False
    theirs, ours = value.device_mesh, own.device_mesh
    if theirs.shape != ours.shape:
        return False
    places = zip(theirs.get_coordinate() or (), ours.get_coordinate() or (), value.placements, strict=False)
    return any(there != here and not placement.is_replicate() for there, here, placement in places)


def watch_parameters(out: torch.Tensor, layers: Iterable[nn.Module]) -> torch.Tensor:
    """Make the backward pass from `out` raise if a sharded parameter has been changed in place by then.

    Autograd does that for plain tensors, but a change to a DTensor does not count as one to its local tensor.
    """
    if torch.compiler.is_compiling() or out.grad_fn is None:
        return out
    sharded: list[Any] = [p for layer in layers for p in layer._parameters.values() if isinstance(p, DTensor)]
    versions = [each._version for each in sharded]

    def check(_: object) -> None:
        if [each._version for each in sharded] != versions:
            raise RuntimeError(
                "a sharded weight has been modified by an inplace operation, such as an optimizer's step, between "
                "the forward and the backward pass"
            )

    if sharded:
        out.grad_fn.register_prehook(check)
    return out


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


def check_plain(module: nn.Module, expected: type[nn.Module], name: str) -> None:
    """Refuse a module that does more than `expected` does, since its replacement would silently do less."""
    if not isinstance(module, expected):
        raise NotImplementedError(f"{name} is a {type(module).__name__}, not an nn.{expected.__name__}")
    if type(module).forward is not expected.forward:
        raise NotImplementedError(f"{name} is a {type(module).__name__}, whose own forward cannot be reproduced")
    check_unmodified(module, name)
    if next(module.children(), None) is not None:
        raise NotImplementedError(f"{name} has parametrizations or submodules, which cannot be reproduced")
    if isinstance(module.weight, DTensor):
        raise ValueError(f"{name} is already sharded")
    if type(module.weight) is not nn.Parameter:
        raise NotImplementedError(f"{name} has a {type(module.weight).__name__} weight, which cannot be sharded")
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters()):
        raise NotImplementedError(f"{name} has gradient hooks on a parameter, which its copy would not have")


def check_unmodified(module: nn.Module, name: str) -> None:
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    if any(hooks) or "forward" in module.__dict__:
        raise NotImplementedError(f"{name} has hooks or a patched forward, which the fused layer would skip")


def device_for_copy(source: torch.Tensor, layout: Layout, requested: Device) -> torch.device:
    """Where `from_module` puts its copy of `source`."""
    if requested is None and (source.is_meta or layout.mesh is None):
        return source.device
    device = layout.device(requested)
    if source.is_meta and device.type != "meta":
        raise ValueError(f"the module is on the meta device, so it has no weights to copy to {device}")
    return device

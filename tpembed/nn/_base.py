"""What the layers share: loading unsharded weights, and checking a module before replacing it."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import take_own_parts
from tpembed.distributed._replicas import ShardedModule

Device = torch.device | str | int | None


class Layer(ShardedModule):
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        take_own_parts(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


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

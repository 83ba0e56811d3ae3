"""Telling the hooks and patches that could notice a fused or sharded path from those that cannot."""

import sys
from typing import Any

import torch
from torch import nn
from torch.distributed._tools.mod_tracker import ModTracker
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker

from tpembed._provenance import is_from
from tpembed.distributed._gradient_exchange import GradientExchange
from tpembed.distributed._random import Seeding, SharedDraws

# The `forward` methods that have been found to be tpembed's or transformers' own.
_stock_forwards: set[object] = set()


class BlindHook:
    """A hook of tpembed's that changes nothing, and takes any arguments."""


def has_hooks(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
        return _any_sees(
            module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
        )
    return False


def has_patched_forward(module: nn.Module) -> bool:
    """Whether one of tpembed's modules got another `forward`: on itself, on its class or through a subclass."""
    return "forward" in module.__dict__ or not _has_stock_forward(type(module))


@torch.compiler.assume_constant_result
def _has_stock_forward(kind: type[nn.Module]) -> bool:
    if (forward := kind.forward) not in _stock_forwards and is_from(forward, ("tpembed", "transformers")):
        _stock_forwards.add(forward)
    return forward in _stock_forwards


def global_hook() -> str | None:
    kinds = (
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    )
    hooked = (kinds[0] or kinds[1] or kinds[2] or kinds[3]) and _any_sees(*kinds)
    return "there is a hook on all modules" if hooked else None


def _any_sees(*kinds: dict[int, Any]) -> bool:
    for hooks in kinds:
        for hook in hooks.values():
            if not _is_blind(hook):
                return True
    return False


def _is_blind(hook: Any) -> bool:
    """FSDP's hooks read no activations, and PyTorch's counters should measure the model as it really runs."""
    if isinstance(hook, BlindHook):
        return True
    if hasattr(hook, "__self__"):
        return isinstance(hook.__self__, (FSDPState, GradientExchange, Seeding, SharedDraws, ModuleTracker, ModTracker))
    if hasattr(hook, "__wrapped__"):
        return _is_blind(hook.__wrapped__)
    # transformers' stay once installed. They read attention maps only with `output_attentions`, which attention sees.
    install = getattr(sys.modules.get("transformers.utils.output_capturing"), "install_output_capuring_hook", None)
    return install is not None and hasattr(hook, "__code__") and hook.__code__ in install.__code__.co_consts

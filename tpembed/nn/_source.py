"""Checking that a module does nothing more than the layer that is to replace it."""

from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed.tensor._replaced import Replaced
from tpembed.nn._replicated import GuardedLinear


def check_plain(module: nn.Module, expected: type[nn.Module], name: str) -> None:
    """Refuse a module that does more than `expected` does, since its replacement would silently do less."""
    if not isinstance(module, expected):
        raise NotImplementedError(f"{name} is a {type(module).__name__}, not an nn.{expected.__name__}")
    if type(module).forward not in (expected.forward, GuardedLinear.forward):
        raise NotImplementedError(f"{name} is a {type(module).__name__}, whose own forward cannot be reproduced")
    check_unmodified(module, name)
    if next(module.children(), None) is not None:
        raise NotImplementedError(f"{name} has parametrizations or submodules, which cannot be reproduced")
    if isinstance(module.weight, Replaced):
        raise ValueError(
            f"{name} shares its weight with a model that has been sharded; parallelize a module that holds both, or "
            "give this one a copy of the weight first"
        )
    if isinstance(module.weight, DTensor):
        raise ValueError(f"{name} is already sharded")
    if type(module.weight) is not nn.Parameter:
        raise NotImplementedError(f"{name} has a {type(module.weight).__name__} weight, which cannot be sharded")
    check_no_gradient_hooks(module, name)


def check_no_gradient_hooks(module: nn.Module, name: str) -> None:
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters()):
        raise NotImplementedError(
            f"{name} has gradient hooks on a parameter, which its copy would not have; add them after converting it"
        )


def check_unmodified(module: nn.Module, name: str) -> None:
    hooked = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    if hooked or "forward" in module.__dict__:
        raise NotImplementedError(
            f"{name} has hooks or a patched forward, which the fused layer would skip; add them after converting it"
        )

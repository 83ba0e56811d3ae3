"""Summing over the TP ranks the gradients of parameters that the user has marked."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._collectives import sum_in_buckets
from tpembed.distributed._layout import Layout, MeshLike, local, wrap_like
from tpembed.distributed._ranks import Ranks
from tpembed.nn._base import ShardedModule
from tpembed.nn._region import HasPartialGradients
from tpembed.training._model_settings import check_models_agree

# On a marked module, its `_GradientSum`. On a parameter, a sign that it has that hook.
_MARK = "_tpembed_summed"


def sum_gradients_over_tp(module: nn.Module, mesh: MeshLike) -> nn.Module:
    """Sum, over the TP ranks, the gradients of the replicated parameters of `module` and its submodules.

    For parameters that see only this rank's part of the work, such as a norm's under sequence parallelism. Sharded
    parameters and tpembed's layers on a mesh are left alone, and marking twice sums once. Call it on every rank.
    Returns `module`.
    """
    layout = Layout.of(mesh)
    check_models_agree("sum_gradients_over_tp", module, Ranks.tp_peers(layout))
    owners = [each for each in module.modules() if not _is_left_alone(each)]
    if layout.size == 1 or not owners:
        return module
    for owner in owners:
        if _MARK not in vars(owner):
            vars(owner)[_MARK] = _GradientSum(layout)
            # A hook on a projection would take the MLP off its fused way, so the hook below serves those.
            if not isinstance(owner, ShardedModule):
                owner.register_forward_pre_hook(vars(owner)[_MARK])
    _hook_descendants(module)
    # A parent may use a parameter without calling the module that holds it.
    module.register_forward_pre_hook(_hook_descendants)
    return module


def _is_left_alone(module: nn.Module) -> bool:
    """What tpembed has sharded sums its own gradients, where they need it."""
    sharded = isinstance(module, ShardedModule | HasPartialGradients) and module._layout.mesh is not None
    return sharded or next(module.parameters(recurse=False), None) is None


def _hook_descendants(root: nn.Module, args: object = None) -> None:
    for module in root.modules():
        if gradient_sum := module.__dict__.get(_MARK):
            gradient_sum(module)


class _Hooked:
    """A parameter's mark. A deep copy of a DTensor has its attributes but not its hooks, so it must lose the mark."""

    def __deepcopy__(self, memo: object) -> bool:
        return False


class _GradientSum:
    """A forward pre-hook that hooks the module's parameters, and does so anew when FSDP or a copy has replaced them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def __call__(self, module: nn.Module, args: object = None) -> None:
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and not getattr(parameter, _MARK, False) and _is_replicated(parameter):
                setattr(parameter, _MARK, _Hooked())
                if hooks := parameter._backward_hooks:
                    # A cast swaps a DTensor's insides, after which its hooks are listed but run only once set again.
                    # The dict stays the same one, since the hooks' handles refer to it.
                    for key in [key for key, hook in hooks.items() if _is_sum_hook(hook)]:
                        del hooks[key]
                    parameter._backward_hooks = hooks
                torch.Tensor.register_hook(parameter, self.total)

    def total(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None or not _is_replicated(grad):
            return grad
        if grad.is_sparse:
            raise NotImplementedError("sparse gradients of replicated parameters cannot be combined over TP ranks")
        (total,) = sum_in_buckets([local(grad)], self.layout)
        return wrap_like(total, grad) if isinstance(grad, DTensor) else total


def _is_sum_hook(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), _GradientSum)


def _is_replicated(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, DTensor):
        return all(placement.is_replicate() for placement in tensor.placements)
    # Megatron's mark for a shard that is a plain tensor.
    return not getattr(tensor, "tensor_model_parallel", False)

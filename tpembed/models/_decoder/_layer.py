"""A decoder layer whose residual adds and norms are fused. Attention and the MLP fuse themselves."""

from typing import Any

import torch
from torch import nn

from tpembed.checkpoint._model import WRAPPER_NAMES
from tpembed.models._decoder._family import OfFamily
from tpembed.nn._block import TwoWays
from tpembed.nn._hooks import global_hook, has_hooks, has_patched_forward
from tpembed.ops.norm._rms_norm import add_and_normalize

Tensor = torch.Tensor


class FusedLayer(OfFamily, TwoWays):
    """A further base class of a model's decoder layer. Its two ways have the same collectives, so ranks may differ."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "on_own_tokens" in kwargs:
            # Under sequence parallelism, for which the ranks have already agreed that nothing could tell.
            return kwargs["on_own_tokens"](self, hidden_states, *args)
        if args or self._is_changed():
            return super().forward(hidden_states, *args, **kwargs)
        plan = self._family.plan
        scale = 1.0 if plan.scale is None else getattr(self, plan.scale)
        x, residual = self._enter(0, hidden_states, None, 1.0)
        branch, _ = getattr(self, plan.attention)(hidden_states=x, **{"attention_mask": None, **kwargs})
        x, residual = self._enter(1, self._leave(0, branch), residual, scale)
        return torch.add(residual, self._leave(1, getattr(self, plan.mlp)(x)), alpha=scale)

    def _enter(self, branch: int, x: Tensor, residual: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        """A block's input, and the residual stream with the last branch `x` added."""
        if (name := self._family.plan.before[branch]) is None:
            total = x if residual is None else torch.add(residual, x, alpha=scale)
            return total, total
        norm: Any = self._modules[name]
        # A router may compute in fp32.
        is_routed = branch == 1 and self._family.plan.has_experts
        form = self._family.form_before(norm, x, residual, feeds_matmuls=not is_routed)
        return add_and_normalize(x, residual, norm.weight, form, scale)

    def _leave(self, branch: int, x: Tensor) -> Tensor:
        plan = self._family.plan
        if (name := plan.after[branch]) is not None:
            x = self._family.normalize(self._modules[name], x)
        return x if (name := plan.dropout[branch]) is None else getattr(self, name)(x)

    def _change(self) -> str | None:
        family, modules = self._family, self._modules
        for name in family.layer_norms:
            if change := family.change_in_norm(name, modules.get(name)):
                return change
        # Experts get the same input on both ways, since their models keep the padding.
        for name in (family.plan.attention, *[family.plan.mlp] * (not family.plan.has_experts)):
            if change := change_in(name, modules.get(name), TwoWays):
                return change
        for name in filter(None, family.plan.dropout):
            if type(dropout := modules.get(name)) is not nn.Dropout or has_hooks(dropout) or "forward" in vars(dropout):
                return f"{name} has been changed"
        if family.plan.scale is not None and not isinstance(getattr(self, family.plan.scale), float | int):
            return f"{family.plan.scale} is not a number"
        return global_hook() or family.layer_code.patch()


def change_in(name: str, module: Any, kind: type[TwoWays]) -> str | None:
    """What could see the module's input or output, or has changed its inside. PyTorch's own wrappers see nothing."""
    while module is not None and not has_hooks(module) and (inner := wrapped_by(module)) is not None:
        module = inner
    if module is not None and has_hooks(module):
        return f"{name} has a hook"
    if not isinstance(module, kind):
        return f"{name} is a {module._get_name()}"
    if has_patched_forward(module):
        return f"{name} has a patched forward"
    return (change := module._change()) and f"in {name}, {change}"


def wrappers_of(module: nn.Module) -> list[nn.Module]:
    """The module, and then each one that it wraps."""
    return [module] if (inner := wrapped_by(module)) is None else [module, *wrappers_of(inner)]


def within_wrappers(module: nn.Module) -> Any:
    return module if (inner := wrapped_by(module)) is None else within_wrappers(inner)


def is_compiled(module: nn.Module) -> bool:
    return any(each._compiled_call_impl is not None or "_orig_mod" in each._modules for each in wrappers_of(module))


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module within `torch.compile`'s or activation checkpointing's wrapper."""
    for name in WRAPPER_NAMES:
        if name in module._modules:
            return module._modules[name]
    return None

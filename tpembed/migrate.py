"""Opening the layers and models that release 0.1 pickled, whose pickles name private classes that have since moved.

    model = torch.load(path, weights_only=False, pickle_module=tpembed.migrate)
    model = tpembed.migrate.load(file)  # for a file from pickle.dump

Other pickles load as usual. As with any pickle, open only files that you trust.
"""

import pickle
import re
import warnings
from dataclasses import replace
from types import MethodType
from typing import IO, Any

import torch
from torch import nn
from torch.optim import Optimizer

from tpembed import nn as layers
from tpembed.distributed._key_exchange import Replicas
from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.models import families
from tpembed.models._plan import ModelPlan
from tpembed.models._state import ParallelState
from tpembed.nn._mlp_source import GATE_UP

__all__ = ["Unpickler", "load"]


class Unpickler(pickle.Unpickler):
    """`pickle.Unpickler`, which then converts the objects of release 0.1. `torch.load` finds it by this name."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("tpembed.") and "._" in module:
            return getattr(layers, name) if name in layers.__all__ else _RELEASED.get(name, _removed)
        return super().find_class(module, name)

    def load(self) -> Any:
        result = super().load()
        # The memo holds every object that was loaded.
        loaded: Any = self.memo.copy()
        modules = [value for value in loaded.values() if isinstance(value, nn.Module)]
        for module in modules:
            _convert_layer(module)
        optimizers = [value for value in loaded.values() if isinstance(value, Optimizer)]
        for module in modules:
            if type(module) is _SplitMLP:
                _join_gate_and_up(module, optimizers)
        logits = {module: _remove_patches(module) for module in modules}
        for module in modules:
            if "_tpembed_parts" in vars(module):
                _convert_model(module, logits[module])
        return result


def load(file: IO[bytes], **options: Any) -> Any:
    """As `pickle.load`."""
    return Unpickler(file, **options).load()


# These hold the state of objects whose class is gone, until they are converted.
_LinearShard, _ScaledEmbedding, _SplitMLP = (type("Released", (nn.Module,), {}) for _ in range(3))
_Parts = type("Released", (), {})


class _Patch:
    """A method that the release set on a model. The fused `forward` held the model's `logits` option."""

    def __init__(self, logits: str | None = None) -> None:
        self.logits = logits


def _removed(*args: Any) -> None:
    """Stands for any hook or method of the release."""


_RELEASED: dict[str, Any] = {
    "Layout": Layout,
    "LinearShard": _LinearShard,
    "Parts": _Parts,
    "Replicas": Replicas,
    "ScaledEmbedding": _ScaledEmbedding,
    "SplitMLP": _SplitMLP,
    # The user's own methods were stored in this way too.
    "_bound": lambda function, module: _Patch() if function is _removed else MethodType(function, module),
    "_remade": lambda remake, module: _Patch(logits=remake.args[1]),
}


def _convert_layer(layer: Any) -> None:
    state = vars(layer)
    kind = type(layer)
    if kind is _LinearShard:
        layer.__class__ = layers.RowParallelLinear if state["_dim"] else layers.ColumnParallelLinear
        state.update(fp8=False, **({} if state["_dim"] else {"gather_output": False}))
    elif kind is _ScaledEmbedding:
        layer.__class__ = layers.VocabParallelEmbedding
        layer._set_rounded_scale(state.pop("_scales")[torch.float64])
    if isinstance(layer, layers.ColumnParallelLinear | layers.RowParallelLinear | layers.VocabParallelLMHead):
        for name in ("_dim", "_bias_dim", "_adapted"):
            state.pop(name, None)


def _join_gate_and_up(mlp: Any, optimizers: list[Optimizer]) -> None:
    """The release split Phi-3's `gate_up_proj` in two."""
    layer, up = mlp._modules.pop("gate_proj"), mlp._modules.pop("up_proj").weight
    mlp.__class__, gate = layers.SwiGLUMLP, layer.weight
    if gate.requires_grad != up.requires_grad:
        warnings.warn("only one of gate_proj and up_proj was frozen; their joined weight will train", stacklevel=1)
    layer.weight = nn.Parameter(torch.cat((gate, up)).detach(), gate.requires_grad or up.requires_grad)
    layer.out_features *= 2
    mlp._names, mlp._modules = (GATE_UP, "down_proj"), {GATE_UP: layer, **mlp._modules}
    for optimizer in optimizers:
        _join_in_optimizer(optimizer, gate, up, layer.weight)


def _join_in_optimizer(optimizer: Optimizer, gate: torch.Tensor, up: torch.Tensor, joined: torch.Tensor) -> None:
    first, second = (optimizer.state.pop(each, {}) for each in (gate, up))
    shapes = {key: getattr(value, "shape", ()) for key, value in first.items()}
    if first.keys() == second.keys() and all(shape in ((), gate.shape) for shape in shapes.values()):
        for key, value in first.items():
            optimizer.state[joined][key] = torch.cat((value, second[key])) if shapes[key] else value
    else:
        warnings.warn("the optimizer's states for gate_proj and up_proj cannot be joined, and start over", stacklevel=1)
    # The joined weight takes the place of whichever half comes first.
    replacement = [joined]
    for group in optimizer.param_groups:
        for half in [each for each in group["params"] if each is gate or each is up]:
            place = list(map(id, group["params"])).index(id(half))
            group["params"][place : place + 1] = replacement
            if names := group.get("param_names"):
                name = re.sub(r"(gate|up)_proj(?=\.weight$)", GATE_UP, names[place])
                names[place : place + 1] = [name] * len(replacement)
            replacement = []


def _remove_patches(module: nn.Module) -> str:
    """Returns the `logits` option."""
    state = vars(module)
    patches = [state.pop(name) for name, value in list(state.items()) if isinstance(value, _Patch)]
    for hooks in (module._forward_pre_hooks, module._load_state_dict_pre_hooks):
        # PyTorch wraps the second kind.
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is _removed]:
            del hooks[key]
    return next((patch.logits for patch in patches if patch.logits), "auto")


def _convert_model(model: nn.Module, logits: str) -> None:
    state = vars(model)
    parts, adapters = vars(state.pop("_tpembed_parts")), state.pop("_tpembed_adapters", [])
    del state["_tpembed_layout"]
    family = None if parts["decoder"] is None else families.family_of(model.get_submodule(parts["decoder"]))
    plan = replace(
        ModelPlan() if family is None else families.FAMILIES[family],
        decoder=parts["decoder"],
        embedding=parts["embedding"],
        head=parts["head"],
        mlps=tuple(parts["mlps"]),
        projections=parts["projections"],
        attentions=(),
        loss=None if parts["decoder"] is None or parts["head"] is None else "by_parts",
        replicated=parts["left_alone"],
    )
    converted = ParallelState(Layout(), plan, logits)
    converted.install(model, Ranks())
    converted.adapters = adapters

"""PEFT's LoRA on a model that is already parallelized, such as one from `tpembed.from_pretrained`.

A model that got its adapters first needs nothing from here: pass it to `tpembed.parallelize`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tpembed.integrations.peft._library import ADAPT_FIRST, LoraLayers, check_method, is_adapted, split_projection_error
from tpembed.models._state import ParallelState
from tpembed.models._vocabulary import input_gradient_hooks_lifted
from tpembed.nn import SwiGLUMLP, VocabParallelEmbedding

# `import tpembed` imports this package, and must not import PEFT.
if TYPE_CHECKING:
    import peft

__all__ = ["from_pretrained", "get_peft_model"]


def get_peft_model(model: nn.Module, config: "peft.PeftConfig", adapter_name: str = "default", **options: Any) -> Any:
    """As `peft.get_peft_model`. Call it on every rank; all start from the first TP rank's adapter."""
    with _undone_on_error(model):
        adapted, adapters = _inject(model, config, adapter_name, options)
    _fit(model, adapters)
    return adapted


def from_pretrained(
    model: nn.Module, path: str | os.PathLike[str], adapter_name: str = "default", *, is_trainable: bool = False
) -> Any:
    """As `peft.PeftModel.from_pretrained`, for a folder or a name on the hub. Call it on every rank."""
    import peft

    config = peft.PeftConfig.from_pretrained(os.fspath(path))
    config.inference_mode = not is_trainable
    with _undone_on_error(model):
        adapted, adapters = _inject(model, config, adapter_name, {})
        adapted.load_adapter(os.fspath(path), adapter_name, is_trainable=is_trainable, torch_device="cpu")
    _fit(model, adapters)
    return adapted


def _inject(model: Any, config: Any, adapter_name: str, options: dict[str, Any]) -> tuple[Any, LoraLayers]:
    """PEFT is shown plain layers of the whole size, and the sharded ones then take their places."""
    import peft

    _check(model, config, options)
    plan = model._tpembed_state.plan
    paths = [plan.embedding, plan.head, *plan.mlps, *plan.attention_projections()]
    sharded = {path: model.get_submodule(path) for path in paths if path is not None}
    stand_ins = {path: _stand_in(module) for path, module in sharded.items()}
    for path, stand_in in stand_ins.items():
        model.set_submodule(path, stand_in)
    adapted = peft.get_peft_model(model, config, adapter_name, **options)

    adapters = LoraLayers(model, plan, fp8=any(sharded[path].fp8 for path in plan.mlps))
    if adapters.plan.mlps != plan.mlps:
        raise split_projection_error(plan)
    with input_gradient_hooks_lifted(model), adapters.lifted():
        present = dict(model.named_modules())
        if wrapped := [path for path, stand_in in stand_ins.items() if present.get(path) is not stand_in]:
            raise NotImplementedError(f"modules_to_save would copy {wrapped[0]}, which is sharded")
        for path, module in sharded.items():
            trained = {name for name, parameter in stand_ins[path].named_parameters() if parameter.requires_grad}
            for name, parameter in module.named_parameters():
                parameter.requires_grad_(name in trained)
            model.set_submodule(path, module)
    return adapted, adapters


def _check(model: Any, config: Any, options: dict[str, Any]) -> None:
    if any(map(is_adapted, model.modules())):
        raise ValueError("the model already has an adapter; to have several, add them all before tpembed.parallelize")
    if (state := ParallelState.of(model)) is None or state.plan is None:
        raise ValueError("the model is not parallelized; use PEFT's own function, and then tpembed.parallelize")
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError("add the adapter before tpembed.data_parallel, or its gradients would not be averaged")
    check_method(config)
    if config.init_lora_weights not in (True, False, "gaussian"):
        raise NotImplementedError(f"init_lora_weights={config.init_lora_weights!r} needs whole weights; {ADAPT_FIRST}")
    settings = {**vars(config), **options}
    for name in ("layer_replication", "target_parameters", "low_cpu_mem_usage", "mixed"):
        if settings.get(name):
            raise NotImplementedError(f"{name} is not supported on a parallelized model")


def _fit(model: Any, adapters: LoraLayers) -> None:
    adapters.fit_to_shards(model._tpembed_state.layout)
    model._tpembed_state.replicate_the_rest(model)


def _stand_in(module: Any) -> nn.Module:
    """The plain module that `module` replaced, with parameters that take no memory."""
    if isinstance(module, SwiGLUMLP):
        plain = nn.Module()
        projections = {name: each for name, each in module.named_children() if name in module._names}
        if module._joined is not None:
            # Only there to be matched by name, since an adapter on it is refused.
            gate, _, down = module._names
            projections = {module._joined: projections[gate], down: projections[down]}
        for name, projection in projections.items():
            plain.add_module(name, _stand_in(projection))
        return plain
    rows, columns = module.weight.shape
    if isinstance(module, VocabParallelEmbedding):
        plain = nn.Embedding(rows, columns, device="meta")
    else:
        plain = nn.Linear(columns, rows, module.bias is not None, device="meta")
    for name, parameter in module.named_parameters():
        zero = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
        setattr(plain, name, nn.Parameter(zero.expand(parameter.shape)))
    return plain


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    """PEFT freezes and replaces as it goes, and most refusals come to light only afterwards."""
    modules = [(module, dict(vars(module)), dict(module._modules)) for module in model.modules()]
    parameters = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except Exception:
        for module, attributes, children in modules:
            module.__dict__ = {**attributes, "_modules": children}
        for parameter, requires_grad in parameters:
            parameter.requires_grad_(requires_grad)
        raise

"""PEFT as the `AdapterLibrary` of `parallelize`. It imports PEFT only for a model that has adapters.

This uses a `PeftModel`'s private `_is_prompt_learning`, and the `peft_config` that PEFT leaves on an adapted model.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tpembed._optional import is_instance
from tpembed._process_hook import ProcessHook
from tpembed.distributed._layout import Layout
from tpembed.distributed.agreement._weights import unequal_copy
from tpembed.integrations.peft import _layers, _lora
from tpembed.integrations.peft._injection import ShardedTuner
from tpembed.integrations.peft._layers import check_method, is_adapted
from tpembed.integrations.peft._vocabulary import wrapped_by
from tpembed.models._state import ParallelState
from tpembed.nn._base import ShardedModule
from tpembed.nn._mixins import unmixed

configs, find_adapters = _layers.configs, _layers.LayersToShard


def base_model(model: Any) -> nn.Module:
    if is_instance(model, "peft.tuners.tuners_utils", "BaseTuner") or is_instance(model, "peft", "PeftMixedModel"):
        raise NotImplementedError(f"parallelize takes the PeftModel from get_peft_model, not a {type(model).__name__}")
    if not is_instance(model, "peft", "PeftModel"):
        return model
    for config in model.peft_config.values():
        check_method(config)
    return model.get_base_model()


def fit(model: Any, layout: Layout) -> None:
    if is_instance(model, "peft", "PeftModel"):
        ShardedTuner.put_on(model.base_model, layout)
    _layers.fit(model, layout)


def accept_late_adapter(name: str, model: nn.Module, layout: Layout) -> None:
    """It came by another of PEFT's methods, or through a `LoraModel` that tpembed has not seen."""
    _layers.check_sharded(model, configs(model), layout)
    if layout.size > 1 and (unequal := unequal_copy(model, layout)):
        raise NotImplementedError(
            f"the adapter {name!r} was added after tpembed.parallelize, and {unequal} differs between the TP ranks; "
            "give them the same seed"
        )
    _layers.shard_new_parameters(model)


def plain_parts(module: Any) -> list[nn.Module]:
    return _lora.plain_parts(module) if is_adapted(module) and _lora.is_plain_lora(module) else []


def own_parameters(model: nn.Module) -> list[nn.Parameter]:
    methods = [getattr(each, "init_lora_weights", True) for module in model.modules() for each in _own_configs(module)]
    # Such as PiSSA, which takes its factors out of the weights.
    changes_weights = any(each not in (True, False, "gaussian", "eva", "orthogonal") for each in methods)
    found: list[nn.Parameter] = []
    for _, _, layer in _layers.adapted_layers(model):
        base = wrapped_by(layer)
        # What `modules_to_save` copies may be new and random, as a classifier is.
        is_loaded = isinstance(base, ShardedModule) or "modules_to_save" not in layer._modules
        theirs = set(map(id, base.parameters())) if is_loaded and not changes_weights else set()
        found += [each for each in layer.parameters() if id(each) not in theirs]
    return found


def _own_configs(module: nn.Module) -> Iterable[Any]:
    return vars(module).get("peft_config", {}).values()


def guard() -> ProcessHook:
    """PEFT wraps a model without calling it, so only a hook on all modules can see that."""
    return ProcessHook.hold(register_module_module_registration_hook, _see_wrapper)


def _see_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or (state := ParallelState.of(child)) is None or state.plan is None:
        return
    # The flag is set at the start of a `PeftModel`'s constructor.
    if vars(parent).get("_is_prompt_learning") and state.layout.size > 1:
        raise NotImplementedError(
            "of PEFT's methods tpembed supports only LoRA, not prompt or prefix tuning, whose parameters it could not "
            "keep equal across the TP ranks; use a LoraConfig, or train the prompt on a mesh with tp=1"
        )
    if is_instance(parent, "peft.tuners.lora", "LoraModel") and unmixed(type(parent)).__name__ == "LoraModel":
        ShardedTuner.put_on(parent, state.layout)

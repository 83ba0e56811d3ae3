"""PEFT as the `AdapterLibrary` of `parallelize`. It imports PEFT only for a model that has adapters.

This uses a `PeftModel`'s private `_is_prompt_learning`, and the `peft_config` that PEFT leaves on an adapted model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tpembed._optional import is_instance
from tpembed._process_hook import ProcessHook
from tpembed.distributed._layout import Layout
from tpembed.distributed.agreement._weights import unequal_copy
from tpembed.integrations.peft import _lora
from tpembed.models._plan import ModelPlan
from tpembed.models._state import ParallelState
from tpembed.nn._linear import ShardedLinear
from tpembed.nn._region import unmixed

ADAPT_FIRST = "add the adapter with PEFT before tpembed.parallelize"


def is_adapted(module: object) -> bool:
    """Whether this is one of the layers that PEFT puts around a model's own."""
    is_tuner = is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
    return is_tuner or is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def check_method(config: Any) -> None:
    if config.peft_type != "LORA":
        raise NotImplementedError(f"of PEFT's methods tpembed supports only LoRA, not {type(config).__name__}")


def base_model(model: Any) -> nn.Module:
    if is_instance(model, "peft.tuners.tuners_utils", "BaseTuner") or is_instance(model, "peft", "PeftMixedModel"):
        raise NotImplementedError(f"parallelize takes the PeftModel from get_peft_model, not a {type(model).__name__}")
    if not is_instance(model, "peft", "PeftModel"):
        return model
    for config in model.peft_config.values():
        check_method(config)
    return model.get_base_model()


def configs(model: nn.Module) -> dict[str, Any]:
    return getattr(model, "peft_config", {})


class LoraLayers:
    """The LoRA layers on the parts of a plan. Building this refuses those that cannot be sharded."""

    def __init__(self, model: nn.Module, plan: ModelPlan, fp8: bool) -> None:
        self._model, self.plan = model, plan
        self._layers: dict[str, Any] = {}
        if not configs(model):
            return
        for config in configs(model).values():
            check_method(config)
        modules = dict(model.named_modules())
        for path in (plan.embedding, plan.head):
            if path is not None and is_adapted(modules.get(path)):
                raise NotImplementedError(
                    f"PEFT adapts {path}, but the sharded embedding and head take no adapter; leave it out of "
                    "target_modules, modules_to_save and trainable_token_indices"
                )
        fused = tuple(path for path in plan.mlps if not is_adapted(modules.get(f"{path}.{plan.joined_gate_up}")))
        if fused != plan.mlps:
            reason = {f"an MLP with LoRA on {plan.joined_gate_up}": "gate and up are sharded as two matrices"}
            plan = self.plan = replace(plan, mlps=fused, replicated=plan.replicated | reason)
        for path in (*plan.mlp_projections(), *plan.attention_projections()):
            if is_adapted(layer := modules.get(path)):
                _lora.check_plain_lora(layer, path)
                if fp8 and path.rpartition(".")[0] in plan.mlps:
                    raise NotImplementedError(f"{path} has an adapter, and an MLP with adapters has no fp8=True")
                self._layers[path] = layer

    @contextmanager
    def lifted(self) -> Iterator[None]:
        for path, layer in self._layers.items():
            self._model.set_submodule(path, layer.base_layer)
        try:
            yield
        finally:
            for path, layer in self._layers.items():
                # Not by assignment, which a sharded layer refuses, since PEFT alone would wrap it in that way.
                layer._modules["base_layer"] = self._model.get_submodule(path)
                self._model.set_submodule(path, layer)

    def fit_to_shards(self, layout: Layout) -> None:
        for path, layer in self._layers.items():
            if isinstance(layer.base_layer, ShardedLinear):
                _lora.fit(layer, self._model.get_submodule(path.rpartition(".")[0]), layout)


find_adapters = LoraLayers


def accept_late_adapter(name: str, model: nn.Module, plan: ModelPlan, layout: Layout) -> None:
    """PEFT alone knows nothing of shards, and draws each rank's factors from that rank's seed."""
    modules = dict(model.named_modules())
    if _targets_split_projection(configs(model)[name], modules, plan):
        raise split_projection_error(plan)
    if layout.size > 1 and (obstacle := _obstacle_to_late_adapter(model, modules, plan, layout)):
        raise NotImplementedError(
            f"the adapter {name!r} was added after tpembed.parallelize, and {obstacle}; add it before, or use "
            "get_peft_model or from_pretrained of tpembed.integrations.peft"
        )
    if any(is_adapted(modules.get(path)) for path in plan.mlp_projections()):
        fp8 = any(getattr(modules[path], "fp8", False) for path in plan.mlps)
        LoraLayers(model, replace(plan, embedding=None, head=None), fp8).fit_to_shards(layout)


def plain_parts(module: Any) -> list[nn.Module]:
    if not is_adapted(module) or not _lora.is_plain_lora(module):
        return []
    kinds = (type(module), nn.Linear, nn.Dropout, nn.Identity, nn.ModuleDict, nn.ParameterDict)
    return [each for each in module.modules() if unmixed(type(each)) in kinds]


def split_projection_error(plan: ModelPlan) -> NotImplementedError:
    return NotImplementedError(f"{plan.joined_gate_up} has been split in two, so PEFT cannot adapt it; {ADAPT_FIRST}")


def _targets_split_projection(config: Any, modules: dict[str, Any], plan: ModelPlan) -> bool:
    """PEFT passes over a target that it cannot find, and the unsharded model would not load adapters on the halves."""
    from peft.tuners.tuners_utils import check_target_module_exists

    split = [path for path in plan.mlps if getattr(modules.get(path), "_joined", None)]
    names = (plan.joined_gate_up, *plan.projections[:2])
    return any(check_target_module_exists(config, f"{path}.{name}") for path in split for name in names)


def _obstacle_to_late_adapter(model: nn.Module, modules: dict[str, Any], plan: ModelPlan, layout: Layout) -> str | None:
    for path in (plan.embedding, plan.head):
        # A copy for `modules_to_save` is sharded as its original is.
        module = modules.get(path or "")
        if is_adapted(module) and not is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
            return f"{path} is sharded"
    for path in (*plan.mlp_projections(), *plan.attention_projections()):
        if path not in modules or is_adapted(modules[path]):
            return f"{path} is sharded"
    name = unequal_copy(model, layout)
    return name and f"{name} differs between the TP ranks"


def guard() -> ProcessHook:
    """A learned prompt lies outside the model, which stays as it is, so only a hook on all modules can see it."""
    return ProcessHook.hold(register_module_module_registration_hook, _refuse_prompt_learning)


def _refuse_prompt_learning(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # The flag is set at the start of a `PeftModel`'s constructor.
    state = ParallelState.of(child) if child is not None and vars(parent).get("_is_prompt_learning") else None
    if state is not None and state.layout.size > 1:
        raise NotImplementedError(
            "of PEFT's methods tpembed supports only LoRA, not prompt or prefix tuning, whose parameters it could not "
            "keep equal across the TP ranks"
        )

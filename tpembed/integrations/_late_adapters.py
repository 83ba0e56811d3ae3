"""Adapters that PEFT's own functions add to a model that is already parallelized."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tpembed.distributed._layout import Layout
from tpembed.distributed._replicated import keep_gradients_equal, unequal_copy
from tpembed.integrations import _lora
from tpembed.integrations._dropout import seed_replicated_dropout


def check_late_adapters(model: Any, args: object) -> None:
    """A forward pre-hook. PEFT alone knows nothing of shards, and draws each rank's factors from that rank's seed."""
    for name, config in _lora.late_adapters(model).items():
        layout = model._tpembed_layout
        if layout.size > 1 and (obstacle := _obstacle(model, layout)):
            raise NotImplementedError(
                f"the adapter {name!r} was added after tpembed.parallelize, and {obstacle}; add it before, or use "
                "get_peft_model or from_pretrained of tpembed.integrations.peft"
            )
        keep_gradients_equal(model, layout)
        seed_replicated_dropout(model, model._tpembed_parts, layout)
        vars(model)["_tpembed_adapters"] = [*getattr(model, "_tpembed_adapters", ()), config]


@functools.cache
def refuse_prompt_learning() -> None:
    """Its parameters lie outside the model, which it leaves as it is, so only a hook on all modules can see it."""
    register_module_module_registration_hook(_check_new_parent)


def _check_new_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if _lora.learns_a_prompt(parent) and getattr(child, "_tpembed_layout", Layout()).size > 1:
        raise NotImplementedError(
            "of PEFT's methods tpembed supports only LoRA, not prompt or prefix tuning, whose parameters it could not "
            "keep equal across the TP ranks"
        )


def _obstacle(model: Any, layout: Layout) -> str | None:
    modules: dict[str, nn.Module] = dict(model.named_modules())
    for path in _lora.projection_paths(model._tpembed_parts):
        if path not in modules or _lora.is_from_peft(type(modules[path])):
            return f"{path} is sharded"
    for path in (model._tpembed_parts.embedding, model._tpembed_parts.head):
        # A copy for `modules_to_save` is sharded as its original is.
        if _lora.is_from_peft(kind := type(modules.get(path))) and kind.__name__ != "ModulesToSaveWrapper":
            return f"{path} is sharded"
    name = unequal_copy(model, layout)
    return name and f"{name} differs between the TP ranks"

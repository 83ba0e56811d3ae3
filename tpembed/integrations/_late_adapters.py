"""Adapters that PEFT's own functions add to a model that is already parallelized."""

from typing import Any

import torch
from torch import nn

from tpembed.distributed._collectives import stack_ranks
from tpembed.distributed._layout import Layout, local
from tpembed.distributed._replicas import ShardedModule, keep_gradients_equal
from tpembed.integrations import _lora
from tpembed.integrations._dropout import seed_replicated_dropout


def check_late_adapters(model: Any, args: object) -> None:
    """A forward pre-hook. PEFT alone knows nothing of shards, and draws each rank's factors from that rank's seed."""
    configs = getattr(model, "peft_config", {})
    for name, config in configs.items():
        if not any(config is known for known in getattr(model, "_tpembed_adapters", ())):
            layout = model._tpembed_layout
            if layout.size > 1 and (obstacle := _obstacle(model, name, layout)):
                raise NotImplementedError(
                    f"the adapter {name!r} was added after tpembed.parallelize, and {obstacle}; add it before, or use "
                    "get_peft_model or from_pretrained of tpembed.integrations.peft"
                )
            keep_gradients_equal(model, layout)
            seed_replicated_dropout(model, model._tpembed_parts, layout)
            vars(model)["_tpembed_adapters"] = [*getattr(model, "_tpembed_adapters", ()), config]


@torch.no_grad()
def _obstacle(model: Any, adapter: str, layout: Layout) -> str | None:
    modules: dict[str, nn.Module] = dict(model.named_modules())
    for path in _lora.projection_paths(model._tpembed_parts):
        if path not in modules or _lora.is_from_peft(type(modules[path])):
            return f"{path} is sharded"
    for path, module in modules.items():
        for name, parameter in module.named_parameters(path, recurse=False):
            if adapter in name.split(".") and not isinstance(module, ShardedModule) and local(parameter).numel():
                copies = stack_ranks(local(parameter), layout.group, layout.size)
                if not (copies == copies[0]).all():
                    return f"{name} differs between the TP ranks"
    return None

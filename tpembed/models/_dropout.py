"""Seeding a whole model's dropout, so that TP peers mask their replicated activations alike."""

from typing import Any

import torch.distributed as dist
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._random import Seeding
from tpembed.models._plan import ModelPlan
from tpembed.models.families import family_of


def seed_replicated_dropout(model: nn.Module, plan: ModelPlan, layout: Layout) -> None:
    """Seed once for the whole decoder, since seeding makes the host wait. Code that we do not know may always draw."""
    if layout.mesh is None or dist.get_world_size() == 1:
        return
    if plan.decoder is None or family_of(model.get_submodule(plan.decoder)) is None or plan.loss == "within_forward":
        _seed_calls(model, layout)
        return
    decoder = model.get_submodule(plan.decoder)
    dropouts = {module for module in model.modules() if isinstance(module, nn.Dropout) and module.p > 0}
    within = dropouts & set(decoder.modules())
    if within or _has_functional_dropout(decoder):
        _seed_calls(decoder, layout)
    for module in dropouts - within:
        _seed_calls(module, layout)


def _seed_calls(module: nn.Module, layout: Layout) -> None:
    if not any(isinstance(getattr(hook, "__self__", None), Seeding) for hook in module._forward_pre_hooks.values()):
        seeding = Seeding(layout, sharded=False)
        module.register_forward_pre_hook(seeding.enter)
        module.register_forward_hook(seeding.leave, always_call=True)


def _has_functional_dropout(decoder: Any) -> bool:
    """Whether the decoder draws random numbers in training, other than in `nn.Dropout` modules."""
    names = ("attention_dropout", "dropout")
    rates = (getattr(module, name, 0) for module in decoder.modules() for name in names)
    return any(isinstance(rate, int | float) and rate > 0 for rate in rates)

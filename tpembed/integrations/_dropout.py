"""Where a whole model is seeded, so that TP peers mask their replicated activations alike."""

from typing import Any

from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._random import seed_dropout
from tpembed.integrations._parts import Parts


def seed_replicated_dropout(model: nn.Module, parts: Parts, layout: Layout) -> None:
    """Once for the whole decoder, since seeding makes the host wait. Code that we do not know may always draw."""
    if parts.decoder is None:
        seed_dropout(model, layout, sharded=False)
        return
    decoder = model.get_submodule(parts.decoder)
    dropouts = {module for module in model.modules() if isinstance(module, nn.Dropout) and module.p > 0}
    within = dropouts & set(decoder.modules())
    if within or _has_functional_dropout(decoder):
        seed_dropout(decoder, layout, sharded=False)
    for module in dropouts - within:
        seed_dropout(module, layout, sharded=False)


def _has_functional_dropout(decoder: Any) -> bool:
    """Whether the decoder draws random numbers in training, other than in `nn.Dropout` modules."""
    names = ("attention_dropout", "dropout")
    rates = (getattr(module, name, 0) for module in decoder.modules() for name in names)
    return any(isinstance(rate, int | float) and rate > 0 for rate in rates)

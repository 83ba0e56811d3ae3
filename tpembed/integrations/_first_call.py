"""What can be done for a model's replicated weights only at its first call, once it has all its modules."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed._replicated import keep_gradients_equal, unequal_copy
from tpembed.integrations._dropout import seed_replicated_dropout
from tpembed.integrations._lora import late_adapters

_UNCHECKED = "_tpembed_unchecked_on"


def compare_copies_at_first_call(model: nn.Module, layout: Layout) -> None:
    """Not at once, since modules may yet be added, initialised or loaded."""
    if layout.size > 1 and _UNCHECKED not in vars(model):
        vars(model)[_UNCHECKED] = layout
        model.register_forward_pre_hook(_compare_once)


def _compare_once(model: Any, args: object) -> None:
    layout = getattr(model, _UNCHECKED)
    if layout is None or torch.compiler.is_compiling() or Ranks.tp_peers(layout).capturing():
        return
    # The hook for late adapters compares too, and knows a better remedy.
    if "_tpembed_parts" in vars(model) and late_adapters(model):
        return
    if name := unequal_copy(model, layout):
        raise ValueError(
            f"{name} is replicated, but differs between ranks {dist.get_process_group_ranks(layout.group)}; "
            "give TP peers the same seed wherever they create or initialise a layer that is not sharded"
        )
    if parts := vars(model).get("_tpembed_parts"):
        # For modules that were added after `parallelize`.
        keep_gradients_equal(model, layout)
        seed_replicated_dropout(model, parts, layout)
    vars(model)[_UNCHECKED] = None

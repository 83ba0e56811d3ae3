"""Checking that every TP rank starts with the same copy of each weight that is not sharded."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._collectives import from_first_rank
from tpembed.distributed._layout import Layout, local
from tpembed.distributed._mesh import tp_dim
from tpembed.distributed._ranks import Ranks
from tpembed.distributed._replicated import keep_gradients_equal
from tpembed.integrations._dropout import seed_replicated_dropout
from tpembed.integrations._lora import late_adapters

_UNCHECKED = "_tpembed_unchecked_on"


def compare_copies_at_first_call(model: nn.Module, layout: Layout) -> None:
    """Not at once, since modules may yet be added, initialised or loaded."""
    if layout.size > 1 and _UNCHECKED not in vars(model):
        vars(model)[_UNCHECKED] = layout
        model.register_forward_pre_hook(_compare_once)


@torch.no_grad()
def unequal_copy(model: nn.Module, layout: Layout) -> str | None:
    """The name of a replicated parameter that differs between the TP ranks, if one does. Call it on all of them."""
    names, differences = [], []
    for name, weight in layers_weights(model):
        if tp_shards(weight) == 1 and (own := local(weight)).numel() and not own.is_meta:
            # As bytes, so that a NaN equals itself.
            own = own.to(layout.device(None)).contiguous().view(-1).view(torch.uint8)
            names.append(name)
            differences.append((own != from_first_rank(own, layout)).any())
    if not names:
        return None
    counts = torch.stack(differences).int()
    dist.all_reduce(counts, group=layout.group)
    return next((name for name, count in zip(names, counts.tolist(), strict=True) if count), None)


def layers_weights(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters as the layers see them. Under DeepSpeed, `named_parameters` gives shards as plain tensors."""
    return ((name, attrgetter(name)(model)) for name, _ in model.named_parameters())


def tp_shards(weight: torch.Tensor) -> int:
    if not isinstance(weight, DTensor) or (dim := tp_dim(weight.device_mesh)) is None:
        return 1
    return 1 if weight.placements[dim].is_replicate() else weight.device_mesh.size(dim)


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

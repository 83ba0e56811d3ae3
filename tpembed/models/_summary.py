"""A short text summary of how a model is sharded."""

import re
from collections import Counter

from torch import nn

from tpembed._units import in_units
from tpembed.distributed._layout import layers_weights, local, tp_shards
from tpembed.models._decoder import describe, describe_splitting, is_replayed
from tpembed.models._state import ParallelState
from tpembed.nn._block import Block

_MOST_NAMES = 16


def summary(model: nn.Module) -> str:
    """Describe what is sharded over the TP ranks, what is not and why, and the memory of this rank's weights.

    It does not communicate, so one rank may call it alone.
    """
    sizes: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    held = trainable = 0
    ranks = 1
    for (name, weight), parameter in zip(layers_weights(model), model.parameters(), strict=True):
        shards = tp_shards(weight)
        ranks = max(ranks, shards)
        sizes[shards > 1][_kind(name)] += weight.numel() * weight.element_size()
        own = local(parameter.detach()).nbytes
        held += own
        trainable += own * parameter.requires_grad
    lines = [
        f"{title} ({in_units(kinds.total())}): {_listed(kinds)}"
        for title, kinds in ((f"Sharded over {ranks} TP ranks", sizes[True]), ("Not sharded over TP", sizes[False]))
        if kinds
    ]
    ways = []
    for module in model.modules():
        if (state := ParallelState.of(module)) and state.plan:
            lines += [f"  {what} stays replicated, because {why}" for what, why in state.plan.replicated.items()]
            if state.plan.decoder is not None and state.plan.head is not None and state.plan.loss is None:
                ways.append("The loss is not fused, because the model has a forward of its own")
            if state.plan.layer is not None and state.plan.decoder is not None:
                ways.append(describe(decoder := module.get_submodule(state.plan.decoder), state.unfused))
                if state.layout.size > 1:
                    ways.append(describe_splitting(decoder))
                if is_replayed(decoder):
                    ways.append("CUDA graphs: the layers are being replayed")
    blocks = [(name, each) for name, each in model.named_modules() if isinstance(each, Block)]
    if changed := [(name, change) for name, block in blocks if (change := block._change())]:
        (name, change), rest = changed[0], len(changed) - 1
        lines.append(f"  {name or 'the model'} takes the slower, gathered way, because {change}")
        lines += [f"  So do {rest} more of the {len(blocks)} blocks"] * bool(rest)
    lines += ways
    whole = sum(kinds.total() for kinds in sizes.values())
    lines.append(
        f"Weights on this rank: {in_units(held)} of {in_units(whole)}, {in_units(trainable)} of them trainable"
    )
    return "\n".join(lines)


def _kind(name: str) -> str:
    """A parameter's module, named so that all layers share the name: `model.layers.3.mlp.up_proj` is `mlp.up_proj`."""
    if adapter := re.search(r"\.(lora_[AB])\.", name):
        return adapter[1]
    name = re.sub(r"(\.base_layer)?\.weight$", "", name).replace(".base_layer", "")
    return re.sub(r"^.*\.[0-9]+\.|^(base_model\.|model\.)+", "", name)


def _listed(kinds: Counter[str]) -> str:
    """Join the first `_MOST_NAMES` names, leaving out a bias whose weight is listed."""
    names = [name for name in kinds if not (name.endswith(".bias") and name.removesuffix(".bias") in kinds)]
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")

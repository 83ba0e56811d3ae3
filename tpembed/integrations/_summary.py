"""A few lines on how a model is laid out."""

import re
from collections import Counter

from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._layout import local
from tpembed.distributed._mesh import DATA_DIMS

_MOST_NAMES = 16


def summary(model: nn.Module) -> str:
    """What is sharded over the TP ranks, what is not and why, and the memory of this rank's weights.

    It does not communicate, so one rank may call it alone.
    """
    sizes: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    held = trainable = 0
    ranks = 1
    for name, parameter in model.named_parameters():
        shards = _tp_shards(parameter)
        ranks = max(ranks, shards)
        sizes[shards > 1][_kind(name)] += parameter.numel() * parameter.element_size()
        own = local(parameter.detach()).nbytes
        held += own
        trainable += own * parameter.requires_grad
    lines = [
        f"{title} ({_amount(kinds.total())}): {_listed(kinds)}"
        for title, kinds in ((f"Sharded over {ranks} TP ranks", sizes[True]), ("Not sharded over TP", sizes[False]))
        if kinds
    ]
    for module in model.modules():
        if parts := vars(module).get("_tpembed_parts"):
            lines += [f"  {what} stays replicated, because {why}" for what, why in parts.left_alone.items()]
    whole = sum(kinds.total() for kinds in sizes.values())
    lines.append(f"Weights on this rank: {_amount(held)} of {_amount(whole)}, {_amount(trainable)} of them trainable")
    return "\n".join(lines)


def _tp_shards(parameter: nn.Parameter) -> int:
    if not isinstance(parameter, DTensor) or parameter.placements[-1].is_replicate():
        return 1
    mesh = parameter.device_mesh
    return 1 if (mesh.mesh_dim_names or ("tp",))[-1] in DATA_DIMS else mesh.size(-1)


def _kind(name: str) -> str:
    """A parameter's module, named so that all layers share the name: `model.layers.3.mlp.up_proj` is `mlp.up_proj`."""
    if adapter := re.search(r"\.(lora_[AB])\.", name):
        return adapter[1]
    name = re.sub(r"(\.base_layer)?\.weight$", "", name).replace(".base_layer", "")
    return re.sub(r"^.*\.[0-9]+\.|^(base_model\.|model\.)+", "", name)


def _listed(kinds: Counter[str]) -> str:
    """A bias goes without saying where its weight is listed."""
    names = [name for name in kinds if not (name.endswith(".bias") and name.removesuffix(".bias") in kinds)]
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _amount(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 3)
    return f"{size / 1024**power:.1f} {'KMG'[power - 1]}iB"

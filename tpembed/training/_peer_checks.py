"""Comparing TP peers' batches and replicated weights. Unlike `check_ranks`, these are cheap enough to be always on."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from tpembed.distributed._layout import Layout, layers_weights, local, tp_shards
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._checksum import checksum
from tpembed.distributed.agreement._protocol import agree


@torch.compiler.disable
def check_same_batch(args: tuple[Any, ...], kwargs: dict[str, Any], layout: Layout) -> None:
    """Raise if TP peers pass a model different ids, which would mix their results without an error."""
    total = torch.zeros((), dtype=torch.int64, device=layout.device(None))
    for value in tree_leaves((args, [kwargs[name] for name in sorted(kwargs)])):
        if isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex()):
            total = total * 1000003 + checksum(value.long()).to(total.device)
    if _first_unequal({"the batch": total}, layout):
        raise ValueError(
            f"ranks {dist.get_process_group_ranks(layout.group)} share the model's layers but got different batches; "
            "read from the loader that accelerator.prepare returns, or split and seed the data by "
            "tpembed.data_rank(mesh)"
        )


@torch.no_grad()
def unequal_copy(model: nn.Module, layout: Layout) -> str | None:
    """The name of a replicated parameter that differs between the TP ranks, if one does. Call it on all of them."""
    copies = {name: local(weight) for name, weight in layers_weights(model) if tp_shards(weight) == 1}
    device = layout.device(None)
    return _first_unequal({name: checksum(own).to(device) for name, own in copies.items() if not own.is_meta}, layout)


def _first_unequal(checksums: dict[str, torch.Tensor], layout: Layout) -> str | None:
    def read() -> dict[str, int]:
        return dict(zip(checksums, torch.stack(list(checksums.values())).tolist(), strict=True)) if checksums else {}

    def compare(by_rank: dict[int, dict[str, int]]) -> str | None:
        names = (name for own in by_rank.values() for name in own)
        return next((name for name in names if len({own.get(name) for own in by_rank.values()}) > 1), None)

    return agree(Ranks.tp_peers(layout), read, compare)

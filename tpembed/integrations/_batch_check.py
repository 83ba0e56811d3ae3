"""Catching TP peers that read different batches, which would mix their results without an error.

This is the part of `check_ranks` that is cheap enough to be always on where a framework supplies the batches.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from tpembed.distributed._checksum import checksum
from tpembed.distributed._collectives import stack_ranks
from tpembed.distributed._layout import Layout


def check_batches_agree(model: nn.Module, layout: Layout) -> None:
    """Make the model raise if TP peers pass it different ids, as they may from a loader that was not prepared."""
    if layout.size > 1 and "_tpembed_batch_layout" not in vars(model):
        vars(model)["_tpembed_batch_layout"] = layout
        model.register_forward_pre_hook(_compare_with_peers, with_kwargs=True)


@torch.compiler.disable
def _compare_with_peers(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # The host waits for the answer, which each step of `generate` should not have to.
    if not model.training and kwargs.get("labels") is None:
        return
    layout = vars(model)["_tpembed_batch_layout"]
    total = torch.zeros((), dtype=torch.int64, device=layout.device(None))
    for value in tree_leaves((args, [kwargs[name] for name in sorted(kwargs)])):
        if isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex()):
            total = total * 1000003 + checksum(value.long()).to(total.device)
    if (stack_ranks(total, layout.group, layout.size) != total).any():
        raise ValueError(
            f"ranks {dist.get_process_group_ranks(layout.group)} share the model's layers but got different batches; "
            "read from the loader that accelerator.prepare returns, or split and seed the data by "
            "tpembed.data_rank(mesh)"
        )

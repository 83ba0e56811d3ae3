"""The loss divisor that gives every token of a step the same weight, across micro-batches and replicas."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._mesh import data_dims, data_rank
from tpembed.distributed._ranks import Ranks


def token_divisor(
    labels: torch.Tensor | Iterable[torch.Tensor],
    mesh: DeviceMesh | None,
    *,
    ignore_index: int = -100,
    shift: bool = True,
) -> torch.Tensor:
    """Count a step's labelled tokens, averaged over the replicas. Pass the result as `num_items_in_batch`.

    Args:
        labels: This replica's labels for the step: one tensor, or one for each micro-batch.
        shift: Leave out each sequence's first label, as a Hugging Face model does. False for `shift_labels`.
    """
    batches = [labels] if isinstance(labels, torch.Tensor) else list(labels)
    if not batches:
        raise ValueError("token_divisor needs the labels of at least one micro-batch")
    count = torch.stack([((batch[..., 1:] if shift else batch) != ignore_index).sum() for batch in batches]).sum()
    if data_dims(mesh):
        replicas = Ranks.replicas(mesh)
        count = count.to(replicas.device)
        for group in replicas.groups:
            dist.all_reduce(count, group=group)
    # With nothing to count, the loss is 0 / 1.
    return count.clamp(min=1) / data_rank(mesh)[1]

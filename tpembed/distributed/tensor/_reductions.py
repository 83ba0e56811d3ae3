"""Norms and sums of whole tensors, from the ranks' parts. Tensors of one layout share a collective."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tpembed._dtypes import math_dtype
from tpembed.distributed._collectives import all_gather
from tpembed.distributed._layout import sharded_over
from tpembed.distributed._mesh import mesh_device


def by_layout(tensors: Sequence[torch.Tensor]) -> list[tuple[list[int], list[torch.Tensor]]]:
    """Group the tensors that are split over the same ranks and have one device and dtype: their indices and parts."""
    found: dict[Any, tuple[list[int], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    # Asking a mesh for its groups is slow.
    known: dict[Any, tuple[dist.ProcessGroup, ...]] = {}
    for index, tensor in enumerate(tensors):
        part = tensor
        groups: tuple[dist.ProcessGroup, ...] = ()
        if isinstance(tensor, DTensor):
            part, key = tensor._local_tensor, (id(tensor._spec.mesh), tensor._spec.placements)
            groups = known[key] if key in known else known.setdefault(key, sharded_over(tensor))
        indices, parts = found[groups, part.device, part.dtype]
        indices.append(index)
        parts.append(part)
    return list(found.values())


def reduce_each(
    parts: list[torch.Tensor], like: torch.Tensor, order: float | None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A vector of each whole tensor's norm, or without an `order` its sum, in at least fp32.

    Args:
        parts: One group from `by_layout`.
        like: One of the group's tensors.
    """
    wide, device = math_dtype(dtype or parts[0].dtype), parts[0].device
    if order is None:
        values = torch.stack([each.sum(dtype=wide) for each in parts])
    else:
        # The infinity norm of an empty tensor is an error, so an empty shard counts as a zero.
        filled = [each if each.numel() else each.new_zeros(1) for each in parts]
        values = torch.stack(torch._foreach_norm(filled, order, dtype=None if parts[0].is_complex() else wide))
    for group in sharded_over(like):
        assert isinstance(like, DTensor)
        gathered = all_gather(values.to(mesh_device(like.device_mesh)), group, group.size()).view(group.size(), -1)
        values = gathered.sum(0) if order is None else torch.linalg.vector_norm(gathered, order, dim=0)
    return values.to(device)

"""Gathering results, so that each sample counts once."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import IterableDatasetShard
from accelerate.state import GradientState
from accelerate.utils import recursively_apply
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._collectives import all_gather
from tpembed.distributed._mesh import mesh_device
from tpembed.distributed._ranks import Ranks


def samples_to_keep(state: GradientState) -> int | None:
    """How many of all replicas' samples in the present batch are not padding, if some are."""
    if not state.end_of_dataloader:
        return None
    if state.remainder < 0 and isinstance(state.active_dataloader.dataset, IterableDatasetShard):
        warnings.warn(
            "gather_for_metrics may count samples that were repeated to fill the replicas' last batch; "
            "give the IterableDataset a __len__ and at most one worker",
            stacklevel=3,
        )
    return state.remainder if state.remainder > 0 else None


def gather_over_replicas(data: Any, mesh: DeviceMesh, as_objects: bool, keep: int | None) -> Any:
    """All-gather over the replicas, concatenating tensors on their first dimension or lists, and keep `keep` items."""
    groups = Ranks.replicas(mesh).groups
    leaves: list[Any] = []
    recursively_apply(leaves.append, data, test_type=_is_leaf)
    if as_objects or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        for group in groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, data, group=group)
            data = [item for part in parts for item in part]
        return data if keep is None else data[:keep]

    def join(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        for group in groups:
            tensor = all_gather(tensor.detach().to(mesh_device(mesh)), group, group.size()).flatten(0, 1)
        return tensor[:keep]

    return recursively_apply(join, data)


def _is_leaf(value: Any) -> bool:
    """Accept everything: `recursively_apply` calls this only for values that are not containers."""
    return True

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
from tpembed.distributed._mesh import data_rank, mesh_device
from tpembed.distributed._ranks import Ranks
from tpembed.integrations.accelerate._data import samples_a_round
from tpembed.integrations.accelerate._streams import DispatchedStream


def real_samples(state: GradientState, replicas: int) -> list[int | None]:
    """How many samples of each replica's present batch are not padding. `None` stands for all of them."""
    loader = state.active_dataloader
    if loader is not None and isinstance(stream := loader.dataset, DispatchedStream) and stream.recent_counts:
        size, counts = stream.batch_size, stream.recent_counts[-1 if state.end_of_dataloader else 0]
    elif state.end_of_dataloader and state.remainder > 0:
        size = (samples_a_round(loader) or 0) // replicas
        counts = [max(state.remainder - replica * size, 0) for replica in range(replicas)]
    else:
        if state.end_of_dataloader and state.remainder < 0 and isinstance(loader.dataset, IterableDatasetShard):
            warnings.warn(
                "gather_for_metrics may count samples that were repeated to fill the replicas' last batch; "
                "leave dispatch_batches unset, or give the IterableDataset a __len__ and at most one worker",
                stacklevel=3,
            )
        return [None] * replicas
    return [count if count < size else None for count in counts]


def gather_over_replicas(data: Any, mesh: DeviceMesh, as_objects: bool, counts: list[int | None]) -> Any:
    """Concatenate the first `counts` items of each replica's lists, or of its tensors on their first dimension."""
    groups = Ranks.replicas(mesh).groups
    leaves: list[Any] = []
    recursively_apply(leaves.append, data, test_type=_is_leaf)
    if as_objects or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        if (count := counts[data_rank(mesh)[0]]) is not None:
            data = list(data)[:count] if groups else data[:count]
        for group in groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, data, group=group)
            data = [item for part in parts for item in part]
        return data

    def join(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        for group in groups:
            tensor = all_gather(tensor.detach().to(mesh_device(mesh)), group, group.size()).flatten(0, 1)
        if all(count is None for count in counts):
            return tensor
        return torch.cat([part[:count] for part, count in zip(tensor.tensor_split(len(counts)), counts, strict=True)])

    return recursively_apply(join, data)


def _is_leaf(value: Any) -> bool:
    """Accept everything: `recursively_apply` calls this only for values that are not containers."""
    return True

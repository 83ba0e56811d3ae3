"""Batches that TP peers share, and results that count each replica once."""

import warnings
from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from accelerate.state import GradientState
from accelerate.utils import recursively_apply, send_to_device
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._collectives import stack_ranks
from tpembed.distributed._layout import Layout
from tpembed.distributed._mesh import DATA_DIMS, mesh_device


class SharedBatches(DataLoaderShard):
    """A prepared loader that gives all TP peers the first one's batches."""

    def __init__(self, loader: Any, layout: Layout) -> None:
        # One state for both, since the accelerator saves and restores the loader that it made.
        self.__dict__ = vars(loader)
        self._layout = layout

    def __iter__(self) -> Iterator[Any]:
        return from_first_peer(super().__iter__(), self._layout, self.device)

    def begin(self) -> None:
        super().begin()
        # Accelerate counts on dispatching a stream's batches, and otherwise misses the samples that pad the last.
        if isinstance(shard := self.dataset, IterableDatasetShard):
            self.remainder = 0 if shard.drop_last else -1
            # Each worker pads a batch of its own.
            if not shard.drop_last and isinstance(shard.dataset, Sized) and self.num_workers <= 1:
                total = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
                self.remainder = len(shard.dataset) % total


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


def from_first_peer(batches: Iterator[Any], layout: Layout, device: torch.device | None) -> Iterator[Any]:
    """Equal indices would not be enough: a dataset or collator may draw random numbers, and workers' seeds differ."""
    for batch in batches:
        if layout.size > 1:
            # A pickled GPU tensor would arrive on the sender's GPU.
            parcel = [send_to_device(batch, "cpu") if layout.rank == 0 else None]
            dist.broadcast_object_list(parcel, group=layout.group, group_src=0, device=layout.device(None))
            batch = parcel[0] if layout.rank > 0 else batch
            # On the sender too, since a tokenizer's `BatchEncoding` moves in place.
            batch = batch if device is None else send_to_device(batch, device)
        yield batch


def gather_over_replicas(data: Any, mesh: DeviceMesh, as_objects: bool, keep: int | None) -> Any:
    """The replicas' tensors joined along their first dimension, or their lists joined, cut to `keep` items."""
    groups = [mesh.get_group(dim) for dim in reversed(DATA_DIMS) if mesh[dim].size() > 1]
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
            tensor = stack_ranks(tensor.detach().to(mesh_device(mesh)), group, group.size()).flatten(0, 1)
        return tensor[:keep]

    return recursively_apply(join, data)


def _is_leaf(value: Any) -> bool:
    """`recursively_apply` asks only about what is not a container."""
    return True

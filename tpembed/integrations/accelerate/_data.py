"""Batches that TP peers share."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from accelerate.utils import send_to_device

from tpembed.distributed._layout import Layout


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

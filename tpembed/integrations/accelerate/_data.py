"""Batches that TP peers share."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from accelerate.utils import send_to_device

from tpembed.checkpoint._rank_state import take_first_peers_random_state
from tpembed.distributed._layout import Layout
from tpembed.integrations.accelerate._streams import DispatchedStream


class SharedBatches(DataLoaderShard):
    """A prepared data loader that broadcasts the first TP rank's batches to its peers."""

    def __init__(self, loader: Any, layout: Layout) -> None:
        # Share the wrapped loader's attributes, since the accelerator saves and restores the loader that it made.
        self.__dict__ = vars(loader)
        self._layout = layout

    def __iter__(self) -> Iterator[Any]:
        # `set_seed(device_specific=True)` seeds by rank, but peers must draw the same masks and noise for their batch.
        take_first_peers_random_state(self._layout)
        if isinstance(self.dataset, DispatchedStream):
            yield from super().__iter__()
        else:
            yield from from_first_peer(super().__iter__(), self._layout, self.device)

    def begin(self) -> None:
        super().begin()
        # With `dispatch_batches=False`, Accelerate does not count the padding in an iterable dataset's last batch.
        if isinstance(shard := self.dataset, IterableDatasetShard):
            self.remainder = 0 if shard.drop_last else -1
            # With several workers the count is unknown, since each pads a batch of its own.
            if not shard.drop_last and isinstance(shard.dataset, Sized) and self.num_workers <= 1:
                self.remainder = len(shard.dataset) % (samples_a_round(self) or 1)


def samples_a_round(loader: Any) -> int | None:
    """How many samples all replicas together get from a prepared loader at a time, if its batches have one size."""
    if isinstance(shard := loader.dataset, IterableDatasetShard):
        return shard.batch_size * (1 if shard.split_batches else shard.num_processes)
    try:
        return loader.total_batch_size
    except (AttributeError, TypeError):
        return None


def from_first_peer(batches: Iterator[Any], layout: Layout, device: torch.device | None) -> Iterator[Any]:
    """Broadcast the first TP rank's batches, since a dataset or collator may be random and workers' seeds differ."""
    for batch in batches:
        if layout.size > 1:
            # Send from the CPU, since a pickled GPU tensor would arrive on the sender's GPU.
            parcel = [send_to_device(batch, "cpu") if layout.rank == 0 else None]
            dist.broadcast_object_list(parcel, group=layout.group, group_src=0, device=layout.device(None))
            batch = parcel[0] if layout.rank > 0 else batch
            # The sender moves its batch too, since a tokenizer's `BatchEncoding` went to the CPU in place.
            batch = batch if device is None else send_to_device(batch, device)
        yield batch

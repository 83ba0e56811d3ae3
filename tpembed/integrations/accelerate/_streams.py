"""Dealing out an `IterableDataset` to replicas from one reader, as Accelerate does by default to processes.

Replicas that read it themselves could see it in different orders, or come to its end at different times.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from accelerate.utils import DataLoaderConfiguration, send_to_device
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader

from tpembed.distributed._mesh import data_rank, mesh_device

_READING_OPTIONS = (
    "drop_last",
    "generator",
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)
# How many of a batch's samples are not padding, and the batch.
_Counted = tuple[int, Any]


def dispatched(
    loader: DataLoader[Any], mesh: DeviceMesh, config: DataLoaderConfiguration, device: torch.device | None
) -> DataLoaderShard:
    """A loader of this replica's batches. Its dataset does the work, so `skip_first_batches` can rebuild it."""
    stream = DispatchedStream(loader, mesh, config.split_batches)
    options = {"batch_size": stream.batch_size, "collate_fn": itemgetter(0), "pin_memory": loader.pin_memory}
    return DataLoaderShard(stream, device, _non_blocking=config.non_blocking, **options)


class DispatchedStream(IterableDatasetShard):
    """Gives each of a replica's batches `batch_size` times, so that its length and its loader's are the usual ones."""

    def __init__(self, loader: DataLoader[Any], mesh: DeviceMesh, split_batches: bool) -> None:
        (replica, replicas), size = data_rank(mesh), loader.batch_size
        if split_batches and (size is None or size % replicas):
            raise ValueError(f"split_batches=True needs a batch size that {replicas} replicas divide, not {size}")
        size = size and size // (replicas if split_batches else 1)
        super().__init__(loader.dataset, size or 1, loader.drop_last, replicas, replica)
        options = {name: getattr(loader, name) for name in _READING_OPTIONS}
        self._reader = DataLoader(loader.dataset, size, collate_fn=partial(_fill, loader.collate_fn, size), **options)
        self._device = mesh_device(mesh)
        #: For the last two rounds, since a loader reads one ahead: how many of each replica's samples are not padding.
        self.recent_counts: deque[list[int]] = deque(maxlen=2)
        self.num_examples = 0

    def __iter__(self) -> Iterator[Any]:
        self.num_examples = 0
        # The first rank's TP peers read too, so that their random states stay equal to its.
        rounds = self._rounds() if self.process_index == 0 else iter(())
        while True:
            parcel = [send_to_device(next(rounds, None), "cpu")]
            dist.broadcast_object_list(parcel, src=0, device=self._device)
            if parcel[0] is None:
                return
            self.recent_counts.append([count for count, _ in parcel[0]])
            self.num_examples += sum(self.recent_counts[-1])
            yield from [parcel[0][self.process_index][1]] * self.batch_size

    def _rounds(self) -> Iterator[list[_Counted]]:
        """A batch for each replica. The epoch's first batches fill up the last round."""
        batches = iter(self._reader)
        present = list(islice(batches, self.num_processes))
        # A copy, since the program may change a batch.
        first = copy.deepcopy(present)
        while len(present) >= (self.num_processes if self.drop_last else 1):
            yield present + [(0, batch) for _, batch in islice(cycle(first), self.num_processes - len(present))]
            present = list(islice(batches, self.num_processes))


def _fill(collate: Callable[[Any], Any], size: int | None, samples: Any) -> _Counted:
    """Repeat a short batch's samples, since replicas must gather results of one size. Each worker may end with one."""
    if size is None:
        return 1, collate(samples)
    return len(samples), collate(list(islice(cycle(samples), size)))

"""Checksums of the training batches between two comparisons, so that the next one covers them too."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._batches import SAME_BATCHES, comparable_tensors
from tpembed.distributed.agreement._protocol import Channel, agree


class BatchHistory:
    """The checksums stay on the device, so the host does not wait for them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sums: dict[torch.device, list[torch.Tensor]] = {}

    def record(self, inputs: Any) -> None:
        for ids in comparable_tensors(inputs, Ranks.tp_peers(self._layout)):
            if not ids.is_floating_point():
                # The running sums make it depend on the order.
                self._sums.setdefault(ids.device, []).append(ids.flatten().cumsum(0).sum())

    def take(self) -> tuple[list[int], int]:
        """The TP peers, and one checksum of all that has been recorded. The history is then empty."""
        sums, self._sums = [torch.stack(each).tolist() for each in self._sums.values()], {}
        return dist.get_process_group_ranks(self._layout.group), zlib.crc32(repr(sums).encode())


def check_histories(histories: Iterable[BatchHistory], ranks: Channel) -> None:
    """Raise on all `ranks` if TP peers among them have recorded different batches."""

    def compare(by_rank: dict[int, list[tuple[list[int], int]]]) -> None:
        firsts: dict[object, int] = {}
        for taken in by_rank.values():
            for number, (peers, checksum) in enumerate(taken):
                if firsts.setdefault((number, *peers), checksum) != checksum:
                    raise ValueError(
                        f"ranks {peers} share the model's layers but got different batches at an earlier training "
                        f"step, so go back to the last checkpoint; {SAME_BATCHES}"
                    )

    agree(ranks, lambda: [each.take() for each in histories], compare)

"""What TP peers have done between two comparisons, so that the next one covers that too."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._batches import SAME_BATCHES, comparable_tensors
from tpembed.distributed.agreement._protocol import Channel, agree
from tpembed.distributed.agreement._writes import UNEVEN_WRITES, take_writes

_FACTOR = 1_000_003


class BatchHistory:
    """Checksums of the training batches. They stay on the device, so the host does not wait for them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sums: dict[torch.device, torch.Tensor] = {}

    def record(self, inputs: Any) -> None:
        for ids in comparable_tensors(inputs, Ranks.tp_peers(self._layout)):
            if not ids.is_floating_point():
                # The running sums and the factor make it depend on the order of the ids, and of the batches.
                checksum, earlier = ids.flatten().cumsum(0).sum(), self._sums.get(ids.device)
                self._sums[ids.device] = checksum if earlier is None else checksum.add_(earlier, alpha=_FACTOR)

    def check(self) -> None:
        """Compare it between the TP peers."""
        check_histories([self], Ranks.tp_peers(self._layout))

    def take(self) -> tuple[list[int], int, int]:
        """The TP peers, one checksum of the batches, and the number of writes to weights. The history is then empty."""
        checksum, self._sums = sum(map(int, self._sums.values())), {}
        group = self._layout.group
        return dist.get_process_group_ranks(group), checksum, take_writes(group)


def check_histories(histories: Iterable[BatchHistory], ranks: Channel) -> None:
    """Raise on all `ranks` if TP peers among them have different histories."""

    def compare(by_rank: dict[int, list[tuple[list[int], int, int]]]) -> None:
        firsts: dict[object, tuple[int, int]] = {}
        for taken in by_rank.values():
            for number, (peers, checksum, writes) in enumerate(taken):
                first_checksum, first_writes = firsts.setdefault((number, *peers), (checksum, writes))
                if writes != first_writes:
                    raise ValueError(f"ranks {peers} {UNEVEN_WRITES}")
                if checksum != first_checksum:
                    raise ValueError(
                        f"ranks {peers} share the model's layers but got different batches at an earlier training "
                        f"step, so go back to the last checkpoint; {SAME_BATCHES}"
                    )

    agree(ranks, lambda: [each.take() for each in histories], compare)

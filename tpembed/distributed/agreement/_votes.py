"""The cheapest way for TP ranks to choose their next collectives together: one all-reduce of one number."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from tpembed.distributed._layout import Layout

# Each question's votes are counted in this many bits.
_BITS = 20


def on_all_ranks(answers: Sequence[bool], layout: Layout) -> list[bool]:
    """For up to three questions, whether every TP rank says yes. The host waits for the device."""
    if layout.size == 1:
        return list(answers)
    against = sum((not answer) << _BITS * place for place, answer in enumerate(answers))
    votes = torch.full((1,), against, dtype=torch.int64, device=layout.device(None))
    dist.all_reduce(votes, group=layout.group)
    total = int(votes)
    return [(total >> _BITS * place) % (1 << _BITS) == 0 for place in range(len(answers))]

"""Checking, while a model is set up, that the ranks were given the same shapes and settings."""

from typing import Any

import torch.distributed as dist

from tpembed.distributed._layout import Layout


def check_peers_agree(subject: str, layout: Layout, /, **settings: object) -> None:
    """Raise on every TP peer if any of them has other `settings`, which would hang or mix their results."""
    if layout.size == 1:
        return
    own = {"kind": subject, "sequence_parallel": layout.sequence_parallel, **settings}
    peers: list[Any] = [None] * layout.size
    dist.all_gather_object(peers, {name: repr(value) for name, value in own.items()}, group=layout.group)
    ranks = dist.get_process_group_ranks(layout.group)
    for name in peers[0]:
        for rank, theirs in zip(ranks, peers, strict=True):
            if theirs.get(name) != peers[0][name]:
                raise ValueError(
                    f"the ranks disagree on {subject}: {name} is {peers[0][name]} on rank {ranks[0]}, "
                    f"but {theirs.get(name)} on rank {rank}"
                )

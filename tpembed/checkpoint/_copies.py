"""Checking that ranks hold equal copies of whatever a checkpoint stores only once."""

import math
import zlib

import torch

from tpembed.checkpoint._storage._files import Progress, blocks_of, bytes_of
from tpembed.distributed._layout import local, sharded_over
from tpembed.distributed.agreement._checksum import checksum
from tpembed.distributed.agreement._weights import SAME_UPDATES


def has_copies(tensor: torch.Tensor, ranks: int) -> bool:
    return ranks > math.prod(group.size() for group in sharded_over(tensor))


def fingerprint(tensor: torch.Tensor, progress: Progress) -> int:
    """A checksum of this rank's part, computed where it lies. It compares only with others from that kind of device."""
    shard = local(tensor.detach())
    if shard.device.type != "cpu":
        return int(checksum(shard))
    # On a CPU, this is many times faster than `checksum`, and needs less memory.
    total = 0
    for block in blocks_of(shard):
        total = zlib.crc32(bytes_of(block), total)
        progress(block.nbytes)
    return total


def unequal_copies(name: str, first: int, other: int, tp_peers: bool) -> ValueError:
    if not name.startswith("model/"):
        remedy = "an optimizer's state must be a DTensor, or whole and equal on all ranks"
    elif tp_peers:
        remedy = (
            "TP peers must build it from one seed, get the same batches and change it alike, and where kernels are "
            "not deterministic, tpembed.parallelize keeps their gradients equal"
        )
    else:
        remedy = (
            "the replicas are not synchronized: build them from one seed, and call tpembed.data_parallel(model, mesh) "
            f"or average the gradients yourself. If you do, {SAME_UPDATES}"
        )
    return ValueError(
        f"{name} differs between ranks {first} and {other}, and a checkpoint would keep only one copy; {remedy}. "
        "Nothing was written; tpembed.full_state_dict(model) gives each rank its own weights"
    )

"""Checking that replicas are about to make the same collective.

A model's layers have equal sizes, so a collective cannot tell that one rank means this layer and another the next.
"""

import zlib

import torch
import torch.distributed as dist

from tpembed.distributed._collectives import all_gather

# A device-side assertion takes at most 254 characters.
_PROBLEM = (
    "data-parallel replicas are out of step. They must freeze the same parameters and run as many backward passes "
    "outside no_sync, so a pass that fails on one ends the job. To skip layers on some replicas, use dp_shard=1"
)


class Lockstep:
    """The ranks along one data-parallel dimension."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.size, self._device = group, group.size(), device
        # A stream of its own, so that neither the host nor the model's kernels wait for the answer.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def check(self, action: str, details: object = None) -> None:
        """Fail on all the ranks unless they pass the same arguments. On a GPU that is a device-side assertion."""
        tag = zlib.crc32(f"{action} {details}".encode())
        if self._stream is None:
            if not self._all_have(tag):
                raise RuntimeError(f"{_PROBLEM}. Rank {dist.get_rank()} was about to {action}")
        elif not torch.cuda.is_current_stream_capturing():
            with torch.cuda.stream(self._stream):
                torch._assert_async(self._all_have(tag), f"tpembed: {_PROBLEM}")

    def _all_have(self, tag: int) -> torch.Tensor:
        return (all_gather(torch.full((), tag, device=self._device), self.group, self.size) == tag).all()

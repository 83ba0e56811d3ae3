"""Checking that replicas are about to make the same collective.

A model's layers have equal sizes, so a collective cannot tell that one rank means this layer and another the next.
"""

import zlib

import torch
import torch.distributed as dist

from tpembed.distributed._collectives import all_gather


class Lockstep:
    """The ranks along one data-parallel dimension.

    Args:
        problem: The error's cause and remedy. A device-side assertion has room for 240 characters.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, problem: str) -> None:
        self.group, self.size, self._device, self._problem = group, group.size(), device, problem
        # A stream of its own, so that neither the host nor the model's kernels wait for the answer.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def check(self, action: str, details: object = None) -> None:
        """Fail on all the ranks unless they pass the same arguments. On a GPU that is a device-side assertion."""
        tag = zlib.crc32(f"{action} {details}".encode())
        if self._stream is None:
            if not self._all_have(tag):
                raise RuntimeError(f"{self._problem}. Rank {dist.get_rank()} was about to {action}")
        elif not torch.cuda.is_current_stream_capturing():
            with torch.cuda.stream(self._stream):
                torch._assert_async(self._all_have(tag), f"tpembed: {self._problem}")

    def _all_have(self, tag: int) -> torch.Tensor:
        return (all_gather(torch.full((), tag, device=self._device), self.group, self.size) == tag).all()

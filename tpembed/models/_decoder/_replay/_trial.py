"""Measuring one ordinary call of the layers, to learn whether a recording would save time and fit in memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tpembed.ops._recording import values_of

# Where the host needs a smaller share of the device's time, it stays ahead, and a replay gains nothing.
LEAST_HOST_SHARE = 0.7
# For each weight that trains: its gradient, and what an optimizer that has not stepped yet may still allocate.
_GRADIENT_BYTES, _OPTIMIZER_BYTES = 4, 12
# Of the free memory. The rest is for fragmentation, and for other processes.
_USABLE = 0.9


class Trial:
    def __init__(self, device: torch.device) -> None:
        self._device, self._host_ms, self._saved_bytes = device, 0.0, 0
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        stream, allocated = torch.cuda.current_stream(self._device), torch.cuda.memory_allocated(self._device)
        self._start.record(stream)
        start = time.perf_counter()
        yield
        self._host_ms = 1e3 * (time.perf_counter() - start)
        self._end.record(stream)
        self._saved_bytes = torch.cuda.memory_allocated(self._device) - allocated

    def favours_recording(self, decoder: Any, has_stepped: bool) -> bool:
        """A recording holds the activations' memory for good, so a step's usual peak must fit beside them."""
        self._end.synchronize()
        if self._host_ms < LEAST_HOST_SHARE * self._start.elapsed_time(self._end):
            return False
        # The head is as large as the embedding.
        weights = [*decoder.parameters(), *decoder.embed_tokens.parameters()]
        trained = sum(values_of(each).numel() for each in weights if each.requires_grad)
        copied = sum(values_of(each).nbytes for each in weights if not isinstance(each, nn.Parameter))
        # The recording's pool cannot use what the allocator has cached.
        torch.cuda.empty_cache()
        device, (free, total) = self._device, torch.cuda.mem_get_info(self._device)
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total - torch.cuda.memory_reserved(device)
        peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        # The user may have reset the allocator's peak.
        peak = max(peak, self._saved_bytes + _GRADIENT_BYTES * trained)
        needed = peak + self._saved_bytes + copied + (0 if has_stepped else _OPTIMIZER_BYTES * trained)
        return needed <= _USABLE * min(free, allowed)

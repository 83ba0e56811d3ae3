"""A step's host time and launches, from PyTorch's profiler.

The profiler can leave later launches slower, so it runs only when all the cases have been timed.
"""

import time
from collections.abc import Iterable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.case import Step
from benchmarks.records import RivalRecord

SAMPLES = 3
# A call into CUDA that takes longer than this is waiting for the device: to synchronize, or for room in its queue.
LONGEST_CALL_US = 30.0


def host_work(step: Step, device: torch.device) -> RivalRecord:
    """The least of a few samples, since the first also starts the profiler."""
    step.run(0)
    return min((_sample(step, device) for _ in range(SAMPLES)), key=lambda record: record["host_ms"])


def waiting_ms(calls: Iterable[tuple[float, float]]) -> float:
    """The time that calls with these starts and ends, in microseconds, spend waiting. They may overlap."""
    total, covered = 0.0, float("-inf")
    for start, end in sorted(calls):
        total += max(end - max(start + LONGEST_CALL_US, covered), 0)
        covered = max(covered, end)
    return total / 1e3


def _sample(step: Step, device: torch.device) -> RivalRecord:
    if device.type != "cuda":
        return RivalRecord(host_ms=_wall_ms(step, device), launches=None)
    torch.cuda.synchronize()
    # Without the CPU's activity, which would add to the time of every operator. Calls into CUDA are still listed.
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        ms = _wall_ms(step, device)
    events = profiler.events()
    calls = [each.time_range for each in events if each.device_type == DeviceType.CPU and each.name.startswith("cu")]
    launches = sum(each.device_type == DeviceType.CUDA for each in events)
    if not calls or not launches:
        raise RuntimeError("the profiler saw no work on the GPU")
    return RivalRecord(host_ms=ms - waiting_ms((each.start, each.end) for each in calls), launches=launches)


def _wall_ms(step: Step, device: torch.device) -> float:
    start = time.perf_counter()
    step.run(0)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3

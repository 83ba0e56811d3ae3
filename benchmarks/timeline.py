"""Where a step's time goes on the GPU: in compute, in traffic that nothing hides, or in waiting for the host."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.case import Step

COMPUTE, HIDDEN, EXPOSED, IDLE = "compute alone", "compute beside traffic", "exposed traffic", "idle"
STATES = COMPUTE, HIDDEN, EXPOSED, IDLE
SLICES, PLACES = 20, 12


class Kernel(NamedTuple):
    """Its times are in microseconds."""

    start: float
    end: float
    name: str

    @property
    def is_traffic(self) -> bool:
        return "nccl" in self.name.lower() or "modelled_collective" in self.name


class Span(NamedTuple):
    start: float
    end: float
    state: str
    # The last compute kernel that started before its end.
    after: str


def record(step: Step) -> list[Kernel]:
    step.run(0)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step.run(0)
        torch.cuda.synchronize()
    on_gpu = (each for each in profiler.events() if each.device_type == DeviceType.CUDA)
    return [Kernel(each.time_range.start, each.time_range.end, each.name) for each in on_gpu]


def spans(kernels: Sequence[Kernel]) -> Iterator[Span]:
    """From the first kernel's start to the last one's end, with no gaps."""
    edges = sorted((time, change, each) for each in kernels for time, change in ((each.start, 1), (each.end, -1)))
    running, after = Counter[bool](), "the start"
    for (start, change, kernel), (end, _, _) in pairwise(edges):
        running[kernel.is_traffic] += change
        if change > 0 and not kernel.is_traffic:
            after = kernel.name
        if end > start:
            state = (HIDDEN if running[True] else COMPUTE) if running[False] else EXPOSED if running[True] else IDLE
            yield Span(start, end, state, after)


def totals(found: Sequence[Span], start: float = -math.inf, end: float = math.inf) -> dict[str, float]:
    """The milliseconds in each state, between two times."""
    lengths = [(each.state, max(min(each.end, end) - max(each.start, start), 0)) for each in found]
    return {name: sum(length for state, length in lengths if state == name) / 1e3 for name in STATES}


def render(kernels: Sequence[Kernel]) -> str:
    """Milliseconds in each state: in all, in each twentieth of the step, and by the kernel before exposed traffic."""
    found = list(spans(kernels))
    first, width = found[0].start, (found[-1].end - found[0].start) / SLICES

    def row(label: str, start: float, end: float) -> str:
        return f"{label:>16}" + "".join(f"{ms:{len(name) + 2}.2f}" for name, ms in totals(found, start, end).items())

    lines = [f"{'ms':>16}" + "".join(f"  {name}" for name in STATES), row("whole step", first, found[-1].end)]
    lines += [row(f"from {at * width / 1e3:.1f}", first + at * width, first + (at + 1) * width) for at in range(SLICES)]
    exposed = sorted((each for each in found if each.state == EXPOSED), key=lambda each: each.after)
    by_kernel = [
        (name, [each.end - each.start for each in own]) for name, own in groupby(exposed, lambda each: each.after)
    ]
    for name, lengths in sorted(by_kernel, key=lambda item: -sum(item[1]))[:PLACES]:
        lines.append(f"{sum(lengths) / 1e3:8.2f} ms exposed, {len(lengths):4} times, after {name[:70]}")
    return "\n".join(lines)

"""The clocks. A sampler runs several iterations back to back, and gives the milliseconds that one took."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.case import Clock, Step

Sampler = Callable[[], float]

SAMPLE_MS = 40.0
# At its power limit the card's clock swings by several percent within a shorter sample.
SUSTAINED_MS = 130.0
# An iteration this long is a sample by itself.
LONG_MS = 100.0
MIN_ITERATIONS = 2
# Also keeps a rival that overwrites its inputs from shrinking them to zeros within a sample.
MAX_ITERATIONS = 24
GRAPH_ITERATIONS = 32
GRAPH_REPLAYS = 4
HOST_ITERATIONS = 256


def make_sampler(step: Step, clock: Clock, device: torch.device) -> Sampler:
    if clock == "ranks":
        return partial(_slowest_rank_ms, step, device)
    if device.type != "cuda":
        return partial(_host_ms, step, MIN_ITERATIONS, device)
    if clock == "host":
        return partial(_host_ms, step, HOST_ITERATIONS, device)
    if clock == "graph":
        return partial(_replay_ms, step, _capture(step))
    estimate = _device_ms(step, 1)
    if estimate > LONG_MS:
        return partial(_long_iteration_ms, step)
    if clock == "sustained":
        return partial(_device_ms, step, math.ceil(SUSTAINED_MS / estimate))
    iterations = math.ceil(SAMPLE_MS / estimate)
    return partial(_device_ms, step, min(max(iterations, MIN_ITERATIONS), MAX_ITERATIONS))


def turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Every name once a round. The order rotates and flips, since a rival inherits the heat of the one before it."""
    for round_index in range(rounds):
        first = round_index % max(len(names), 1)
        order = [*names[first:], *names[:first]]
        yield from reversed(order) if round_index % 2 else order


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """The most that one iteration holds beyond its inputs, what it returns included."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step.run(0)
    return torch.cuda.max_memory_allocated() - before + step.kept_bytes


def graph_bytes() -> int:
    """The memory that CUDA graphs hold."""
    torch.cuda.empty_cache()
    return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))


def _repeat(step: Step, iterations: int) -> None:
    for iteration in range(iterations):
        step.run(iteration)


def _device_ms(step: Step, iterations: int, *, lead_in: bool = True) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    step.restore()
    if lead_in:
        # Untimed, so that the sample starts on a busy device, as a layer inside a model does.
        step.run(-1)
    start.record()
    _repeat(step, iterations)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / iterations


def _long_iteration_ms(step: Step) -> float:
    allocations = torch.cuda.memory_stats().get("num_device_alloc")
    ms = _device_ms(step, 1, lead_in=False)
    # Other rivals can leave the allocator's cache without blocks that fit. A training loop pays for those only once.
    if torch.cuda.memory_stats().get("num_device_alloc") != allocations:
        return _device_ms(step, 1, lead_in=False)
    return ms


def _slowest_rank_ms(step: Step, device: torch.device) -> float:
    """All ranks get the same sample, so they also agree on which rivals to go on with."""
    ms = torch.tensor([_device_ms(step, 1) if device.type == "cuda" else _host_ms(step, 1, device)], device=device)
    dist.all_reduce(ms, dist.ReduceOp.MAX)
    return float(ms)


def _replay_ms(step: Step, graph: torch.cuda.CUDAGraph) -> float:
    # A graph holds only addresses: it is `step` that keeps the tensors behind them alive.
    def replay(_iteration: int) -> Sequence[torch.Tensor]:
        graph.replay()
        return ()

    return _device_ms(Step(replay, restore=step.restore), GRAPH_REPLAYS) / GRAPH_ITERATIONS


def _host_ms(step: Step, iterations: int, device: torch.device) -> float:
    step.restore()
    if device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    _repeat(step, iterations)
    return (time.perf_counter() - start) * 1e3 / iterations


def _capture(step: Step) -> torch.cuda.CUDAGraph:
    # A failed capture can break the cases after it, so look for its usual cause, a synchronisation, beforehand.
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.run(0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream even when the capture fails.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        _repeat(step, GRAPH_ITERATIONS)
    return graph

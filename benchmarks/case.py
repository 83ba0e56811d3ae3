"""What a family of cases gives the harness."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

# "events": eager calls, timed on the device. "graph": a replayed CUDA graph. "host": the time to enqueue a call.
# "sustained" is "events" over a longer sample, for work that holds the card at its power limit.
# "ranks" is one long iteration on all the ranks of the default process group, and gives the slowest one's time.
Clock = Literal["events", "sustained", "graph", "host", "ranks"]


@dataclass(frozen=True)
class Step:
    """One rival, ready to run. Only `run` is timed; it takes the iteration's number, to rotate its inputs by."""

    run: Callable[[int], Sequence[Tensor]]
    # Rearranges what `run` returns to match the reference.
    unpack: Callable[..., Sequence[Tensor]] = lambda *tensors: tensors
    # Called before each sample, for a rival that overwrites its inputs.
    restore: Callable[[], object] = lambda: None
    # Working memory that it holds between iterations too, and that counts towards its peak.
    kept_bytes: int = 0


# Building is deferred, so that a missing or broken peer costs only its own row.
Rivals = dict[str, Callable[[], Step]]


@dataclass(frozen=True)
class Workload:
    """A case's data, as seen through its reference and its rivals."""

    # In a higher precision and in order, the tensors that a rival's first `run(0)` must give.
    reference: Callable[[], dict[str, Tensor]]
    rivals: Rivals
    # Rivals that spend minutes autotuning.
    slow_rivals: Rivals = field(default_factory=dict)
    # The largest relative error allowed to tpembed. A few bf16 roundings in a row give about 0.005.
    tolerance: float = 0.01
    # The same for its fp8 setting, where each rounding costs about 0.04.
    fp8_tolerance: float = 0.15
    # Slow peers that need so much memory that they are timed before the others are built.
    timed_apart: Sequence[str] = ()


@dataclass(frozen=True)
class Case:
    name: str
    # The title of the report's table that holds this case.
    heading: str
    build: Callable[[torch.device], Workload]
    clock: Clock = "events"
    # Caps --rounds, for a case whose samples are long.
    max_rounds: int | None = None
    # A smaller workload that compiles the same kernels, for the warm-up.
    rehearsal: Callable[[torch.device], Workload] | None = None
    # Whether to find the rivals' host time and launches too.
    profiled: bool = False

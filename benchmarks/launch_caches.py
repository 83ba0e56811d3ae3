"""Measures what each cache saves the host in a ragged decode step. It needs a GPU."""

import statistics
from contextlib import ExitStack
from unittest import mock

import torch

from benchmarks import timing
from benchmarks.cases import ragged
from benchmarks.records import OURS
from tpembed_kernels.runtime.launcher import Launcher

NAME, ROUNDS = "launch-caches", 15


def through_triton(launcher: Launcher, programs: int, device: torch.device, *arguments: tuple[object, ...]) -> None:
    launcher.launch_through_triton(programs, device, [each for group in arguments for each in group])


def measure(device: torch.device) -> dict[str, float]:
    step = ragged.build([1] * 64, 32000, 5120, 4096, device, on_device=False).rivals[OURS]()
    sample = timing.make_sampler(step, "host", device)
    no_repeats: dict[str, object] = {
        f"tpembed.ops.lookup._ragged.{name}": lambda *_: None for name in ("repeat", "remember")
    }
    settings = {
        "Triton's own launch": {**no_repeats, "tpembed_kernels.runtime.launcher.Launcher.__call__": through_triton},
        "The launch cache": no_repeats,
        "That and the ragged lookup's cache of checks": {},
    }
    samples: dict[str, list[float]] = {name: [] for name in settings}
    for name in timing.turns(list(settings), ROUNDS):
        with ExitStack() as patches:
            for target, replacement in settings[name].items():
                patches.enter_context(mock.patch(target, replacement))
            samples[name].append(sample())
    return {name: statistics.median(times) for name, times in samples.items()}

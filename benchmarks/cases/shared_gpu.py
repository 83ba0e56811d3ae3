"""The MLP while a collective holds some of the GPU's SMs, as when FSDP fetches the next layer's weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks import link
from benchmarks.case import Case, Step, Workload
from benchmarks.cases import mlp
from benchmarks.records import is_fp8

HEADING = f"MLP while a modelled collective holds {link.SMS} SMs"
HELD_NS = 10_000_000


def cases(smoke: bool) -> list[Case]:
    shape = (32, 16, 48) if smoke else mlp.SHAPES[0]
    return [Case("mlp beside a collective: T={} H={} I={}".format(*shape), HEADING, partial(build, shape), "sustained")]


def build(shape: tuple[int, int, int], device: torch.device) -> Workload:
    alone, collective = mlp.build(*shape, device), link.Link(2)
    buffer = torch.zeros(1 << 16, device=device)

    def beside(make: Callable[[], Step]) -> Step:
        step = make()

        def run(iteration: int) -> Sequence[Tensor]:
            work = collective.hold(buffer, HELD_NS)
            results = step.run(iteration)
            work.wait()
            return results

        return replace(step, run=run)

    rivals = {name: partial(beside, make) for name, make in alone.rivals.items() if not is_fp8(name)}
    return replace(alone, rivals={**rivals}, slow_rivals={})

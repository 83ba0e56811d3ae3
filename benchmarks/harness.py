"""Runs one case: checks every rival against the reference, then times them in turns."""

import gc
import math
import statistics
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks import environment, profiling, timeline, timing
from benchmarks.accuracy import relative_error
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.records import NO_FP8, OURS, CaseRecord, RivalRecord, comparisons, is_floor, is_fp8, is_ours, is_peer
from tpembed.models._decoder._replay import FIRST_WAIT

# A peer this many times slower than another cannot be the fastest, so a few samples of it are enough.
FAR_BEHIND = 1.3
SAMPLES_WHEN_FAR_BEHIND = 3


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Harness:
    device: torch.device
    rounds: int = 9
    # Prefixes of the names of the rivals to run; all run if there is none.
    rivals: Sequence[str] = ()
    slow: bool = False
    log: Callable[[str], None] = print
    # Whether profiling also logs where the time of a step with collectives goes.
    timelines: bool = False

    def run(self, case: Case) -> CaseRecord:
        self._start_afresh()
        record = CaseRecord(heading=case.heading, rivals={}, not_run={})
        workload = case.build(self.device)
        reference, rivals = workload.reference(), workload.rivals | workload.slow_rivals
        for group in (workload.timed_apart, [name for name in rivals if name not in workload.timed_apart]):
            samplers = self._prepare(case, workload, {name: rivals[name] for name in group}, reference, record)
            rounds = SAMPLES_WHEN_FAR_BEHIND if group is workload.timed_apart else case.max_rounds or self.rounds
            self._time(samplers, min(self.rounds, rounds), record)
            del samplers
        return record

    def _time(self, samplers: dict[str, timing.Sampler], rounds: int, record: CaseRecord) -> None:
        samples: dict[str, list[float]] = {name: [] for name in samplers}
        for name in timing.turns(list(samplers), rounds):
            if name in record["not_run"] or _is_far_behind(name, samples):
                continue
            try:
                samples[name].append(samplers[name]())
            except Exception as error:
                self._drop(name, error, record)
        for name, times in samples.items():
            if (rival := record["rivals"].get(name)) is not None:
                rival["ms"], rival["min_ms"], rival["max_ms"] = statistics.median(times), min(times), max(times)

    def profile(self, case: Case, record: CaseRecord) -> None:
        """Add host time and launches to the record, for our default and fp8, and the peers beside them."""
        self._start_afresh()
        builders = case.build(self.device).rivals
        wanted = {name for each in comparisons(record) if each.ours == OURS or is_fp8(each.ours) for name in each[:2]}
        for name in filter(wanted.__contains__, builders):
            step = self._settled(case, name, builders[name]())
            record["rivals"][name].update(profiling.host_work(step, self.device))
            if case.clock == "ranks" and self.device.type == "cuda":
                kernels = timeline.record(step)
                record["rivals"][name]["timeline"] = timeline.totals(list(timeline.spans(kernels)))
                if self.timelines:
                    self.log(f"{case.name}, {name}:\n{timeline.render(kernels)}")
            del step

    def rehearse(self, case: Case) -> None:
        """Run each rival once, for what that leaves in the compilers' caches."""
        self._start_afresh()
        for name, build in (case.rehearsal or case.build)(self.device).rivals.items():
            if self._is_chosen(name):
                # The measured run reports a rival that fails.
                with suppress(Exception):
                    build().run(0)

    def _is_chosen(self, name: str) -> bool:
        return not self.rivals or any(name.lower().startswith(prefix.lower()) for prefix in self.rivals)

    def _start_afresh(self) -> None:
        # Dynamo would otherwise remember the last case's shapes, and give Megatron slower, dynamic kernels.
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)

    def _settled(self, case: Case, name: str, step: Step) -> Step:
        """Our whole models may start to replay CUDA graphs after a few steps. Those count towards their memory."""
        if not (case.profiled and is_ours(name) and self.device.type == "cuda"):
            return step
        gc.collect()
        before = timing.graph_bytes()
        torch.cuda.reset_peak_memory_stats()
        for iteration in range(FIRST_WAIT + 1):
            step.run(iteration)
        return replace(step, kept_bytes=step.kept_bytes + timing.graph_bytes() - before)

    def _prepare(
        self, case: Case, workload: Workload, rivals: Rivals, reference: dict[str, Tensor], record: CaseRecord
    ) -> dict[str, timing.Sampler]:
        samplers = {}
        for name, build in rivals.items():
            if not self._is_chosen(name):
                continue
            if is_fp8(name) and not environment.has_fp8(self.device):
                record["not_run"][name] = NO_FP8
                continue
            if name in workload.slow_rivals and not self.slow:
                record["not_run"][name] = "its autotuning is slow; pass --slow"
                continue
            self.log(f"  {name}")
            try:
                step = self._settled(case, name, build())
                errors = _check(step, reference, _tolerance(workload, name), name)
                samplers[name] = timing.make_sampler(step, case.clock, self.device)
                record["rivals"][name] = RivalRecord(errors=errors, peak_bytes=timing.peak_bytes(step, self.device))
            except Exception as error:
                samplers.pop(name, None)
                self._drop(name, error, record)
        return samplers

    def _drop(self, name: str, error: Exception, record: CaseRecord) -> None:
        first_line = str(error).strip().partition("\n")[0]
        record["rivals"].pop(name, None)
        record["not_run"][name] = f"{type(error).__name__}: {first_line}"[:200]
        self.log(f"  {name} not run: {record['not_run'][name]}")
        if not isinstance(error, ModuleNotFoundError | WrongResult):
            traceback.print_exception(error, limit=-4)


def _is_far_behind(name: str, samples: dict[str, list[float]]) -> bool:
    if not is_peer(name) or len(samples[name]) < SAMPLES_WHEN_FAR_BEHIND:
        return False
    alike = (times for other, times in samples.items() if times and is_peer(other) and is_fp8(other) == is_fp8(name))
    return min(samples[name]) > FAR_BEHIND * min(map(statistics.median, alike))


def _tolerance(workload: Workload, name: str) -> float:
    # A peer is timed however it rounds: the report shows its error beside its time.
    if not is_ours(name):
        return math.inf
    return workload.fp8_tolerance if is_fp8(name) else workload.tolerance


def _check(step: Step, reference: dict[str, Tensor], tolerance: float, name: str) -> dict[str, float]:
    results = step.unpack(*step.run(0))
    if is_floor(name):
        return {}
    errors = {
        label: relative_error(actual, expected)
        for actual, (label, expected) in zip(results, reference.items(), strict=True)
    }
    for label, error in errors.items():
        if not math.isfinite(error) or error > tolerance:
            raise WrongResult(f"{label} has a relative error of {error:.2g}")
    return errors

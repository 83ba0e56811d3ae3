"""Compiles the rivals in parallel processes before anything is timed. Compiling is most of a run, and uses one core.

The processes only fill Inductor's and Triton's caches on disk. Whatever they miss, the measured run compiles itself.
"""

import gc
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import deepspeed_ragged
from benchmarks.cases import all_cases
from benchmarks.harness import Harness
from benchmarks.steps import compiled

MIN_CORES = 8
MOST_SECONDS = 90.0
# The starts of a rival's name and of its cases' names. A process keeps to one peer, since importing them is slow too.
# The keyed tables are left out, for their size.
SHARES: list[tuple[str, tuple[str, ...]]] = [
    ("tpembed", ("step", "loop")),
    ("tpembed", ("lookup", "ragged", "quantized", "swiglu", "mlp", "loss")),
    ("tpembed", ("experts", "statistics", "distillation")),
    ("TRL", ("statistics", "distillation")),
    ("compile", ("step Llama", "step-padded")),
    ("compile", ("step-lora", "step-experts")),
    ("compile", ("step Qwen3", "step-packed")),
    ("compile", ("loop",)),
    ("tpembed", ("tp-link",)),
    ("compile", ("tp-link Llama 3 8B TP=8",)),
    ("compile", ("tp-link Llama 3 8B TP=4", "tp-link Llama 3 70B")),
    ("compile", ("tp-link Llama 3 8B TP=2", "tp-link Qwen")),
    ("compile", ("lookup",)),
    ("compile", ("ragged", "quantized", "swiglu")),
    ("compile", ("mlp",)),
    ("compile", ("loss", "statistics", "distillation")),
    ("torchao (fp8)", ("mlp ",)),
    ("torchao (fp8, joined)", ("mlp ",)),
    ("torchao", ("step Llama",)),
    ("Megatron", ("swiglu", "mlp ", "loss")),
    ("Liger", ("lookup", "swiglu", "mlp", "loss", "distillation", "step", "loop")),
    ("cut-cross-entropy", ("loss",)),
]
SLOW_IMPORTS = {
    "Megatron": "megatron.core",
    "Liger": "liger_kernel.transformers.monkey_patch",
    "torchao": "torchao.float8",
}


class Job(NamedTuple):
    rival: str
    cases: list[str]


def has_spare_cores() -> bool:
    return len(os.sched_getaffinity(0)) >= MIN_CORES


def plan(cases: Sequence[str], rivals: Sequence[str]) -> list[Job]:
    """The jobs for these cases, and for the rivals whose names start with one of `rivals`, if it has any."""

    def is_wanted(share: str) -> bool:
        return any(share.lower().startswith(name) or name.startswith(share.lower()) for name in map(str.lower, rivals))

    jobs = (Job(rival, [name for name in cases if name.startswith(starts)]) for rival, starts in SHARES)
    return [job for job in jobs if job.cases and (not rivals or is_wanted(job.rival))]


@contextmanager
def running(jobs: Sequence[Job], device: torch.device, log: Callable[[str], None]) -> Iterator[None]:
    """Run the jobs beside the block. None is left running after it."""
    if not jobs:
        yield
        return
    log(f"compiling in {len(jobs)} processes")
    deadline = time.monotonic() + MOST_SECONDS
    nvcc = threading.Thread(target=_build_deepspeed, args=(jobs, device))
    nvcc.start()
    processes = [_start(job, device) for job in jobs]
    try:
        yield
        _load_slow_parts(jobs, device)
        for job, process in zip(jobs, processes, strict=True):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            log(f"  {job.rival}, from {job.cases[0]}: {'compiled' if process.returncode == 0 else 'unfinished'}")
    finally:
        for process in processes:
            process.kill()
            process.wait()
        nvcc.join()


def _start(job: Job, device: torch.device) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.warm_up", str(device), job.rival, *job.cases],
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent.parent), *sys.path]),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        },
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _build_deepspeed(jobs: Sequence[Job], device: torch.device) -> None:
    if any(name.startswith("ragged-forward") for job in jobs for name in job.cases):
        with suppress(Exception):
            deepspeed_ragged.build(torch.cuda.get_device_capability(device))


def _load_slow_parts(jobs: Sequence[Job], device: torch.device) -> None:
    """What this process would otherwise do at first use, with the machine idle."""
    for peer, module in SLOW_IMPORTS.items():
        if any(job.rival.startswith(peer) for job in jobs):
            with suppress(Exception):
                import_module(module)
    if any("compile" in job.rival for job in jobs):
        with suppress(Exception):
            compiled(torch.sin)(torch.ones(2, device=device))
    # Every case starts with a collection, which would walk through all of those modules again.
    gc.collect()
    gc.freeze()


def _work(device: torch.device, rival: str, names: Sequence[str]) -> None:
    # Block sizes tuned on a crowded GPU could slow a rival, so they are not saved. The measured run tunes its own.
    import_module("torch._inductor.config").autotune_local_cache = False  # type: ignore[attr-defined]
    harness = Harness(device, rivals=[rival])
    for case in all_cases(smoke=device.type == "cpu"):
        if case.name in names:
            with suppress(torch.OutOfMemoryError):
                harness.rehearse(case)


if __name__ == "__main__":
    _work(torch.device(sys.argv[1]), sys.argv[2], sys.argv[3:])

"""Making tiny models overlap their collectives, and watching or delaying those."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch

from tpembed.distributed import _transfers
from tpembed.models._decoder._split import _choice
from tpembed.ops.experts import _steps
from tpembed.ops.matmul import _gemm

_COLLECTIVES = {"start_all_gather": "gather", "start_reduce_scatter": "scatter"}
_MATMULS = [(_gemm, "_matmul"), *((_steps, f"project_{each}") for each in ("up", "to_tokens", "down_backward"))]
_SLEEP_CYCLES = 2_000_000


def overlapping():
    """Batches of any size then take the way of large ones."""
    return mock.patch.multiple(_choice, HOST_SECONDS=0, LEAST_GAIN=0)


class _Work:
    def __init__(self, wait):
        self.wait = wait


@contextmanager
def _around(start):
    """Each collective goes through `start(kind, collective, result, source)`."""

    def through(kind, real, group, result, source):
        return start(kind, partial(real, group), result, source)

    with ExitStack() as stack:
        for name, kind in _COLLECTIVES.items():
            real = getattr(_transfers, name)
            stack.enter_context(mock.patch.object(_transfers, name, partial(through, kind, real)))
        yield stack


@contextmanager
def traffic(matmuls=False):
    """Yields a list of "gather" and "scatter". With `matmuls`, also "exposed" for each that hides behind none."""
    events = []

    def start(kind, collective, *tensors):
        events.append(kind)
        work, since = collective(*tensors), len(events)

        def wait():
            events.extend(["exposed"] * (matmuls and "matmul" not in events[since:]))
            work.wait()

        return _Work(wait)

    def counted(function):
        return lambda *args, **kwargs: events.append("matmul") or function(*args, **kwargs)

    with _around(start) as stack:
        for owner, name in _MATMULS * matmuls:
            stack.enter_context(mock.patch.object(owner, name, counted(getattr(owner, name))))
        yield events


def delayed(side, device):
    """Hold back the collectives ("link"), or the work that they overlap ("compute").

    The CPU has no streams. There a late collective reads and writes only when it is awaited, and an early one is over
    before anything else runs.
    """

    def on_cpu(kind, collective, result, source):
        if side == "compute":
            collective(result, source).wait()
            return _Work(lambda: None)
        result.fill_(torch.nan)
        return _Work(lambda: collective(result, source).wait())

    def on_gpu(kind, collective, result, source):
        if side == "compute":
            # Before the source's last write, and again before the work that follows.
            written = source.clone()
            source.data.fill_(torch.nan)
            torch.cuda._sleep(_SLEEP_CYCLES)
            source.data.copy_(written)
            work = collective(result, source)
            torch.cuda._sleep(_SLEEP_CYCLES)
            return work
        # The process group's stream waits for the current one.
        result.fill_(torch.nan)
        late.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(late):
            torch.cuda._sleep(_SLEEP_CYCLES)
            return collective(result, source)

    late = torch.cuda.Stream() if device == "cuda" else None
    return _around(on_gpu if device == "cuda" else on_cpu)

"""A model of NVLink, on which one GPU can time one rank's step. Whatever it gives is modelled, and not measured.

It is a process group with one real rank. A collective moves its bytes through this GPU's memory, holds 16 SMs on a
stream of high priority, and lasts for a latency plus the bytes on the wire over a bandwidth. It computes no sum: the
other ranks are taken to hold what this one holds.

The constants are a fit to NCCL on four H100s, from `results/` in github.com/waynehacking8/nccl-collectives-bench. On
eight, `data/profiling/network/h100_dgx/all_reduce.csv` in github.com/microsoft/vidur has 115, 196 and 322 microseconds
to all-reduce 16, 32 and 64 MiB, where this model has 114, 201 and 373.
"""

from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

BACKEND = "link"
SMS = 16


class Fit(NamedTuple):
    latency_ns: int
    # Bytes a nanosecond, which is GB/s.
    bandwidth: int

    def ns(self, wire_bytes: float) -> int:
        return self.latency_ns + int(wire_bytes / self.bandwidth)


ALL_REDUCE, ONE_PASS = Fit(28_000, 340), Fit(25_000, 310)


def all_reduce_ns(size: int, ranks: int) -> int:
    return ALL_REDUCE.ns(2 * size * (ranks - 1) / ranks)


def one_pass_ns(size: int, ranks: int) -> int:
    """An all-gather to this many bytes, or a reduce-scatter from them."""
    return ONE_PASS.ns(size * (ranks - 1) / ranks)


def mesh_of(ranks: int, device: torch.device) -> DeviceMesh:
    """The first of this many ranks. The link takes the place of the default process group."""
    if dist.is_initialized() and (dist.get_backend(), dist.get_world_size()) != (BACKEND, ranks):
        dist.destroy_process_group()
    if not dist.is_initialized():
        _register()
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=ranks)
    world: Any = dist.group.WORLD
    return DeviceMesh.from_group(world, device.type, mesh_dim_names=("tp",))


@cache
def _register() -> None:
    dist.Backend.register_backend(BACKEND, lambda _store, _rank, size, _timeout: Link(size), devices=["cpu", "cuda"])


class _Work(dist.Work):
    """It holds the tensors until the current stream has waited, as NCCL's does."""

    def __init__(self, done: Any = None, spare_events: Any = None, *tensors: Tensor) -> None:
        super().__init__()
        self._done, self._spare_events, self._tensors = done, spare_events, tensors

    def wait(self, timeout: object = None) -> bool:
        if self._done is not None:
            torch.accelerator.current_stream().wait_event(self._done)
            self._spare_events.append(self._done)
        self._done, self._tensors = None, ()
        return True

    # Checkpointing may end a recomputation before it waits.
    __del__ = wait


class Link(dist.ProcessGroup):
    def __init__(self, ranks: int) -> None:
        super().__init__(0, ranks)  # type: ignore[call-arg, arg-type]
        self._ranks = ranks
        self._stream: Any = None
        # Reused, as NCCL's group reuses its own.
        self._events: list[torch.Event] = []

    def allreduce(self, tensors: list[Tensor], options: object = None) -> dist.Work:  # type: ignore[override]
        (x,) = tensors
        return self._carry(x, x, x.nbytes, all_reduce_ns(x.nbytes, self._ranks))

    def all_gather_single(self, out: Tensor, x: Tensor, options: object = None) -> dist.Work:
        return self._carry(x, out, x.nbytes, one_pass_ns(out.nbytes, self._ranks), writes=self._ranks)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, options: object = None) -> dist.Work:
        return self._carry(x, out, out.nbytes, one_pass_ns(x.nbytes, self._ranks), reads=self._ranks)

    def all_to_all_single(self, out: Tensor, x: Tensor, received: Any, sent: Any, options: object = None) -> dist.Work:
        if out.nbytes > x.nbytes:
            out.zero_()
        rows = max(len(x) - sent[0], len(out) - received[0])
        return self._carry(x, out, min(x.nbytes, out.nbytes), ONE_PASS.ns(rows * x.shape[1:].numel() * x.itemsize))

    def broadcast(self, tensors: list[Tensor], options: object = None) -> dist.Work:  # type: ignore[override]
        (x,) = tensors
        return self._carry(x, x, 0, ONE_PASS.ns(x.nbytes))

    def allgather_into_tensor_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], options: object = None
    ) -> dist.Work:  # type: ignore[override]
        (out,), (x,) = outs, xs
        return self.all_gather_single(out, x)

    def reduce_scatter_tensor_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], options: object = None
    ) -> dist.Work:  # type: ignore[override]
        (out,), (x,) = outs, xs
        return self.reduce_scatter_single(out, x)

    # Their names before PyTorch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def hold(self, buffer: Tensor, ns: int) -> dist.Work:
        """Take a collective's SMs for this long."""
        return self._carry(buffer, buffer, buffer.nbytes, ns)

    def getBackendName(self) -> str:
        return BACKEND

    @cached_property
    def group_name(self) -> Any:  # type: ignore[override]
        """Kept, since DTensor's caches may hold an equal mesh from before the default group was replaced."""
        return dist.distributed_c10d._world.pg_names[self]

    def _carry(self, source: Tensor, target: Tensor, size: int, ns: int, reads: int = 1, writes: int = 1) -> dist.Work:
        """Read `reads` pieces of `size` bytes, and write the first one `writes` times."""
        if not source.is_cuda or (size | source.data_ptr() | target.data_ptr()) % 4:
            if source is not target and size:
                pieces = target.view(-1).view(torch.uint8)[: writes * size].view(writes, size)
                pieces.copy_(source.view(-1).view(torch.uint8)[:size])
            size = 0
        if not source.is_cuda:
            return _Work()
        if self._stream is None:
            from benchmarks.link_kernel import CARRY

            self._stream, self._launch = torch.Stream(source.device, priority=-1), CARRY
        # The calls into CUDA are those of NCCL's group, with little Python around them.
        event = self._events.pop() if self._events else torch.Event(source.device)
        event.record(torch.accelerator.current_stream())
        self._stream.wait_event(event)
        with self._stream:
            self._launch(SMS, source.device, (source, target), (ns, reads, writes), (size // 4,))
        event.record(self._stream)
        return _Work(event, self._events, source, target)

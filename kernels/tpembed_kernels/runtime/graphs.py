"""Capturing one run of work as several CUDA graphs, between which the host can do something else."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import partial

import torch

from tpembed_kernels.runtime.driver import call

# The driver's flag for a stream that does not wait for the default one.
_NON_BLOCKING = 1
_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class GraphSeries:
    """Graphs that share a pool of memory, and so must be replayed in their order. The pool lives as long as they do."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        # cuBLAS has a workspace for each stream. On a stream that others use too, they could free it under the graphs.
        spare = _spare_streams[device]
        self._stream = spare.pop() if spare else _new_stream(device)
        weakref.finalize(self, spare.append, self._stream)
        self._marker = torch.Event(device, enable_timing=True)
        self._replaying_stream = torch.accelerator.current_stream(device)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Nothing in the block runs on the GPU. What follows its last `cut` is dropped."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            self._begin()
            try:
                yield
            finally:
                try:
                    # PyTorch warns of an empty graph.
                    torch.zeros(1, device=self._device)
                finally:
                    self._graphs[-1].capture_end()
        current.wait_stream(self._stream)

    def cut(self) -> Callable[[], None] | None:
        """The function that replays the work since the last cut, if there has been any."""
        stream, so_far, nodes = c_void_p(self._stream.cuda_stream), c_void_p(), c_size_t()
        call("cuStreamGetCaptureInfo_v2", stream, byref(c_int()), None, byref(so_far), None, None)
        call("cuGraphGetNodes", so_far, None, byref(nodes))
        if not nodes.value:
            return None
        (graph := self._graphs[-1]).capture_end()
        self._begin()
        return partial(_replay, graph, self._marker, self._replaying_stream)

    @staticmethod
    def borrow(tensor: torch.Tensor) -> torch.Tensor:
        """A view that does not keep the tensor's memory, which later work in the series can therefore use again."""
        storage = tensor.untyped_storage()
        unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
        return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # Other threads, such as a data loader's, may go on calling CUDA, and this one may load a kernel.
        self._graphs[-1].capture_begin(self._pool, capture_error_mode="relaxed")


def _replay(graph: torch.cuda.CUDAGraph, marker: torch.Event, stream: torch.Stream) -> None:
    # With only graphs and untimed events on a stream, the GPU pauses longer before each launch: 50 microseconds after
    # 200 graphs, on an H200 with driver 580. An event with timing ends that, and nothing reads it.
    marker.record(stream)
    graph.replay()


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    handle = c_void_p()
    with torch.cuda.device(device):
        call("cuStreamCreate", byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)

"""Local processes that form a process group once, and then run one function after another."""

import atexit
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from tpembed.distributed._world import DEFAULT_TIMEOUT, backend_for, bind_gpu, set_world_timeout

# How long to wait for more reports: one rank's failure makes its peers fail, so the first may not be the cause.
_SECONDS_FOR_OTHER_FAILURES = 1.0


class RankPool:
    def __init__(self, world_size: int, device_type: str) -> None:
        backend = backend_for(device_type)
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory(prefix="tpembed-ranks-")
        store = os.path.join(self._folder.name, "store")
        self._connections: list[Any] = []
        self._processes = []
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, world_size, backend, store))
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)
        atexit.register(self.close)

    def is_alive(self) -> bool:
        return all(process.is_alive() for process in self._processes)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.join()
            connection.close()
        self._folder.cleanup()

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], timeout: float) -> list[Any]:
        try:
            # Plain pickle copies tensors; the pipe's own would share their memory between the ranks.
            task = pickle.dumps((fn, args, kwargs))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"fn must be a module-level function, and its arguments picklable: {error}") from error
        try:
            for connection in self._connections:
                connection.send((sys.path, task))
            return self._results(timeout)
        except BaseException:
            # Kill all the ranks, since some may be stuck in a collective.
            self.close()
            raise

    def _results(self, timeout: float) -> list[Any]:
        pending = {connection: rank for rank, connection in enumerate(self._connections)}
        results: list[Any] = [None] * len(pending)
        failures = []
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(list(pending), max(deadline - time.monotonic(), 0))):
            for connection in ready:
                rank = pending.pop(connection)
                succeeded, payload = self._receive(rank)
                if succeeded:
                    results[rank] = pickle.loads(payload)
                else:
                    failures.append(f"rank {rank} of {len(results)} {payload}")
                    deadline = min(deadline, time.monotonic() + _SECONDS_FOR_OTHER_FAILURES)
        if failures:
            raise RuntimeError("\n".join(failures))
        if pending:
            raise TimeoutError(f"ranks {sorted(pending.values())} of {len(results)} did not finish in {timeout} s")
        return results

    def _receive(self, rank: int) -> tuple[bool, Any]:
        try:
            return self._connections[rank].recv()
        except (EOFError, ConnectionError):
            self._processes[rank].join(_SECONDS_FOR_OTHER_FAILURES)
            return False, f"died with exit code {self._processes[rank].exitcode}"


def _serve(connection: Connection, rank: int, world_size: int, backend: str, store: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size)
    )
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(max(torch.get_num_threads() // world_size, 1))
    while True:
        sys.path[:], task = connection.recv()
        try:
            if not dist.is_initialized():
                if backend == "nccl":
                    bind_gpu(world_size, share_gpu=True)
                dist.init_process_group(backend, store=dist.FileStore(store), rank=rank, world_size=world_size)
            # An earlier function's `init_mesh` may have shortened the timeout.
            set_world_timeout(DEFAULT_TIMEOUT)
            fn, args, kwargs = pickle.loads(task)
            result = fn(*args, **kwargs)
            if backend == "nccl":
                torch.cuda.synchronize()
            reply: tuple[bool, Any] = (True, pickle.dumps(result))
        except BaseException:
            # pytest's own failures are not `Exception`s.
            reply = (False, f"failed:\n{traceback.format_exc()}")
        connection.send(reply)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

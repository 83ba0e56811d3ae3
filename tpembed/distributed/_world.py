"""The job's default process group: finding its ranks and their GPUs, opening and closing it, and its timeout."""

import atexit
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.distributed_c10d import _get_default_group, _get_default_store

from tpembed.distributed._gpus import Seat, assign_gpus
from tpembed.distributed.agreement._protocol import Channel, agree

DEFAULT_TIMEOUT = timedelta(minutes=10)
_SHARED_GPU_HOST = "tpembed-shared-gpu"
# PyTorch 2.14 made it public, and deprecated the private name.
_set_timeout = getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout


def find_job(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Return the store that the job's ranks share, this process's rank, and the world size."""
    if dist.is_initialized():
        return _get_default_store(), dist.get_rank(), dist.get_world_size()
    if "WORLD_SIZE" in os.environ:
        return next(dist.rendezvous("env://", timeout=timeout))
    return dist.HashStore(), 0, 1


def default_device_type() -> str:
    gloo_only = dist.is_initialized() and dist.get_backend() == "gloo"
    return "cuda" if torch.cuda.is_available() and not gloo_only else "cpu"


def backend_for(device_type: str) -> str:
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"device_type must be 'cpu' or 'cuda', not {device_type!r}")
    return "nccl" if device_type == "cuda" else "gloo"


def bind_gpu(world_size: int, share_gpu: bool, job: Channel | None = None) -> None:
    """Make this rank's GPU the current one. With no `job` to ask, all ranks are on this host and see the same GPUs."""
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0)) % world_size
    if job is None:
        seating = assign_gpus(dict.fromkeys(range(world_size), _own_seat(share_gpu) | {"local_rank": None}))
    else:
        seating = agree(job, lambda: _own_seat(share_gpu), assign_gpus)
    if seating["shared"]:
        # NCCL allows two ranks on one GPU only if it believes that they are on different hosts.
        os.environ["NCCL_HOSTID"] = f"{_SHARED_GPU_HOST}-{socket.gethostname()}-{rank}"
        os.environ["NCCL_IB_DISABLE"] = "1"
        if seating["hosts"] == 1:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(seating["indices"][rank])


def _own_seat(share_gpu: bool) -> Seat:
    return {
        "host": socket.gethostname(),
        "gpus": [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())],
        "local_rank": int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None,
        # Ranks that already share a GPU need not ask again.
        "may_share": share_gpu or os.environ.get("NCCL_HOSTID", "").startswith(_SHARED_GPU_HOST),
    }


def open_world(backend: str, timeout: timedelta, store: dist.Store, token: str, rank: int, size: int) -> None:
    """torchrun keeps its store over restarts, so it may hold the keys of dead ranks. `token` is new at each start."""
    # NCCL's watchdog sets this key outside any prefix when a collective fails. Ranks that see it abort 8 minutes later.
    store.delete_key("exception_dump")
    # The prefix hides dead ranks' addresses. The restart count cannot be the prefix, since it differs between nodes.
    dist.init_process_group(backend, timeout=timeout, store=dist.PrefixStore(token, store), rank=rank, world_size=size)
    atexit.register(_close_world, dist.group.WORLD)


def choose_timeout(timeout: float | timedelta | None) -> timedelta:
    if timeout is None:
        return timeout_of(_get_default_group()) if dist.is_initialized() else DEFAULT_TIMEOUT
    duration = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if duration <= timedelta(0):
        raise ValueError(f"timeout must be positive, not {timeout}")
    return duration


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(group._device_types[0])
    return backend.options._timeout


def set_world_timeout(timeout: timedelta) -> None:
    if timeout != timeout_of(_get_default_group()):
        _set_timeout(timeout)


def _close_world(opened: dist.ProcessGroup | None) -> None:
    if not dist.is_initialized() or dist.group.WORLD is not opened:
        return
    # Skip this after an uncaught exception: NCCL would wait for blocked peers, and hide the failure from the launcher.
    if not (hasattr(sys, "last_value") and dist.get_backend() == "nccl"):
        dist.destroy_process_group()

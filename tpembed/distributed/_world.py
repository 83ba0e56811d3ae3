"""The job's default process group: finding its ranks and their GPUs, opening and closing it, and its timeout."""

import atexit
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_group, _get_default_store, _set_pg_timeout

DEFAULT_TIMEOUT = timedelta(minutes=10)
_SHARED_GPU_HOST = "tpembed-shared-gpu"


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


def bind_gpu(world_size: int, share_gpu: bool) -> None:
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    if "LOCAL_RANK" in os.environ:
        local_rank = int(os.environ["LOCAL_RANK"])
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    else:
        local_rank, local_ranks = rank, world_size
    gpus = torch.cuda.device_count()
    if gpus == 0:
        raise ValueError(f"device_type='cuda' needs a GPU, but this host has {local_ranks} rank(s) and 0 GPUs")
    if local_ranks > gpus and not os.environ.get("NCCL_HOSTID", "").startswith(_SHARED_GPU_HOST):
        if not share_gpu:
            raise ValueError(
                f"this host has {local_ranks} ranks but {gpus} GPU(s); start at most {gpus}, "
                "or pass share_gpu=True to let ranks share a GPU, or device_type='cpu'"
            )
        # NCCL allows two ranks on one GPU only if it believes that they are on different hosts.
        os.environ["NCCL_HOSTID"] = f"{_SHARED_GPU_HOST}-{socket.gethostname()}-{rank}"
        os.environ["NCCL_IB_DISABLE"] = "1"
        if local_ranks == world_size:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(local_rank % gpus)


def open_world(backend: str, timeout: timedelta, store: dist.Store, rank: int, size: int) -> None:
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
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
        _set_pg_timeout(timeout)


def _close_world(opened: dist.ProcessGroup | None) -> None:
    if not dist.is_initialized() or dist.group.WORLD is not opened:
        return
    # Skip this after an uncaught exception: NCCL would wait for blocked peers, and hide the failure from the launcher.
    if not (hasattr(sys, "last_value") and dist.get_backend() == "nccl"):
        dist.destroy_process_group()

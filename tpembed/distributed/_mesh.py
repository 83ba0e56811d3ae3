"""Process groups and the device mesh."""

import atexit
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._meeting import Meeting

DATA_DIMS = ("dp_replicate", "dp_shard")
_DEFAULT_TIMEOUT = timedelta(minutes=10)
_SHARED_GPU_HOST = "tpembed-shared-gpu"

# Each new group costs a rendezvous and, under NCCL, device memory.
_meshes: dict[tuple[object, ...], DeviceMesh] = {}


def init_mesh(
    tp: int | None = None,
    *,
    dp_shard: int = 1,
    device_type: str | None = None,
    timeout: float | timedelta | None = None,
    share_gpu: bool = False,
) -> DeviceMesh:
    """Arrange the job's ranks as `dp_replicate` x `dp_shard` x `tp`. Call it on every rank.

    Args:
        tp: Ranks that share each layer. By default, all that `dp_shard` leaves.
        dp_shard: Data-parallel ranks over which `data_parallel` shards the weights. Any ranks left are replicas.
        device_type: `"cuda"` (NCCL) or `"cpu"` (gloo). By default CUDA if there is a GPU.
        timeout: How long a collective may wait, in seconds. Ten minutes by default.
        share_gpu: Let several ranks use one GPU, over sockets. For tests: it is slower than one rank.
    """
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    shape = _mesh_shape(world_size, tp, dp_shard)
    timeout = _as_timeout(timeout)
    device_type = _choose_device_type(device_type)
    if device_type == "cuda":
        bind_gpu(world_size, share_gpu)
    backend = "nccl" if device_type == "cuda" else "gloo"
    if not dist.is_initialized():
        _open_world(backend, timeout)

    key = (dist.group.WORLD, shape, device_type, timeout)
    if key not in _meshes:
        ranks = torch.arange(world_size, device="cpu").view(shape)
        # init_device_mesh would give the groups PyTorch's default timeout.
        groups = [
            dist.new_subgroups_by_enumeration(ranks.movedim(dim, -1).reshape(-1, size).tolist(), timeout, backend)[0]
            for dim, size in enumerate(shape)
        ]
        _meshes[key] = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=(*DATA_DIMS, "tp"))
    return _meshes[key]


def data_rank(mesh: DeviceMesh | None) -> tuple[int, int]:
    """This rank's data-parallel replica and the number of replicas, for a sampler. TP peers get the same pair."""
    rank, size = 0, 1
    for dim in data_dims(mesh):
        assert mesh is not None
        rank = rank * mesh[dim].size() + mesh.get_local_rank(dim)
        size *= mesh[dim].size()
    return rank, size


def data_dims(mesh: DeviceMesh | None) -> tuple[str, ...]:
    """The names of the mesh's data-parallel dimensions, outermost first."""
    if not isinstance(mesh, DeviceMesh):
        return ()
    names = mesh.mesh_dim_names or ()
    if mesh.ndim > 1 and (not names or not set(names) <= {*DATA_DIMS, "tp"}):
        raise ValueError(f"the mesh's dimensions must be named dp_replicate, dp_shard or tp, not {names or None}")
    return tuple(name for name in DATA_DIMS if name in names)


def mesh_device(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(mesh.device_type)


def _mesh_shape(world_size: int, tp: int | None, dp_shard: int) -> tuple[int, int, int]:
    for name, size in (("tp", 1 if tp is None else tp), ("dp_shard", dp_shard)):
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")
    if tp is None:
        tp = max(world_size // dp_shard, 1)
    if world_size % (tp * dp_shard):
        raise ValueError(
            f"the world size is {world_size}, which is not a multiple of tp={tp} x dp_shard={dp_shard}; "
            f"start a multiple of {tp * dp_shard} ranks, as with torchrun --nproc-per-node {tp * dp_shard}"
        )
    return world_size // (tp * dp_shard), dp_shard, tp


def _as_timeout(timeout: float | timedelta | None) -> timedelta:
    if timeout is None:
        return _DEFAULT_TIMEOUT
    duration = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if duration <= timedelta(0):
        raise ValueError(f"timeout must be positive, not {timeout}")
    return duration


def _choose_device_type(device_type: str | None) -> str:
    if device_type is None:
        gloo_only = dist.is_initialized() and dist.get_backend() == "gloo"
        return "cuda" if torch.cuda.is_available() and not gloo_only else "cpu"
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"device_type must be 'cpu' or 'cuda', not {device_type!r}")
    return device_type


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


def _open_world(backend: str, timeout: timedelta) -> None:
    if "WORLD_SIZE" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun keeps its store over restarts, so new ranks would read the addresses of dead ones. Its restart count
        # is no remedy, since it differs between nodes.
        store = dist.PrefixStore(Meeting("init_mesh", store, rank, size, timeout.total_seconds()).token, store)
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
    else:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_close_world, dist.group.WORLD)


def _close_world(opened: dist.ProcessGroup | None) -> None:
    _meshes.clear()
    if dist.is_initialized() and dist.group.WORLD is opened:
        dist.destroy_process_group()

"""The device mesh, and what its dimensions mean."""

import atexit
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed import _world
from tpembed.distributed.agreement._settings import ranks_agree
from tpembed.distributed.agreement._store import StoreGroup

DATA_DIMS = ("dp_replicate", "dp_shard")
# The one dimension of a mesh over all of another's ranks, whether TP peers or replicas. Keyed tables make such meshes.
EVERY_RANK = "every_rank"

# Meshes are cached, since each new process group costs a rendezvous and, under NCCL, device memory.
_meshes: dict[tuple[object, ...], DeviceMesh] = {}
atexit.register(_meshes.clear)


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
        timeout: How long a collective may wait, in seconds. By default as long as in the process group that is open
            already, or else ten minutes. The first mesh's timeout becomes the default process group's too.
        share_gpu: Let several ranks use one GPU, over sockets. For tests: it is slower than one rank. It changes
            nothing if each rank has a GPU of its own.
    """
    timeout = _world.choose_timeout(timeout)
    store, rank, world_size = _world.find_job(timeout)
    # Compare the settings through the store, since ranks that chose different backends have no collective in common.
    job = StoreGroup(
        "init_mesh", dist.PrefixStore("init_mesh", store), range(world_size), rank, timeout.total_seconds()
    )
    with ranks_agree("init_mesh", job) as settings:
        shape = _mesh_shape(world_size, tp, dp_shard)
        device_type = device_type or _world.default_device_type()
        backend = _world.backend_for(device_type)
        settings.update(dp_shard=dp_shard, tp=shape[-1], device_type=device_type, timeout=timeout.total_seconds())
    if device_type == "cuda":
        _world.bind_gpu(world_size, share_gpu, job)

    if not dist.is_initialized():
        _world.open_world(backend, timeout, store, job.token, rank, world_size)
    if not any(world is dist.group.WORLD for world, *_ in _meshes):
        _world.set_world_timeout(timeout)
    key = (dist.group.WORLD, shape, device_type, timeout)
    if key not in _meshes:
        _meshes[key] = _new_mesh(shape, device_type, timeout)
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


def tp_dim(mesh: DeviceMesh) -> int | None:
    """The index of the mesh's TP dimension: the one named `tp`, or else the only one that is not data-parallel."""
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    if "tp" in names:
        return names.index("tp")
    others = [dim for dim, name in enumerate(names) if name not in DATA_DIMS]
    return others[0] if len(others) == 1 else None


def spans_every_rank(mesh: DeviceMesh) -> bool:
    return mesh.mesh_dim_names == (EVERY_RANK,)


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one is a slice of, or else itself."""
    return mesh._get_root_mesh()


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


def _new_mesh(shape: tuple[int, int, int], device_type: str, timeout: timedelta) -> DeviceMesh:
    ranks, backend = torch.arange(dist.get_world_size(), device="cpu").view(shape), _world.backend_for(device_type)
    # init_device_mesh would give the groups PyTorch's default timeout.
    groups = [
        dist.new_subgroups_by_enumeration(
            ranks.movedim(dim, -1).reshape(-1, size).tolist(),
            timeout,
            backend,
            _high_priority(timeout) if backend == "nccl" and dim == len(DATA_DIMS) else None,
        )[0]
        for dim, size in enumerate(shape)
    ]
    mesh = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=(*DATA_DIMS, "tp"))
    # NCCL connects in a group's first collective, with no timeout. Do that now, while all ranks are known to be here.
    for group in (dist.group.WORLD, *groups):
        if backend == "nccl" and dist.get_world_size(group) > 1:
            dist.all_reduce(torch.zeros(1, device=mesh_device(mesh)), group=group)
            torch.cuda.synchronize()
    return mesh


def _high_priority(timeout: timedelta) -> object:
    """For the TP group, whose collectives would otherwise queue for SMs behind the matmuls that should hide them."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    # PyTorch warns if the two timeouts differ.
    options._timeout = timeout
    return options

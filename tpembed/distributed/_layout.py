"""Which part of a tensor a rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor, Shard

from tpembed.distributed._mesh import DATA_DIMS, mesh_device, spans_every_rank, tp_dim

MeshLike = DeviceMesh | dist.ProcessGroup | None


@dataclass(frozen=True)
class Layout:
    """A rank's place among its tensor-parallel peers. The default is one device with plain tensors."""

    mesh: DeviceMesh | None = None
    rank: int = 0
    size: int = 1
    sequence_parallel: bool = False
    _group_name: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, mesh: MeshLike, sequence_parallel: bool = False) -> "Layout":
        if mesh is None:
            return cls(sequence_parallel=sequence_parallel)
        tp_mesh = _tp_mesh(mesh)
        return cls(tp_mesh, tp_mesh.get_local_rank(), tp_mesh.size(), sequence_parallel, tp_mesh.get_group().group_name)

    def __deepcopy__(self, memo: object) -> "Layout":
        return self

    def __reduce__(self) -> NoReturn:
        # Any rank that unpickled this would believe it was this rank. A module with no mesh pickles without its layout.
        raise TypeError(
            "a module on a mesh cannot be pickled, since it holds one rank's shards and process groups; on every "
            "rank, call tpembed.checkpoint.save(path, model), or tpembed.full_state_dict(model) for plain tensors"
        )

    @property
    def group(self) -> dist.ProcessGroup:
        assert self.mesh is not None
        if self._group_name is None or torch.compiler.is_compiling():
            return self.mesh.get_group()
        # Asking the mesh takes several times as long.
        return _resolve_process_group(self._group_name)

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and self.size > 1

    def without_sequence_split(self) -> "Layout":
        return Layout(self.mesh, self.rank, self.size, False, self._group_name) if self.sequence_parallel else self

    def longest_shard(self, total: int) -> int:
        return -(-total // self.size)

    def span(self, total: int, rank: int | None = None) -> tuple[int, int]:
        """The start and length of a rank's part of `total` rows. As with `torch.chunk`, it may be short or empty."""
        longest = self.longest_shard(total)
        start = min(longest * (self.rank if rank is None else rank), total)
        return start, min(longest, total - start)

    def device(self, requested: torch.device | str | int | None) -> torch.device:
        """Where parameters go: the mesh's device, unless they are built on the meta device."""
        device = torch.get_default_device() if requested is None else torch.device(requested)
        if self.mesh is None or device.type == "meta":
            return device
        if requested is not None and device.type != self.mesh.device_type:
            raise ValueError(f"device is {device}, but the mesh is on {self.mesh.device_type}")
        return mesh_device(self.mesh)

    def wrap(self, shard: torch.Tensor, shape: tuple[int, ...], dim: int) -> torch.Tensor:
        """This rank's `shard` along `dim` as a DTensor of the given full shape."""
        if self.mesh is None:
            return shard
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(shard, self.mesh, [Shard(dim)], shape=torch.Size(shape), stride=stride)

    def unwrap(self, parameter: torch.Tensor) -> torch.Tensor:
        """This TP rank's part of a layer's parameter, for its forward pass."""
        if type(parameter) is nn.Parameter or not isinstance(parameter, DTensor):
            return parameter
        mesh = parameter.device_mesh
        if mesh is not self.mesh and (
            self.mesh is None or mesh.ndim > 1 or (mesh.mesh_dim_names or ("tp",))[0] in DATA_DIMS
        ):
            raise RuntimeError(
                "the layer's weight is sharded over other ranks than the layer's own mesh; after data_parallel, "
                "call the model or the whole block that holds this layer, where FSDP has gathered its weight"
            )
        return parameter.to_local()

    def describe(self) -> str:
        """The end of a module's `extra_repr`."""
        sharding = "" if self.mesh is None else f", tp_rank={self.rank}, tp_size={self.size}"
        return sharding + (", sequence_parallel=True" if self.sequence_parallel else "")


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def wrap_like(shard: torch.Tensor, like: DTensor) -> DTensor:
    """This rank's `shard` as a DTensor with the shape and layout of `like`."""
    return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def sharded_over(tensor: torch.Tensor) -> tuple[dist.ProcessGroup, ...]:
    """The groups whose ranks each hold another part of the tensor."""
    if not isinstance(tensor, DTensor):
        return ()
    mesh = tensor.device_mesh
    dims = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1)


def tp_shards(weight: torch.Tensor) -> int:
    """The number of parts into which tensor parallelism has split the weight: 1 if it is replicated."""
    if not isinstance(weight, DTensor) or (dim := tp_dim(weight.device_mesh)) is None:
        return 1
    return 1 if weight.placements[dim].is_replicate() else weight.device_mesh.size(dim)


def is_spread(tensor: torch.Tensor) -> bool:
    """Whether the tensor is sharded over replicas as well as TP peers, so that no rank has a copy of another's part."""
    return isinstance(tensor, DTensor) and spans_every_rank(tensor.device_mesh)


def layers_weights(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the weights as the layers see them. Under DeepSpeed, `named_parameters` gives plain shards instead."""
    return ((name, attrgetter(name)(model)) for name, _ in model.named_parameters())


def _tp_mesh(mesh: DeviceMesh | dist.ProcessGroup) -> DeviceMesh:
    if isinstance(mesh, dist.ProcessGroup):
        on_gpus = "nccl" in dist.get_backend_config(mesh) and torch.cuda.is_available()
        return DeviceMesh.from_group(mesh, "cuda" if on_gpus else "cpu", mesh_dim_names=("tp",))
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, a ProcessGroup or None, not {type(mesh).__name__}")
    names = mesh.mesh_dim_names or ()
    if mesh.ndim == 1 and tp_dim(mesh) is not None:
        return mesh
    if "tp" not in names:
        raise ValueError(f"the mesh needs a dimension named 'tp', but its names are {names or None}")
    return mesh["tp"]

"""Going between a DTensor, this rank's part of it and the whole, without autograd."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from tpembed.distributed._collectives import all_gather_chunks
from tpembed.distributed._layout import Layout, sharded_over, wrap_like
from tpembed.distributed._mesh import DATA_DIMS, mesh_device
from tpembed.distributed._ranks import sendable
from tpembed.distributed.agreement._arrival import await_group


def await_holders(tensor: DTensor) -> tuple[dist.ProcessGroup, ...]:
    """The groups over which the tensor is sharded, once all their ranks are known to be here."""
    for group in (groups := sharded_over(tensor)):
        await_group(
            group,
            "reading or saving a sharded tensor",
            "run this line on every rank, and print or write the result on one. For a model's weights, call "
            "tpembed.full_state_dict(model) or tpembed.checkpoint.save(path, model) on every rank",
        )
    return groups


@torch.no_grad()
def whole(tensor: torch.Tensor) -> torch.Tensor:
    """The whole value as a plain tensor, on the same device. It is a copy only if the tensor is sharded."""
    if not isinstance(tensor, DTensor):
        return tensor
    part = tensor._local_tensor
    if not sharded_over(tensor):
        return part
    if part.is_meta:
        return part.new_empty(tensor.shape)
    await_holders(tensor)
    return gather(tensor)


@torch.no_grad()
def gather(tensor: DTensor) -> torch.Tensor:
    """As `full_tensor`, whose coalesced all-gather now and then corrupts the heap under gloo.

    In PyTorch 2.13, gloo's worker threads store the last collective's name without a lock, and that name is the one
    that is long enough to be allocated.
    """
    mesh, own = tensor.device_mesh, tensor._local_tensor
    part, names = own.to(mesh_device(mesh)), mesh.mesh_dim_names or ("",) * mesh.ndim
    cuts: list[Any] = [(dim, each) for dim, each in enumerate(tensor.placements) if not each.is_replicate()]
    if is_partial(tensor) or any(type(each) is not Shard and names[dim] not in DATA_DIMS for dim, each in cuts):
        return wrap_like(part, tensor).full_tensor().contiguous().to(own.device)
    sizes, steps = list(tensor.shape), []
    # FSDP's strided shard cuts what tensor parallelism has left on a rank, so it comes last.
    for dim, placement in sorted(cuts, key=lambda cut: type(cut[1]) is not Shard):
        if mesh.size(dim) > 1:
            steps.append((placement.dim, sizes[placement.dim], mesh.get_group(dim)))
            sizes[placement.dim] = Layout(None, mesh.get_local_rank(dim), mesh.size(dim)).span(sizes[placement.dim])[1]
    part = sendable(part)
    for step in reversed(steps):
        part = all_gather_chunks(part, *step)
    return part.view(own.dtype).to(own.device)


def same_layout(tensor: DTensor, other: DTensor) -> bool:
    ours, theirs = tensor._spec, other._spec
    return ours is theirs or (
        ours.placements == theirs.placements
        and ours.shape == theirs.shape
        and (ours.mesh is theirs.mesh or ours.mesh == theirs.mesh)
    )


def is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor._spec.placements)


def is_partial(tensor: torch.Tensor) -> bool:
    # A loop, since an optimizer's step asks this many times of every parameter.
    for each in tensor._spec.placements if isinstance(tensor, DTensor) else ():  # noqa: SIM110
        if each.is_partial():
            return True
    return False


def with_part(part: torch.Tensor, like: DTensor) -> DTensor:
    """A DTensor with the shape and layout of `like`, of which this rank holds `part`."""
    spec = like._spec
    if part.dtype != like._local_tensor.dtype or part.stride() != like._local_tensor.stride():
        strides = torch.empty(spec.shape, device="meta").stride() if part.is_contiguous() else spec.stride
        spec = DTensorSpec(spec.mesh, spec.placements, TensorMeta(spec.shape, strides, part.dtype))
    return DTensor(part, spec, requires_grad=False)


def replicated(full: torch.Tensor, like: DTensor) -> DTensor:
    """`full` as a DTensor that every rank of the mesh of `like` holds whole."""
    mesh, meta = like._spec.mesh, TensorMeta(full.shape, full.stride(), full.dtype)
    return DTensor(full, DTensorSpec(mesh, (Replicate(),) * mesh.ndim, meta), requires_grad=False)

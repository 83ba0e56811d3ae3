"""Going between a DTensor, this rank's part of it and the whole, without autograd."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from tpembed.distributed._layout import sharded_over, wrap_like
from tpembed.distributed._mesh import mesh_device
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
    sent = part.to(mesh_device(tensor.device_mesh))
    if not is_partial(tensor):
        sent = sendable(sent)
    return wrap_like(sent, tensor).full_tensor().contiguous().view(part.dtype).to(part.device)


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
    return isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements)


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

"""Gradients through operations that mix sharded tensors with plain ones."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tpembed.distributed._layout import Layout
from tpembed.distributed._mesh import tp_dim
from tpembed.distributed._parameters import own_part
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._batches import same_on_all
from tpembed.distributed.tensor._dispatch import has_tag
from tpembed.distributed.tensor._parts import await_holders, is_replicated, whole, with_part

_READS_NO_VALUES = {"to", "type_as", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}


def for_autograd(name: str, args: Any, kwargs: Any) -> Any:
    """Make a function's operands plain if they are mixed, since DTensor would refuse the mix in the backward pass."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    meshes = {each.device_mesh if isinstance(each, DTensor) else None for each in tensors}
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if len(meshes) == 1 or not any(each.requires_grad for each in tensors) or name in _READS_NO_VALUES:
        return args, kwargs
    if in_place and args and isinstance(args[0], DTensor):
        return args, kwargs

    def plain(tensor: DTensor) -> torch.Tensor:
        # A single number, such as a penalty on the weights, is added to each replica's own loss.
        return (ToLocal if not tensor.ndim and is_replicated(tensor) else _Gather).apply(tensor)

    return tree_map_only(DTensor, plain, (args, kwargs))


def check_compilable(name: str, args: Any, kwargs: Any) -> None:
    """Compiled code follows DTensor's rules. Where they fail, Dynamo takes this error for a graph break."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if name not in _READS_NO_VALUES and any(
        not isinstance(each, DTensor) and (each.ndim or each.requires_grad) for each in tensors
    ):
        raise NotImplementedError(f"{name} cannot be compiled for a sharded tensor together with a plain one")
    if has_tag(name, torch.Tag.nondeterministic_seeded):
        raise NotImplementedError(f"{name} cannot be compiled for a sharded tensor, whose shards would all draw alike")


class ToLocal(torch.autograd.Function):
    """As DTensor's own, in less time, since the gradient is known to have the tensor's layout."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> torch.Tensor:
        ctx.spec = tensor._spec
        ctx.set_materialize_grads(False)
        return tensor._local_tensor.view_as(tensor._local_tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> torch.Tensor | None:
        return None if grad is None else with_spec(grad, ctx.spec)


class AllToLocal(torch.autograd.Function):
    """`ToLocal` for several tensors that need gradients, in one autograd node."""

    @staticmethod
    def forward(ctx: Any, *tensors: DTensor) -> tuple[torch.Tensor, ...]:
        ctx.specs = [each._spec for each in tensors]
        ctx.set_materialize_grads(False)
        return tuple(each._local_tensor.detach() for each in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            None if grad is None else with_spec(grad, spec) for grad, spec in zip(grads, ctx.specs, strict=True)
        )


def with_spec(grad: torch.Tensor, spec: Any) -> DTensor:
    # Autograd sees only the strides in `spec`, so it would keep a strided part, which fused optimizers misread.
    grad = grad.contiguous()
    if torch.is_grad_enabled() or grad.dtype != spec.tensor_meta.dtype:
        return DTensor.from_local(grad, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
    return DTensor(grad, spec, requires_grad=False)


class _Gather(torch.autograd.Function):
    """The whole tensor, for a use that is the same on all TP ranks. Its gradient is averaged over the replicas."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> torch.Tensor:
        ctx.like = tensor.detach()
        return whole(tensor).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        mesh, grad = ctx.like.device_mesh, grad.clone(memory_format=torch.contiguous_format)
        await_holders(ctx.like)
        if tp_dim(mesh) is not None and not same_on_all([grad], Ranks.tp_peers(Layout.of(mesh))):
            raise ValueError(
                "the TP ranks used a sharded weight with different tensors, as under sequence parallelism, so its "
                "gradient cannot be found; call the weight's layer, and not a function such as F.linear(x, weight)"
            )
        for group in Ranks.replicas(mesh).groups:
            dist.all_reduce(grad, dist.ReduceOp.AVG, group)
        return with_part(own_part(grad, ctx.like).clone(memory_format=torch.contiguous_format), ctx.like)

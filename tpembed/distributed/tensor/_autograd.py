"""Gradients through operations that mix sharded tensors with plain ones, or that need them whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tpembed.distributed._layout import Layout
from tpembed.distributed._mesh import tp_dim
from tpembed.distributed._parameters import own_part
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._batches import same_on_all
from tpembed.distributed.tensor._dispatch import WholeTensors, has_tag
from tpembed.distributed.tensor._parts import await_holders, is_replicated, whole, with_part
from tpembed.distributed.tensor._views import GatheredCopy

_READS_NO_VALUES = {"to", "type_as", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}


def run_with_gradients(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Call `func` as if its tensors were whole, in the backward pass too.

    That pass follows DTensor's own rules, which suit only elementwise operators, norms and views. For the rest they
    raise or, as for `mse_loss`, take a shard's size for the whole. So those are recorded on plain tensors.
    """
    operands = _tensors((args, kwargs))
    meshes = {each.device_mesh if isinstance(each, DTensor) else None for each in operands}
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    stays_sharded = name in _READS_NO_VALUES or (in_place and args and isinstance(args[0], DTensor))
    if len(meshes) > 1 and any(each.requires_grad for each in operands) and not stays_sharded:
        return _on_plain_tensors(func, args, kwargs)
    # Only running a function shows which operators it is made of.
    with WholeTensors() as mode:
        result = func(*args, **kwargs)
    results = _tensors(result) if mode.has_gathered else []
    if not any(each.requires_grad for each in results) or set(map(id, results)) & set(map(id, operands)):
        return result
    return tree_map(
        lambda value, like: _LayOut.apply(value, [like]) if isinstance(like, DTensor) else value,
        _on_plain_tensors(func, args, kwargs),
        result,
    )


def _on_plain_tensors(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def plain(tensor: DTensor) -> torch.Tensor:
        # A single number, such as a penalty on the weights, is added to each replica's own loss.
        return (ToLocal if not tensor.ndim and is_replicated(tensor) else _Gather).apply(tensor)

    args, kwargs = tree_map_only(DTensor, plain, (args, kwargs))
    with WholeTensors():
        return func(*args, **kwargs)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def check_compilable(name: str, args: Any, kwargs: Any) -> None:
    """Compiled code follows DTensor's rules. Where they fail, Dynamo takes this error for a graph break."""
    has_plain = any(
        not isinstance(each, DTensor) and (each.ndim or each.requires_grad) for each in _tensors((args, kwargs))
    )
    if name == "__getitem__":
        # A list of indices becomes a plain tensor.
        has_plain |= any(isinstance(each, Sequence) for each in (args[1] if isinstance(args[1], tuple) else args[1:]))
    if has_plain and name not in _READS_NO_VALUES:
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


class _LayOut(torch.autograd.Function):
    """A whole tensor in the layout of another. That one comes in a list, so that autograd does not follow it."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, likes: list[DTensor]) -> torch.Tensor:
        (like,) = likes
        if GatheredCopy.behind(like) is None:
            return with_part(torch.empty_like(like._local_tensor).copy_(own_part(value, like)), like)
        # A write to a piece from `chunk` must still reach the weight.
        with WholeTensors():
            return like.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return whole(grad), None

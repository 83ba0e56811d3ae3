"""A gradient that `no_sync` has left unaveraged, and that is averaged when it is first read or edited."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils._pytree import tree_leaves

from tpembed.distributed.tensor._sharded_tensor import _GRAD, _UNCHANGED, _VIEW_ATTRIBUTES, ShardedTensor, _plain

_READS_NO_VALUES = {*_UNCHANGED, "requires_grad_", "detach_"}


class PartialGradient(ShardedTensor):
    """Its first mesh dimension is `dp_replicate`. Zeroing it needs no other replica."""

    __slots__ = ()

    @classmethod
    def of(cls, shard: torch.Tensor, parameter: Any) -> DTensor:
        grad = _placed(shard, Partial("avg"), parameter)
        grad.__class__ = cls
        return grad

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_foreach_zero_":
            return [each.zero_() for each in args[0]]
        if name == "zero_":
            args[0]._local_tensor.zero_()
            return args[0]
        is_metadata = name in ("__get__", "__set__") and func.__self__.__name__ not in _VIEW_ATTRIBUTES
        if is_metadata or name in _READS_NO_VALUES:
            with _plain():
                return func(*args, **(kwargs or {}))
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, PartialGradient):
                each._average()
        return func(*args, **(kwargs or {}))

    def _average(self) -> None:
        dist.all_reduce(self._local_tensor, dist.ReduceOp.AVG, self.device_mesh.get_group(0))
        self._spec = _placed(self._local_tensor, Replicate(), self)._spec
        self.__class__ = ShardedTensor  # type: ignore[assignment]


def set_grad(parameter: torch.Tensor, grad: torch.Tensor | None) -> None:
    """As `parameter.grad = grad`, which would average a partial gradient to give it the parameter's layout."""
    with _plain():
        _GRAD.__set__(parameter, grad)


def _placed(shard: torch.Tensor, over_replicas: Partial | Replicate, like: DTensor) -> DTensor:
    with _plain():
        placements = [over_replicas, *like.placements[1:]]
        return DTensor.from_local(shard, like.device_mesh, placements, shape=like.shape, stride=like.stride())

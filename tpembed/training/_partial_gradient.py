"""A gradient that `no_sync` has left unaveraged. Reading it gives the replicas' average, and edits act on that."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

# In-place methods that DTensor applies to a partial tensor as it is.
_KEEP_PARTIAL = ("zero_", "mul_", "div_", "requires_grad_", "detach_")


class PartialGradient(DTensor):
    """DTensor refuses other edits of a partial tensor, even `zero_grad`'s foreach form. torch 2.11 drops some."""

    __slots__ = ()

    @classmethod
    def of(cls, shard: torch.Tensor, parameter: Any) -> DTensor:
        """`dp_replicate` is the first dimension of the parameter's mesh."""
        mesh, placements = parameter.device_mesh, [Partial("avg"), *parameter.placements[1:]]
        grad = DTensor.from_local(shard, mesh, placements, shape=parameter.shape, stride=parameter.stride())
        grad.__class__ = cls
        return grad

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name == "_foreach_zero_":
                return [each.zero_() for each in args[0]]
            if args and name.endswith("_") and not name.endswith("__") and name not in _KEEP_PARTIAL:
                for each in filter(is_partial, args[0] if isinstance(args[0], list | tuple) else args[:1]):
                    _average_in_place(each)
            return func(*args, **(kwargs or {}))


def is_partial(grad: object) -> bool:
    return isinstance(grad, DTensor) and grad.placements[0].is_partial()


@torch.no_grad()
def _average_in_place(grad: DTensor) -> None:
    averaged = grad.redistribute(placements=[Replicate(), *grad.placements[1:]])
    grad.to_local().copy_(averaged.to_local())
    grad._spec = averaged._spec
    grad.__class__ = DTensor

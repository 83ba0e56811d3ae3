"""The sparse gradient of a weight that is sharded by rows.

DTensor cannot be sparse. So such a gradient is a plain sparse tensor with the whole weight's shape and row numbers, in
which each rank lists only its own rows.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from tpembed.distributed._layout import sharded_over
from tpembed.distributed._parameters import shard_offsets
from tpembed.distributed.tensor._parts import with_part
from tpembed.distributed.tensor._reductions import reduce_each

# The methods of a sharded tensor that take a sparse one, with which PyTorch's sparse optimizers work.
TAKE_SPARSE = ("add_", "sparse_mask")
_plain = torch._C.DisableTorchFunctionSubclass


class SparseShard(torch.Tensor):
    """This rank's rows of the gradient. `to_dense`, `norm` and `sum` are those of the whole; `values` are its own."""

    __slots__ = ()
    # An alias of the weight. The weight itself would make a cycle, and a weak reference would stop `Module.to`.
    _like: DTensor

    @classmethod
    def of(cls, grad: torch.Tensor, weight: DTensor) -> torch.Tensor:
        like = with_part(weight._local_tensor, weight)
        like.__class__ = type(weight)
        return cls._adopt(grad, like)

    @classmethod
    def _adopt(cls, grad: Any, like: DTensor) -> torch.Tensor:
        grad.__class__, grad._like = cls, like
        return grad

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if any(issubclass(each, DTensor) for each in types):
            with _plain():
                args, kwargs = tree_map_only(cls, torch.Tensor.detach, (args, kwargs))
            return func(*args, **kwargs)
        with _plain():
            like = getattr(args[0], "_like", None) if args else None
            if like is not None and name in ("norm", "sum"):
                return _reduced(name, like, *args, **kwargs)
            if like is not None and name == "to_dense":
                dense = with_part(_own_rows(args[0], like).to_dense(*args[1:], **kwargs), like)
                dense.__class__ = type(like)
                return dense
            result = func(*args, **kwargs)
            if like is not None and name == "_values":
                result.__class__, result._like = _Values, like
            elif like is not None and type(result) is torch.Tensor and result.is_sparse and result.shape == like.shape:
                cls._adopt(result, like)
            return result

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()


class _Values(torch.Tensor):
    """What the stock `GradScaler` unscales. An overflow in one rank's rows must skip the step on all ranks."""

    __slots__ = ()
    _like: DTensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch._amp_foreach_non_finite_check_and_unscale_:
            with _plain():
                return func(*args, **(kwargs or {}))
        gradients, found_inf, inverse_scale = args
        func([each.detach() if type(each) is cls else each for each in gradients], found_inf, inverse_scale)
        weights = [each._like for each in gradients if type(each) is cls]
        for group in dict.fromkeys(group for weight in weights for group in sharded_over(weight)):
            dist.all_reduce(found_inf, dist.ReduceOp.MAX, group=group)
        return None


def _reduced(name: str, like: DTensor, grad: torch.Tensor, p: Any = None, **options: Any) -> torch.Tensor:
    if (name == "sum" and p is not None) or options.get("dim") is not None:
        raise NotImplementedError(f"a sharded sparse gradient has no {name} along a dimension; call to_dense() first")
    order = None if name == "sum" else 2.0 if p in (None, "fro") else float(p)
    return reduce_each([grad.coalesce().values()], like, order, options.get("dtype"))[0]


def with_sparse(name: str, tensor: DTensor, sparse: torch.Tensor, **options: Any) -> torch.Tensor:
    """Run one of `TAKE_SPARSE` on this rank's rows."""
    own = _own_rows(sparse, tensor)
    if name == "add_":
        tensor._local_tensor.add_(own.to(tensor.dtype), **options)
        torch.autograd.graph.increment_version(tensor)
        return tensor
    masked = tensor._local_tensor.sparse_mask(own.coalesce())
    return _moved(masked._indices(), masked._values(), shard_offsets(tensor)[0], tensor.shape)._coalesced_(True)


def _own_rows(sparse: torch.Tensor, like: DTensor) -> torch.Tensor:
    """The part of `sparse` that this rank holds of `like`, with the shape and row numbers of that shard."""
    part, start = like._local_tensor, shard_offsets(like)[0]
    if sparse.shape != like.shape or part.shape[1:] != like.shape[1:]:
        raise NotImplementedError("a sparse tensor works only with a tensor of its shape that is sharded by rows")
    indices, values = sparse._indices(), sparse._values()
    own = (indices[0] >= start) & (indices[0] < start + len(part))
    return _moved(indices[:, own], values[own], -start, part.shape)


def _moved(indices: torch.Tensor, values: torch.Tensor, rows: int, shape: torch.Size) -> torch.Tensor:
    return torch.ops.aten._sparse_coo_tensor_unsafe(torch.cat([indices[:1] + rows, indices[1:]]), values, shape)

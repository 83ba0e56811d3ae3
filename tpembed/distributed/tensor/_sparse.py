"""The sparse gradient of a weight that is sharded by rows.

DTensor cannot be sparse. So such a gradient is a plain sparse tensor with the whole weight's shape and row numbers, in
which each rank lists only its own rows.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tpembed.distributed._layout import sharded_over
from tpembed.distributed._parameters import shard_offsets
from tpembed.distributed.tensor._parts import with_part
from tpembed.distributed.tensor._reductions import reduce_each

# The methods of a sharded tensor that take a sparse one, with which PyTorch's sparse optimizers work.
TAKE_SPARSE = ("add_", "sparse_mask")


class SparseShard(torch.Tensor):
    """This rank's rows of the gradient. `to_dense` and `norm` are those of the whole, and the rest sees these rows."""

    __slots__ = ()
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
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

    def to_dense(self) -> torch.Tensor:  # type: ignore[override]
        dense = with_part(_own_rows(self, self._like).to_dense(), self._like)
        dense.__class__ = type(self._like)
        return dense

    def norm(self, p: float | str = 2) -> torch.Tensor:  # type: ignore[override]
        return reduce_each([self.coalesce().values()], self._like, 2 if p == "fro" else float(p))[0]

    def _values(self) -> torch.Tensor:
        values: Any = super()._values()
        values.__class__, values._like = _Values, self._like
        return values

    def coalesce(self) -> torch.Tensor:
        return self._adopt(super().coalesce(), self._like)

    def detach(self) -> torch.Tensor:  # type: ignore[override]
        return self._adopt(super().detach(), self._like)

    def clone(self, **options: Any) -> torch.Tensor:
        return self._adopt(super().clone(**options), self._like)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()


class _Values(torch.Tensor):
    """What the stock `GradScaler` unscales. An overflow in one rank's rows must skip the step on all ranks."""

    __slots__ = ()
    _like: DTensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch._amp_foreach_non_finite_check_and_unscale_:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        gradients, found_inf, inverse_scale = args
        func([each.detach() if type(each) is cls else each for each in gradients], found_inf, inverse_scale)
        weights = [each._like for each in gradients if type(each) is cls]
        for group in dict.fromkeys(group for weight in weights for group in sharded_over(weight)):
            dist.all_reduce(found_inf, dist.ReduceOp.MAX, group=group)
        return None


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
    indices, values = sparse._indices(), torch.Tensor._values(sparse)
    own = (indices[0] >= start) & (indices[0] < start + len(part))
    return _moved(indices[:, own], values[own], -start, part.shape)


def _moved(indices: torch.Tensor, values: torch.Tensor, rows: int, shape: torch.Size) -> torch.Tensor:
    return torch.ops.aten._sparse_coo_tensor_unsafe(torch.cat([indices[:1] + rows, indices[1:]]), values, shape)

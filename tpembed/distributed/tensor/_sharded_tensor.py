"""`ShardedTensor`: the DTensor that tpembed's sharded weights, and their gradients, are.

With a bare DTensor, `weight[5] = 0` changes only a copy, `grad.norm().item()` is the norm of one shard, and a plain
tensor among the operands is an error. The subclass gives the whole tensor's results. It overrides
`__torch_function__`, since torch 2.11 ignores a DTensor subclass's `__torch_dispatch__`.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves

from tpembed.distributed._layout import sharded_over
from tpembed.distributed._mesh import DATA_DIMS
from tpembed.distributed._parameters import shard_like
from tpembed.distributed.agreement._writes import note_write
from tpembed.distributed.tensor._autograd import ToLocal, check_compilable, run_with_gradients
from tpembed.distributed.tensor._dispatch import WholeTensors
from tpembed.distributed.tensor._lists import run_on_parts, works_on_lists
from tpembed.distributed.tensor._parts import is_replicated, same_layout, whole
from tpembed.distributed.tensor._sparse import TAKE_SPARSE, SparseShard, with_sparse
from tpembed.distributed.tensor._views import GatheredCopy, data_of

_Value = TypeVar("_Value")
_plain = torch._C.DisableTorchFunctionSubclass
_GRAD: Any = torch.Tensor.grad
_GRAD_DTYPE: Any = torch.Tensor.grad_dtype
# These run backward passes, or no operator at all.
_UNCHANGED = {"backward", "grad", "dim", "size", "stride", "numel", "is_floating_point", "is_complex", "__len__"}
# What optimizers call for each parameter, at every step.
_METADATA = {torch.is_complex, torch.Tensor.is_complex, torch.Tensor.is_floating_point, torch.Tensor.requires_grad_}
_VIEW_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}


def _direct(name: str) -> Any:
    """A tensor's attribute that skips `__torch_function__`, which takes several times as long."""
    attribute = getattr(torch.Tensor, name)

    def read(tensor: torch.Tensor) -> Any:
        with _plain():
            return attribute.__get__(tensor)

    return property(read, attribute.__set__)


class ShardedTensor(DTensor):
    """A DTensor that acts like the whole tensor. What needs other ranks' parts must run on all those ranks."""

    __slots__ = ()
    # What layers and optimizers read at every step.
    shape, dtype, device, is_sparse = map(_direct, ("shape", "dtype", "device", "is_sparse"))
    requires_grad, grad_fn, _version = map(_direct, ("requires_grad", "grad_fn", "_version"))
    _backward_hooks, _post_accumulate_grad_hooks = map(_direct, ("_backward_hooks", "_post_accumulate_grad_hooks"))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with _plain():
                return func(*args, **(kwargs or {}))
        if not all(issubclass(each, DTensor) or each is torch.Tensor for each in types):
            return NotImplemented
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.autograd.backward or func is torch.autograd.grad:
            inputs = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
            inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs or ()
            for each in inputs:
                # After `data_parallel`, a model's graph ends at gathered copies of its parameters.
                if differentiate := getattr(each, "_differentiate", None):
                    return _adopt_all(differentiate(func, inputs, args, kwargs))
        with _plain():
            if name in ("__get__", "__set__") and func.__self__.__name__ not in _VIEW_ATTRIBUTES:
                return func(*args)
            if name in _UNCHANGED:
                return _adopt_all(func(*args, **kwargs))
            if _is_tracing():
                check_compilable(name, args, kwargs)
                return _adopt_all(func(*args, **kwargs))
            if name == "__set__":
                return _set_data(*args)
            if name == "__get__" and func.__self__.__name__ == "data":
                with WholeTensors():
                    return adopt(data_of(args[0]))
            if name in TAKE_SPARSE and len(args) == 2 and isinstance(args[0], DTensor) and _is_sparse(args[1]):
                return with_sparse(name, *args, **kwargs)
            if works_on_lists(name) and (result := run_on_parts(func, args, kwargs)) is not NotImplemented:
                return result if name.endswith("_") else _adopt_all(result)
            if torch.is_grad_enabled():
                return _adopt_all(run_with_gradients(func, name, args, kwargs))
            with WholeTensors():
                result = func(*args, **kwargs)
            return _adopt_all(result)

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return self.grad_fn is None or self._poses_as_leaf()

    @property
    def grad_dtype(self) -> torch.dtype | None:  # type: ignore[override]
        with _plain():
            return self.dtype if self._poses_as_leaf() else _GRAD_DTYPE.__get__(self)

    @grad_dtype.setter
    def grad_dtype(self, value: torch.dtype | None) -> None:
        with _plain():
            _GRAD_DTYPE.__set__(self, value)

    def _poses_as_leaf(self) -> bool:
        """`torch.compile` would trace any other input, such as a weight's cast copy, as a bare DTensor."""
        return self.grad_fn is not None and _is_tracing() and not is_fake(self)

    @property  # type: ignore[override]
    def grad(self) -> torch.Tensor | None:
        with _plain():
            if (grad := _GRAD.__get__(self)) is None or type(grad) is ShardedTensor:
                return grad
            if type(grad) is DTensor and grad.placements != self.placements:
                # Autograd leaves a gradient that came only through a gathered copy whole.
                _GRAD.__set__(self, grad := _laid_out(grad, self))
            return SparseShard.of(grad, self) if _is_sparse(grad) else adopt(grad)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        with _plain():
            _GRAD.__set__(self, value if value is None or _is_sparse(value) else _laid_out(value, self))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def to_local(self, *, grad_placements: Any = None) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return self._local_tensor
        if grad_placements or _is_tracing():
            return super().to_local(grad_placements=grad_placements)
        return ToLocal.apply(self)

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        if (torch.is_grad_enabled() and self.requires_grad) or _is_tracing() or not sharded_over(self):
            return super().full_tensor(grad_placements=grad_placements)
        # As PEFT calls it when it saves. See `gather` for why DTensor's own is avoided.
        return _whole(self)

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> DTensor:  # type: ignore[override]
        return adopt(DTensor.__tensor_unflatten__(*args))

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        if _is_fsdps(self):
            raise NotImplementedError(
                "FSDP would never call a hook from register_hook; use register_post_accumulate_grad_hook, or edit "
                "parameter.grad after the backward pass"
            )
        return super().register_hook(lambda grad: hook(adopt(grad)))

    def storage(self) -> Any:
        # safetensors asks for it, and would fail with an error that names no cause.
        raise RuntimeError(
            "a sharded tensor has no storage of its own; to save a model, call tpembed.full_state_dict(model) on every "
            "rank, and write the result on one"
        )

    def tolist(self) -> Any:
        return _whole(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Of a sharded tensor this is a copy, so it is read-only."""
        array = _whole(self).numpy(force=force)
        if sharded_over(self):
            array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    # `torch.tensor` calls these on the members of a list, with dispatch turned off.
    def __float__(self) -> float:
        return float(_whole(self))

    def __int__(self) -> int:
        return int(_whole(self))

    def __format__(self, specification: str) -> str:
        return repr(self) if self.ndim else format(self.item(), specification)

    def __repr__(self) -> str:  # type: ignore[override]
        with _plain():
            return repr(self._local_tensor) if is_replicated(self) else super().__repr__()

    def __copy__(self) -> torch.Tensor:
        alias = self.detach().requires_grad_(self.requires_grad)
        vars(alias).update(vars(self))
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if isinstance(self, nn.Parameter):
            # The copy of a plain parameter has neither its gradient nor its attributes.
            return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))
        result = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(result).update(copy.deepcopy(vars(self), memo))
        result.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the whole tensor as a plain one on the CPU, so that no file holds a shard in place of the whole."""
        with _plain():
            value = whole(self).to("cpu", copy=True).requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            value = nn.Parameter(value, value.requires_grad)
        return value.__reduce_ex__(protocol)


# As DTensor does, so that optimizers and clipping keep their fast default.
optimizer._foreach_supported_types.append(ShardedTensor)
_foreach_utils._foreach_supported_types.append(ShardedTensor)  # type: ignore[arg-type]


def _collective(op_call: Any, args: Any, kwargs: Any) -> Any:
    if not any(isinstance(each, ShardedTensor) for each in tree_leaves(args)):
        raise NotImplementedError(f"{op_call} cannot take a DTensor")
    with _plain(), WholeTensors():
        return op_call(*args, **kwargs)


# A process group's methods skip `__torch_function__`, and so do `dist.broadcast` and others in torch 2.11. They arrive
# at DTensor's dispatch, which has no rule for a collective.
for _name in torch._C._dispatch_get_all_op_names():
    if _name.startswith("c10d::"):
        DTensor._op_dispatcher._custom_op_handlers.setdefault(torch._library.utils.lookup_op(_name), _collective)


def adopt(value: _Value) -> _Value:
    """Turn a bare DTensor into a `ShardedTensor`, in place. Any other value stays as it is."""
    if type(value) is DTensor:
        value.__class__ = ShardedTensor  # type: ignore[assignment]
    return value


def adopt_in_place_of(old: DTensor, new: DTensor) -> DTensor:
    """Adopt a module's new parameter. A bare one that follows FSDP's own views the memory that FSDP gathers into."""
    if type(new) is DTensor and _is_fsdps(old):
        vars(new)["_views_a_parameter"] = True
    return adopt(new)


def adopt_parameters(model: nn.Module) -> None:
    """Adopt the DTensors that FSDP has made of the model's parameters. Call it while they are not gathered."""
    for parameter in model.parameters():
        if isinstance(parameter, DTensor) and _is_fsdps(parameter):
            adopt(parameter)


def _is_sparse(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_sparse


def _is_fsdps(tensor: DTensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not set(DATA_DIMS).isdisjoint(tensor.device_mesh.mesh_dim_names or ())


def _is_tracing() -> bool:
    """`torch.compile` records what DTensor itself does."""
    return torch._guards.TracingContext.try_get() is not None


def _adopt_all(result: Any) -> Any:
    for each in result if isinstance(result, list | tuple) else (result,):
        adopt(each)
    return result


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    with _plain():
        if (gathered := GatheredCopy.behind(tensor)) is not None:
            gathered.before_reading()
        return whole(tensor)


def _laid_out(value: torch.Tensor, like: DTensor) -> torch.Tensor:
    """`value` with the layout of `like`, which has the same shape."""
    if value.shape != like.shape:
        raise ValueError(
            f"a sharded tensor of shape {tuple(like.shape)} cannot take a value of shape {tuple(value.shape)}; to "
            "change the size of a vocabulary, call resize_token_embeddings"
        )
    return value if isinstance(value, DTensor) and same_layout(value, like) else shard_like(whole(value), like)


def _set_data(tensor: DTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`, which in a bare DTensor leaves the old part in place."""
    if isinstance(value, DTensor) and same_layout(tensor, value) and _is_alias(tensor, value):
        # As in `tensor.data += step`, which has written to it already.
        return
    if _is_fsdps(tensor) or getattr(tensor, "_views_a_parameter", False):
        raise NotImplementedError(
            "FSDP and DeepSpeed would not see a new .data in a parameter; write into it with "
            "parameter.data.copy_(value), or edit it within tpembed.whole_weights(module)"
        )
    if not isinstance(value, DTensor):
        note_write(tensor)
    value = _laid_out(value.detach(), tensor)
    tensor.data = value
    tensor._local_tensor, tensor._spec = value._local_tensor, value._spec  # type: ignore[attr-defined]


def _is_alias(tensor: DTensor, other: DTensor) -> bool:
    ours, theirs = tensor._local_tensor, other._local_tensor
    return (ours.dtype, ours.device) == (theirs.dtype, theirs.device) and not ours.is_meta and ours.is_set_to(theirs)

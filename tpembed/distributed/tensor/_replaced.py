"""Parameters that sharding has replaced, and that an optimizer or a list from before may still hold.

A plain parameter cannot become a DTensor in place. So the old object stays, and passes every use on to the new one.
"""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from tpembed._process_hook import ProcessHook
from tpembed.distributed._parameters import shard_like
from tpembed.distributed.tensor._parts import same_layout, whole
from tpembed.distributed.tensor._sharded_tensor import ShardedTensor, adopt, adopt_parameters

# For each optimizer that is up to date, the state and the number of groups that it had then.
_up_to_date: "weakref.WeakKeyDictionary[Optimizer, tuple[object, int]]" = weakref.WeakKeyDictionary()


@contextmanager
def replacing_parameters(model: nn.Module) -> Iterator[None]:
    """A context after which each of the model's old parameters stands for the new one of the same name.

    The new one has the old one's attributes, such as transformers' mark on the weights that it has loaded.
    """
    # Weakly, so that those that nobody holds are freed one by one.
    before = {name: weakref.ref(parameter) for name, parameter in model.named_parameters()}
    attributes = {name: dict(vars(parameter)) for name, parameter in model.named_parameters()}
    yield
    adopt_parameters(model)
    after = dict(model.named_parameters(remove_duplicate=False))
    kept = set(map(id, after.values()))
    for name, reference in before.items():
        vars(after[name]).update(attributes[name] | vars(after[name]))
        if (old := reference()) is not None and id(old) not in kept and type(old) in _STAND_INS:
            _retire(old, after[name])
    _up_to_date.clear()


def current(parameter: torch.Tensor) -> torch.Tensor:
    """The parameter that this one stands for, which is itself unless it has been replaced."""
    while isinstance(parameter, Replaced):
        parameter = parameter._successor
    return parameter


def update_optimizer(optimizer: Optimizer) -> None:
    """Give the optimizer the current parameters, and shard any state of theirs that is whole, as one from a file is."""
    for group in optimizer.param_groups:
        for number, old in enumerate(group["params"]):
            new: Any = current(old)
            group["params"][number] = new
            if new is not old and old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)
            state = optimizer.state.get(new, {}) if isinstance(new, DTensor) else {}
            for key, value in state.items():
                follows_shape = isinstance(value, torch.Tensor) and value.ndim and value.shape == new.shape
                if follows_shape and not (isinstance(value, DTensor) and same_layout(value, new)):
                    state[key] = shard_like(whole(value).to(new.device), new)
                adopt(state[key])


def keep_optimizers_current() -> ProcessHook:
    """Until the result is dropped, `update_optimizer` runs before any optimizer's step that may need it."""
    return ProcessHook.hold(register_optimizer_step_pre_hook, _before_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *_: object) -> None:
    # `load_state_dict` gives an optimizer a new `state`.
    state, groups = _up_to_date.get(optimizer, (None, 0))
    if state is not optimizer.state or groups != len(optimizer.param_groups):
        update_optimizer(optimizer)
        _up_to_date[optimizer] = optimizer.state, len(optimizer.param_groups)


class Replaced:
    __slots__ = ()
    _successor: torch.Tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Replaced, current, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_successor", "__class__", "__dict__", "__torch_function__", "__deepcopy__"):
            return super().__getattribute__(name)
        return getattr(current(self), name)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current(self), name, value)  # type: ignore[arg-type]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(current(self), memo)  # type: ignore[arg-type]


class _ReplacedParameter(Replaced, nn.Parameter):
    __slots__ = ()


class _ReplacedShard(Replaced, ShardedTensor):
    __slots__ = ()


_STAND_INS: dict[type, type] = {nn.Parameter: _ReplacedParameter, ShardedTensor: _ReplacedShard}


def _retire(old: Any, successor: torch.Tensor) -> None:
    old.grad = None
    if isinstance(old, DTensor):
        del old._local_tensor
    else:
        old.data = old.new_empty(0)
    vars(old).update(_successor=successor, _guard=keep_optimizers_current())
    old.__class__ = _STAND_INS[type(old)]

"""Setting a method on one module and not on its class, in ways that copying and pickling respect."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

_MARK = "_tpembed_override"


def override(module: nn.Module, function: Callable[..., Any]) -> MethodType:
    """`function` as a method for the module. A pickle stores only its name, and `ParallelState.method` restores it."""
    setattr(function, _MARK, True)
    # A bound method, which `copy.deepcopy` binds to the copy, and which Accelerate can unbind to add autocast.
    return MethodType(function, module)


def surround(module: nn.Module, name: str, outer: Callable[..., Any]) -> None:
    """Turn the module's method, if it has one of that name, into `outer(module, method, *args, **kwargs)`."""
    if callable(vars(module).get(name)) or inspect.isfunction(inspect.getattr_static(type(module), name, None)):
        method = getattr(module, name)
        # Not a closure, which would make a copy of the module call the original's method.
        setattr(module, name, functools.update_wrapper(functools.partial(outer, module, method), method))


def state_with_overrides(module: nn.Module) -> dict[str, Any]:
    """In place of `__getstate__`. Pickle would store a bound method so that loading finds the class's own."""
    state = type(module).__getstate__(module)
    return {name: _Override(name, value) if _is_override(value, module) else value for name, value in state.items()}


def _is_override(value: object, module: nn.Module) -> bool:
    return inspect.ismethod(value) and value.__self__ is module and hasattr(value.__func__, _MARK)


class _Override:
    def __init__(self, name: str, method: MethodType) -> None:
        self._name = name
        self._method = self.__wrapped__ = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For `copy.copy`, which takes the state as it is."""
        return self._method(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        return copy.deepcopy(self._method, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        from tpembed.models._state import ParallelState

        return ParallelState.method, (self._method.__self__, self._name)

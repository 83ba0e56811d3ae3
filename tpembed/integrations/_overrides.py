"""Methods that are set on one module and not on its class, and what copying and pickling make of them."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


def override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """To be pickled, `function` must be importable, or have a `remake` that is and that returns it."""
    # A bound method, which `copy.deepcopy` binds to the copy, and which Accelerate can unbind to add autocast.
    setattr(module, name, MethodType(function, module))
    vars(module).setdefault("__getstate__", MethodType(_state, module))


def surround(module: nn.Module, name: str, outer: Callable[..., Any]) -> None:
    """Turn the module's method, if it has one of that name, into `outer(module, method, *args, **kwargs)`."""
    if callable(vars(module).get(name)) or inspect.isfunction(inspect.getattr_static(type(module), name, None)):
        method = getattr(module, name)
        # Not a closure, which would make a copy of the module call the original's method.
        setattr(module, name, functools.update_wrapper(functools.partial(outer, module, method), method))


def _state(module: nn.Module) -> dict[str, Any]:
    state = type(module).__getstate__(module)
    return {
        name: _Method(value) if inspect.ismethod(value) and value.__self__ is module else value
        for name, value in state.items()
    }


class _Method:
    """Pickle would store a bound method as its name alone, and find the class's own on loading."""

    def __init__(self, method: MethodType) -> None:
        self._method = self.__wrapped__ = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For `copy.copy`, which takes the state as it is."""
        return self._method(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        return copy.deepcopy(self._method, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        function, module = self._method.__func__, self._method.__self__
        return (_remade, (function.remake, module)) if hasattr(function, "remake") else (_bound, (function, module))


def _bound(function: Callable[..., Any], module: nn.Module) -> MethodType:
    return MethodType(function, module)


def _remade(remake: Callable[[], Callable[..., Any]], module: nn.Module) -> MethodType:
    return MethodType(remake(), module)

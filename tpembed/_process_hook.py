"""Hooks that PyTorch offers only for the whole process, kept for no longer than something needs them."""

import gc
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle

_holders: "weakref.WeakValueDictionary[object, ProcessHook]" = weakref.WeakValueDictionary()
# For each registered hook, its handle, and the globals of the module that calls it.
_registered: dict[object, tuple[RemovableHandle, dict[str, Any]]] = {}


class ProcessHook:
    """The hook is removed when the last reference to this object goes."""

    @classmethod
    def hold(cls, register: Callable[..., RemovableHandle], hook: Callable[..., object]) -> "ProcessHook":
        """Register `hook`, unless it is active already."""
        if (held := _holders.get(hook)) is None:
            held = _holders[hook] = cls()
            weakref.finalize(held, _remove_unused)
            if hook not in _registered:
                _registered[hook] = register(hook), register.__globals__
        return held

    def __deepcopy__(self, memo: object) -> "ProcessHook":
        return self


def _remove_unused(*_: object) -> None:
    """A garbage collection can come while PyTorch goes through its hooks. Removing one then waits for a later one."""
    running = {id(frame.f_globals) for frame, _ in traceback.walk_stack(sys._getframe())}
    for hook, (handle, caller) in list(_registered.items()):
        if hook not in _holders and id(caller) not in running:
            _registered.pop(hook, None)
            handle.remove()
    if _remove_unused in gc.callbacks:
        gc.callbacks.remove(_remove_unused)
    if any(hook not in _holders for hook in list(_registered)):
        gc.callbacks.append(_remove_unused)

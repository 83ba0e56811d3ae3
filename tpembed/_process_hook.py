"""Hooks that PyTorch offers only for the whole process, kept for no longer than something needs them."""

import weakref
from collections.abc import Callable

from torch.utils.hooks import RemovableHandle

_active: "weakref.WeakValueDictionary[object, ProcessHook]" = weakref.WeakValueDictionary()


class ProcessHook:
    """The hook is removed when the last reference to this object goes."""

    @classmethod
    def hold(cls, register: Callable[..., RemovableHandle], hook: Callable[..., object]) -> "ProcessHook":
        """Register `hook`, unless it is active already."""
        if (held := _active.get(hook)) is None:
            held = _active[hook] = cls()
            weakref.finalize(held, register(hook).remove)
        return held

    def __deepcopy__(self, memo: object) -> "ProcessHook":
        return self

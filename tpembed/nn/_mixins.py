"""Changing a module's class in place."""

import copyreg
import functools
from typing import Any

from torch import nn


class _EqualsItsSources(type):
    """Scripts pick modules by `type(module) == nn.Linear`. The hash stays, or a cache by class would mix the two up."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or any(other is each for each in vars(cls).get("_tpembed_sources", ()))

    __hash__ = type.__hash__


def mix_in(module: nn.Module, mixin: type[nn.Module], *replaced: type[nn.Module]) -> Any:
    """Give the module further base classes in place, as FSDP does.

    It keeps its state. Its class equals the one before and any that it has `replaced`, and has the last one's name.
    """
    before = type(module)
    if (key := (mixin, before, *replaced)) not in _mixed_classes:
        sources = (*vars(before).get("_tpembed_sources", ()), before, *replaced)
        members = {"_before_mixing": before, "_tpembed_sources": sources, "_get_name": _name_before_mixing}
        metaclass: Any = type(key[-1])
        _mixed_classes[key] = _with_equality(metaclass)(sources[-1].__name__, key, members)
        _mixed_classes[key]._after_mixing = _mixed_classes[key]
    module.__class__ = _mixed_classes[key]
    return module


@functools.cache
def _with_equality(other: type) -> Any:
    """The module's class may have a metaclass already, such as `ABCMeta`."""
    return other if issubclass(other, _EqualsItsSources) else type(other.__name__, (_EqualsItsSources, other), {})


def _name_before_mixing(module: nn.Module) -> str:
    return unmixed(type(module)).__name__


def unmixed(kind: type) -> type:
    """The class that a module had before `mix_in`."""
    # Not through the class's `__dict__`, which `torch.compile` cannot read once any dict has been changed.
    while getattr(kind, "_after_mixing", None) is kind:
        kind = kind._before_mixing  # type: ignore[attr-defined]
    return kind


class PickledPlain(nn.Module):
    """A mixin that a pickle or a copy leaves out. `inherit_origin` or the model's first call mixes it in again."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not issubclass(type(self).__bases__[0], PickledPlain) or (plain := unmixed(type(self))) is type(self):
            return super().__reduce_ex__(protocol)
        return copyreg._reconstructor, (plain, object, None), self.__getstate__()  # type: ignore[attr-defined]


class Origin:
    """The class of a module that has been replaced. A later patch of an MLP's `forward` is meant for the new one."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self.kind, self._forward = kind, kind.forward

    def patch(self) -> str | None:
        return None if self.kind.forward is self._forward else f"{self.kind.__name__}.forward has been patched"

    def __deepcopy__(self, memo: object) -> "Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # It loads as `None`, since the class may be one that a pickle cannot name.
        return type(None), ()


def inherit_origin(module: nn.Module) -> None:
    """Make a replacement an instance of the class that it stands for, since scripts pick modules by that class."""
    if (origin := vars(module).get("_origin")) is not None and not isinstance(module, PickledPlain):
        mix_in(module, PickledPlain, origin.kind)


# One class for all the layers of a model, so that they share their compiled code.
_mixed_classes: dict[tuple[type, ...], Any] = {}

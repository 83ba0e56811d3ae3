"""Noticing that transformers' code has been patched, since a fused or sharded path would run past the patch."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from tpembed._provenance import is_from


class StockCode:
    """The methods of some classes, the functions of their file that they call, and entries of transformers' registries.

    Args:
        entries: Each is a registry, such as that of the attention functions, and a key.
        as_it_is: Count the code as unpatched now, whoever wrote it.
    """

    def __init__(
        self, modeling: Any, classes: Iterable[type], entries: Iterable[tuple[Any, str]] = (), as_it_is: bool = False
    ) -> None:
        self._places: list[tuple[Any, str]] = []
        for kind in classes:
            for name, value in vars(kind).items():
                if name == "forward" or (inspect.isfunction(value) and _calls(kind.forward, name)):  # type: ignore[attr-defined]
                    self._add(modeling, kind, name)
        self._entries = list(entries)
        # What was last found to be transformers' own, for each place and then each entry.
        self._stock: list[object] = [None] * (len(self._places) + len(self._entries))
        if as_it_is:
            self._stock = [*(getattr(*place) for place in self._places), *(table[key] for table, key in self._entries)]
        self.patch()

    def __deepcopy__(self, memo: object) -> "StockCode":
        return self

    def _add(self, modeling: Any, owner: Any, name: str) -> None:
        if (owner, name) in self._places:
            return
        self._places.append((owner, name))
        function = inspect.unwrap(getattr(owner, name))
        if isinstance(function, nn.Module):
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        if getattr(function, "__globals__", None) is vars(modeling):
            for called in function.__code__.co_names:
                value = vars(modeling).get(called)
                if callable(value) and not inspect.isclass(value):
                    self._add(modeling, modeling, called)

    def patch(self) -> str | None:
        """Describe the first patch, if there is one."""
        for index, (owner, name) in enumerate(self._places):
            if (value := getattr(owner, name)) is not self._stock[index] and not self._accepts(index, value):
                return f"{owner.__name__.rpartition('.')[2]}.{name} has been patched"
        for index, (registry, key) in enumerate(self._entries, len(self._places)):
            if (value := registry[key]) is not self._stock[index] and not self._accepts(index, value):
                return f"another function is registered as {key!r}"
        return None

    def _accepts(self, index: int, value: object) -> bool:
        if torch.compiler.is_compiling() or not _is_transformers(value):
            return False
        self._stock[index] = value
        return True


def _calls(method: Callable[..., Any], name: str) -> bool:
    return name in getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())


def _is_transformers(value: Any) -> bool:
    """If Hugging Face's `kernels` is installed, it adds decorators, and makes modules of some functions."""
    return is_from(type(value).forward if isinstance(value, nn.Module) else value, ("transformers", "kernels"))

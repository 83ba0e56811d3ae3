"""Telling a library's own functions from a user's patches of them."""

import inspect
from collections.abc import Collection
from typing import Any


def is_from(function: Any, packages: Collection[str]) -> bool:
    """Whether a callable, and all that it wraps, belongs to these packages. `functools.wraps` copies `__module__`."""
    function = getattr(function, "__func__", function)
    module = function.__globals__.get("__name__", "") if inspect.isfunction(function) else type(function).__module__
    wrapped = getattr(function, "__wrapped__", None)
    return module.partition(".")[0] in packages and (wrapped is None or is_from(wrapped, packages))

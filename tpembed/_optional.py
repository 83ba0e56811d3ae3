"""Recognising the objects of optional packages without importing those."""

import sys


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance` for classes of `module`. If nothing has imported that, no instance can exist."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))

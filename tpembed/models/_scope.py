"""Attributes that an object has only for the length of a call."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def attributes(owner: object, /, **values: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)

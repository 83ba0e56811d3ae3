"""Starting a collective inside a split decoder layer, in a way that a recording of the layers can list."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# It takes tensors, and returns something with a `wait` method.
Collective = Callable[..., Any]
_state = threading.local()


def start(collective: Collective, *tensors: torch.Tensor) -> Any:
    """`collective(*tensors)`, or else a note of that in this thread's recording. It must use no other tensors."""
    note = getattr(_state, "note", None)
    return collective(*tensors) if note is None else note(collective, tensors)


@contextmanager
def noting_collectives(note: Callable[[Collective, tuple[torch.Tensor, ...]], Any]) -> Iterator[None]:
    _state.note = note
    try:
        yield
    finally:
        _state.note = None

"""How a compiled call's backward pass learns which of its rows have been freed since the call.

An eager call's saved rows are overwritten when they are freed. A compiled graph owns that memory and may reuse it. So
such a call takes a stamp instead, which names its table's log of removals and the time on that log's clock.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from tpembed.ops._dispatch import operator

_logs: "weakref.WeakValueDictionary[int, _Log]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class _Log:
    """An attribute of the index's `slots`, from the first compiled call on."""

    def __init__(self) -> None:
        self.number, self.clock = next(_numbers), 0
        # For each row, the time at which it was last freed.
        self.freed_at: Tensor | None = None
        _logs[self.number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the table has had no calls."""
        return type(None), ()


@torch.inference_mode(False)
def note_freed(slots: Tensor, rows: Tensor, capacity: int) -> None:
    if (log := getattr(slots, "_removals", None)) is not None:
        if log.freed_at is None:
            log.freed_at = slots.new_zeros(capacity)
        log.clock += 1
        log.freed_at.index_fill_(0, rows, log.clock)


def _fake_stamp(rows: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), rows.new_empty(2, dtype=torch.int64, device="cpu")


@operator("stamp_rows", fake=_fake_stamp)
def stamp_rows(rows: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and a stamp. Read the returned rows, so that the compiler cannot put this off to the backward pass."""
    if (log := getattr(slots, "_removals", None)) is None:
        log = slots._removals = _Log()  # type: ignore[attr-defined]
    return rows.clone(memory_format=torch.contiguous_format), torch.tensor([log.number, log.clock], device="cpu")


@operator("surviving_rows", fake=lambda rows, *_: rows.new_empty(rows.shape))
def surviving_rows(rows: Tensor, stamp: Tensor, grad: Tensor) -> Tensor:
    """The rows, with -1 for those freed since the stamp. `grad` only keeps this in the backward pass."""
    number, clock = stamp.tolist()
    rows = rows.clone(memory_format=torch.contiguous_format)
    if (log := _logs.get(number)) is not None and log.freed_at is not None and log.clock > clock:
        rows.masked_fill_(log.freed_at[rows.long()] > clock, -1)
    return rows

"""The hash index of a keyed table: open addressing with linear probing. `ops/lookup/keyed/_index.py` has more."""

import functools

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import ceil_div

_FREE = tl.constexpr(2**31 - 1)
_MULTIPLIER = tl.constexpr(0x2545F4914F6CDD1D)
# Keys for each program. Few, in a single warp, because a program runs until its longest probe ends.
_BLOCK = 64


@triton.jit
def _home_slot(key: tl.tensor, slots: tl.tensor) -> tl.tensor:
    mixed = key.to(tl.uint64)
    for _ in tl.static_range(2):
        mixed = (mixed ^ (mixed >> 32)) * _MULTIPLIER
    return (mixed ^ (mixed >> 32)).to(tl.int64) & (slots - 1)


@triton.jit(do_not_specialize=["count", "capacity", "slots", "padding_key"])
def _find_kernel(
    keys_ptr: tl.tensor,
    row_keys_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    in_use_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    count: tl.int64,
    capacity: tl.int64,
    slots: tl.int64,
    padding_key: tl.int64,
    PADDED: tl.constexpr,
    REFUSE_NEGATIVE: tl.constexpr,
    REFUSE_UNKNOWN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys_ptr + token, mask=token < count, other=0).to(tl.int64)
    wanted = token < count
    if in_use_ptr is None:
        wanted &= key >= 0
    if PADDED:
        wanted &= key != padding_key
    slot = _home_slot(key, slots)
    found = tl.full((BLOCK,), -1, tl.int32)
    searching = wanted
    while tl.max(searching.to(tl.int32)) > 0:
        row = tl.load(slots_ptr + slot, mask=searching, other=_FREE)
        searching &= (row >= 0) & (row < capacity)
        hit = searching & (tl.load(row_keys_ptr + row, mask=searching, other=-1) == key)
        if in_use_ptr is not None:
            # A free row's key is -1 too.
            hit &= tl.load(in_use_ptr + row, mask=hit & (key == -1), other=1) != 0
        found = tl.where(hit, row, found)
        searching &= ~hit
        slot = (slot + 1) & (slots - 1)
    tl.store(rows_ptr + token, found, mask=token < count)
    if REFUSE_NEGATIVE:
        tl.device_assert(key >= 0, "tpembed: a key is negative")
    if REFUSE_UNKNOWN:
        tl.device_assert(~wanted | (found >= 0), "tpembed: a key is not in the table")


@triton.jit(do_not_specialize=["count", "slots"])
def _place_kernel(
    rows_ptr: tl.tensor,
    row_keys_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    count: tl.int64,
    slots: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    carrying = index < count
    row = tl.load(rows_ptr + index, mask=carrying, other=0).to(tl.int32)
    slot = _home_slot(tl.load(row_keys_ptr + row, mask=carrying, other=0), slots)
    # The lower row keeps a contested slot and the higher moves on, so the threads' order does not change the result.
    while tl.max(carrying.to(tl.int32)) > 0:
        previous = tl.atomic_min(slots_ptr + slot, row, mask=carrying, sem="relaxed")
        row = tl.maximum(row, previous)
        carrying &= row != _FREE
        slot = (slot + 1) & (slots - 1)


@functools.cache
def _find_launch(padded: bool, refuse_negative: bool, refuse_unknown: bool) -> Launcher:
    return Launcher(
        _find_kernel,
        PADDED=padded,
        REFUSE_NEGATIVE=refuse_negative,
        REFUSE_UNKNOWN=refuse_unknown,
        BLOCK=_BLOCK,
        num_warps=1,
        debug=True,
        sanitize_overflow=False,
    )


def find_rows(
    keys: torch.Tensor,
    row_keys: torch.Tensor,
    slots: torch.Tensor,
    in_use: torch.Tensor | None,
    padding_key: int | None,
    refuse_negative: bool,
    refuse_unknown: bool,
) -> torch.Tensor:
    """Find each key's row, or -1. The `refuse_` flags make a negative or unknown key a device-side assertion.

    Negative keys are looked for only if `in_use` says which rows hold a key.
    """
    rows = slots.new_empty(keys.shape)
    _find_launch(padding_key is not None, refuse_negative, refuse_unknown)(
        ceil_div(keys.numel(), _BLOCK),
        slots.device,
        (keys.contiguous(), row_keys.contiguous(), slots, None if in_use is None else in_use.contiguous(), rows),
        (keys.numel(), row_keys.numel(), slots.numel(), padding_key or 0),
    )
    return rows


_place = Launcher(_place_kernel, BLOCK=_BLOCK, num_warps=1)


def place_rows(rows: torch.Tensor, row_keys: torch.Tensor, slots: torch.Tensor) -> None:
    """Insert these rows into the index, which must have a free slot for each."""
    pointers = (rows.contiguous(), row_keys.contiguous(), slots)
    _place(ceil_div(len(rows), _BLOCK), slots.device, pointers, (len(rows), slots.numel()))

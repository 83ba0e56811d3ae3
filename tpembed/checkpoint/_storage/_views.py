"""Stored tensors that are cut, joined or rearranged as they are read. Reading a part touches only what it needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from tpembed.checkpoint._storage._stored import Stored

# Fills a target with the part that starts at an offset.
Read = Callable[[torch.Tensor, list[int]], object]


@dataclass(frozen=True)
class View(Stored):
    read: Read

    @classmethod
    def of(cls, source: Stored, shape: Sequence[int], read: Read, dtype: torch.dtype | None = None) -> "View":
        return cls(source.name, dtype or source.dtype, tuple(shape), {}, read)

    def copy_to(self, target: torch.Tensor, offset: Sequence[int]) -> None:
        if target.numel():
            self.read(target, list(offset))


def narrowed(source: Stored, dim: int, start: int, length: int) -> Stored:
    def read(target: torch.Tensor, offset: list[int]) -> None:
        source.copy_to(target, _with(offset, dim, offset[dim] + start))

    return View.of(source, _with(source.shape, dim, length), read)


def transposed(source: Stored, first: int, second: int) -> Stored:
    def swapped(values: Sequence[int]) -> list[int]:
        return _with(_with(values, first, values[second]), second, values[first])

    def read(target: torch.Tensor, offset: list[int]) -> None:
        source.copy_to(target.transpose(first, second), swapped(offset))

    return View.of(source, swapped(source.shape), read)


def concatenated(parts: Sequence[Stored], dim: int) -> Stored:
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        if len(part.shape) != len(parts[0].shape) or _with(part.shape, dim, 0) != _with(parts[0].shape, dim, 0):
            raise ValueError(f"{part.name} does not fit together with {parts[0].name}")

    def read(target: torch.Tensor, offset: list[int]) -> None:
        # Where the next part starts, counted from the target's start.
        start = -offset[dim]
        for part in parts:
            first, stop = max(start, 0), min(start + part.shape[dim], target.shape[dim])
            if first < stop:
                part.copy_to(target.narrow(dim, first, stop - first), _with(offset, dim, first - start))
            start += part.shape[dim]

    shape = _with(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    return View.of(parts[0], shape, read, reduce(torch.promote_types, {part.dtype for part in parts}))


def reshaped(source: Stored, shape: Sequence[int]) -> Stored:
    old, new = ([dim for dim, size in enumerate(each) if size != 1] for each in (source.shape, shape))

    def read_without_ones(target: torch.Tensor, offset: list[int]) -> None:
        sizes, starts = [1] * len(source.shape), [0] * len(source.shape)
        for there, here in zip(old, new, strict=True):
            sizes[there], starts[there] = target.shape[here], offset[here]
        source.copy_to(target.view(sizes), starts)

    def read_whole_rows(target: torch.Tensor, offset: list[int]) -> None:
        row, source_row = math.prod(shape[1:]), math.prod(source.shape[1:])
        start, stop = offset[0] * row, (offset[0] + len(target)) * row
        first, last = start // source_row, -(-stop // source_row)
        rows = source.part(_with([0] * len(source.shape), 0, first), (last - first, *source.shape[1:]))
        rows = rows.flatten()[start - first * source_row : stop - first * source_row].view(-1, *shape[1:])
        columns = (slice(at, at + size) for at, size in zip(offset[1:], target.shape[1:], strict=True))
        target.copy_(rows[(slice(None), *columns)])

    only_ones_differ = [source.shape[dim] for dim in old] == [shape[dim] for dim in new]
    return View.of(source, shape, read_without_ones if only_ones_differ else read_whole_rows)


def _with(values: Sequence[int], dim: int, value: int) -> list[int]:
    changed = list(values)
    changed[dim] = value
    return changed

"""A tensor that stays in its files, so that transformers' conversions can rearrange it without reading it."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tpembed.checkpoint._storage._stored import Stored
from tpembed.checkpoint._storage._views import View, concatenated, narrowed, reshaped, transposed

aten = torch.ops.aten


class Unread(torch.Tensor):
    """Operators that only move values give another of these. Any other raises `NotImplementedError`."""

    stored: Stored
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Stored) -> "Unread":
        tensor = torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=stored.dtype, device=torch.device("cpu"))
        tensor.stored = stored
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unread({self.stored.name}, {self.stored.shape})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator not in _RULES:
            raise NotImplementedError(f"{operator} cannot be applied to a part of a stored tensor")
        result = _RULES[operator](*tree_map_only(cls, lambda each: each.stored, args), **(kwargs or {}))
        return [cls(each) for each in result] if isinstance(result, list) else cls(result)


def _same(source: Stored, **_: object) -> Stored:
    return source


def _slice(source: Stored, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Stored:
    if step != 1:
        raise NotImplementedError("a slice with a step cannot be applied to a part of a stored tensor")
    kept = range(source.shape[dim])[start:stop]
    return narrowed(source, dim, kept.start, len(kept))


def _split(source: Stored, sizes: int | Sequence[int], dim: int = 0) -> list[Stored]:
    total = source.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if sum(sizes) != total:
        raise ValueError(f"{source.name} has shape {source.shape}, which cannot be split into {list(sizes)}")
    return [narrowed(source, dim, stop - size, size) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def _unsqueeze(source: Stored, dim: int) -> Stored:
    dim %= len(source.shape) + 1
    return reshaped(source, (*source.shape[:dim], 1, *source.shape[dim:]))


def _reshaping(operator: Any) -> Callable[..., Stored]:
    return lambda source, *args: reshaped(source, operator(torch.empty(source.shape, device="meta"), *args).shape)


def _unbind(source: Stored, dim: int = 0) -> list[Stored]:
    return [_reshaping(aten.squeeze.dim)(each, dim) for each in _split(source, 1, dim)]


def _zeros(source: Stored, shape: Sequence[int], **_: object) -> Stored:
    return View.of(source, shape, lambda target, offset: target.zero_())


_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.squeeze.default, aten.squeeze.dim)
_RULES: dict[Any, Callable[..., Any]] = {
    # The cast is left to the reading, which fills a tensor of the model's dtype.
    **dict.fromkeys((aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default), _same),
    **{operator: _reshaping(operator) for operator in _RESHAPES},
    aten.new_zeros.default: _zeros,
    aten.unsqueeze.default: _unsqueeze,
    aten.transpose.int: transposed,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
    aten.cat.default: lambda parts, dim=0: concatenated(parts, dim),
    aten.stack.default: lambda parts, dim=0: concatenated([_unsqueeze(each, dim) for each in parts], dim),
}

"""A short way for the `_foreach_*` and `_fused_*` functions that optimizers call on a whole model at each step.

If the tensors at each position of the lists have one layout, the function runs on this rank's parts straight away.
The dispatcher would give the same results, in several times the host time.
"""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tpembed.distributed.tensor._dispatch import is_elementwise
from tpembed.distributed.tensor._parts import is_partial, is_replicated, same_layout, with_part
from tpembed.distributed.tensor._views import GatheredCopy


@functools.cache
def works_on_lists(name: str) -> bool:
    """Whether `torch.<name>` is one of those functions, and elementwise."""
    if not name.startswith(("_foreach_", "_fused_")) or not hasattr(torch.ops.aten, name):
        return False
    packet = getattr(torch.ops.aten, name)
    return all(is_elementwise(getattr(packet, each)) for each in packet.overloads())


def run_on_parts(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run such a function. Returns `NotImplemented` if the operands need the dispatcher, or autograd."""
    in_place = func.__name__.endswith("_")
    if not args or not isinstance(args[0], list | tuple) or (func.__name__.startswith("_fused_") and not in_place):
        return NotImplemented
    if torch.is_grad_enabled() and any(map(_requires_grad, (*args, *kwargs.values()))):
        return NotImplemented
    likes = [each if isinstance(each, DTensor) else None for each in args[0]]
    parts = [_parts_of(each, likes) for each in (*args, *kwargs.values())]
    if any(each is NotImplemented for each in parts) or any(map(is_partial, args[0])):
        return NotImplemented
    # As below the dispatcher, where a change counts as a new version of the whole tensor and not of its part.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        results = func(*parts[: len(args)], **dict(zip(kwargs, parts[len(args) :], strict=True)))
    if in_place:
        torch.autograd.graph.increment_version(args[0])
        return None if results is None else args[0]
    return tuple(part if like is None else with_part(part, like) for part, like in zip(results, likes, strict=True))


def _requires_grad(value: Any) -> bool:
    values = value if isinstance(value, list | tuple) else (value,)
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in values)


def _parts_of(value: Any, likes: list[DTensor | None]) -> Any:
    """An argument with this rank's parts in place of its tensors, or `NotImplemented`."""
    if isinstance(value, torch.Tensor):
        if not isinstance(value, DTensor):
            return NotImplemented if value.ndim else value
        is_number = not value.ndim and is_replicated(value) and GatheredCopy.behind(value) is None
        return value._local_tensor if is_number else NotImplemented
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor)):
        return value
    if len(value) != len(likes):
        return NotImplemented
    parts = []
    for each, like in zip(value, likes, strict=True):
        if isinstance(each, DTensor):
            if like is None or not (each._spec is like._spec or same_layout(each, like)) or GatheredCopy.behind(each):
                return NotImplemented
            each = each._local_tensor
        elif like is not None and each.ndim:
            return NotImplemented
        parts.append(each)
    return parts

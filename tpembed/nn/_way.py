"""Telling a block's own code on the sharded way from all other code.

Only the former may see this rank's features, numbers of heads and cached heads. Anyone else gets the whole.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as _unchecked

_Result = TypeVar("_Result")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_sharded = False
        # What `_checkpointing` gave when the sharded way was entered.
        self.checkpointing: object = None


_thread = _Thread()


def run_on_way(sharded: bool, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    if torch.compiler.is_compiling():
        before = _thread.is_sharded
        # The compiler forbids changes under checkpointing, but this one is undone.
        _unchecked(_set_sharded, sharded)
        try:
            return function(*args, **kwargs)
        finally:
            _unchecked(_set_sharded, before)
    outer = _thread.is_sharded, _thread.checkpointing
    _thread.is_sharded, _thread.checkpointing = sharded, _checkpointing()
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_sharded, _thread.checkpointing = outer


def is_sharded_way() -> bool:
    return _thread.is_sharded


def is_used_from_outside(module: torch.nn.Module) -> bool:
    """Whether it is other code than the sharded way's that is using a block, or a part of one."""
    if torch.compiler.is_compiling():
        return not _thread.is_sharded
    if not _thread.is_sharded:
        return "_is_recomputed" not in module.__dict__ or torch._C._current_autograd_node() is None
    if _thread.checkpointing != _checkpointing():
        # The block's own code has a checkpoint, which will use the module again in the backward pass.
        module.__dict__["_is_recomputed"] = True
    return False


def _set_sharded(sharded: bool) -> None:
    _thread.is_sharded = sharded


def _checkpointing() -> object:
    """Either kind of checkpoint changes this."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)

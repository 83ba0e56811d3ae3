"""Calling a data-parallel model's embedding, decoder or head without the model.

Their weights are gathered together, by the model's own forward hooks, which such a call does not run.
"""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tpembed.training._fsdp._passes import Passes
from tpembed.training._mixed_precision import cast_inputs
from tpembed.training._model_parts import parts_outside


def allow_outside_calls(
    model: nn.Module, blocks: Sequence[nn.Module], passes: Passes, param_dtype: torch.dtype | None
) -> None:
    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not passes.is_idle():
            return function(*args, **kwargs)
        if param_dtype is not None:
            args, kwargs = cast_inputs(param_dtype, model, args, kwargs)
        return passes.run_gathered(lambda *args, **kwargs: _unaliased(function(*args, **kwargs)), args, kwargs)

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call(type(module)._call_impl, module, *args, **kwargs)

    parts = list(parts_outside(model, set(blocks)))
    for part in parts:
        # Not hooks: the part's own hooks need the gathered weights too, and a head with hooks cannot fuse its loss.
        vars(part)["_call_impl"] = MethodType(call_module, part)
    # A PEFT model's `generate` bypasses its `forward`. One gather also serves replicas that stop at different lengths.
    for module in (model, *parts) if hasattr(model, "get_base_model") else parts:
        if callable(generate := getattr(module, "generate", None)) and not isinstance(generate, nn.Module):
            vars(module)["generate"] = functools.update_wrapper(functools.partial(call, generate), generate)


def _unaliased(output: Any) -> Any:
    """Copy views. One of a weight would be freed with it, and an in-place edit of any would drop FSDP's hook."""

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor._base is not None or isinstance(tensor, nn.Parameter) else tensor

    return tree_map_only(torch.Tensor, own, output)

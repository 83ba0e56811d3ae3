"""How an operation reaches its implementation: kernel or PyTorch, eager or compiled."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_Function = TypeVar("_Function", bound=Callable[..., Any])
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# Named to spare them `isinstance`, which is slow for whatever is not a tensor.
_SETTINGS = frozenset((int, float, bool, str, type(None), torch.dtype))


def uses_kernels(tensor: torch.Tensor) -> bool:
    """The one place that chooses, so that tests can send CPU tensors to Triton's interpreter."""
    return tensor.is_cuda


@functools.cache
def compute_capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def operator(name: str, fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[_Function], _Function]:
    """Register a function as `torch.ops.tpembed.<name>`, which `torch.compile` keeps whole.

    Eager calls skip the dispatcher, which costs more than a small kernel. `fake` gives the outputs' shapes. Pass
    by position any tensor that may come straight from the user.
    """

    def register(function: _Function) -> _Function:
        registered = torch.library.custom_op(f"tpembed::{name}", function, mutates_args=mutates)
        registered.register_fake(fake)

        @functools.wraps(function)
        def call(*args: Any, **named: Any) -> Any:
            if is_traced():
                return registered(*args, **named)
            if forward_ad._current_level >= 0:
                _refuse_tangents(name, args)
            for argument in args:
                # Meta tensors, and wrappers such as a pending collective's result, which only the dispatcher unwraps.
                if type(argument) in PLAIN_TYPES:
                    if argument.is_meta:
                        return registered(*args, **named)
                elif type(argument) not in _SETTINGS and _needs_dispatcher(argument):
                    return registered(*args, **named)
            return function(*args, **named)

        return cast(_Function, call)

    return register


def _needs_dispatcher(argument: Any) -> bool:
    for each in argument if type(argument) is list else (argument,):
        if each.is_meta if type(each) in PLAIN_TYPES else isinstance(each, torch.Tensor):
            return True
    return False


def is_traced() -> bool:
    """Whether `torch.compile` or `make_fx` is recording a graph, which would miss a kernel launched directly."""
    return torch.compiler.is_compiling() or (torch._C._len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None)


def _refuse_tangents(name: str, args: tuple[object, ...]) -> None:
    """A kernel would drop them, which reads as a derivative of zero."""
    if any(isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in args):
        raise NotImplementedError(f"tpembed's {name} has no forward-mode derivative")


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """`x` as a matrix with the same last dimension, which may be empty."""
    return x if x.ndim == 2 else x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)

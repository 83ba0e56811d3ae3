"""A fused loss within any model's own `forward`.

For the length of a call, the head returns a stand-in for the logits. It records how the model scales and caps them,
and the model's loss function then asks the head for the loss. Any other use of the stand-in computes the real logits.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from tpembed._dtypes import matmul_dtype
from tpembed.checkpoint._model import is_transformers_model
from tpembed.models._scope import attributes

Tensor = torch.Tensor

_METADATA = {*(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")), Tensor.size, Tensor.dim}
_MULTIPLY, _DIVIDE = (
    {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__},
    {torch.div, Tensor.div, Tensor.__truediv__},
)
_TANH = {torch.tanh, Tensor.tanh, F.tanh}


class PendingLogits(Tensor):
    """Stands for `inner * head(hidden)`, or once it has been capped, for `outer * tanh(inner * head(hidden))`."""

    hidden: Tensor
    _inner: float
    _outer: float | None
    _compute: Callable[[], Tensor]
    _value: Tensor | None = None

    @staticmethod
    def __new__(
        cls: Any,
        hidden: Tensor,
        compute: Any,
        size: int,
        dtype: torch.dtype,
        inner: float = 1.0,
        outer: float | None = None,
    ) -> Any:
        self: Any = Tensor._make_wrapper_subclass(cls, (*hidden.shape[:-1], size), dtype=dtype, device=hidden.device)
        vars(self).update(hidden=hidden, _compute=compute, _inner=inner, _outer=outer)
        return self

    @property
    def is_pending(self) -> bool:
        return self._value is None

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self._compute()
        return self._value

    def transform(self) -> dict[str, Any]:
        """As arguments for the head."""
        return {"logit_scale": self._inner * (self._outer or 1), "softcap": self._outer}

    def _after(self, func: Any, *args: Any) -> "PendingLogits | None":
        """The stand-in for `func(self, *args)`, if the head can compute that."""
        inner, outer, dtype = self._inner, self._outer, self.dtype
        if (func in _MULTIPLY or func in _DIVIDE) and len(args) == 1 and type(args[0]) in (int, float) and args[0] > 0:
            factor = args[0] if func in _MULTIPLY else 1 / args[0]
            inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)
        elif func in _TANH and not args and outer is None:
            outer = 1.0
        elif func is Tensor.float and not args:
            dtype = torch.float32
        elif func is not Tensor.contiguous:
            return None
        return PendingLogits(self.hidden, lambda: func(self.value(), *args), self.shape[-1], dtype, inner, outer)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(self := args[0], cls) and self.is_pending:
            if func in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
            if not kwargs and (result := self._after(func, *args[1:])) is not None:
                return result
        args, kwargs = tree_map_only(cls, cls.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Below autograd, as within a custom function, the real logits would get no gradient.
        raise NotImplementedError('this model needs its logits to compute its loss; pass logits="always" to tpembed')


class _PendingHead:
    def __init__(self, head: Any) -> None:
        self._head = head

    def __call__(self, hidden: Tensor) -> PendingLogits:
        head, had_grad = self._head, torch.is_grad_enabled()

        def compute() -> Tensor:
            with torch.set_grad_enabled(had_grad):
                return head(hidden)

        return PendingLogits(hidden, compute, head.out_features, matmul_dtype(hidden))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


@contextmanager
def pending_logits(model: nn.Module, head: str, loss_function: Callable[..., Tensor] | None = None) -> Iterator[None]:
    """A context in which the head at this path gives `PendingLogits`, and the model's loss is `loss_function`."""
    parent, _, name = head.rpartition(".")
    with ExitStack() as scope:
        scope.enter_context(attributes(model.get_submodule(parent), **{name: _PendingHead(model.get_submodule(head))}))
        # A model for images may leave the loss to the language model within it.
        for owner in {model, model.get_submodule(parent)} if loss_function is not None else ():
            if is_transformers_model(owner):
                scope.enter_context(attributes(owner, _loss_function=loss_function))
        yield

"""Logits that are computed when they are first used, for callers that may want only the loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tpembed._dtypes import matmul_dtype
from tpembed.distributed._collectives import all_gather_chunks, all_gather_sequence
from tpembed.distributed._layout import Layout
from tpembed.ops._dispatch import as_rows
from tpembed.ops.loss._chunks import Head
from tpembed.ops.matmul._gemm import linear_into

Tensor = torch.Tensor

# What frameworks ask of each tensor in a model's output.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "_base")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.is_floating_point),
}


def pays_to_defer(tokens: int, hidden_size: int) -> bool:
    """Whether a copy of the head's weight is at most twice the logits, and so less than they and their softmax."""
    return 2 * tokens >= hidden_size


@torch.no_grad()
def deferred_logits(x: Tensor, head: Head, vocab_size: int, layout: Layout) -> "DeferredTensor":
    """All logits, with no gradient. Call it on every rank.

    They hold their own copies of the input and of the whole weight. So one rank can use them alone, and at any time:
    by then the weight may have been changed in ways that leave no trace, or been freed by FSDP.
    """
    dtype, scale, softcap = matmul_dtype(x, head.weight, head.bias), head.logit_scale, head.softcap

    def whole(shard: Tensor) -> Tensor:
        if layout.size == 1:
            return shard.to(dtype, copy=True)
        return all_gather_chunks(shard.to(dtype), 0, vocab_size, layout.group)

    x = all_gather_sequence(x, layout).to(dtype, copy=True)
    weight, bias = whole(head.weight), None if head.bias is None else whole(head.bias)
    shape = (*x.shape[:-1], vocab_size)

    def compute() -> Tensor:
        for operand in (x, weight, bias):
            if operand is not None and operand.is_cuda:
                # The reader may be on another stream, and the operands are freed as soon as this returns.
                operand.record_stream(torch.cuda.current_stream(operand.device))
        logits = x.new_empty(shape)
        linear_into(as_rows(logits), as_rows(x), weight, bias)
        if softcap is not None:
            return logits.mul_(scale / softcap).tanh_().mul_(softcap)
        return logits if scale == 1 else logits.mul_(scale)

    return DeferredTensor(compute, shape, dtype, x.device)


class DeferredTensor(Tensor):
    """Stands in for the result of `compute`, which runs at the first use of its values."""

    _compute: Callable[[], Tensor] | None
    _value: Tensor

    @staticmethod
    def __new__(cls: Any, compute: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._compute = compute
        return self

    @torch.compiler.disable
    def value(self) -> Tensor:
        if self._compute is not None:
            # The reader's modes must not change what kind of tensor it is.
            with torch.inference_mode(False), torch.no_grad():
                self._value, self._compute = self._compute(), None
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(self := args[0], cls) and (compute := self._compute) is not None:
            if func in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
            # Accelerate converts every output so.
            if func is Tensor.float and not kwargs and self.dtype != torch.float32:
                return cls(lambda: compute().float(), self.shape, torch.float32, self.device)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.value, (args, kwargs or {}))
        return func(*args, **kwargs)

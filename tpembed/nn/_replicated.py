"""Keeping cuBLAS from dropping terms in a model's linear layers that are not sharded, such as adapters."""

import torch
import torch.nn.functional as F
from torch import nn

from tpembed._dtypes import matmul_dtype
from tpembed._optional import is_instance
from tpembed.nn._mixins import PickledPlain, mix_in
from tpembed.ops import _dispatch
from tpembed.ops.matmul._gemm import may_drop_terms
from tpembed.ops.matmul._linear import sharded_linear
from tpembed.ops.matmul._sharded import NO_COLLECTIVES


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, by tpembed's matmul where one of the sums in either pass has a length that is at risk."""
    if _dispatch.uses_kernels(x) and type(x) in _dispatch.PLAIN_TYPES and type(weight) in _dispatch.PLAIN_TYPES:
        lengths, dtype = (x.shape[:-1].numel(), *weight.shape), matmul_dtype(x, weight, bias)
        if any(may_drop_terms(length, dtype) for length in lengths):
            return sharded_linear(x, weight, bias, False, NO_COLLECTIVES)
    return F.linear(x, weight, bias)


def guard_plain_linears(model: nn.Module) -> None:
    """Give the model's plain linear layers on a GPU a base class that computes by `linear`."""
    for module in model.modules():
        is_conv1d = is_instance(module, "transformers.pytorch_utils", "Conv1D") and type(module).__base__ is nn.Module
        if (type(module) is nn.Linear or is_conv1d) and _dispatch.uses_kernels(module.weight):  # type: ignore[arg-type]
            mix_in(module, _GuardedConv1D if is_conv1d else GuardedLinear)


class _Guarded(PickledPlain):
    weight: torch.Tensor
    bias: torch.Tensor | None


class GuardedLinear(_Guarded):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


class _GuardedConv1D(_Guarded):
    """GPT-2's linear layer, whose weight is transposed."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight.T, self.bias)

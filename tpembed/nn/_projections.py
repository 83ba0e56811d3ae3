"""Attention's matmuls, by the sharded matmul itself where the projections are plain, and otherwise as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.nn._base import watch_parameters
from tpembed.nn._linear import ColumnParallelLinear, RowParallelLinear
from tpembed.nn._region import unmixed
from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops.matmul._linear import joined_linear, sharded_linear
from tpembed.ops.matmul._sharded import Edges

_NO_COLLECTIVES = Edges(Layout(), enters=False, leaves=False)


def is_joinable(projections: Sequence[Any]) -> bool:
    """Whether one matmul can stand for these projections. Their hooks are the caller's concern."""
    first = projections[0]
    for each in projections:
        is_ours = type(each) is ColumnParallelLinear is type(first) and not each.gather_output
        if not (is_ours or (_is_plain(each) and _is_plain(first))) or (each.bias is None) != (first.bias is None):
            return False
    return True


def project_in(projections: Sequence[Any], x: torch.Tensor, fp8: bool) -> torch.Tensor:
    """The projections' outputs side by side."""
    if not is_joinable(projections):
        return torch.cat([each(x) for each in projections], -1)
    first, edges = projections[0], _NO_COLLECTIVES
    if type(first) is ColumnParallelLinear:
        first._compare_inputs(x)
        shared = first._shared(x)
        x, edges = x if shared is None else shared, Edges(first._layout, enters=shared is None, leaves=False)
        operands, fp8 = [each._operands(x) for each in projections], fp8 or first.fp8
    else:
        operands = [(each.weight, each.bias) for each in projections]
    weights, biases = [weight for weight, _ in operands], [bias for _, bias in operands]
    if len(weights) == 1:
        return watch_parameters(sharded_linear(x, weights[0], biases[0], fp8, edges), projections)
    return watch_parameters(joined_linear(x, weights, biases, fp8, edges), projections)


def project_out(projection: Any, x: torch.Tensor, fp8: bool) -> torch.Tensor:
    if type(projection) is RowParallelLinear:
        return projection._project(x, fp8 or projection.fp8)
    if _is_plain(projection):
        return sharded_linear(x, projection.weight, projection.bias, fp8, _NO_COLLECTIVES)
    return projection(x)


def _is_plain(module: Any) -> bool:
    """A quantized weight, for one, is a subclass with a matmul of its own."""
    return unmixed(type(module)) is nn.Linear and type(module.weight) in PLAIN_TYPES

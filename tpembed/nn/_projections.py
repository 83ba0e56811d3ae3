"""Attention's matmuls: by the sharded matmul where the projections are plain or have LoRA, or else as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tpembed._dtypes import matmul_dtype
from tpembed.distributed._layout import Layout
from tpembed.distributed._redistribution import total_length
from tpembed.nn._base import watch_parameters
from tpembed.nn._linear import ColumnParallelLinear, RowParallelLinear, ShardedLinear
from tpembed.nn._region import unmixed
from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops.matmul._factors import Adapter, Factors, Matmul, Projection, enter
from tpembed.ops.matmul._linear import joined_linear, sharded_linear
from tpembed.ops.matmul._lora import adapted_linear
from tpembed.ops.matmul._sharded import Edges

_NO_COLLECTIVES = Edges(Layout(), enters=False, leaves=False)


class AdaptedLinear(nn.Module):
    """A further base class of an adapter's layer, by which a block can run the adapters in its own matmuls."""

    base_layer: Any

    def _fusable_adapters(self) -> list[Adapter] | None:
        """What a call would add to the base layer's result, or `None` if the module itself has to run."""
        raise NotImplementedError


def split_off_adapters(modules: Sequence[Any]) -> tuple[list[Any], list[Projection]] | None:
    """A block's bare projections, and their adapters unless none is in use. `None` if the modules have to run."""
    bases, adapters = [], []
    for module in modules:
        is_adapted = isinstance(module, AdaptedLinear)
        base, own = (module.base_layer, module._fusable_adapters()) if is_adapted else (module, [])
        if own is None or not (type(base) in (ColumnParallelLinear, RowParallelLinear) or _is_plain(base)):
            return None
        bases.append(base)
        adapters.append(own)
    if not any(adapters):
        return bases, []
    if any(base.weight.requires_grad for base in bases):
        return None
    return bases, [_projection(base, own) for base, own in zip(bases, adapters, strict=True)]


def _projection(base: Any, adapters: list[Adapter]) -> Projection:
    inputs, outputs = ((0, base.in_features),), ((0, base.out_features),)
    if not isinstance(base, ShardedLinear):
        return Projection(adapters, inputs, outputs)
    return Projection(adapters, *((inputs, base._spans()) if base._dim == 0 else (base._spans(), outputs)))


def with_adapters(projections: list[Any], output: Any) -> tuple[list[Any], Any]:
    """What to give `project_in` and then `project_out`, so that any adapters run in their matmuls.

    Call it outside `run_region`, since it sums the adapters' gradients by itself.
    """
    modules = [*projections, output]
    if not any(isinstance(each, AdaptedLinear) for each in modules) or (parts := split_off_adapters(modules)) is None:
        return projections, output
    (*inputs, last), adapters = parts
    if not is_joinable(inputs):
        return projections, output
    if not adapters:
        return inputs, last
    both = _AdaptedMatmuls(inputs, last, adapters)
    return [both], both


class _AdaptedMatmuls:
    """Attention's two matmuls, for one call."""

    _output_factors: Factors

    def __init__(self, inputs: list[Any], output: Any, adapters: list[Projection]) -> None:
        self._inputs, self._output, self._adapters = inputs, output, adapters

    def project_in(self, x: torch.Tensor, fp8: bool) -> torch.Tensor:
        inputs, (*entering, leaving), layout = self._inputs, self._adapters, Layout()
        if type(first := inputs[0]) is ColumnParallelLinear:
            operands, layout, fp8 = [each._operands(x) for each in inputs], first._layout, fp8 or first.fp8
        else:
            operands = [(each.weight, each.bias) for each in inputs]
        weights, biases = [weight for weight, _ in operands], [bias for _, bias in operands]
        matmuls = (
            Matmul(entering, first.in_features, [weight.shape[0] for weight in weights]),
            Matmul([leaving], total_length(leaving.inputs), [self._output.out_features]),
        )
        x, (factors, self._output_factors) = enter(x.to(matmul_dtype(x, *weights, *biases)), matmuls, layout)
        return watch_parameters(adapted_linear(x, weights, biases, factors, fp8, _NO_COLLECTIVES), inputs)

    def project_out(self, x: torch.Tensor, fp8: bool) -> torch.Tensor:
        output, factors = self._output, self._output_factors
        if not factors.draws:
            return project_out(output, x, fp8)
        if type(output) is RowParallelLinear:
            return output._project(x, fp8 or output.fp8, factors)
        return adapted_linear(x, [output.weight], [output.bias], factors, fp8, _NO_COLLECTIVES)


def is_joinable(projections: Sequence[Any]) -> bool:
    """Whether one matmul can stand for these projections. Their hooks are the caller's concern."""
    if type(first := projections[0]) is _AdaptedMatmuls:
        return True
    for each in projections:
        is_ours = type(each) is ColumnParallelLinear is type(first) and not each.gather_output
        if not (is_ours or (_is_plain(each) and _is_plain(first))) or (each.bias is None) != (first.bias is None):
            return False
    return True


def project_in(projections: Sequence[Any], x: torch.Tensor, fp8: bool) -> torch.Tensor:
    """The projections' outputs side by side."""
    if type(projections[0]) is _AdaptedMatmuls:
        return projections[0].project_in(x, fp8)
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
    if type(projection) is _AdaptedMatmuls:
        return projection.project_out(x, fp8)
    if _is_plain(projection):
        return sharded_linear(x, projection.weight, projection.bias, fp8, _NO_COLLECTIVES)
    return projection(x)


def _is_plain(module: Any) -> bool:
    """A quantized weight, for one, is a subclass with a matmul of its own."""
    return unmixed(type(module)) is nn.Linear and type(module.weight) in PLAIN_TYPES

"""Attention's matmuls: by the sharded matmul where the projections are plain or have LoRA, or else as modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tpembed._dtypes import matmul_dtype
from tpembed.distributed._layout import Layout
from tpembed.distributed._redistribution import total_length
from tpembed.nn._base import watch_parameters
from tpembed.nn._linear import ColumnParallelLinear, RowParallelLinear, ShardedLinear, shards_of
from tpembed.nn._mixins import unmixed
from tpembed.ops._checks import check_hidden_states
from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops.matmul._factors import Adapter, Factors, Matmul, Projection, enter
from tpembed.ops.matmul._linear import joined_linear, prepare_linear, sharded_linear
from tpembed.ops.matmul._lora import adapted_linear, prepare_adapted
from tpembed.ops.matmul._precision import choose_precision
from tpembed.ops.matmul._sharded import NO_COLLECTIVES, Edges, Prepared

# Gives the tensor to compute with in place of a parameter.
StandIn = Callable[[torch.Tensor], torch.Tensor]


class AdaptedLinear(nn.Module):
    """A further base class of an adapter's layer, by which a block can run the adapters in its own matmuls."""

    base_layer: Any

    def _fusable_adapters(self, ungathered: bool = False) -> list[Adapter] | None:
        """What a call would add to the base layer's result, or `None` if the module itself has to run.

        With `ungathered`, FSDP has yet to gather the factors, as parts of a module around this one.
        """
        raise NotImplementedError


def split_off_adapters(modules: Sequence[Any], ungathered: bool = False) -> tuple[list[Any], list[Projection]] | None:
    """A block's bare projections, and their adapters unless none is in use. `None` if the modules have to run."""
    bases, adapters = [], []
    for module in modules:
        is_adapted = isinstance(module, AdaptedLinear)
        base, own = (module.base_layer, module._fusable_adapters(ungathered)) if is_adapted else (module, [])
        if own is None or not (unmixed(type(base)) in (ColumnParallelLinear, RowParallelLinear) or _is_plain(base)):
            return None
        bases.append(base)
        adapters.append(own)
    if not any(adapters):
        return bases, []
    if any(base.weight.requires_grad for base in bases):
        return None
    return bases, [_projection(base, own) for base, own in zip(bases, adapters, strict=True)]


def fuses_once_gathered(modules: Sequence[Any], ungathered: bool, joins: bool = True) -> bool:
    """Whether these are a block's sharded projections, which need no call. If it `joins`, all but the last are one."""
    parts = split_off_adapters(modules, ungathered)
    if parts is None or unmixed(type(parts[0][-1])) is not RowParallelLinear:
        return False
    inputs = parts[0][:-1]
    if any(
        base is not module and isinstance(module, FSDPModule) for base, module in zip(parts[0], modules, strict=True)
    ):
        return False
    return all(unmixed(type(each)) is ColumnParallelLinear for each in inputs) and (not joins or is_joinable(inputs))


def with_stand_ins(projections: Sequence[Projection], stand_in: StandIn) -> list[Projection]:
    return [
        each._replace(adapters=[it._replace(a=stand_in(it.a), b=stand_in(it.b)) for it in each.adapters])
        for each in projections
    ]


def prepare_attention(
    inputs: Sequence[Any], output: Any, like: torch.Tensor, fp8: bool, summed: StandIn
) -> tuple[list[Any], Prepared, Prepared, torch.Tensor | None]:
    """The bare projections, both matmuls with no collectives, and the bias to add after the ranks' sum.

    `like` has the shape and dtype of an input. `summed` gives copies of the factors that sum their gradients.
    """
    parts = split_off_adapters([*inputs, output])
    assert parts is not None
    bases, adapters = parts
    *inputs, output = bases
    *entering, (weight, bias) = (each._operands(like, own) for each, own in zip(bases, shards_of(bases), strict=True))
    weights, biases = zip(*entering, strict=True)
    check_hidden_states(like, *weights, weight)
    matmul_dtype(like, *weights, weight)
    precision = choose_precision(fp8 or inputs[0].fp8, like)
    # A spare rank has no features to multiply.
    last_precision = choose_precision((fp8 or output.fp8) and bool(output._spans()), like)
    last = prepare_linear([weight], [None], last_precision)
    if not adapters:
        return bases, prepare_linear(weights, biases, precision), last, bias
    _, (first, second) = enter(like, _matmuls(with_stand_ins(adapters, summed), inputs, weights, output), Layout())
    if second.draws:
        last = prepare_adapted([weight], [None], second, last_precision)
    return bases, prepare_adapted(weights, biases, first, precision), last, bias


def _matmuls(adapters: list[Projection], inputs: Sequence[Any], weights: Sequence[Any], output: Any) -> list[Matmul]:
    *entering, leaving = adapters
    return [
        Matmul(entering, inputs[0].in_features, [weight.shape[0] for weight in weights]),
        Matmul([leaving], total_length(leaving.inputs), [output.out_features]),
    ]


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
        inputs, layout = self._inputs, Layout()
        if unmixed(type(first := inputs[0])) is ColumnParallelLinear:
            operands, layout, fp8 = [each._operands(x) for each in inputs], first._layout, fp8 or first.fp8
        else:
            operands = [(each.weight, each.bias) for each in inputs]
        weights, biases = [weight for weight, _ in operands], [bias for _, bias in operands]
        matmuls = _matmuls(self._adapters, inputs, weights, self._output)
        x, (factors, self._output_factors) = enter(x.to(matmul_dtype(x, *weights, *biases)), matmuls, layout)
        return watch_parameters(adapted_linear(x, weights, biases, factors, fp8, NO_COLLECTIVES), inputs)

    def project_out(self, x: torch.Tensor, fp8: bool) -> torch.Tensor:
        output, factors = self._output, self._output_factors
        if not factors.draws:
            return project_out(output, x, fp8)
        if unmixed(type(output)) is RowParallelLinear:
            return output._project(x, fp8 or output.fp8, factors)
        return adapted_linear(x, [output.weight], [output.bias], factors, fp8, NO_COLLECTIVES)


def is_joinable(projections: Sequence[Any]) -> bool:
    """Whether one matmul can stand for these projections. Their hooks are the caller's concern."""
    if type(first := projections[0]) is _AdaptedMatmuls:
        return True
    for each in projections:
        is_ours = unmixed(type(each)) is ColumnParallelLinear is unmixed(type(first)) and not each.gather_output
        if not (is_ours or (_is_plain(each) and _is_plain(first))) or (each.bias is None) != (first.bias is None):
            return False
    return True


def project_in(projections: Sequence[Any], x: torch.Tensor, fp8: bool) -> torch.Tensor:
    """The projections' outputs side by side."""
    if type(projections[0]) is _AdaptedMatmuls:
        return projections[0].project_in(x, fp8)
    if not is_joinable(projections):
        return torch.cat([each(x) for each in projections], -1)
    first, edges = projections[0], NO_COLLECTIVES
    if unmixed(type(first)) is ColumnParallelLinear:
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
    if unmixed(type(projection)) is RowParallelLinear:
        return projection._project(x, fp8 or projection.fp8)
    if type(projection) is _AdaptedMatmuls:
        return projection.project_out(x, fp8)
    if _is_plain(projection):
        return sharded_linear(x, projection.weight, projection.bias, fp8, NO_COLLECTIVES)
    return projection(x)


def _is_plain(module: Any) -> bool:
    """A quantized weight, for one, is a subclass with a matmul of its own."""
    return unmixed(type(module)) is nn.Linear and type(module.weight) in PLAIN_TYPES

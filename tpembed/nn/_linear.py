"""Linear layers that are split over the TP ranks by their outputs or by their inputs.

| Layer                  | Input            | Weight on a rank | Output            |
| ---------------------- | ---------------- | ---------------- | ----------------- |
| `ColumnParallelLinear` | `[..., in]`      | `[out / tp, in]` | `[..., out / tp]` |
| `RowParallelLinear`    | `[..., in / tp]` | `[out, in / tp]` | `[..., out]`      |
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from tpembed._dtypes import matmul_dtype
from tpembed.distributed._collectives import GatherColumns, SplitColumns, broadcast
from tpembed.distributed._layout import Layout, MeshLike, local
from tpembed.distributed._parameters import copy_parameter, empty_parameter, initialize
from tpembed.distributed._redistribution import Redistribution, Spans
from tpembed.distributed.agreement._arrival import await_peers
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.distributed.tensor._autograd import AllToLocal
from tpembed.nn._base import Device, Layer, check_sizes, device_for_copy, watch_parameters
from tpembed.nn._region import Part, SharesInput
from tpembed.nn._source import check_plain
from tpembed.ops._checks import checked_shard
from tpembed.ops.matmul._factors import Factors
from tpembed.ops.matmul._linear import sharded_linear
from tpembed.ops.matmul._lora import adapted_linear
from tpembed.ops.matmul._sharded import Edges

_Linear = TypeVar("_Linear", bound="ShardedLinear")
_PLACEMENTS = (Shard(0),), (Shard(1),)
# A weight and a bias.
Shards = tuple[torch.Tensor, torch.Tensor | None]


class ShardedLinear(Part, Layer, nn.Linear):
    """Parameters named and initialised as in `nn.Linear`, with the weight split along `_dim`."""

    _dim = 0
    # Set by the block that holds it. A layer of the user's own has only this rank's features, whoever calls it.
    _is_in_block = False
    # Set where a rank computes with other rows than it stores, as when attention's heads do not divide evenly.
    _redistribution: Redistribution | None = None
    # During a call through an adapter: the weight and the bias to use in place of this rank's shards.
    _stand_ins: tuple[torch.Tensor, torch.Tensor | None] | None = None

    def __init__(
        self, in_features: int, out_features: int, bias: bool, layout: Layout, device: Device, dtype: torch.dtype | None
    ) -> None:
        # Not nn.Linear's constructor, which would allocate the whole weight.
        nn.Module.__init__(self)
        self._hold_process_hooks()
        self.in_features, self.out_features, self._layout = in_features, out_features, layout
        device = layout.device(device)
        self.weight = empty_parameter((out_features, in_features), self._dim, layout, device, dtype)
        self.register_parameter(
            "bias", empty_parameter((out_features,), self._bias_split(), layout, device, dtype) if bias else None
        )
        self.reset_parameters()

    @classmethod
    def from_module(
        cls: type[_Linear],
        module: nn.Linear,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> _Linear:
        """A copy of `module`, with the weights that it has on the first TP rank. Call it on every rank.

        `options` are the constructor's, such as `mesh`.
        """
        check_plain(module, nn.Linear, "the linear layer")
        out_features, in_features = module.weight.shape
        return cls(in_features, out_features, bias=False, device="meta", **options)._copy_from(module, device, dtype)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features)
        for parameter in self.parameters(recurse=False):
            initialize(parameter, lambda block, generator: block.uniform_(-bound, bound, generator=generator))
        if self.bias is not None and self._bias_split() is None and not self.bias.is_meta:
            # The ranks may have different seeds.
            local(self.bias).copy_(broadcast(local(self.bias), self._layout))

    def _bias_split(self) -> int | None:
        """A row split's bias is added once to the ranks' sum, so every rank holds all of it."""
        return 0 if self._dim == 0 else None

    def _takes_adapters(self) -> bool:
        return self._layout.size == 1

    def _is_whole(self) -> bool:
        if self._gathered or not (self._is_in_block and self._layout.size > 1 and super()._is_whole()):
            return self._gathered
        if not torch.compiler.is_compiling():
            await_peers(self._layout, "calling a projection by itself")
        return True

    def _shards(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The weight and the bias that this rank stores."""
        if self._stand_ins is not None:
            return self._stand_ins
        shape, layout = (self.out_features, self.in_features), self._layout
        weight, bias = checked_shard("the weight", self.weight, shape, self._dim, layout), self.bias
        return weight, None if bias is None else checked_shard("the bias", bias, shape[:1], self._bias_split(), layout)

    def _operands(self, x: torch.Tensor, shards: Shards | None = None, is_whole: bool = False) -> Shards:
        """The weight and the bias that this rank computes with, from those that it stores."""
        (weight, bias), redistribution = shards or self._shards(), self._redistribution
        if redistribution is None or is_whole:
            return weight, bias
        dtype = matmul_dtype(x, weight, bias)
        if bias is None or self._dim == 1:
            return redistribution.rows_for(weight.to(dtype)), bias
        # The bias travels as one more column.
        both = redistribution.rows_for(torch.cat((weight.to(dtype), bias.to(dtype)[:, None]), 1))
        return both[:, :-1].contiguous(), both[:, -1].contiguous()

    def _compute_with(self, spans: list[Spans]) -> None:
        """Set which of the split features each rank computes with. What the ranks store stays as it is."""
        self._redistribution = Redistribution.plan(spans, self.weight.shape[self._dim], self._dim, self._layout)

    def _spans(self) -> Spans:
        """The split features that this rank computes with."""
        if self._redistribution is not None:
            return self._redistribution.spans
        return (self._layout.span((self.out_features, self.in_features)[self._dim]),)

    def _copy_from(self, linear: nn.Linear, device: Device, dtype: torch.dtype | None) -> Any:
        check_peers_agree("a projection to copy", self._layout, bias=linear.bias is not None)
        device = device_for_copy(linear.weight, self._layout, device)
        self.weight = copy_parameter(linear.weight, self._dim, self._layout, device, dtype)
        if linear.bias is not None:
            self.bias = copy_parameter(linear.bias, self._bias_split(), self._layout, device, dtype)
        return self.train(linear.training)

    def extra_repr(self) -> str:
        options = "".join(f", {name}=True" for name in ("gather_output", "fp8") if getattr(self, name, False))
        return super().extra_repr() + options + self._layout.describe()


class ColumnParallelLinear(SharesInput, ShardedLinear):
    """`nn.Linear` with its output features split over the TP ranks, which must all pass the same input.

    The backward pass all-reduces the input's gradient.

    Args:
        gather_output: Return all the output features on every rank. By default a rank gets its own, which is what
            `RowParallelLinear` takes.
        sequence_parallel: The input is this rank's part of dimension -2. The output is full-length.
        fp8: Run the matmuls in fp8.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        fp8: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layout = Layout.of(mesh, sequence_parallel)
        options = {"bias": bias, "gather_output": gather_output, "fp8": fp8, "dtype": dtype}
        _check_arguments("the column-parallel layer", layout, in_features, out_features, options)
        super().__init__(in_features, out_features, bias, layout, device, dtype)
        self.gather_output, self.fp8 = gather_output, fp8

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_whole = self._is_whole()
        self._compare_inputs(input)
        shared = self._shared(input)
        x, edges = input if shared is None else shared, Edges(self._layout, enters=shared is None, leaves=False)
        out = watch_parameters(sharded_linear(x, *self._operands(x, is_whole=is_whole), self.fp8, edges), [self])
        if (self.gather_output or is_whole) and self._layout.size > 1:
            return GatherColumns.apply(out, self.out_features, self._layout)
        return out


class RowParallelLinear(ShardedLinear):
    """`nn.Linear` with its input features split over the TP ranks. Each rank passes its own features.

    The forward pass all-reduces the output, and then adds the bias.

    Args:
        sequence_parallel: Return only this rank's part of dimension -2. The input is full-length.
        fp8: Run the matmuls in fp8.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    _dim = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sequence_parallel: bool = False,
        fp8: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layout, options = Layout.of(mesh, sequence_parallel), {"bias": bias, "fp8": fp8, "dtype": dtype}
        _check_arguments("the row-parallel layer", layout, in_features, out_features, options)
        super().__init__(in_features, out_features, bias, layout, device, dtype)
        self.fp8 = fp8

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._project(input, self.fp8, is_whole=self._is_whole())

    def _project(
        self, input: torch.Tensor, fp8: bool, factors: Factors | None = None, is_whole: bool = False
    ) -> torch.Tensor:
        if is_whole:
            if input.shape[-1] != self.in_features:
                raise ValueError(
                    f"the projection takes all {self.in_features} features, not {input.shape[-1]}, when it is "
                    "called by itself, or its block has a hook or has been changed"
                )
            input = SplitColumns.apply(input, self._layout)
        elif not self._spans():
            # This rank has only repeated another one's attention head.
            input = input[..., :0]
        edges = Edges(self._layout, enters=False, leaves=True, broadcasts_bias_gradient=self._exchange is None)
        weight, bias = self._operands(input, is_whole=is_whole)
        if factors is None:
            out = sharded_linear(input, weight, bias, fp8, edges)
        else:
            out = adapted_linear(input, [weight], [bias], factors, fp8, edges)
        return self._watched(watch_parameters(out, [self]))


def shards_of(layers: Sequence[ShardedLinear]) -> list[Shards]:
    """Each layer's `_shards()`. In the usual case the weights share one autograd node, which spares the host."""
    weights: list[Any] = [layer.weight for layer in layers]
    if not all(map(_is_usual, layers, weights)) or not torch.is_grad_enabled():
        return [layer._shards() for layer in layers]
    return [(each, None) for each in AllToLocal.apply(*weights)]


def _is_usual(layer: ShardedLinear, weight: torch.Tensor) -> bool:
    if not isinstance(weight, DTensor) or layer._stand_ins is not None or layer._parameters["bias"] is not None:
        return False
    spec, shape = weight._spec, (layer.out_features, layer.in_features)
    has_layout = spec.placements == _PLACEMENTS[layer._dim] and spec.mesh == layer._layout.mesh
    return has_layout and spec.shape == shape and weight.requires_grad


def _check_arguments(
    subject: str, layout: Layout, in_features: int, out_features: int, options: dict[str, Any]
) -> None:
    check_sizes(in_features=in_features, out_features=out_features)
    check_peers_agree(subject, layout, in_features=in_features, out_features=out_features, **options)

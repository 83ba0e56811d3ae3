"""The gated MLP, sharded by its intermediate dimension."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tpembed._dtypes import matmul_dtype
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._redistribution import Spans
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, check_sizes, watch_parameters
from tpembed.nn._block import Block, change_within, mark_fitted
from tpembed.nn._hooks import global_hook, has_patched_forward
from tpembed.nn._linear import ColumnParallelLinear, RowParallelLinear, Shards, shards_of
from tpembed.nn._mixins import unmixed
from tpembed.nn._mlp_source import PROJECTIONS, activation_attribute, mlp_activation, projections_of
from tpembed.nn._projections import StandIn, split_off_adapters, with_stand_ins
from tpembed.nn._region import run_region
from tpembed.nn._way import run_on_way
from tpembed.ops._checks import check_hidden_states
from tpembed.ops.activation._swiglu import ACTIVATIONS, check_activation
from tpembed.ops.matmul._factors import Projection
from tpembed.ops.matmul._precision import choose_precision
from tpembed.ops.matmul._sharded import Edges, Prepared
from tpembed.ops.mlp._lora import adapted_mlp, prepare_adapted_mlp
from tpembed.ops.mlp._mlp import prepare_mlp, swiglu_mlp

_KINDS = (ColumnParallelLinear, RowParallelLinear)


class SwiGLUMLP(Block):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` as one operation, with one all-reduce each way.

    For the backward pass it keeps its input, and two values for each token and intermediate feature.

    If a projection or the activation has a hook, or has been wrapped or replaced, they are called one at a time and see
    all the features, as in one process. That is slower, and uses neither `recompute` nor `fp8`.

    Args:
        activation: `"silu"`, `"gelu_tanh"` or `"gelu"`.
        sequence_parallel: Input and output are this rank's part of dimension -2.
        recompute: Keep only the input, and compute those values again in the backward pass.
        fp8: Run every matmul in fp8. Scales follow from each call's own tensors, so there is no state.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    # The gate, up and down projections. There are two names if the first two are one, as in Phi-3.
    _names: tuple[str, ...] = PROJECTIONS
    # The attribute in which the unsharded model has its activation. What the user puts there is applied.
    _activation_name = "act_fn"
    # Set while the caller sums the ranks' outputs, and the input's gradients.
    _is_partial = False

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        activation: str = "silu",
        sequence_parallel: bool = False,
        recompute: bool = False,
        fp8: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        check_activation(activation)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation, self.recompute, self.fp8 = activation, recompute, fp8
        self._layout = Layout.of(mesh, sequence_parallel)
        check_peers_agree(
            "the MLP",
            self._layout,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            bias=bias,
            activation=activation,
            recompute=recompute,
            fp8=fp8,
            dtype=dtype,
        )
        options: dict[str, Any] = {"sequence_parallel": sequence_parallel, "device": device, "dtype": dtype}
        self.gate_proj = ColumnParallelLinear(hidden_size, intermediate_size, bias, mesh=self._layout.mesh, **options)
        self.up_proj = ColumnParallelLinear(hidden_size, intermediate_size, bias, mesh=self._layout.mesh, **options)
        self.down_proj = RowParallelLinear(intermediate_size, hidden_size, bias, mesh=self._layout.mesh, **options)
        self._claim_projections()

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        *,
        activation: str | None = None,
        projections: Sequence[str] = PROJECTIONS,
        sequence_parallel: bool = False,
        recompute: bool = False,
        fp8: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "SwiGLUMLP":
        """A copy of a Llama-style MLP, with the weights that it has on the first TP rank. Call it on every rank.

        The activation is found by trying the module's `forward`, and one that does anything more is refused. Pass
        `activation` to vouch for a module whose `forward` cannot be tried on the CPU. `projections` is what the
        module calls its gate, up and down projections, and the copy keeps those names. One `gate_up_proj` may
        stand for the first two, as in Phi-3.
        """
        activation = mlp_activation(module, "the MLP", activation, projections=projections)
        projections = projections_of(module, projections)
        hidden_size, intermediate_size = module.get_parameter(f"{projections[-1]}.weight").shape
        copy = cls(
            hidden_size,
            intermediate_size,
            activation=activation,
            sequence_parallel=sequence_parallel,
            recompute=recompute,
            fp8=fp8,
            mesh=mesh,
            device="meta",
        )
        layers = [copy._modules.pop(name) for name in PROJECTIONS]
        if len(projections) == 2:
            layers[:2] = [copy._gate_up_layer()]
        shards, copy._names = dict(zip(projections, layers, strict=True)), projections
        # In the module's own order, which is that of its parameters.
        attribute = activation_attribute(module, activation, projections)
        for name, child in module.named_children():
            if name in shards:
                copy.add_module(name, shards[name])
                getattr(copy, name)._copy_from(child, device, dtype)
            elif name == attribute and name not in vars(copy):
                copy.add_module(name, deepcopy(child))
                mark_fitted(getattr(copy, name).modules())
        if attribute is not None and attribute not in vars(copy):
            copy._activation_name = attribute
        return copy.train(module.training)

    def _gate_up_layer(self) -> ColumnParallelLinear:
        """One projection for gate and up, on the meta device.

        Its weight is cut into equal chunks like any other, so that its name, shape and checkpoints stay as they are. A
        rank computes with a part of each half, so the ranks exchange those rows at each call.
        """
        layout, features = self._layout, 2 * self.intermediate_size
        options: dict[str, Any] = {"sequence_parallel": layout.sequence_parallel, "mesh": layout.mesh, "device": "meta"}
        layer = ColumnParallelLinear(self.hidden_size, features, False, **options)
        layer._is_in_block = True
        if layout.size > 1:
            layer._compute_with([self._gate_up_spans(rank) for rank in range(layout.size)])
        return layer

    def _gate_up_spans(self, rank: int) -> Spans:
        start, length = self._layout.span(self.intermediate_size, rank)
        return (start, length), (self.intermediate_size + start, length)

    def reset_parameters(self) -> None:
        for name in self._names:
            getattr(self, name).reset_parameters()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._compare_inputs(x)
        projections: list[Any] = [self._modules[name] for name in self._names]
        if self._is_changed() or self._gathers_less(x):
            self._set_way(gathered=True)
            if self._origin is not None and self._origin.patch():
                return self._origin.kind.forward(self, x)
            return self._call_projections(getattr(self, self._activation_name, ACTIVATIONS[self.activation]), x)
        if not has_patched_forward(self):
            self._set_way(gathered=False)
        adapters: list[Projection] = []
        if not all(unmixed(type(projection)) in _KINDS for projection in projections):
            parts = split_off_adapters(projections)
            if parts is None or not all(unmixed(type(each)) in _KINDS for each in parts[0]):
                return checkpoint(self._unfused, x, use_reentrant=False) if self.recompute else self._unfused(x)
            projections, adapters = parts
        weights, biases, adapters = self._operands(x, projections, [each._shards() for each in projections], adapters)
        layout = Layout() if self._is_partial else self._layout
        edges = Edges(layout, enters=True, leaves=True, broadcasts_bias_gradient=self._exchange is None)
        if adapters:
            out = adapted_mlp(x, weights, biases, adapters, self.activation, self.recompute, self.fp8, edges)
        else:
            out = swiglu_mlp(x, weights, biases, self.activation, self.recompute, self.fp8, edges)
        return self._watched(watch_parameters(out, projections))

    def _prepare(self, like: torch.Tensor, summed: StandIn) -> tuple[list[Any], Prepared, torch.Tensor | None]:
        """As `prepare_attention`, for an MLP that has not been changed."""
        self._set_way(gathered=False)
        parts = split_off_adapters([self._modules[name] for name in self._names])
        assert parts is not None
        projections, adapters = parts
        weights, biases, adapters = self._operands(like, projections, shards_of(projections), adapters)
        check_activation(self.activation)
        check_hidden_states(like, *weights)
        matmul_dtype(like, *weights)
        settings = self.activation, not self.recompute and torch.is_grad_enabled(), choose_precision(self.fp8, like)
        if not adapters:
            return projections, prepare_mlp(weights, biases, *settings), biases[2]
        _, prepared = prepare_adapted_mlp(like, weights, biases, with_stand_ins(adapters, summed), *settings, Layout())
        return projections, prepared, biases[2]

    def _operands(
        self, x: torch.Tensor, projections: list[Any], shards: list[Shards], adapters: list[Projection]
    ) -> tuple[Sequence[torch.Tensor], Sequence[Any], list[Projection]]:
        """The weights and the biases of gate, up and down that this rank computes with, and the adapters on them."""
        if len(shards) == 2:
            spans = self._gate_up_spans(self._layout.rank)
            sizes, (weight, bias) = [length for _, length in spans], projections[0]._operands(x, shards[0])
            halves = zip(weight.split(sizes), (None, None) if bias is None else bias.split(sizes), strict=True)
            shards = [*halves, shards[1]]
            adapters = adapters and [adapters[0]._replace(outputs=spans), adapters[1]]
        weights, biases = zip(*shards, strict=True)
        return weights, biases, adapters

    def _gathers_less(self, x: torch.Tensor) -> bool:
        """Whether gathering the features of so few tokens, as in `generate`, moves less than exchanging weights."""
        layout = self._layout
        if len(self._names) == 3 or self.training or self.fp8 or self._is_partial:
            return False
        return layout.size > 1 and not layout.sequence_parallel and x.numel() * layout.size < self.hidden_size**2

    def _change(self) -> str | None:
        modules, activation = self._modules, self._activation_name
        if activation in self.__dict__:
            return f"{activation} has been replaced"
        parts = {name: modules.get(name) for name in (*self._names, activation)}
        patch = None if self._origin is None else self._origin.patch()
        return change_within(parts, _KINDS) or global_hook() or patch

    def _unfused(self, x: torch.Tensor) -> torch.Tensor:
        """Call the projections one at a time, for adapters that cannot run in the fused matmuls."""
        self._set_way(gathered=False)
        call = partial(self._call_projections, ACTIVATIONS[self.activation])
        return run_on_way(True, run_region, self, call, x, self._layout)

    def _call_projections(self, activation: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        *entering, down = (getattr(self, name) for name in self._names)
        if len(entering) == 2:
            return down(activation(entering[0](x)) * entering[1](x))
        gate, up = entering[0](x).tensor_split(2, -1)
        return down(activation(gate) * up)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, recompute={self.recompute}, fp8={self.fp8}{self._layout.describe()}"

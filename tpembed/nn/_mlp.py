"""The gated MLP, sharded by its intermediate dimension."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tpembed.distributed._agreement import check_peers_agree
from tpembed.distributed._collectives import EnterShards
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._sharded_module import ShardedModule
from tpembed.nn._base import Device, check_sizes, check_unmodified, watch_parameters
from tpembed.nn._linear import LinearShard
from tpembed.nn._mlp_source import PROJECTIONS, mlp_activation
from tpembed.ops._mlp import swiglu_mlp
from tpembed.ops._swiglu import ACTIVATIONS, check_activation


class SwiGLUMLP(ShardedModule):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` as one operation, with one all-reduce each way.

    For the backward pass it keeps its input, and two values for each token and intermediate feature.

    Args:
        activation: `"silu"`, `"gelu_tanh"` or `"gelu"`.
        sequence_parallel: Input and output are this rank's part of dimension -2.
        recompute: Keep only the input, and compute those values again in the backward pass.
        fp8: Run every matrix product in fp8. Scales follow from each call's own tensors, so there is no state.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    _names: tuple[str, ...] = PROJECTIONS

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
        self.gate_proj = LinearShard(hidden_size, intermediate_size, bias, 0, self._layout, device, dtype)
        self.up_proj = LinearShard(hidden_size, intermediate_size, bias, 0, self._layout, device, dtype)
        self.down_proj = LinearShard(intermediate_size, hidden_size, bias, 1, self._layout, device, dtype)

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
        module calls its gate, up and down projections, and the copy keeps those names.
        """
        activation = mlp_activation(module, "the MLP", activation, projections)
        intermediate_size, hidden_size = module.get_parameter(f"{projections[0]}.weight").shape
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
        shards = {name: copy._modules.pop(ours) for name, ours in zip(projections, PROJECTIONS, strict=True)}
        copy._names = tuple(projections)
        # In the module's own order, which is that of its parameters.
        for name in filter(shards.__contains__, module._modules):
            copy.add_module(name, shards[name])
            getattr(copy, name)._copy_from(getattr(module, name), device, dtype)
        return copy.train(module.training)

    def reset_parameters(self) -> None:
        for name in self._names:
            getattr(self, name).reset_parameters()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projections: list[Any] = [self._modules[name] for name in self._names]
        adapted = False
        for name, projection in zip(self._names, projections, strict=True):
            if type(projection) is LinearShard:
                check_unmodified(projection, name)
            elif getattr(projection, "_adapts_a_shard", False):
                adapted = True
            else:
                raise NotImplementedError(
                    f"{name} is now a {type(projection).__name__}, which the fused MLP would skip"
                )
        if adapted:
            if self.recompute:
                return checkpoint(self._unfused, x, *projections, use_reentrant=False)
            return self._unfused(x, *projections)
        weights, biases = zip(*(projection._shards() for projection in projections), strict=True)
        out = swiglu_mlp(x, weights, biases, self.activation, self.recompute, self.fp8, self._layout)
        return watch_parameters(out, projections)

    def _unfused(self, x: torch.Tensor, *projections: Any) -> torch.Tensor:
        """One projection at a time, so that their adapters run."""
        gate, up, down = (each._project if type(each) is LinearShard else each for each in projections)
        if self._layout.size > 1:
            x = EnterShards.apply(x, self._layout)
        return down(ACTIVATIONS[self.activation](gate(x)) * up(x))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, recompute={self.recompute}, fp8={self.fp8}{self._layout.describe()}"

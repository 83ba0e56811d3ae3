"""The experts of a mixture-of-experts layer, split over the TP ranks as whole experts.

| Parameter           | Shape                      | With `transposed`          |
| ------------------- | -------------------------- | -------------------------- |
| `gate_up_proj`      | `[experts, 2 * I, hidden]` | `[experts, hidden, 2 * I]` |
| `down_proj`         | `[experts, hidden, I]`     | `[experts, I, hidden]`     |
| `gate_up_proj_bias` | `[experts, 2 * I]`         | The same                   |
| `down_proj_bias`    | `[experts, hidden]`        | The same                   |

I is the intermediate size. Without a gate, the first is `up_proj`, and half as large.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._parameters import copy_parameter, empty_parameter, initialize
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, Layer, check_sizes, device_for_copy, watch_parameters
from tpembed.nn._experts_source import check_experts, parameter_shapes
from tpembed.ops._checks import check_float, check_numbers, checked_shard
from tpembed.ops.experts._experts import Form, routed_experts
from tpembed.ops.experts._gate import Gate


class SwiGLUExperts(Layer):
    """Gated MLPs of which each token takes a weighted few, with one all-reduce each way.

    The parameters have transformers' names and shapes. Each rank holds a range of the experts, and all ranks must pass
    the same input and routing. For the backward pass it keeps the input, and the first matmul's output.

    Args:
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"` or `"relu2"`, which is ReLU squared.
        gated: If false, an expert is `down(activation(up(x)))`.
        transposed: Store each matrix as inputs by outputs, as gpt-oss and Llama 4 do.
        interleaved: The gate's and the up projection's outputs alternate, as in gpt-oss.
        alpha: Makes SiLU `gate * sigmoid(alpha * gate)`.
        limit: Clamp the gate from above, and the up projection on both sides.
        limit_after_activation: Clamp the activation's result instead of the gate.
        up_offset: Added to the up projection, after its clamp.
        sequence_parallel: Input, routing and output are this rank's part of the tokens.
        recompute: Keep only the input, and repeat the first matmul in the backward pass.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    # For the length of a call, an adapter's tensors in place of this rank's shards.
    _stand_ins: Mapping[str, torch.Tensor] = MappingProxyType({})
    # Set while the caller sums the ranks' outputs and gradients: what it queues between the two matmuls.
    _between: Callable[[], None] | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        activation: str = "silu",
        gated: bool = True,
        transposed: bool = False,
        interleaved: bool = False,
        alpha: float = 1.0,
        limit: float | None = None,
        limit_after_activation: bool = False,
        up_offset: float = 0.0,
        sequence_parallel: bool = False,
        recompute: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"num_experts": num_experts, "hidden_size": hidden_size, "intermediate_size": intermediate_size}
        check_sizes(**sizes)
        check_numbers(alpha=alpha, limit=limit, up_offset=up_offset)
        if interleaved and not gated:
            raise ValueError("interleaved applies only to gated experts")
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.gated, self.transposed, self.interleaved, self.recompute = gated, transposed, interleaved, recompute
        self.activation, self.alpha, self.up_offset = activation, alpha, up_offset
        self.limit, self.limit_after_activation = limit, limit_after_activation
        self._layout = layout = Layout.of(mesh, sequence_parallel)
        options = {"bias": bias, "transposed": transposed, "recompute": recompute, "dtype": dtype}
        check_peers_agree("the experts", layout, **sizes, **self._gate()._asdict(), **options)
        for name, shape in self._shapes().items():
            absent = name.endswith("_bias") and not bias
            self.register_parameter(
                name, None if absent else empty_parameter(shape, 0, layout, layout.device(device), dtype)
            )
        self.reset_parameters()

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        *,
        sequence_parallel: bool = False,
        recompute: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "SwiGLUExperts":
        """A copy of a transformers experts module, with the weights that it has on the first TP rank.

        Call it on every rank. The activation and the layout are found by trying the module's `forward`, and one that
        does anything more raises `NotImplementedError`.
        """
        options = check_experts(module, "the experts module")
        copy = cls(**options, sequence_parallel=sequence_parallel, recompute=recompute, mesh=mesh, device="meta")
        # PEFT shapes its factors by this, which Llama 4's experts lack although they are transposed.
        vars(copy)["is_transposed"] = getattr(module, "is_transposed", False)
        # In the module's own order, on which an optimizer's state depends.
        for name, source in module.named_parameters():
            del copy._parameters[name]
            place = device_for_copy(source, copy._layout, device)
            copy.register_parameter(name, copy_parameter(source, 0, copy._layout, place, dtype))
        return copy.train(module.training)

    def reset_parameters(self) -> None:
        """Initialise each expert's projections as `nn.Linear` does."""
        for name, parameter in self.named_parameters(recurse=False):
            inputs = self.intermediate_size if name.startswith("down_proj") else self.hidden_size
            initialize(parameter, partial(_draw, inputs**-0.5))

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The sum of each token's chosen experts, times their weights. It has the input's shape and dtype.

        Args:
            hidden_states: `[..., hidden_size]`. If given alone, as in Llama 4, its rows are one equal run for each
                expert in turn.
            top_k_index: `[..., top_k]`. The index `num_experts` stands for no expert.
            top_k_weights: `[..., top_k]`.
        """
        if "act_fn" in self._modules or "act_fn" in self.__dict__:
            raise NotImplementedError("SwiGLUExperts fuses its activation, and cannot call an act_fn; set .activation")
        if not self._layout.sequence_parallel:
            self._compare_inputs(hidden_states, top_k_index, top_k_weights)
        parameters = [self._shard(name) for name in self._shapes()]
        if top_k_index is None and top_k_weights is None:
            top_k_index, top_k_weights = self._route_in_runs(hidden_states)
        if top_k_index is None or top_k_weights is None:
            raise TypeError("top_k_index and top_k_weights must be given together")
        form = Form(self.num_experts, self._gate(), self.transposed, self.recompute, self._layout)
        out = routed_experts(form, hidden_states, top_k_index, top_k_weights, parameters, self._between)
        return self._watched(watch_parameters(out, [self]))

    def _shard(self, name: str) -> torch.Tensor | None:
        if name in self._stand_ins:
            return self._stand_ins[name]
        parameter = getattr(self, name)
        return None if parameter is None else checked_shard(name, parameter, self._shapes()[name], 0, self._layout)

    def _route_in_runs(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        check_float("the input", x)
        rows = x.shape[:-1].numel()
        if x.ndim < 2 or rows % self.num_experts:
            raise ValueError(
                f"without top_k_index, the input needs equally many rows for each of the {self.num_experts} experts, "
                f"but its shape is {tuple(x.shape)}"
            )
        ids = torch.arange(self.num_experts, device=x.device)[:, None].expand(-1, rows // self.num_experts)
        ids = ids.reshape(*x.shape[:-1], 1)
        if self.gated and not self.up_offset and self.gate_up_proj_bias is None and self.down_proj_bias is None:
            # Llama 4 zeroes the rows that it has not chosen. Both factors are then zero, and so is every gradient.
            ids = torch.where(x.any(-1, keepdim=True), ids, self.num_experts)
        return ids, x.new_ones(ids.shape)

    def _gate(self) -> Gate:
        columns = "ungated" if not self.gated else "interleaved" if self.interleaved else "halves"
        gate = Gate(self.activation, columns, self.alpha, self.limit, self.limit_after_activation, self.up_offset)
        gate.check()
        return gate

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return parameter_shapes(self.num_experts, self.hidden_size, self.intermediate_size, self.gated, self.transposed)

    def extra_repr(self) -> str:
        usual: dict[str, Any] = {"gated": True, "transposed": False, "interleaved": False, "alpha": 1, "limit": None}
        usual |= {"limit_after_activation": False, "up_offset": 0, "recompute": False}
        options = "".join(f", {name}={getattr(self, name)}" for name in usual if getattr(self, name) != usual[name])
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}"
        bias = self.down_proj_bias is not None
        return f"{sizes}, bias={bias}, activation={self.activation!r}{options}{self._layout.describe()}"


def _draw(bound: float, block: torch.Tensor, generator: torch.Generator) -> None:
    block.uniform_(-bound, bound, generator=generator)

"""Plain parameters for DeepSpeed, which takes no DTensors, behind the DTensors that everything else expects.

`parameters()` gives the plain ones. `module.weight` and `state_dict()` give DTensors that are views of them, so no
layer needs to know, and a shard is never saved as if it were the whole. Only this file replaces `_parameters`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from tpembed.distributed._layout import Layout, local
from tpembed.distributed._parameters import shard_like
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.tensor._sharded_tensor import adopt
from tpembed.integrations.deepspeed._partitions import Partitions
from tpembed.nn._base import ShardedModule


@dataclass(frozen=True)
class _Sharding:
    mesh: DeviceMesh
    placement: Placement
    shape: torch.Size
    stride: tuple[int, ...]
    local_shape: torch.Size

    def view(self, plain: torch.Tensor) -> DTensor:
        if plain.shape != self.local_shape:
            plain = plain[: self.local_shape.numel()].view(self.local_shape)
        view = DTensor.from_local(plain, self.mesh, [self.placement], shape=self.shape, stride=self.stride)
        vars(view)["_views_a_parameter"] = True
        return adopt(view)


class _ViewedParameters(dict[str, Any]):
    """A module's `_parameters`. `nn.Module` subscripts it for attributes, and otherwise reads its items."""

    shardings: dict[str, _Sharding]

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return self.shardings[name].view(parameter) if name in self.shardings else parameter


def make_plain(model: nn.Module) -> dict[torch.Tensor, nn.Parameter]:
    """Replace the model's DTensor parameters, keeping ties, and return the replacement of each."""
    replacements: dict[torch.Tensor, nn.Parameter] = {}
    give_views = partial(_give_views, {})
    for module in model.modules():
        own: dict[str, Any] = module._parameters
        sharded = {name: value for name, value in own.items() if isinstance(value, DTensor)}
        if not sharded:
            continue
        parameters = module.__dict__["_parameters"] = _ViewedParameters(own)
        parameters.shardings = {}
        for name, old in sharded.items():
            if old not in replacements:
                replacements[old] = _plain_parameter(old)
            parameters[name] = replacements[old]
            parameters.shardings[name] = _Sharding(
                old.device_mesh, old.placements[0], old.shape, old.stride(), old.to_local().shape
            )
        module.register_state_dict_post_hook(give_views)
    return replacements


def load_into_optimizer_too(model: nn.Module, partitions: Partitions) -> None:
    """ZeRO steps its own fp32 copy of the weights, so the next step would undo a plain `load_state_dict`."""
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_load_state_dict_pre_hook(partial(_take_weights, partitions))


def broadcast_gradients_before_steps(model: nn.Module, partitions: Partitions, layout: Layout) -> None:
    """Keep replicated weights equal. ZeRO takes each gradient as soon as it is ready, so this waits for its step."""
    for module in model.modules():
        if isinstance(module, ShardedModule) and module._exchange is not None:
            module._exchange.enabled = False
    # By the flat fp32 tensor of each group, the spans of its replicated parameters.
    replicated = defaultdict(list)
    for parameter, span in partitions.spans.items():
        if not getattr(parameter, "tensor_model_parallel", False):
            replicated[partitions.weights(span.group)].append(span)

    def broadcast(optimizer: torch.optim.Optimizer, *_: object) -> None:
        flats = [flat for group in optimizer.param_groups for flat in group["params"] if flat.grad is not None]
        parts = [partitions.own_part(span, flat.grad)[1] for flat in flats for span in replicated[flat]]
        Ranks.tp_peers(layout).broadcast_in_buckets_(parts)

    if layout.size > 1:
        partitions.optimizer.register_step_pre_hook(broadcast)


def _plain_parameter(sharded: DTensor) -> nn.Parameter:
    values, placement = sharded.to_local().detach(), sharded.placements[0]
    if not isinstance(placement, Shard):
        return nn.Parameter(values, sharded.requires_grad)
    longest = list(sharded.shape)
    longest[placement.dim] = Layout(size=sharded.device_mesh.size()).longest_shard(longest[placement.dim])
    if padding := math.prod(longest) - values.numel():
        # ZeRO's rounding depends on a weight's place in its flat buffers. With equal sizes, a replicated weight has the
        # same place on all TP ranks, and its copies stay bit-equal.
        values = F.pad(values.flatten(), (0, padding))
    plain: Any = nn.Parameter(values, sharded.requires_grad)
    # Without this, DeepSpeed's gradient norm counts only the first TP rank's shard.
    plain.tensor_model_parallel = True
    return plain


def _give_views(
    last_keys: dict[torch.Tensor, str], module: Any, state_dict: dict[str, Any], prefix: str, metadata: object
) -> None:
    for name, sharding in module._parameters.shardings.items():
        key, plain = prefix + name, module._parameters.get(name)
        # Checkpoints know a tie by its keys having one object.
        view: Any = state_dict.get(last_keys.get(plain, key))
        if getattr(view, "_tpembed_of", None) != id(plain):
            view = sharding.view(state_dict[key].detach())
            view._tpembed_of = id(plain)
        state_dict[key], last_keys[plain] = view, key


@torch.no_grad()
def _take_weights(
    partitions: Partitions, module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: object
) -> None:
    if metadata.get("assign_to_params_buffers"):
        raise NotImplementedError("assign=True would replace the parameters that DeepSpeed trains")
    for name, plain in module.named_parameters(recurse=False, remove_duplicate=False):
        if (value := state_dict.get(prefix + name)) is None:
            continue
        view = getattr(module, name)
        if value.shape != view.shape:
            raise ValueError(f"{prefix}{name} has the shape {tuple(view.shape)}, not {tuple(value.shape)}")
        if isinstance(value, DTensor) and _layout_of(value) != _layout_of(view):
            raise ValueError(f"{prefix}{name} is sharded in another way than in the model; pass its full_tensor()")
        if isinstance(view, DTensor) and not isinstance(value, DTensor):
            value = shard_like(value, view)
        values = local(value).flatten()
        if padding := plain.numel() - len(values):
            values = F.pad(values, (0, padding))
        partitions.set_weights(plain, values)
        state_dict[prefix + name] = values.view(plain.shape)


def _layout_of(tensor: torch.Tensor) -> object:
    if not isinstance(tensor, DTensor):
        return None
    # One that was read from a file has the coordinate of the rank that saved it.
    return tensor.device_mesh, tensor.placements, tensor.device_mesh.get_coordinate()

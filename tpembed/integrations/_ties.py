"""Keeping tied weights one parameter under `load_state_dict(assign=True)`, which makes a new one for each key."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._layout import local, sharded_over
from tpembed.distributed._parameters import shard_like


def keep_ties_on_assignment(model: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: object) -> None:
    """A `load_state_dict` pre-hook. As in the unsharded model, a state with two different tensors unties them."""
    parts = model._tpembed_parts
    if not metadata.get("assign_to_params_buffers") or not parts.tied(model):
        return
    keys = [f"{prefix}{path}.weight" for path in (parts.embedding, parts.head)]
    weight, (value, twin) = model.get_submodule(parts.head).weight, map(state_dict.get, keys)
    if not isinstance(value, torch.Tensor) or not isinstance(twin, torch.Tensor) or value.shape != weight.shape:
        return
    if value is twin or (value.device == twin.device and (value.is_meta or _equal(value, twin))):
        if isinstance(weight, DTensor) and not isinstance(value, DTensor):
            value = shard_like(value, weight)
        state_dict.update(dict.fromkeys(keys, nn.Parameter(value.detach(), weight.requires_grad)))


def _equal(value: torch.Tensor, twin: torch.Tensor) -> bool:
    """On DTensors, `torch.equal` would wait for every rank of the job."""
    same = torch.tensor(int(torch.equal(local(value), local(twin))), device=value.device)
    for group in sharded_over(value):
        dist.all_reduce(same, dist.ReduceOp.MIN, group=group)
    return bool(same)

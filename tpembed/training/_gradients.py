"""Optimizer groups and gradient clipping for any mix of sharded and plain parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._mesh import tp_dim
from tpembed.distributed.tensor._reductions import by_layout, reduce_each
from tpembed.ops.lookup.keyed._gradients import coalesced

_NO_CLIPPING = "_tpembed_no_clipping"


def param_groups(
    model: nn.Module, *, no_decay: Callable[[str, nn.Parameter], bool] | None = None, **options: Any
) -> list[dict[str, Any]]:
    """The trainable parameters, with replicated and sharded ones in separate groups.

    There are always two groups, possibly empty: the parameters replicated over TP, then those sharded over it.

    Args:
        no_decay: Picks parameters by name and value for two more groups, with `weight_decay=0`.
        **options: Set on every group, such as `lr`.
    """
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    meshes = {parameter.device_mesh for _, parameter in named if isinstance(parameter, DTensor)}
    # If any mesh has a dimension named tp, a mesh without one is FSDP's.
    tp_meshes = {mesh for mesh in meshes if "tp" in (mesh.mesh_dim_names or ())}
    tp_meshes = tp_meshes or {mesh for mesh in meshes if tp_dim(mesh) is not None}
    groups = [{**options, "params": []} for _ in range(2)]
    if no_decay is not None:
        groups += [{**options, "weight_decay": 0.0, "params": []} for _ in range(2)]
    for name, parameter in named:
        exempt = no_decay is not None and bool(no_decay(name, parameter))
        sharded = isinstance(parameter, DTensor) and parameter.device_mesh in tp_meshes
        groups[2 * exempt + sharded]["params"].append(parameter)
    return groups


def refuse_clipping(parameters: Iterable[torch.Tensor], reason: str) -> None:
    """For an engine that takes the gradients out of `grad`, where `clip_grad_norm_` would find nothing to clip."""
    for parameter in parameters:
        setattr(parameter, _NO_CLIPPING, reason)


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, over the whole model. Call it on every rank.

    Returns the norm before clipping as a plain tensor, the same on every rank.
    """
    norm_type = float(norm_type)
    if not norm_type > 0 or not max_norm >= 0:
        raise ValueError(f"norm_type must be positive and max_norm not negative, but they are {norm_type}, {max_norm}")
    gradients, sharded_rows = [], []
    for parameter in [parameters] if isinstance(parameters, torch.Tensor) else parameters:
        if reason := getattr(parameter, _NO_CLIPPING, None):
            raise NotImplementedError(reason)
        if (grad := parameter.grad) is None:
            continue
        if isinstance(grad, DTensor) and isinstance(parameter, DTensor) and grad.placements != parameter.placements:
            grad = parameter.grad = grad.redistribute(placements=parameter.placements)
        if grad.is_sparse:
            # A row that is listed twice counts as its sum. The values are a view, so scaling them scales the gradient.
            summed = coalesced(grad)
            parameter.grad, grad = summed, summed.values()
            if isinstance(parameter, DTensor):
                sharded_rows.append((parameter, [grad]))
                continue
        gradients.append(grad)
    groups = [(gradients[indices[0]], parts) for indices, parts in by_layout(gradients)] + sharded_rows
    if not groups:
        return torch.tensor(0.0)

    norms = [reduce_each(parts, like, norm_type) for like, parts in groups]
    total = torch.linalg.vector_norm(torch.cat([each.to(norms[0].device) for each in norms]), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradient norm is {float(total)}, so the gradients cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for _, parts in groups:
        torch._foreach_mul_(parts, factor.to(parts[0].device))
    return total

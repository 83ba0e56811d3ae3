"""Data parallelism beside tensor parallelism, on FSDP2."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

from tpembed.distributed._layout import Layout, local
from tpembed.distributed._mesh import data_dims, data_rank, mesh_device
from tpembed.distributed._parameters import take_own_parts

_Model = TypeVar("_Model", bound=nn.Module)


def data_parallel(
    model: _Model,
    mesh: DeviceMesh,
    *,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = torch.float32,
) -> _Model:
    """Average gradients over the mesh's data-parallel ranks, and shard the weights over `dp_shard`. In place.

    Every replica starts from the first one's weights. Parameters are replaced, so build the optimizer afterwards.

    Args:
        param_dtype: The dtype to compute in. The weights and the optimizer keep their own.
        reduce_dtype: The dtype in which gradients are averaged.
    """
    dims = data_dims(mesh)
    if "dp_shard" not in dims:
        raise ValueError("data_parallel needs a mesh with a dimension named 'dp_shard', such as init_mesh returns")
    if isinstance(model, FSDPModule):
        raise ValueError("the model is already data-parallel")
    if data_rank(mesh)[1] == 1 and param_dtype is None:
        return model
    _check_no_empty_shards(model)
    for module in model.modules():
        # For state that FSDP does not see, such as a keyed table's keys.
        if join_replicas := getattr(module, "_join_replicas", None):
            join_replicas(mesh)
    _copy_first_replica(model, mesh)
    # By default the root keeps its gathered copies until a backward pass, and with none, they are what gets trained.
    options: dict[str, Any] = {"mesh": mesh[dims], "reshard_after_forward": True}
    for block in _blocks(model):
        fully_shard(block, mp_policy=MixedPrecisionPolicy(param_dtype, reduce_dtype), **options)
    fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=False), **options)
    if hasattr(model, "get_base_model") and hasattr(model, "generate"):
        # A PEFT model's `generate` goes around its `forward`, where FSDP gathers the embedding and the head.
        register_fsdp_forward_method(model, "generate")
    if param_dtype is not None:
        model.register_forward_pre_hook(partial(_cast_inputs, param_dtype), with_kwargs=True)
    for module in model.modules():
        module.register_load_state_dict_pre_hook(take_own_parts)
    return model


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients without averaging them over replicas. Run a step's last backward pass outside it."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        with model.no_sync():
            yield
        return
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module in sharded:
        module.set_requires_gradient_sync(False, recurse=False)
    try:
        yield
    finally:
        for module in sharded:
            module.set_requires_gradient_sync(True, recurse=False)


def token_divisor(
    labels: torch.Tensor | Iterable[torch.Tensor],
    mesh: DeviceMesh | None,
    *,
    ignore_index: int = -100,
    shift: bool = True,
) -> torch.Tensor:
    """A step's counted tokens over all replicas, divided by the number of replicas: pass it as `num_items_in_batch`.

    Args:
        labels: This replica's labels for the step: one tensor, or one for each micro-batch.
        shift: Leave out each sequence's first label, as a Hugging Face model does. False for `shift_labels`.
    """
    batches = [labels] if isinstance(labels, torch.Tensor) else list(labels)
    if not batches:
        raise ValueError("token_divisor needs the labels of at least one micro-batch")
    count = torch.stack([((batch[..., 1:] if shift else batch) != ignore_index).sum() for batch in batches]).sum()
    for dim in data_dims(mesh):
        assert mesh is not None
        count = count.to(mesh_device(mesh))
        if mesh[dim].size() > 1:
            dist.all_reduce(count, group=mesh.get_group(dim))
    # With nothing to count, the loss is 0 / 1.
    return count.clamp(min=1) / data_rank(mesh)[1]


@torch.no_grad()
def _copy_first_replica(model: nn.Module, mesh: DeviceMesh) -> None:
    groups = [mesh.get_group(dim) for dim in data_dims(mesh) if mesh[dim].size() > 1]
    for parameter in model.parameters():
        shard = local(parameter)
        if groups and shard.numel() and not shard.is_meta:
            values = shard.to(mesh_device(mesh)).contiguous()
            for group in groups:
                dist.broadcast(values, group=group, group_src=0)
            shard.copy_(values)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that FSDP gathers one at a time. Tied weights must share a group, so they stay with the root."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_layer = (
                isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
            )
            if is_layer and {uses[id(parameter)] for parameter in child.parameters()} == {1}:
                yield child
            else:
                yield from within(child)

    return list(within(model))


def _cast_inputs(dtype: torch.dtype, model: nn.Module, args: Any, kwargs: Any) -> Any:
    """FSDP's own cast would also round scalars, such as `num_items_in_batch`."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.ndim and tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, cast, (args, kwargs))


def _check_no_empty_shards(model: nn.Module) -> None:
    """FSDP fails on the rank that holds one, and the others would wait for it."""
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and isinstance(placement := parameter.placements[-1], Shard):
            size, ranks = parameter.shape[placement.dim], parameter.device_mesh.size(-1)
            if Layout(size=ranks).span(size, ranks - 1)[1] == 0:
                raise ValueError(
                    f"data_parallel cannot take an empty shard, and {name} leaves one when {size} is split "
                    f"over {ranks} ranks; use a smaller tp"
                )

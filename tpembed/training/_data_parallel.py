"""Data parallelism beside tensor parallelism, on FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from tpembed.distributed._layout import Layout, is_spread, local
from tpembed.distributed._mesh import data_dims, data_rank, mesh_device
from tpembed.distributed._parameters import take_own_parts
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._settings import ranks_agree
from tpembed.distributed.tensor._replaced import replacing_parameters
from tpembed.nn._base import Layer
from tpembed.training._check_ranks import check_ranks, debug_requested
from tpembed.training._fsdp._gradient_hooks import check_hooks_can_move, moving_hooks
from tpembed.training._fsdp._outside_calls import allow_outside_calls
from tpembed.training._fsdp._passes import averaged_modules, syncs_gradients, take_over_gradients
from tpembed.training._mixed_precision import cast_inputs, compute_in, has_mixed_precision
from tpembed.training._model_parts import find_blocks, is_sparse_table, sparse_tables
from tpembed.training._model_settings import model_settings

_Model = TypeVar("_Model", bound=nn.Module)


def data_parallel(
    model: _Model,
    mesh: DeviceMesh,
    *,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = torch.float32,
) -> _Model:
    """Average gradients over the mesh's data-parallel ranks, and shard the weights over `dp_shard`. In place.

    Every replica starts from the first one's weights. An optimizer may be built before or afterwards.
    Call it on every rank.

    Args:
        param_dtype: The dtype to compute in. The weights and the optimizer keep their own.
        reduce_dtype: The dtype in which gradients are averaged.
    """
    if "dp_shard" not in data_dims(mesh):
        raise ValueError("data_parallel needs a mesh with a dimension named 'dp_shard', such as init_mesh returns")
    needs_fsdp = data_rank(mesh)[1] > 1
    with ranks_agree("data_parallel", Ranks.peers_and_replicas(mesh)) as settings:
        if is_data_parallel(model):
            raise ValueError("the model is already data-parallel")
        if needs_fsdp or param_dtype is not None:
            _check_is_outermost(model)
        if needs_fsdp:
            _check_fsdp_can_take(model)
            check_hooks_can_move(model)
        settings.update(param_dtype=param_dtype, reduce_dtype=reduce_dtype, TPEMBED_DEBUG=debug_requested())
        settings.update(model_settings(model, set(map(id, _saved_buffers(model)))))
    if needs_fsdp:
        _copy_first_replica(model, mesh)
        with moving_hooks(model), replacing_parameters(model):
            _apply_fsdp(model, mesh, param_dtype, reduce_dtype)
    elif param_dtype is not None:
        compute_in(param_dtype, model)
    for table in sparse_tables(model):
        table._output_dtype = param_dtype
    if not hasattr(model, "no_sync"):
        # As `DistributedDataParallel` has.
        vars(model)["no_sync"] = partial(no_sync, model)
    if debug_requested():
        check_ranks(model, mesh)
    return model


def is_data_parallel(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule) or has_mixed_precision(module)


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients without all-reducing them over `dp_replicate`. Run a step's last backward pass outside it.

    They accumulate in `grad`, as on one device, so `zero_grad` discards them. That is why `dp_shard` still
    reduce-scatters in every pass, and so does a model to which you have applied `fully_shard` yourself.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        with model.no_sync():
            yield
        return
    sharded = list(filter(syncs_gradients, averaged_modules(model)))
    for module in sharded:
        module.set_requires_gradient_sync(False, recurse=False)
    try:
        yield
    finally:
        for module in sharded:
            module.set_requires_gradient_sync(True, recurse=False)


# A pickled model names it by this.
no_sync.__module__ = "tpembed"


@torch.no_grad()
def _copy_first_replica(model: nn.Module, mesh: DeviceMesh) -> None:
    for module in model.modules():
        # Some layers keep exchanging state with their replicas, as a keyed table does with its keys.
        if join_replicas := getattr(module, "_join_replicas", None):
            join_replicas(mesh)
    replicas = Ranks.replicas(mesh)
    for tensor in filterfalse(is_spread, (*model.parameters(), *_saved_buffers(model))):
        if replicas.groups and 0 in tensor.stride():
            # An expanded tensor cannot be written to.
            tensor.data = tensor.contiguous()
        replicas.broadcast_(local(tensor).detach())


def _saved_buffers(model: nn.Module) -> list[torch.Tensor]:
    """The dense buffers that a checkpoint would hold, such as a quantized table."""
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return [buffer for buffer in model.buffers() if id(buffer) in saved and buffer.layout == torch.strided]


def _apply_fsdp(
    model: nn.Module, mesh: DeviceMesh, param_dtype: torch.dtype | None, reduce_dtype: torch.dtype | None
) -> None:
    # Reshard the root too. By default it keeps its all-gathered weights until a backward pass, and if none comes,
    # those copies are what gets trained.
    options: dict[str, Any] = {"mesh": mesh[data_dims(mesh)], "reshard_after_forward": True}
    if tables := sparse_tables(model):
        # FSDP moves only what it manages to the mesh's device.
        for table in tables:
            if type(table.weight) is nn.Parameter and not table.weight.is_meta:
                table.to(mesh_device(mesh))
        options["ignored_params"] = {table.weight for table in tables}
    blocks = find_blocks(model)
    for block in blocks:
        fully_shard(block, mp_policy=MixedPrecisionPolicy(param_dtype), **options)
    fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype, cast_forward_inputs=False), **options)
    passes = take_over_gradients(model, blocks, mesh, reduce_dtype or param_dtype)
    allow_outside_calls(model, blocks, passes, param_dtype)
    vars(model)["__deepcopy__"] = _refuse_copy
    if param_dtype is not None:
        model.register_forward_pre_hook(partial(cast_inputs, param_dtype), with_kwargs=True)
    for module in model.modules():
        # tpembed's layers do this by themselves.
        if module._parameters and not isinstance(module, Layer):
            module.register_load_state_dict_pre_hook(take_own_parts)


def _refuse_copy(memo: object) -> NoReturn:
    raise NotImplementedError(
        "a model cannot be copied after data_parallel; copy it before that call, and give the copy to data_parallel "
        "too. reference.load_state_dict(model.state_dict()) then brings it up to date. For an average of the weights, "
        "use tpembed.MovingAverage(model)"
    )


def _check_is_outermost(model: nn.Module) -> None:
    if isinstance(model, nn.ModuleList | nn.ModuleDict) and type(model).forward is nn.Module.forward:
        raise ValueError(f"data_parallel needs a model with a forward, and a {type(model).__name__} has none")
    for name, module in model.named_modules():
        if is_data_parallel(module):
            raise ValueError(f"{name} is already data-parallel; call data_parallel once, on the outermost module")


def _check_fsdp_can_take(model: nn.Module) -> None:
    """Refuse a model early, since FSDP would fail halfway through it, and for an empty shard on only one rank."""
    left_out = {id(table.weight) for table in sparse_tables(model)}
    for path, module in model.named_modules():
        if not is_sparse_table(module) and not left_out.isdisjoint(map(id, module._parameters.values())):
            raise ValueError(f"data_parallel cannot average a sparse table that {path or 'the model'} is tied to")
    for name, parameter in model.named_parameters():
        if id(parameter) in left_out:
            continue
        if parameter.ndim == 0:
            raise ValueError(f"data_parallel cannot shard a scalar, and {name} is one; give it the shape (1,)")
        if isinstance(parameter, DTensor) and isinstance(placement := parameter.placements[-1], Shard):
            size, ranks = parameter.shape[placement.dim], parameter.device_mesh.size(-1)
            if Layout(size=ranks).span(size, ranks - 1)[1] == 0:
                raise ValueError(
                    f"data_parallel cannot take an empty shard, and {name} leaves one when {size} is split "
                    f"over {ranks} ranks; use a smaller tp"
                )

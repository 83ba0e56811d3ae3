"""DeepSpeed's ZeRO 1 and 2 over the replicas of a tensor-parallel model."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from tpembed.checkpoint._engine import attach
from tpembed.checkpoint._model import unwrapped
from tpembed.distributed._layout import Layout, local
from tpembed.integrations.deepspeed import _checks, _internals, _saving, _shards
from tpembed.models._state import ParallelState
from tpembed.training._gradients import refuse_clipping

__all__ = ["initialize", "prepare"]


def initialize(
    *,
    model: nn.Module,
    mesh: DeviceMesh,
    config: dict[str, Any] | str | os.PathLike[str],
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    collate_fn: Callable[..., Any] | None = None,
) -> tuple[Any, Any, Any, Any]:
    """As `deepspeed.initialize`, for a model that is sharded over the mesh's `tp` dimension. Call it on every rank.

    Returns the engine, its optimizer, the data loader and the scheduler. The config's batch sizes count replicas, not
    ranks. A setting that would give wrong results is refused, and the model is then left untouched.
    """
    _checks.check_mesh(mesh)
    inner = unwrapped(model)
    config = _internals.read_config(config)
    _checks.check_config(config)
    _checks.check_model(model, mesh, config)
    model_parameters = list(model.parameters() if model_parameters is None else model_parameters)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        optimizer = optimizer(model_parameters)
    groups = _as_groups(model_parameters) if optimizer is None else optimizer.param_groups
    # The list would keep the old shards in memory while ZeRO allocates its own.
    del model_parameters
    _checks.check_optimizer(optimizer, config)
    _checks.check_groups(groups, model)
    # The optimizer has passed a stricter check than DeepSpeed's.
    config = {**config, "zero_allow_untested_optimizer": True}
    _internals.validate(config, mesh)

    sizes = _hand_over_shards(model, groups)
    given = {parameter for group in groups for parameter in group["params"]}
    frozen: dict[str, torch.Tensor] = {
        name: parameter
        for name, parameter in inner.named_parameters()
        if parameter in given and not parameter.requires_grad
    }
    engine, *others = _internals.start_engine(
        mesh,
        model=model,
        config=config,
        optimizer=optimizer,
        model_parameters=groups if optimizer is None else None,
        training_data=training_data,
        lr_scheduler=lr_scheduler,
        collate_fn=collate_fn,
    )
    partitions = _internals.find_partitions(engine, inner, mesh, sizes, frozen)
    for each in (engine, model, inner):
        attach(each, partitions)
    _shards.load_into_optimizer_too(model, partitions)
    refuse_clipping(partitions.spans, "DeepSpeed holds these gradients; clip with gradient_clipping in its config")
    _saving.adapt(engine)
    _shards.broadcast_gradients_before_steps(model, partitions, Layout.of(mesh))
    ParallelState.for_trainer(inner, Layout.of(mesh))
    return engine, *others


def prepare(accelerator: Any, *objects: Any, mesh: DeviceMesh) -> Any:
    """As `accelerator.prepare(*objects)` under Accelerate's DeepSpeed plugin, for a model that is sharded over `mesh`.

    From then on, TP peers get the same batches, and the accelerator counts each replica as one process. With no
    objects, it does only that.
    """
    from tpembed.integrations.deepspeed import _accelerate

    _checks.check_mesh(mesh)
    _accelerate.check_accelerator(accelerator)
    # Check the config before Accelerate acts on any of it.
    _checks.check_config(accelerator.deepspeed_plugin.deepspeed_config)

    def initialize_for_accelerate(*, config_params: dict[str, Any], **arguments: Any) -> tuple[Any, Any, Any, Any]:
        return initialize(mesh=mesh, config=config_params, **arguments)

    _accelerate.make_peer_aware(accelerator, mesh)
    with _internals.accelerate_redirected(accelerator, mesh, initialize_for_accelerate):
        prepared = accelerator.prepare(*objects) if objects else ()
    if len(objects) == 1:
        return prepared
    return tuple(_accelerate.count_replicas_in_schedule(each, accelerator.num_processes) for each in prepared)


def _as_groups(items: list[Any]) -> list[dict[str, Any]]:
    """Turn parameters or parameter groups, as an optimizer takes them, into new groups with lists of parameters."""
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    return [
        {**group, "params": [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])}
        for group in groups
    ]


def _hand_over_shards(model: nn.Module, groups: list[dict[str, Any]]) -> dict[torch.Tensor, int]:
    """Replace DTensors with plain parameters in the model and the groups, and return each one's shard size."""
    replacements = _shards.make_plain(model)
    for group in groups:
        group["params"] = [replacements.get(parameter, parameter) for parameter in group["params"]]
    return {plain: local(sharded).numel() for sharded, plain in replacements.items()}

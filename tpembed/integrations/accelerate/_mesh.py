"""Converting between Accelerate's `ParallelismConfig` and tpembed's mesh."""

import os
from typing import Any

import torch
import torch.distributed as dist
from accelerate import ParallelismConfig, PartialState
from accelerate.utils import InitProcessGroupKwargs, parse_flag_from_env
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._layout import Layout
from tpembed.distributed._mesh import DATA_DIMS, init_mesh, root_mesh

_DIMS = (*DATA_DIMS, "tp")


def mesh_from_config(parallelism_config: ParallelismConfig | None = None, **options: Any) -> DeviceMesh:
    """The mesh that a `ParallelismConfig` describes: by default that of `accelerate launch`. Call it on every rank.

    With no config, every rank is a data-parallel replica.

    Args:
        **options: For `tpembed.init_mesh`: `device_type`, `timeout` and `share_gpu`.
    """
    _, dp_shard, tp = _requested_shape(parallelism_config) or (1, 1, 1)
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        options = {"device_type": "cpu", **options}
    return init_mesh(tp, dp_shard=dp_shard, **options)


def choose_mesh(mesh: DeviceMesh | None, config: ParallelismConfig | None, options: dict[str, Any]) -> DeviceMesh:
    """Return `mesh`, or build one, and check it against the config, the world size and Accelerate's state."""
    if mesh is None:
        handlers = options.get("kwargs_handlers") or ()
        timeout = next((each.timeout for each in handlers if isinstance(each, InitProcessGroupKwargs)), None)
        mesh = mesh_from_config(config, timeout=timeout, **({"device_type": "cpu"} if options.get("cpu") else {}))
    if not isinstance(mesh, DeviceMesh) or mesh.mesh_dim_names != _DIMS:
        raise ValueError(f"the mesh must have the dimensions {_DIMS}, as those of tpembed.init_mesh do, not be {mesh}")
    if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ValueError(f"the mesh must hold all ranks in order, as those of tpembed.init_mesh do, not {mesh.mesh}")
    if (shape := _requested_shape(config)) not in (None, tuple(mesh.shape)):
        raise ValueError(
            f"the ParallelismConfig asks for {_describe(shape)}, but the mesh is {_describe(mesh.shape)}; "
            "build the mesh with tpembed.integrations.accelerate.mesh_from_config"
        )
    state = PartialState(cpu=bool(options.get("cpu")) or mesh.device_type == "cpu")
    if (state.num_processes, state.device.type) != (mesh.size(), mesh.device_type):
        raise ValueError(
            f"the mesh has {mesh.size()} rank(s) on {mesh.device_type}, but Accelerate was set up for "
            f"{state.num_processes} on {state.device.type}; on CPUs, pass use_cpu=True to TrainingArguments, "
            "or cpu=True to whichever Accelerator or PartialState is made first"
        )
    return mesh


def config_of(mesh: DeviceMesh) -> ParallelismConfig:
    dp_replicate, dp_shard, tp = mesh.shape
    config = ParallelismConfig(dp_replicate_size=1, dp_shard_size=dp_shard, tp_size=tp, cp_size=1, sp_size=1)
    # Accelerate 1.15 refuses replicas with TP in the constructor, since it could not average their gradients itself.
    config.dp_replicate_size = dp_replicate
    config.device_mesh = mesh  # type: ignore[assignment]
    return config


def mesh_of(model: nn.Module) -> DeviceMesh | None:
    """The mesh that the model's tpembed layers are sharded on, if they are."""
    # Ask the layers, since PyTorch's caches can replace a parameter's mesh with an equal slice of another root mesh.
    layouts = [vars(module).get("_layout") for module in model.modules()]
    return next((root_mesh(each.mesh) for each in layouts if isinstance(each, Layout) and each.mesh is not None), None)


def check_sharded_on(model: nn.Module, mesh: DeviceMesh) -> None:
    own = mesh_of(model)
    if own is None and mesh["tp"].size() > 1:
        raise ValueError(
            f"tp is {mesh['tp'].size()}, but this {type(model).__name__} is not sharded; "
            "pass it through tpembed.parallelize(model, mesh) first"
        )
    if own is not None and own != mesh:
        raise ValueError(
            f"the model is sharded on {own}, but the accelerator's mesh is {mesh}; pass the model's as "
            "Accelerator(mesh=mesh)"
        )


def barrier(mesh: DeviceMesh) -> None:
    """Wait for all ranks. Accelerate's own takes the local rank for the GPU's index, which fails on a shared GPU."""
    dist.barrier(device_ids=[torch.cuda.current_device()] if mesh.device_type == "cuda" else None)


def _requested_shape(config: ParallelismConfig | None) -> tuple[Any, ...] | None:
    if config is None and parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        config = ParallelismConfig()
    # To Accelerate, a config whose sizes are all 1 leaves the layout unspecified.
    if config is None or config.total_size == 1:
        return None
    for name in ("cp_size", "sp_size"):
        if getattr(config, name) > 1:
            raise NotImplementedError(f"tpembed does not support {name}={getattr(config, name)} in ParallelismConfig")
    shape = (config.dp_replicate_size, config.dp_shard_size, config.tp_size)
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if config.total_size != ranks:
        raise ValueError(f"the ParallelismConfig asks for {_describe(shape)}, but the job has {ranks} rank(s)")
    return shape


def _describe(shape: Any) -> str:
    return " x ".join(f"{name}={size}" for name, size in zip(_DIMS, shape, strict=True))

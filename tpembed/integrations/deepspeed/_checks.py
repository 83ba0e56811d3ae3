"""Refusing the settings, models and optimizers that DeepSpeed would train wrongly under tensor parallelism."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tpembed.checkpoint._engine import engine_of
from tpembed.distributed._mesh import DATA_DIMS
from tpembed.nn import KeyedEmbedding, KeyedEmbeddingBag
from tpembed.training._data_parallel import is_data_parallel

# The allowed settings, by section: they leave the shards, ZeRO's partitions and the ranks' batches as they are.
# Any other must be switched off, so that one which a later DeepSpeed adds is refused too.
_SETTINGS = {
    "": """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping optimizer
        scheduler zero_optimization fp16 bf16 data_types communication_data_type prescale_gradients
        gradient_predivide_factor zero_allow_untested_optimizer zero_force_ds_cpu_optimizer dataloader_drop_last
        managed_gradient_accumulation deterministic_mode disable_python_gc steps_per_print wall_clock_breakdown
        memory_breakdown dump_state log_level timers comms_logger tensorboard wandb comet csv_monitor""",
    "zero_optimization": """stage contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size
        use_multi_rank_bucket_allreduce allgather_partitions allgather_bucket_size round_robin_gradients
        parameter_alignment ignore_unused_parameters compute_grad_norm offload_optimizer sub_group_size""",
    "fp16": """enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
        min_loss_scale""",
    "bf16": "enabled check_grad_overflow",
    "data_types": "grad_accum_dtype",
}
# The allowed optimizers. ZeRO hands them flat slices of many shards, so they must update each element independently.
_ELEMENTWISE = (
    *("Adam", "AdamW", "Adamax", "Adadelta", "NAdam", "RAdam", "RMSprop", "SGD"),
    *("FusedAdam", "DeepSpeedCPUAdam", "Lion", "FusedLion", "DeepSpeedCPULion"),
)


def check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, such as init_mesh returns, not {type(mesh).__name__}")
    if mesh.mesh_dim_names != (*DATA_DIMS, "tp") or mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ValueError("mesh must hold all ranks in order as dp_replicate, dp_shard and tp, as init_mesh's does")
    if all(mesh[dim].size() > 1 for dim in DATA_DIMS):
        raise NotImplementedError("ZeRO partitions over all data-parallel ranks; call init_mesh without dp_shard")


def check_config(config: dict[str, Any]) -> None:
    zero = config.get("zero_optimization")
    stage = zero.get("stage", 0) if isinstance(zero, dict) else 0
    if stage not in (1, 2):
        raise NotImplementedError(
            f"ZeRO-{stage} is not supported: zero_optimization.stage must be 1 or 2. "
            "To replicate or shard the weights themselves, use tpembed.data_parallel"
        )
    for section, allowed in _SETTINGS.items():
        for key, value in (config.get(section, {}) if section else config).items():
            # Stages 1 and 2 never read the stage3 settings, which shared configs often have.
            if key not in allowed.split() and not key.startswith("stage3_") and not _is_off(value):
                name = f"{section}.{key}".lstrip(".")
                raise NotImplementedError(f"the DeepSpeed setting {name} is not supported with tpembed; remove it")
    if (device := _offload_device(config)) not in ("none", "cpu"):
        raise NotImplementedError(f"zero_optimization.offload_optimizer.device={device!r} is not supported; use 'cpu'")
    if stage == 1 and config.get("data_types", {}).get("grad_accum_dtype") and _dtype(config) != torch.float32:
        raise NotImplementedError("data_types.grad_accum_dtype is supported with ZeRO stage 2 only")


def check_model(model: nn.Module, mesh: DeviceMesh, config: dict[str, Any]) -> None:
    for name, module in model.named_modules():
        if engine_of(module):
            raise ValueError("the model already has a DeepSpeed engine")
        if is_data_parallel(module) or isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError("the model is already data-parallel; DeepSpeed takes the place of data_parallel")
        if isinstance(module, KeyedEmbedding | KeyedEmbeddingBag):
            kind = type(module).__name__
            raise NotImplementedError(f"{name or 'the model'} is a {kind}, whose keys DeepSpeed cannot share")
    peers = mesh["tp"].mesh.tolist()
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device; give the model its weights first")
        if isinstance(parameter, DTensor) and parameter.device_mesh.mesh.tolist() != peers:
            raise ValueError(f"{name} is sharded over other ranks than the mesh's tp dimension")
        if parameter.requires_grad and parameter.dtype != torch.float32 == _dtype(config):
            raise ValueError(
                f"{name} is {parameter.dtype}, but the config enables neither bf16 nor fp16; "
                "enable one, or load the model in float32"
            )
    if len(peers) > 1 and not any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError(f"the mesh has tp={len(peers)}, but the model is not sharded; call parallelize first")


def check_optimizer(optimizer: Optimizer | None, config: dict[str, Any]) -> None:
    name = config.get("optimizer", {}).get("type") if optimizer is None else type(optimizer).__name__
    if name is None:
        raise ValueError("ZeRO needs an optimizer: pass one, or name one in the config")
    if name.lower() not in map(str.lower, _ELEMENTWISE):
        raise NotImplementedError(f"the optimizer {name} is not supported; use one of {', '.join(_ELEMENTWISE)}")
    if optimizer is None:
        return
    if any(optimizer.state.values()):
        raise ValueError("the optimizer has state, which ZeRO would drop; load the checkpoint after initialize")
    if any("initial_lr" in group and not group["params"] for group in optimizer.param_groups):
        raise ValueError("DeepSpeed drops empty parameter groups, which a scheduler counts on; leave them out")


def check_groups(groups: list[dict[str, Any]], model: nn.Module) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    members = {parameter for group in groups for parameter in group["params"]}
    if strangers := [parameter for parameter in members if parameter not in names]:
        raise ValueError(
            f"the optimizer has a parameter of shape {tuple(strangers[0].shape)} that the model does not; "
            "build the optimizer after parallelize"
        )
    trained = [any(parameter.requires_grad for parameter in group["params"]) for group in groups if group["params"]]
    if not trained or not all(trained):
        raise ValueError("ZeRO needs a parameter that requires a gradient in each of the optimizer's groups")


def _is_off(value: Any) -> bool:
    if isinstance(value, dict) and "enabled" in value:
        return not value["enabled"]
    return not value or (isinstance(value, dict) and value.get("device") == "none")


def _offload_device(config: dict[str, Any]) -> str:
    return (config["zero_optimization"].get("offload_optimizer") or {}).get("device", "none")


def _dtype(config: dict[str, Any]) -> torch.dtype:
    if config.get("bf16", {}).get("enabled"):
        return torch.bfloat16
    return torch.float16 if config.get("fp16", {}).get("enabled") else torch.float32

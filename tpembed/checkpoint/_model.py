"""What checkpoints need to know of a model: its names, its ranks and its configuration."""

import json
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpembed._optional import is_instance
from tpembed.checkpoint._engine import engine_of
from tpembed.checkpoint._source import source_of
from tpembed.distributed._mesh import spans_every_rank, tp_dim
from tpembed.distributed.agreement._history import BatchHistory
from tpembed.distributed.agreement._store import StoreGroup
from tpembed.nn._base import ShardedModule

# torch.compile and activation checkpointing put these into names.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if engine := engine_of(model):
        return engine.model
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def plain_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def check_same_keys(wanted: Iterable[str], stored: Iterable[str], what: str) -> None:
    wanted, stored = set(wanted), set(stored)
    differences = {"it lacks": sorted(wanted - stored), "it also has": sorted(stored - wanted)}
    problems = [
        f"{verb} {', '.join(keys[:5])}" + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
        for verb, keys in differences.items()
        if keys
    ]
    if problems:
        raise ValueError(f"{what}: {'; '.join(problems)}")


def optional_keys(model: nn.Module) -> set[str]:
    """The keys that a module takes care of by itself, if only one of the model and a checkpoint has them."""
    modules = model.named_modules(remove_duplicate=False)
    keys = (f"{path}.{name}" for path, module in modules for name in getattr(module, "_optional_state", ()))
    return {plain_key(key.removeprefix(".")) for key in keys}


def store_group(operation: str, model: nn.Module) -> StoreGroup:
    """A `StoreGroup` of all the job's ranks, with the timeout of the model's process groups."""
    return StoreGroup.of(operation, dist.group.WORLD if dist.is_initialized() else None, groups_of(model))


def histories_of(model: nn.Module) -> list[BatchHistory]:
    states = (vars(each).get("_tpembed_state") for each in (model.modules() if isinstance(model, nn.Module) else ()))
    return [each.history for each in states if each is not None and each.history is not None]


def groups_of(model: nn.Module) -> list[dist.ProcessGroup]:
    """The process groups over which the model's tensors are sharded or replicated."""
    # Ask the layers too: PyTorch's caches may give a DTensor an earlier, equal mesh, whose groups have another timeout.
    layers = model.modules() if isinstance(model, nn.Module) else ()
    own = [each._layout.group for each in layers if isinstance(each, ShardedModule) and each._layout.mesh is not None]
    return list(dict.fromkeys([*(group for mesh in _meshes(model) for group in mesh.get_all_groups()), *own]))


def first_tp_peer(model: nn.Module) -> int:
    """The lowest global rank in this rank's TP group, which identifies its data-parallel replica."""
    for mesh in _meshes(model):
        if (dim := tp_dim(mesh)) is not None and not spans_every_rank(mesh):
            return min(dist.get_process_group_ranks(mesh.get_group(dim)))
    return dist.get_rank() if dist.is_initialized() else 0


def gpu_of(model: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda), None)


def is_transformers_model(model: object) -> bool:
    return is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def transformers_files(model: Any) -> dict[str, Any] | None:
    """The contents of a Hugging Face model's `config.json` and `generation_config.json`, and where it came from."""
    if not is_transformers_model(model):
        return None
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    generation = None
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        generation = json.loads(model.generation_config.to_json_string(keys_to_pop=["compile_config"]))
    return {"config": config, "generation_config": generation, "source": source_of(model)}


def check_same_architecture(model: nn.Module, saved_files: dict[str, Any] | None) -> None:
    """Raise if the model type or attention heads differ from the saved ones, which equal shapes would not reveal."""
    own_files = transformers_files(model)
    if own_files is None or saved_files is None:
        return
    for name in ("model_type", "num_attention_heads", "num_key_value_heads", "head_dim"):
        own, saved = own_files["config"].get(name), saved_files["config"].get(name)
        if None not in (own, saved) and own != saved:
            raise ValueError(f"the checkpoint is of another model: its {name} is {saved}, and the model's is {own}")


def _meshes(model: nn.Module) -> list[DeviceMesh]:
    if engine := engine_of(model):
        return [engine.mesh]
    tensors = (*model.parameters(), *model.buffers()) if isinstance(model, nn.Module) else ()
    return list(dict.fromkeys(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)))

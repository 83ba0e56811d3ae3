"""Corrections to Accelerate's DeepSpeed plugin, which assumes that every process is a data-parallel replica."""

from typing import Any

import torch.distributed as dist
from accelerate.scheduler import AcceleratedScheduler
from torch.distributed.device_mesh import DeviceMesh

from tpembed.integrations.accelerate._peers import PeerAware
from tpembed.integrations.accelerate._private import prepared_loaders
from tpembed.integrations.accelerate._scheduler import ReplicaScheduler


def check_accelerator(accelerator: Any) -> None:
    if accelerator.deepspeed_plugin is None:
        raise ValueError("the Accelerator has no DeepSpeed plugin")
    if (known := accelerator.state.num_processes) != dist.get_world_size():
        raise ValueError(
            f"the Accelerator knows of {known} of the {dist.get_world_size()} processes; "
            "on CPUs, call accelerate.PartialState(cpu=True) before you create it"
        )
    if not isinstance(accelerator, PeerAware) and prepared_loaders(accelerator):
        raise ValueError(
            "the Accelerator has already split a loader among all processes, TP peers included; "
            "prepare loaders with the model, or after it"
        )
    for problem, present in {
        "a parallelism_config; the mesh takes its place": accelerator.parallelism_config is not None,
        "mixed_precision='fp8'": accelerator.mixed_precision == "fp8",
        "split_batches=True": accelerator.split_batches,
    }.items():
        if present:
            raise NotImplementedError(f"tpembed's DeepSpeed integration does not support {problem}")


def make_peer_aware(accelerator: Any, mesh: DeviceMesh) -> None:
    """Add `PeerAware` as a base class of the user's existing accelerator, in place, as FSDP does for modules."""
    if not isinstance(accelerator, PeerAware):
        kind = type(accelerator)
        accelerator.__class__ = type(kind.__name__, (PeerAware, kind), {})
    accelerator.mesh, accelerator._peers = mesh, mesh["tp"].size()


def count_replicas_in_schedule(prepared: Any, replicas: int) -> Any:
    """Wrap a scheduler in `ReplicaScheduler`, unless the engine steps it. The plugin bypasses `prepare_scheduler`."""
    return ReplicaScheduler(prepared, replicas) if type(prepared) is AcceleratedScheduler else prepared

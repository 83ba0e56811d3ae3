"""What Accelerate's DeepSpeed plugin gets wrong when not every process is a replica."""

import math
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import get_sampler
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import DummyScheduler
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset

from tpembed.distributed._mesh import data_rank, mesh_device


def check_accelerator(accelerator: Any, objects: tuple[Any, ...]) -> None:
    if accelerator.deepspeed_plugin is None:
        raise ValueError("the Accelerator has no DeepSpeed plugin")
    if accelerator.num_processes != dist.get_world_size():
        raise ValueError(
            f"the Accelerator knows of {accelerator.num_processes} of the {dist.get_world_size()} processes; "
            "on CPUs, call accelerate.PartialState(cpu=True) before you create it"
        )
    streams = any(isinstance(each, DataLoader) and isinstance(each.dataset, IterableDataset) for each in objects)
    dispatches = streams if accelerator.dispatch_batches is None else accelerator.dispatch_batches
    unseeded = accelerator.use_seedable_sampler and accelerator.dataloader_config.data_seed is None
    for problem, present in {
        "a parallelism_config; the mesh takes its place": accelerator.parallelism_config is not None,
        "mixed_precision='fp8'": accelerator.mixed_precision == "fp8",
        "split_batches=True": accelerator.split_batches,
        "dispatch_batches=True, the default for an IterableDataset; set it to False": dispatches,
        "use_seedable_sampler=True without a data_seed, which lets TP peers shuffle differently": unseeded,
    }.items():
        if present:
            raise NotImplementedError(f"tpembed's DeepSpeed integration does not support {problem}")


def share_shuffling(objects: tuple[Any, ...], mesh: DeviceMesh) -> None:
    """Accelerate gives all ranks one order only if there are several replicas."""
    for sampler in (get_sampler(each) for each in objects if isinstance(each, DataLoader)):
        if hasattr(sampler, "generator"):
            if sampler.generator is None:
                sampler.generator = torch.Generator().manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
            state = sampler.generator.get_state().to(mesh_device(mesh))
            dist.broadcast(state, 0)
            sampler.generator.set_state(state.cpu())


def count_replicas_in_config(
    config: dict[str, Any], given: dict[str, Any], objects: tuple[Any, ...], mesh: DeviceMesh
) -> None:
    """Correct the values that were `"auto"` as `given`, which Accelerate has filled in from the number of processes."""
    if given.get("train_batch_size") == "auto":
        config["train_batch_size"] //= mesh["tp"].size()
    if given.get("scheduler", {}).get("params", {}).get("total_num_steps") == "auto":
        (total,) = (each.total_num_steps for each in objects if isinstance(each, DummyScheduler))
        config["scheduler"]["params"]["total_num_steps"] = math.ceil(total / data_rank(mesh)[1])


def count_replicas_in_schedule(scheduler: Any, mesh: DeviceMesh) -> None:
    """Accelerate steps a scheduler once for each process, to make up for the batches that the others took."""
    if type(scheduler) is not AcceleratedScheduler or not scheduler.step_with_optimizer:
        return
    # With this, each call is one step.
    scheduler.split_batches = True

    def step(*args: Any, **kwargs: Any) -> None:
        for _ in range(data_rank(mesh)[1] if scheduler.gradient_state.sync_gradients else 1):
            # OneCycleLR raises beyond its end, which a last batch that was filled up can reach.
            if scheduler.scheduler.last_epoch < getattr(scheduler.scheduler, "total_steps", math.inf):
                AcceleratedScheduler.step(scheduler, *args, **kwargs)

    scheduler.step = step

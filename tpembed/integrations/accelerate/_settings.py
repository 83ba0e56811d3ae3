"""Accelerate's settings that cannot be honoured."""

import os
from typing import Any

from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, parse_flag_from_env
from torch.utils.data import DistributedSampler

# An argument, the variable by which `accelerate launch` sets it, and what to do instead.
_PLUGINS = (
    ("fsdp_plugin", "ACCELERATE_USE_FSDP", "use distributed_type MULTI_GPU, where dp_shard_size shards the weights"),
    ("deepspeed_plugin", "ACCELERATE_USE_DEEPSPEED", "use tpembed.integrations.deepspeed"),
    ("deepspeed_plugins", "ACCELERATE_USE_DEEPSPEED", "use tpembed.integrations.deepspeed"),
    ("megatron_lm_plugin", "ACCELERATE_USE_MEGATRON_LM", "it shards the model itself"),
    ("torch_tp_plugin", None, "pass parallelism_config"),
)


def check_options(options: dict[str, Any]) -> None:
    for name, variable, advice in _PLUGINS:
        if options.get(name) is not None or (variable and parse_flag_from_env(variable)):
            raise NotImplementedError(f"tpembed's Accelerator does not support {name}; {advice}")
    precision = str(options.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")).lower()
    if precision == "fp8":
        raise NotImplementedError(
            "tpembed's Accelerator does not support mixed_precision='fp8'; use 'bf16', and parallelize with fp8=True"
        )
    project: ProjectConfiguration | None = options.get("project_config")
    if project is not None and project.save_on_each_node:
        raise NotImplementedError("tpembed does not support save_on_each_node; all ranks must share one filesystem")


def check_loader_options(config: DataLoaderConfiguration, replicas: int) -> None:
    if config.dispatch_batches:
        raise NotImplementedError(
            "tpembed does not support dispatch_batches=True, which would split a batch among TP peers"
        )
    if not config.even_batches and replicas > 1:
        raise NotImplementedError(
            "tpembed does not support even_batches=False with replicas, which must all run the same number of batches"
        )


def check_sampler(loader: Any, tp: int) -> None:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if tp > 1 and isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise ValueError(
            f"the loader's DistributedSampler has already split the data in {sampler.num_replicas}, so once prepared "
            "it would leave samples out; use a sampler over all the data, which prepare splits among the replicas"
        )

"""What `TrainingArguments` ask of the accelerator, and which of them cannot be honoured."""

from typing import Any

from accelerate.utils import DataLoaderConfiguration, GradientAccumulationPlugin, TorchDynamoPlugin

# The allowed optimizers, which are known to be right on sharded tensors. All but Adafactor need only a rank's shards.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "rmsprop", "adagrad", "adafactor")
_REFUSED_IF_SET = {
    "fsdp": "dp_shard in the mesh shards the weights",
    "deepspeed": "use tpembed.integrations.deepspeed",
    "fp16_full_eval": "load the model in that dtype",
    "bf16_full_eval": "load the model in that dtype",
    "use_liger_kernel": "it would replace the sharded layers' kernels",
    "auto_find_batch_size": "ranks would not run out of memory together",
    "enable_jit_checkpoint": "ranks would not start the save together",
    "save_on_each_node": "all ranks must share one filesystem",
}


def check_arguments(args: Any) -> None:
    for name, advice in _REFUSED_IF_SET.items():
        if getattr(args, name):
            raise NotImplementedError(f"tpembed's Trainer does not support {name}; {advice}")
    if args.optim not in _OPTIMIZERS:
        name = getattr(args.optim, "value", args.optim)
        raise NotImplementedError(f"tpembed's Trainer does not support optim={name!r}, only {', '.join(_OPTIMIZERS)}")
    if not args.average_tokens_across_devices:
        raise NotImplementedError(
            "tpembed's Trainer does not support average_tokens_across_devices=False, which miscounts tokens under TP"
        )
    if args.train_sampling_strategy == "batch_rebalance":
        raise NotImplementedError(
            "tpembed's Trainer does not support train_sampling_strategy='batch_rebalance', "
            "which would split a batch among TP peers"
        )
    if "num_steps" in (args.accelerator_config.gradient_accumulation_kwargs or {}):
        raise NotImplementedError(
            "tpembed's Trainer does not support num_steps in accelerator_config; set gradient_accumulation_steps"
        )
    if args.n_gpu > 1:
        raise ValueError(f"this process sees {args.n_gpu} GPUs; start a rank for each, or set CUDA_VISIBLE_DEVICES")


def accelerator_options(args: Any) -> dict[str, Any]:
    loading = args.accelerator_config.to_dict()
    accumulation = loading.pop("gradient_accumulation_kwargs") or {}
    loading.pop("use_configured_state", None)
    return {
        "parallelism_config": args.parallelism_config,
        "cpu": args.device.type == "cpu",
        "mixed_precision": args.mixed_precision,
        "dataloader_config": DataLoaderConfiguration(**loading, data_seed=args.data_seed),
        # The trainer accumulates, and scales the loss, by itself.
        "gradient_accumulation_plugin": GradientAccumulationPlugin(**accumulation, num_steps=1),
        "dynamo_plugin": TorchDynamoPlugin(backend=args.torch_compile_backend, mode=args.torch_compile_mode),
    }

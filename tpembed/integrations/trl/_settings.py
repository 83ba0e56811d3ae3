"""Which of TRL's options cannot be honoured, and the size of a generation batch when TP peers share their samples."""

from dataclasses import dataclass
from typing import Any

import trl

_TOOLS = "each TP peer would make every call, and could get another answer"
_REFUSED_IF_SET = {
    "use_vllm": "vLLM would take TP peers for replicas, and needs whole weights",
    "use_transformers_continuous_batching": "TRL would cast the weights in place for it",
    "cast_lm_head_to_fp32": "TRL would replace the sharded head's forward",
    "activation_offloading": "it hooks the head and moves saved shards; use activation checkpointing",
    "quantization_config": "quantized weights cannot be sharded",
    "rollout_func": _TOOLS,
    "tools": _TOOLS,
    "environment_factory": _TOOLS,
}


def check_options(trainer: str, arguments: dict[str, Any]) -> None:
    """`arguments` are the trainer's, by name."""
    for name, reason in _REFUSED_IF_SET.items():
        if arguments.get(name) or getattr(arguments.get("args"), name, None):
            raise NotImplementedError(f"tpembed's {trainer} does not support {name}; {reason}")


class _KeepsGenerationBatch:
    """TRL works out one of two sizes from the other by the number of ranks, and forgets which was given."""

    generation_batch_size: Any
    steps_per_generation: Any
    num_generations: Any

    def __post_init__(self) -> None:
        self._given_batch = given = self.generation_batch_size if self.steps_per_generation is None else None
        if given is not None:
            # A size that passes TRL's checks. The trainer, which knows the replicas, checks the real one.
            self.generation_batch_size, self.steps_per_generation = None, self.num_generations
        super().__post_init__()  # type: ignore[misc]
        if given is not None:
            self.generation_batch_size, self.steps_per_generation = given, None


@dataclass
class GRPOConfig(_KeepsGenerationBatch, trl.GRPOConfig):
    """`trl.GRPOConfig`, whose generation batch the trainer fits to the replicas."""


@dataclass
class RLOOConfig(_KeepsGenerationBatch, trl.RLOOConfig):
    """`trl.RLOOConfig`, whose generation batch the trainer fits to the replicas."""


def fit_generation_batch(args: Any, replicas: int) -> None:
    """Set `generation_batch_size` and `steps_per_generation`. Doing so again changes nothing."""
    a_step = args.per_device_train_batch_size * replicas
    if not isinstance(args, _KeepsGenerationBatch):
        if replicas != args.world_size and args.steps_per_generation != args.gradient_accumulation_steps:
            name = type(args).__name__
            raise ValueError(
                f"TRL's {name} has counted TP peers as replicas in generation_batch_size or steps_per_generation, and "
                "does not tell which was given; import the config from tpembed.integrations.trl"
            )
    elif (given := args._given_batch) is not None:
        _check_divides("generation_batch_size", given, f"the batch of {replicas} replica(s)", a_step)
        args.steps_per_generation = given // a_step
    args.generation_batch_size = a_step * args.steps_per_generation
    name = f"the generation batch of {replicas} replica(s)"
    _check_divides(name, args.generation_batch_size, "num_generations", args.num_generations)


def check_evaluation_batch(args: Any, replicas: int) -> None:
    name, generations = f"the evaluation batch of {replicas} replica(s)", args.num_generations_eval
    _check_divides(name, args.eval_batch_size * replicas, "num_generations", generations or args.num_generations)


def _check_divides(name: str, size: int, part_name: str, part: int) -> None:
    if size < part or size % part:
        raise ValueError(f"{name} is {size}, but must be a multiple of {part_name}, {part}; TP peers share a batch")

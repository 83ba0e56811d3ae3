"""`transformers.Trainer` for models that tpembed has sharded."""

import functools
import os
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.utils import SAFE_WEIGHTS_NAME

from tpembed import checkpoint
from tpembed.checkpoint._full_state import full_state_dict
from tpembed.checkpoint._model import unwrapped
from tpembed.integrations.accelerate import Accelerator
from tpembed.integrations.accelerate._mesh import mesh_of
from tpembed.integrations.transformers._private import PrivateOverrides, has_own_adapter
from tpembed.integrations.transformers._settings import accelerator_options, check_arguments

__all__ = ["Trainer"]


class Trainer(PrivateOverrides):
    """`transformers.Trainer`, with the same arguments, for a model from `tpembed.parallelize` or `from_pretrained`.

    It trains on the model's mesh. Batch sizes are those of a data-parallel replica. Call its methods on every rank.
    """

    optimizer: Any

    def create_accelerator_and_postprocess(self) -> None:
        if self.model is None:
            raise NotImplementedError("tpembed's Trainer does not support model_init; pass a sharded model")
        check_arguments(self.args)
        self.accelerator = Accelerator(mesh=mesh_of(self.model), **accelerator_options(self.args))
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self.is_deepspeed_enabled = self.is_fsdp_enabled = False

    def get_tp_size(self) -> int:
        return self.accelerator.mesh["tp"].size()

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        # Apply data parallelism before building the optimizer, which may create its state at once.
        self.accelerator._replication.apply(unwrapped(self.model))
        if self.model_wrapped is not self.model:
            # An earlier call has compiled the model, so the stock trainer will not prepare it again.
            self.accelerator.prepare_model(self.model_wrapped)
        if self.optimizer is None:
            optimizer = super().create_optimizer(model)
            # transformers may split groups by mesh, and a scheduler's state would then fit only this layout.
            optimizer.param_groups = _merged(optimizer.param_groups)
        return self.optimizer

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        """Count this rank's share of the operations, since TP peers split the work on one batch."""
        return super().floating_point_ops(inputs) / self.get_tp_size()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that loads without tpembed. Call it on every rank."""
        folder = self.args.output_dir if output_dir is None else output_dir
        model: Any = unwrapped(self.model)
        if isinstance(model, transformers.PreTrainedModel) and has_own_adapter(model):
            # transformers picks the adapter out of the whole state.
            if state := full_state_dict(model, rank0_only=True):
                model.save_pretrained(folder, state_dict=state)
        elif isinstance(model, transformers.PreTrainedModel):
            checkpoint.export_hf(folder, model)
        elif hasattr(model, "peft_config"):
            model.save_pretrained(folder, is_main_process=self.args.should_save)
        else:
            self._save_weights(folder)
        if self.args.should_save:
            self._save_companions(folder)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_weights(self, folder: str) -> None:
        if state := full_state_dict(unwrapped(self.model), rank0_only=True):
            os.makedirs(folder, exist_ok=True)
            # safetensors refuses tied tensors, and `load_state_dict` wants both keys.
            copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}
            save_file(copies, os.path.join(folder, SAFE_WEIGHTS_NAME), metadata={"format": "pt"})

    def _save_companions(self, folder: str) -> None:
        for tokenizer in (self.processing_class, getattr(self.data_collator, "tokenizer", None)):
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
                break
        torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))


def _merged(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge consecutive parameter groups that have the same options."""
    merged: list[dict[str, Any]] = []
    for group in groups:
        if merged and {**merged[-1], "params": None} == {**group, "params": None}:
            merged[-1]["params"] += group["params"]
        elif group["params"]:
            merged.append(group)
    return merged

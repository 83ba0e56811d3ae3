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
from tpembed.checkpoint._full_state import write_full_state
from tpembed.checkpoint._model import store_group, unwrapped
from tpembed.distributed.agreement._protocol import agree
from tpembed.integrations.accelerate import Accelerator
from tpembed.integrations.accelerate._mesh import mesh_of
from tpembed.integrations.accelerate._replication import replicate
from tpembed.integrations.accelerate._streams import DispatchedStream
from tpembed.integrations.transformers._evaluation import RealSamplesLoss
from tpembed.integrations.transformers._neftune import neftune
from tpembed.integrations.transformers._private import PrivateOverrides, has_mean_over_tokens
from tpembed.integrations.transformers._settings import accelerator_options, check_arguments
from tpembed.integrations.transformers._subclasses import check_subclass
from tpembed.models._methods import has_own_adapter, save_own_adapter
from tpembed.models._scope import attributes

__all__ = ["Trainer"]


class Trainer(PrivateOverrides):
    """`transformers.Trainer`, with the same arguments, for a model from `tpembed.parallelize` or `from_pretrained`.

    It trains on the model's mesh. Batch sizes are those of a data-parallel replica. Call its methods on every rank.
    `eval_loss` is the mean over all the labelled tokens, where transformers averages the batches' means.
    """

    optimizer: Any
    # The last evaluation's metrics, their prefix, and its steps, until its speed is among them.
    __untimed: tuple[dict[str, float], str, int] | None = None

    def create_accelerator_and_postprocess(self) -> None:
        if self.model is None:
            raise NotImplementedError("tpembed's Trainer does not support model_init; pass a sharded model")
        check_arguments(self.args)
        self.accelerator = Accelerator(mesh=mesh_of(self.model), **accelerator_options(self.args))
        # Some versions of the stock trainer divide by its TP size, in place of `get_tp_size`.
        self.accelerator._config = None
        check_subclass(self, Trainer, self.__peers)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self.is_deepspeed_enabled = self.is_fsdp_enabled = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if (alpha := self.neftune_noise_alpha) is None:
            return super().train(*args, **kwargs)
        with attributes(self, neftune_noise_alpha=None), neftune(unwrapped(self.model), alpha, self.accelerator.mesh):
            return super().train(*args, **kwargs)

    def get_tp_size(self) -> int:
        """Always 1. Trainers divide the accelerator's counts by it, and those leave out the TP peers already."""
        return 1

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.__peers

    @property
    def __peers(self) -> int:
        return self.accelerator.mesh["tp"].size()

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        # Apply data parallelism before building the optimizer, which may create its state at once.
        replicate(unwrapped(self.model), self.accelerator.mesh)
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
        return super().floating_point_ops(inputs) / self.__peers

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """A causal model's loss is the mean over all labelled tokens, whatever the layout and the batch size."""
        step = RealSamplesLoss(self, has_mean_over_tokens(self))
        with attributes(self, prediction_step=step):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        metrics: Any = output.metrics
        if (loss := step.mean_over_tokens()) is not None:
            metrics[f"{metric_key_prefix}_loss"] = loss
        self.__untimed = metrics, metric_key_prefix, step.calls
        if isinstance(stream := getattr(dataloader, "dataset", None), DispatchedStream):
            return output._replace(num_samples=stream.num_examples)
        return output

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        output = super().predict(*args, **kwargs)
        self.__correct_speed({})
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self.__correct_speed(logs)
        super().log(logs, *args, **kwargs)

    def __correct_speed(self, logs: dict[str, float]) -> None:
        """The stock trainer works out an evaluation's steps from the number of processes, and not of replicas."""
        if self.__untimed is not None:
            (metrics, prefix, steps), self.__untimed = self.__untimed, None
            for each in (metrics, logs):
                if f"{prefix}_steps_per_second" in each and (seconds := each.get(f"{prefix}_runtime")):
                    each[f"{prefix}_steps_per_second"] = round(steps / seconds, 3)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that loads without tpembed. Call it on every rank."""
        folder = self.args.output_dir if output_dir is None else output_dir
        model: Any = unwrapped(self.model)
        if isinstance(model, transformers.PreTrainedModel) and has_own_adapter(model):
            save_own_adapter(model, folder)
        elif isinstance(model, transformers.PreTrainedModel):
            checkpoint.export_hf(folder, model, tokenizer=self._tokenizer_to_save())
        elif hasattr(model, "peft_config"):
            model.save_pretrained(folder, is_main_process=self.args.should_save)
        else:
            write_full_state("save_model", model, functools.partial(_write_weights, folder))
        agree(store_group("save_model", model), functools.partial(self._save_companions, folder))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _tokenizer_to_save(self) -> Any:
        candidates = (self.processing_class, getattr(self.data_collator, "tokenizer", None))
        return next((each for each in candidates if each is not None), None)

    def _save_companions(self, folder: str) -> None:
        if not self.args.should_save:
            return
        if (tokenizer := self._tokenizer_to_save()) is not None:
            tokenizer.save_pretrained(folder)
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


def _write_weights(folder: str, state: dict[str, torch.Tensor]) -> None:
    os.makedirs(folder, exist_ok=True)
    # safetensors refuses tied tensors, and `load_state_dict` wants both keys.
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}
    save_file(copies, os.path.join(folder, SAFE_WEIGHTS_NAME), metadata={"format": "pt"})

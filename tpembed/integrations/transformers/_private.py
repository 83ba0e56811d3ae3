"""Every private name of transformers that tpembed's `Trainer` overrides or uses. There is no public way to do these."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
)
from transformers.trainer import DEFAULT_CALLBACKS, DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from tpembed import checkpoint
from tpembed.checkpoint._model import unwrapped
from tpembed.checkpoint._storage._folder import absolute, read_manifest
from tpembed.distributed._layout import Layout
from tpembed.integrations.accelerate._data import from_first_peer
from tpembed.integrations.accelerate._state import keep_random_state
from tpembed.integrations.peft._layers import without_wrappers
from tpembed.models._scope import attributes

_CONTROLS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
# These never stop a step halfway.
_STOCK_CALLBACKS = (
    *DEFAULT_CALLBACKS,
    DEFAULT_PROGRESS_CALLBACK,
    transformers.PrinterCallback,
    transformers.EarlyStoppingCallback,
    *INTEGRATION_TO_CALLBACK.values(),
)


def has_mean_over_tokens(trainer: Any) -> bool:
    """Whether a batch's loss is known to be a causal model's, which code of the user's own could change."""
    return trainer._loss_shifts_labels and _takes_the_models_loss(trainer)


def _takes_the_models_loss(trainer: Any) -> bool:
    is_stock = getattr(trainer.compute_loss, "__func__", None) is transformers.Trainer.compute_loss
    return is_stock and trainer.compute_loss_func is None


def _is_classifier(model: Any) -> bool:
    names = {
        *MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.values(),
        *MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES.values(),
    }
    return any(kind.__name__ in names for kind in type(without_wrappers(model)).__mro__)


def _is_causal_by_default(model: Any) -> bool:
    """Whether the model gets the causal loss with no `loss_type`, as GPT-2 does. The stock trainer reads that type."""
    model = without_wrappers(model)
    kinds = type(model).__mro__ if isinstance(model, transformers.PreTrainedModel) else ()
    is_causal = any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in kinds)
    return is_causal and not model.config.is_encoder_decoder and model.loss_function is ForCausalLMLoss


class PrivateOverrides(transformers.Trainer):
    __resuming_mid_epoch = __has_own_callbacks = False
    label_smoother: Any
    #: Whether the checkpoints of a model with adapters hold its base weights too.
    save_frozen_weights = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loss_shifts_labels: bool = self._loss_shifts_labels or _is_causal_by_default(self.model)
        if _is_classifier(self.model) and _takes_the_models_loss(self):
            # It ignores `num_items_in_batch`, so its loss would grow with the replicas and the micro-batches.
            self.model_accepts_loss_kwargs = False
        # The stock trainer knows a causal model by its class's name, which FSDP changes.
        if self.label_smoother is not None and self._loss_shifts_labels:
            self.label_smoother = functools.partial(self.label_smoother, shift_labels=True)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """Do nothing: a sharded model is on its device already, and `prepare` moves one that is not sharded."""

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        # The stock clipping for such gradients handles only 1-D meshes. False selects the accelerator's, for any mesh.
        return False

    def _run_epoch(self, **options: Any) -> None:
        # To skip batches, the stock method builds another loader, which does not share them among TP peers.
        first = options["epoch"] == options["epochs_trained"]
        self.__resuming_mid_epoch = first and options["steps_trained_in_current_epoch"] > 0
        self.__agree_on_control()
        handler = self.callback_handler
        with attributes(handler, on_substep_end=functools.partial(self.__end_substep, handler.on_substep_end)):
            super()._run_epoch(**options)

    def __end_substep(self, call_callbacks: Callable[..., Any], *args: Any) -> Any:
        self.control = call_callbacks(*args)
        # Otherwise replicas need not meet within a step.
        if self.__has_own_callbacks:
            self.__agree_on_control()
        return self.control

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if self.__resuming_mid_epoch:
            epoch_iterator = from_first_peer(epoch_iterator, Layout.of(self.accelerator.mesh), device)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        acts = self.__agree_on_control()
        logs = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        with attributes(self, **({"log": functools.partial(self.__log_first, self.log)} if logs else {})):
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if acts:
            # Callbacks have run again, and may have asked to stop.
            self.__agree_on_control()

    def __log_first(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """All ranks make this call, unlike some later ones, and `on_log` may ask to evaluate or save."""
        self.__dict__["log"] = log
        log(*args, **kwargs)
        self.__agree_on_control()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        metrics = super()._evaluate(*args, **kwargs)
        # `on_evaluate` may have asked to save.
        self.__agree_on_control()
        return metrics

    def __agree_on_control(self) -> bool:
        """Make all ranks do what a callback asked for on any rank, say by its clock, and return whether any asked.

        Ranks that disagreed would hang, since each action either runs collectives or ends them.
        """
        own = any(type(each) not in _STOCK_CALLBACKS for each in self.callback_handler.callbacks)
        flags = [own, *(bool(getattr(self.control, name)) for name in _CONTROLS)]
        wishes = torch.tensor(flags, dtype=torch.int64, device=self.accelerator.device)
        dist.all_reduce(wishes)
        self.__has_own_callbacks, *counts = wishes.tolist()
        for name, ranks in zip(_CONTROLS, counts, strict=True):
            setattr(self.control, name, ranks > 0)
        return any(counts)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.save_only_model and self.args.load_best_model_at_end:
            folder = os.path.join(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            checkpoint.save(folder, self.model, trainable_only=self.__saves_only_adapters())
        super()._save_checkpoint(model, trial)
        # The first rank writes the trainer's state last, and the others may be about to read it.
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict()}
        small = self.__saves_only_adapters()
        checkpoint.save(output_dir, self.model, self.optimizer.optimizer, extra=extra, trainable_only=small)

    def __saves_only_adapters(self) -> bool:
        """As the stock trainer does. Without adapters, a frozen weight may be one that was trained earlier."""
        return not self.save_frozen_weights and bool(getattr(unwrapped(self.model), "peft_config", None))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        try:
            read_manifest(absolute(resume_from_checkpoint))
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{error}. Only a checkpoint that tpembed's Trainer saved without save_only_model can be resumed; "
                "to start from another's weights, load them with tpembed.from_pretrained"
            ) from error
        # `train` loads the weights with the optimizer, once that exists.
        if not self.is_in_train:
            checkpoint.load(resume_from_checkpoint, self.model if model is None else model)

    def _load_optimizer_and_scheduler(self, folder: str) -> None:
        extra = checkpoint.load(folder, self.model, self.optimizer.optimizer)
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        self.__restore_random_state = keep_random_state(self.accelerator.device)

    def _load_rng_state(self, folder: str | None) -> None:
        self.__restore_random_state()

    def _load_best_model(self) -> None:
        checkpoint.load(self.state.best_model_checkpoint, self.model)

"""An evaluation loss that does not depend on the layout, and needs no logits.

The stock trainer averages batches' losses. With replicas, those include the samples that pad the last batch, and each
is divided by the tokens of all replicas, so a replica's own loss is not the mean of anything.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import transformers

from tpembed._provenance import is_from
from tpembed.distributed._mesh import data_rank
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._votes import on_all_ranks
from tpembed.integrations.accelerate._data import samples_a_round
from tpembed.integrations.accelerate._metrics import real_samples
from tpembed.integrations.peft._layers import without_wrappers
from tpembed.models._fused_forward import head_is_unwatched
from tpembed.models._scope import attributes
from tpembed.models._state import ParallelState

_LIBRARIES = {"accelerate", "peft", "torch", "tpembed", "transformers"}


class RealSamplesLoss:
    """Stands in for a trainer's `prediction_step`, whose loss it limits to the samples that are not padding.

    Args:
        by_tokens: Whether that loss is a causal model's mean over a batch's tokens.
    """

    def __init__(self, trainer: Any, by_tokens: bool) -> None:
        self._stock_step, self._args, self._accelerator = trainer.prediction_step, trainer.args, trainer.accelerator
        self._by_tokens, self.calls = by_tokens, 0
        # The sum of the tokens' losses, and their number.
        self._totals = torch.zeros(2, dtype=torch.float64, device=trainer.accelerator.device)
        self._model = _fused_model(trainer)
        self._reads_only_loss = self._model is not None and _reads_only_loss(trainer, self._model)

    def __call__(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        state, (replica, replicas) = self._accelerator.gradient_state, data_rank(self._accelerator.mesh)
        counts = real_samples(state, replicas) if replicas > 1 else [None]
        # Before the step, which may take the labels out of `inputs`.
        tokens = count_targets(inputs) if self._by_tokens else None
        size = (samples_a_round(state.active_dataloader) or 0) // replicas if any(counts) else 0
        parts = {count: _first_samples(inputs, count, size) for count in sorted(set(filter(None, counts)))}

        loss, *rest = self._step(model, inputs, prediction_loss_only, *args, **kwargs)
        if loss is None:
            return loss, *rest
        # All replicas repeat the step on as many samples, since it may gather weights or results.
        for count, part in parts.items():
            tokens_in_part = count_targets(part) if self._by_tokens else None
            loss_of_part = self._step(model, part, True, *args, **kwargs)[0]
            if count == counts[replica]:
                loss, tokens = loss_of_part, tokens_in_part
        if tokens is not None and counts[replica] != 0:
            tokens = tokens.to(loss.device)
            self._totals += torch.stack([torch.where(tokens > 0, loss.double() * tokens, 0), tokens])
        return loss, *rest

    def _step(self, model: Any, inputs: Any, loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        """The loss of this replica's batch alone, as one process would compute it."""
        with attributes(self._args, average_tokens_across_devices=False), self._logits_as_needed(loss_only):
            return self._stock_step(model, inputs, loss_only, *args, **kwargs)

    def _logits_as_needed(self, loss_only: bool) -> AbstractContextManager[None]:
        """Tell the model whether its logits are read, if that is known. Deferring them costs a copy of the head."""
        if self._model is None or (loss_only and not self._reads_only_loss):
            return nullcontext()
        return attributes(self._model._tpembed_state, logits="never" if loss_only else "always")

    def mean_over_tokens(self) -> float | None:
        """Over all replicas and steps, if any tokens were counted. Call it once, on every rank."""
        for group in Ranks.replicas(self._accelerator.mesh).groups:
            dist.all_reduce(self._totals, group=group)
        total, tokens = self._totals.tolist()
        return total / tokens if tokens else None


def _fused_model(trainer: Any) -> Any:
    """The model, within any wrappers, if it has the fused loss and chooses for itself when to compute logits."""
    model = without_wrappers(trainer.model)
    state = ParallelState.of(model)
    if state is None or state.plan is None or state.plan.loss is None:
        return None
    return model if state.logits == "auto" else None


def _reads_only_loss(trainer: Any, model: Any) -> bool:
    """Whether no code of the user's, on any TP rank, sees the model's output in a step that returns only the loss."""
    is_stock = all(
        getattr(getattr(trainer, name), "__func__", None) is getattr(transformers.Trainer, name)
        for name in ("prediction_step", "compute_loss")
    )
    around = [module for module in trainer.model_wrapped.modules() if model in module.modules()]
    sees_output = [each for module in around for each in (module.forward, *module._forward_hooks.values())]
    state = model._tpembed_state
    unwatched = head_is_unwatched(model.get_submodule(state.plan.head))
    is_unseen = is_stock and unwatched and all(is_from(each, _LIBRARIES) for each in sees_output)
    return all(on_all_ranks([is_unseen], state.layout))


def count_targets(inputs: Any) -> torch.Tensor | None:
    """The labels that count in a loss. A causal model does not predict each sequence's first."""
    if not isinstance(inputs, Mapping) or not isinstance(labels := inputs.get("labels"), torch.Tensor):
        return None
    targets = inputs.get("shift_labels")
    return (labels[..., 1:] if targets is None else targets).ne(-100).sum()


def _first_samples(inputs: Any, count: int, size: int) -> Any:
    """A batch with the loss of the first `count` of its `size` samples, or of all if its form hides them."""
    if not isinstance(inputs, Mapping):
        return inputs
    batched = {name: value for name, value in inputs.items() if isinstance(value, list) or _has_rows(value)}
    if all(len(value) == size for value in batched.values()):
        return {**inputs, **{name: value[:count] for name, value in batched.items()}}
    if isinstance(positions := inputs.get("position_ids"), torch.Tensor) and positions.shape[:-1] == (1,):
        # Samples that are packed into one row.
        later = (positions == positions[0, 0]).cumsum(-1) > count
        labels = {name: inputs[name].masked_fill(later, -100) for name in ("labels", "shift_labels") if name in batched}
        return {**inputs, **labels}
    return dict(inputs)


def _has_rows(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0

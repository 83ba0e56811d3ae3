"""A causal language model's `forward` that takes its loss from the head, without the full logits."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tpembed.checkpoint._model import unwrapped
from tpembed.distributed._layout import Layout
from tpembed.distributed.agreement._votes import on_all_ranks
from tpembed.models._adapters import AdaptedHead
from tpembed.models._head_input import head_input
from tpembed.models._pending_logits import PendingLogits, pending_logits
from tpembed.nn import VocabParallelLMHead
from tpembed.nn._hooks import has_hooks
from tpembed.ops._dispatch import is_traced
from tpembed.ops.loss._deferred import DeferredTensor, pays_to_defer


def fused_forward(model_class: type[nn.Module]) -> Callable[..., Any]:
    from transformers import modeling_outputs
    from transformers.loss.loss_utils import ForCausalLMLoss

    from tpembed.models._outputs import with_deferred_logits, without_logits

    stock_forward = model_class.forward
    positional = list(inspect.signature(stock_forward).parameters)[1:]

    # `generate` and `Trainer` read the signature.
    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(**dict(zip(positional, args, strict=False)), **kwargs)
        labels = kwargs.pop("labels", None)
        if labels is None:
            return stock_forward(self, **kwargs)
        plan, logits, layout = self._tpembed_state.plan, self._tpembed_state.logits, self._tpembed_state.layout
        head = self.get_submodule(plan.head)
        if (return_dict := kwargs.pop("return_dict", None)) is None:
            return_dict = self.config.return_dict
        wants_logits = logits == "always" or (logits == "auto" and not self.training)
        keeps_all = isinstance(logits_to_keep := kwargs.get("logits_to_keep", 0), int) and logits_to_keep == 0
        stock_loss = self.loss_function is ForCausalLMLoss
        ignore_index = kwargs.get("ignore_index", -100)
        targets = _targets(labels, kwargs.get("shift_labels"), ignore_index)
        if (divisor := kwargs.get("num_items_in_batch")) is not None:
            # `Trainer` passes 0 for a step with nothing to count, whose loss is then 0 / 1.
            divisor = kwargs["num_items_in_batch"] = divisor + (divisor == 0)

        # A tuple has no way to tell which of its items the caller reads.
        may_defer = wants_logits and logits == "auto" and return_dict and keeps_all and stock_loss
        defers = may_defer and _defers_logits(head, targets, layout)
        if (wants_logits and not defers) or not keeps_all or not stock_loss or _expects_logits(head):
            if divisor is None and stock_loss and plan.loss == "by_parts":
                # The mean over no labels is 0 here too.
                kwargs["num_items_in_batch"] = (targets != ignore_index).sum().clamp(min=1)
            output = stock_forward(self, labels=labels, return_dict=True, **kwargs)
            kind, fields = type(output), dict(output)
        elif plan.loss == "within_forward":
            call = functools.partial(stock_forward, self, labels=labels, return_dict=True, **kwargs)
            kind, fields = _within_forward(self, plan.head, call, defers, wants_logits)
            defers = isinstance(fields.get("logits"), DeferredTensor)
        else:
            kwargs.pop("logits_to_keep", None)
            kind = getattr(modeling_outputs, plan.output_class)
            # Deferred logits may be read at any position, the padding's too.
            read, is_ours = (
                None if defers else targets != ignore_index,
                type(head).forward is VocabParallelLMHead.forward,
            )
            hidden, transform, fields = head_input(self, kwargs, read, only_for_the_loss=is_ours)
            fields.update(
                _loss_from_head(head, hidden, targets, divisor, defers, ignore_index=ignore_index, **transform)
            )
        if not wants_logits:
            fields.pop("logits", None)
        output = (with_deferred_logits(kind) if defers else kind if wants_logits else without_logits(kind))(**fields)
        return output if return_dict else output.to_tuple()

    return forward


def _targets(labels: torch.Tensor, shift_labels: torch.Tensor | None, ignore_index: int) -> torch.Tensor:
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels


def _loss_from_head(
    head: Any, hidden: torch.Tensor, targets: torch.Tensor, divisor: Any, defers: bool, **options: Any
) -> dict[str, Any]:
    """The loss and, if they are deferred, the logits, by their names in a model's output."""
    targets, fields = targets.to(hidden.device).reshape(hidden.shape[:-1]), {}
    options["reduction"] = "mean" if divisor is None else "sum"
    if defers:
        loss, fields["logits"] = head(hidden, targets, **options, _with_logits=True)
    else:
        loss = head(hidden, targets, **options)
    if isinstance(divisor, torch.Tensor):
        divisor = divisor.to(loss.device)
    return {"loss": loss if divisor is None else loss / divisor, **fields}


@torch.compiler.disable(recursive=False)
def _within_forward(
    model: Any, path: str, call: Callable[[], Any], defers: bool, wants_logits: bool
) -> tuple[type, dict[str, Any]]:
    """The class and the fields of what `call` returns, with the loss taken from the head where the model allows."""
    head, stock_loss, deferred = model.get_submodule(path), model.loss_function, {}

    def loss_function(
        logits: Any,
        labels: torch.Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        if not (isinstance(logits, PendingLogits) and logits.is_pending and vocab_size == logits.shape[-1]):
            return stock_loss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        targets, options = _targets(labels, shift_labels, ignore_index), logits.transform()
        fields = _loss_from_head(
            head, logits.hidden, targets, num_items_in_batch, defers, ignore_index=ignore_index, **options
        )
        if defers:
            deferred[id(logits)] = fields["logits"].float() if logits.dtype == torch.float32 else fields["logits"]
        # The model may add to it in place.
        return fields["loss"].clone()

    with pending_logits(model, path, loss_function):
        output = call()
    fields = {name: value for name, value in output.items() if wants_logits or name != "logits"}
    for name, value in fields.items():
        if isinstance(value, PendingLogits):
            fields[name] = deferred[id(value)] if value.is_pending and id(value) in deferred else value.value()
    return type(output), fields


def head_is_unwatched(head: nn.Module) -> bool:
    """Whether no code of the user's, on this rank, could tell that the head computes a loss and no logits."""
    plain: Any = unwrapped(head)
    is_own = isinstance(plain, AdaptedHead) or type(plain).forward is VocabParallelLMHead.forward
    return is_own and not (plain._change() or has_hooks(head))


def _defers_logits(head: Any, targets: torch.Tensor, layout: Layout) -> bool:
    """Whether the logits can wait for their first use. A graph, traced or captured, would miss that later work."""
    if torch.is_grad_enabled() or is_traced() or torch.jit.is_tracing() or type(targets) is not torch.Tensor:
        return False
    if targets.is_meta or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return False
    is_compiled = unwrapped(head) is not head or head._compiled_call_impl is not None
    plain = head_is_unwatched(head) and not is_compiled
    # A hook may be on one rank alone, and all must start the same collectives.
    return all(on_all_ranks([plain and pays_to_defer(targets.numel(), head.in_features)], layout))


def _expects_logits(head: nn.Module) -> bool:
    """Whether a wrapper or a hook might rely on the head giving logits, and not a loss."""
    plain = unwrapped(head)
    return not isinstance(plain, VocabParallelLMHead | AdaptedHead) or plain._is_changed() or has_hooks(head)

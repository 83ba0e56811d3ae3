"""A causal language model's `forward` that takes its loss from the head, without the full logits."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tpembed.checkpoint._model import unwrapped
from tpembed.models._decoder import reading_only
from tpembed.models._plan import ModelPlan
from tpembed.nn import VocabParallelLMHead
from tpembed.nn._hooks import has_hooks


def fused_forward(model_class: type[nn.Module]) -> Callable[..., Any]:
    from transformers import modeling_outputs
    from transformers.loss.loss_utils import ForCausalLMLoss

    stock_forward = model_class.forward
    positional = list(inspect.signature(stock_forward).parameters)[1:]

    # `generate` and `Trainer` read the signature.
    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(**dict(zip(positional, args, strict=False)), **kwargs)
        labels = kwargs.pop("labels", None)
        if labels is None:
            return stock_forward(self, **kwargs)
        plan, logits = self._tpembed_state.plan, self._tpembed_state.logits
        head = getattr(self, plan.head)
        return_dict = kwargs.pop("return_dict", None)
        wants_logits = logits == "always" or (logits == "auto" and not self.training)
        logits_to_keep = kwargs.pop("logits_to_keep", 0)
        keeps_all = isinstance(logits_to_keep, int) and logits_to_keep == 0
        stock_loss = self.loss_function is ForCausalLMLoss
        ignore_index = kwargs.get("ignore_index", -100)
        targets = kwargs.get("shift_labels")
        if targets is None:
            targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        if (divisor := kwargs.get("num_items_in_batch")) is not None:
            # `Trainer` passes 0 for a step with nothing to count, whose loss is then 0 / 1.
            divisor = kwargs["num_items_in_batch"] = divisor + (divisor == 0)

        if wants_logits or not keeps_all or not stock_loss or _expects_logits(head):
            if divisor is None and stock_loss:
                # The mean over no labels is 0 here too.
                kwargs["num_items_in_batch"] = (targets != ignore_index).sum().clamp(min=1)
            fields = dict(stock_forward(self, labels=labels, logits_to_keep=logits_to_keep, return_dict=True, **kwargs))
            if not wants_logits:
                del fields["logits"]
        else:
            decoder = self.get_submodule(plan.decoder)
            with reading_only(decoder, targets != ignore_index, self._tpembed_state.layout):
                fields = dict(decoder(return_dict=True, **kwargs))
            hidden = fields.pop("last_hidden_state")
            targets = targets.to(hidden.device).reshape(hidden.shape[:-1])
            options = {"ignore_index": ignore_index, "reduction": "mean" if divisor is None else "sum"}
            loss = head(hidden, targets, **options, **_logit_transform(plan, self.config))
            if isinstance(divisor, torch.Tensor):
                divisor = divisor.to(loss.device)
            fields["loss"] = loss if divisor is None else loss / divisor
        output = getattr(modeling_outputs, plan.output_class)(**fields)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    return forward


def _logit_transform(plan: ModelPlan, config: Any) -> dict[str, Any]:
    """What the model does between its head and its loss, as arguments for the fused loss."""
    return {
        "logit_scale": None if plan.logit_divisor is None else 1 / getattr(config, plan.logit_divisor),
        "softcap": None if plan.logit_softcap is None else getattr(config, plan.logit_softcap),
    }


def _expects_logits(head: nn.Module) -> bool:
    """Whether a wrapper or a hook might rely on the head giving logits, and not a loss."""
    plain = unwrapped(head)
    if not isinstance(plain, VocabParallelLMHead) or "forward" in plain.__dict__:
        return True
    return has_hooks(head) or has_hooks(plain)

"""A causal language model's `forward` that takes its loss from the head, without the full logits."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tpembed.checkpoint._model import unwrapped
from tpembed.integrations._families import decoder_of, logit_transform
from tpembed.nn import VocabParallelLMHead


def fused_forward(model_class: type[nn.Module], logits: str, family: str | None) -> Callable[..., Any]:
    from transformers.loss.loss_utils import ForCausalLMLoss
    from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast

    stock_forward = model_class.forward
    output_class = CausalLMOutputWithCrossAttentions if family == "gpt2" else CausalLMOutputWithPast
    positional = list(inspect.signature(stock_forward).parameters)[1:]

    # `generate` and `Trainer` read the signature.
    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(**dict(zip(positional, args, strict=False)), **kwargs)
        labels = kwargs.pop("labels", None)
        if labels is None:
            return stock_forward(self, **kwargs)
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

        if wants_logits or not keeps_all or not stock_loss or _is_watched(self.lm_head):
            if divisor is None and stock_loss:
                # The mean over no labels is 0 here too.
                kwargs["num_items_in_batch"] = (targets != ignore_index).sum().clamp(min=1)
            fields = dict(stock_forward(self, labels=labels, logits_to_keep=logits_to_keep, return_dict=True, **kwargs))
            if not wants_logits:
                del fields["logits"]
        else:
            fields = dict(decoder_of(self)(return_dict=True, **kwargs))
            hidden = fields.pop("last_hidden_state")
            targets = targets.to(hidden.device).reshape(hidden.shape[:-1])
            options = {"ignore_index": ignore_index, "reduction": "mean" if divisor is None else "sum"}
            loss = self.lm_head(hidden, targets, **options, **logit_transform(family, self.config))
            if isinstance(divisor, torch.Tensor):
                divisor = divisor.to(loss.device)
            fields["loss"] = loss if divisor is None else loss / divisor
        output = output_class(**fields)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    vars(forward)["remake"] = functools.partial(fused_forward, model_class, logits, family)
    return forward


def _is_watched(head: nn.Module) -> bool:
    """Whether a wrapper or a hook expects the head to give logits. FSDP's hooks, and tpembed's, take a loss as well."""
    plain = unwrapped(head)
    if not isinstance(plain, VocabParallelLMHead) or "forward" in plain.__dict__:
        return True
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    hooks = [hook for module in (head, plain) for kind in kinds for hook in getattr(module, kind).values()]
    harmless = ("torch.distributed.", "tpembed.distributed.")
    return any(not getattr(hook, "__module__", "").startswith(harmless) for hook in hooks)

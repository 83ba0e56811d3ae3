"""Running a parallelized language model up to its head, for callers that then ask the head for what they need."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from tpembed._provenance import is_from
from tpembed.models._decoder import reading_only
from tpembed.models._pending_logits import PendingLogits, pending_logits
from tpembed.models._plan import ModelPlan
from tpembed.models._scope import attributes
from tpembed.ops._dispatch import is_traced


class HeadInput(NamedTuple):
    hidden: torch.Tensor
    # What the model does to its logits, as arguments for the head.
    transform: dict[str, Any]
    # The other fields of the model's output, such as its routers' logits.
    fields: dict[str, Any]


def head_input(
    model: Any, kwargs: dict[str, Any], read: torch.Tensor | None, only_for_the_loss: bool = False
) -> HeadInput:
    """`kwargs` are the model's arguments, without labels. Only the positions in `read` are used, or all for `None`.

    With `only_for_the_loss`, nothing but the head's cross-entropy may read the result. A decoder that has split the
    sequence then sums its gradient a part at a time, where the head would all-reduce it with nothing else to do.
    """
    plan, layout = model._tpembed_state.plan, model._tpembed_state.layout
    if plan.loss == "by_parts":
        decoder = model.get_submodule(plan.decoder)
        is_fused = plan.layer is not None and plan.fuse_layers
        transform = _logit_transform(plan, model.config)
        may_split = only_for_the_loss and layout.size > 1 and not is_traced()
        with (
            reading_only(decoder, kwargs, read, layout) if is_fused and read is not None else nullcontext(),
            attributes(decoder, _tpembed_head_options=transform) if may_split else nullcontext(),
        ):
            fields = dict(decoder(return_dict=True, **kwargs))
        return HeadInput(fields.pop("last_hidden_state"), transform, fields)

    # A subclass's own `forward` may take other arguments.
    methods = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    forward = next((each for each in methods if is_from(each, ("transformers",))), type(model).forward)
    with pending_logits(model, plan.head):
        fields = dict(forward(model, return_dict=True, **kwargs))
    logits = fields.pop("logits")
    if not (isinstance(logits, PendingLogits) and logits.is_pending):
        raise NotImplementedError(
            f"{type(model).__name__} does more to its logits than scale and cap them, so the sharded head cannot "
            "compute their statistics"
        )
    return HeadInput(logits.hidden, logits.transform(), fields)


def _logit_transform(plan: ModelPlan, config: Any) -> dict[str, Any]:
    return {
        "logit_scale": None if plan.logit_divisor is None else 1 / getattr(config, plan.logit_divisor),
        "softcap": None if plan.logit_softcap is None else getattr(config, plan.logit_softcap),
    }

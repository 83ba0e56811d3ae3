"""Sharded models in the roles that TRL gives them, with its per-token outputs and its distillation loss."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from trl.trainer.utils import FusedCausalLMOutput

from tpembed.checkpoint._model import unwrapped
from tpembed.integrations.accelerate._mesh import check_sharded_on
from tpembed.models._decoder import reading_only
from tpembed.models._fused_forward import _logit_transform
from tpembed.models._loading import from_pretrained
from tpembed.models._parallelize import parallelize
from tpembed.models._patches import surround
from tpembed.models._state import ParallelState

Tensor = torch.Tensor


class Parts(NamedTuple):
    decoder: nn.Module
    head: nn.Module
    # What the model does to its logits, as arguments for the head.
    transform: dict[str, Any]
    # From the decoder's arguments and the positions whose output is used, a context in which it may drop padding.
    reading: Callable[[dict[str, Any], Tensor], AbstractContextManager[None]]


def parts_of(model: nn.Module) -> Parts:
    model = _base_model(model)
    state = ParallelState.of(model)
    if state is None or (plan := state.plan) is None or plan.decoder is None or plan.head is None:
        raise NotImplementedError(
            f"TRL's trainers need a causal language model of a family that tpembed.parallelize knows, and this "
            f"{type(model).__name__} is none: its decoder and what it does to its logits are unknown"
        )
    decoder, drops_padding = model.get_submodule(plan.decoder), plan.layer is not None and plan.fuse_layers
    reading = partial(reading_only, decoder, layout=state.layout) if drops_padding else lambda *_: nullcontext()
    return Parts(decoder, model.get_submodule(plan.head), _logit_transform(plan, model.config), reading)


def _base_model(model: nn.Module) -> Any:
    plain: Any = unwrapped(model)
    return plain.get_base_model() if hasattr(plain, "get_base_model") else plain


def put_on_mesh(model: nn.Module, mesh: DeviceMesh) -> None:
    """Parallelize the model, unless it is already."""
    if ParallelState.of(_base_model(model)) is None:
        parallelize(model, mesh)
    check_sharded_on(model, mesh)
    parts_of(model)


def load(mesh: DeviceMesh, name: str, /, **options: Any) -> Any:
    """A model that TRL asks for by name. Like TRL's own, it is in fp32 unless the options have a dtype."""
    options.pop("device_map", None)
    return from_pretrained(name, mesh, **{"dtype": torch.float32, **options})


def add_statistics(
    model: nn.Module,
    temperature: float = 1.0,
    cast_lm_head_to_fp32: bool = False,
    outputs: tuple[str, ...] = ("log_probs",),
    *,
    summed: bool = False,
) -> None:
    """As TRL's `add_fused_lm_head`: a call with `fused_lm_head=True` then returns `outputs` for each token."""
    assert not cast_lm_head_to_fp32
    options = {"statistics": ("log_probs", *outputs), "temperature": temperature, "_summed": summed}
    surround(model, "forward", partial(_forward, options))


def _forward(options: dict[str, Any], model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.pop("fused_lm_head", False):
        return forward(*args, **kwargs)
    labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
    divisor, aux_weight = kwargs.pop("num_items_in_batch", None), kwargs.pop("router_aux_loss_coef", None)
    ids = {name: value for name in ("support_ids", "score_ids") if (value := kwargs.pop(name, None)) is not None}
    # The last position gets an ignored label and is cut from the results, which spares a copy of the hidden states.
    kept = slice(-1 if targets is None else None)
    if targets is None:
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        ids = {name: value.roll(-1, 1) for name, value in ids.items()}
    config, parts, counted = model.config.get_text_config(), parts_of(model), targets != -100
    kwargs.update(use_cache=False, return_dict=True)
    if getattr(config, "output_router_logits", False):
        kwargs.setdefault("output_router_logits", True)
    with parts.reading(kwargs, counted):
        decoded = parts.decoder(*args, **kwargs)
    found = parts.head(decoded.last_hidden_state, targets, **ids, **options, **parts.transform)
    fields = {name: value[:, kept] for name, value in found._asdict().items() if value is not None}

    loss = -found.log_probs.sum() / (counted.sum().clamp(min=1) if divisor is None else divisor)
    if kwargs.get("output_router_logits"):
        fields["aux_loss"] = loss.new_zeros(()) + _balancing_loss(decoded, config, kwargs.get("attention_mask"))
        aux_weight = getattr(config, "router_aux_loss_coef", 0.0) if aux_weight is None else aux_weight
        loss = loss + aux_weight * fields["aux_loss"]
    return FusedCausalLMOutput(loss=loss, label_mask=counted[:, kept], **fields)


def _balancing_loss(decoded: Any, config: Any, mask: Tensor | None) -> Any:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    routed = decoded.router_logits
    return load_balancing_loss_func(routed, routed[0].shape[-1], config.num_experts_per_tok, mask) if routed else 0


def divergence(
    student: nn.Module,
    teachers: Iterable[nn.Module],
    x: Tensor,
    teacher_x: Tensor,
    _weight: Tensor,
    teacher_weight: Tensor,
    mask: Tensor,
    beta: float,
    *,
    num_items_in_batch: Any,
    temperature: float,
    **_known_from_the_models: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the sum of the student's entropies, and the number of tokens. TRL names a teacher by its weight."""
    own = parts_of(student)
    theirs = next(parts for parts in map(parts_of, teachers) if parts.head.weight is teacher_weight)
    teacher = theirs.head(teacher_x, as_teacher=True, **theirs.transform)
    options = {"beta": beta, "temperature": temperature, "reduction": "sum", "report": True}
    total, report = own.head(x, teacher=teacher, mask=mask, **options, **own.transform)
    return total / num_items_in_batch, report.entropy, mask.count_nonzero()

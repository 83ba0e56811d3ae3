"""Sharded models in the roles that TRL gives them, with its per-token outputs and its distillation loss."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from trl.trainer.utils import FusedCausalLMOutput

from tpembed.integrations.accelerate._mesh import check_sharded_on
from tpembed.integrations.peft._layers import without_wrappers
from tpembed.models._head_input import head_input
from tpembed.models._loading import from_pretrained
from tpembed.models._parallelize import parallelize
from tpembed.models._patches import surround
from tpembed.models._state import ParallelState

Tensor = torch.Tensor


def _head_of(model: nn.Module) -> nn.Module:
    model = without_wrappers(model)
    state = ParallelState.of(model)
    if state is None or (plan := state.plan) is None or plan.decoder is None or plan.head is None:
        raise NotImplementedError(
            f"TRL's trainers need one of transformers' language models with a sharded head, and this "
            f"{type(model).__name__} is none; tpembed.summary(model) says what is sharded"
        )
    return model.get_submodule(plan.head)


def put_on_mesh(model: nn.Module, mesh: DeviceMesh) -> None:
    """Parallelize the model, unless it is already."""
    if ParallelState.of(without_wrappers(model)) is None:
        parallelize(model, mesh)
    check_sharded_on(model, mesh)
    _head_of(model)


def load(mesh: DeviceMesh, trainer: Any, name: str, /, **options: Any) -> Any:
    """A model that TRL asks for by name. Like TRL's own, it is of the stored class, and by default in fp32."""
    options.pop("device_map", None)
    policy = without_wrappers(trainer.model) if hasattr(trainer, "model") else None
    if policy is not None and name == policy.config.name_or_path:
        # A reference model. The policy may be only the language model of those files.
        names = [kind.__name__ for kind in type(policy).__mro__]
    else:
        names = transformers.PreTrainedConfig.get_config_dict(name, **options)[0].get("architectures") or []
    kind = next((getattr(transformers, each) for each in names if hasattr(transformers, each)), None)
    return from_pretrained(name, mesh, model_class=kind, **{"dtype": torch.float32, **options})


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
    config, counted = model.config.get_text_config(), targets != -100
    kwargs.update(zip(list(inspect.signature(type(model).forward).parameters)[1:], args, strict=False), use_cache=False)
    kwargs.pop("return_dict", None)
    if getattr(config, "output_router_logits", False):
        kwargs.setdefault("output_router_logits", True)
    hidden, transform, decoded = head_input(model, kwargs, counted)
    found = _head_of(model)(hidden, targets, **ids, **options, **transform)
    fields = {name: value[:, kept] for name, value in found._asdict().items() if value is not None}

    loss = -found.log_probs.sum() / (counted.sum().clamp(min=1) if divisor is None else divisor)
    if kwargs.get("output_router_logits"):
        fields["aux_loss"] = loss.new_zeros(()) + _balancing_loss(decoded, config, kwargs.get("attention_mask"))
        aux_weight = getattr(config, "router_aux_loss_coef", 0.0) if aux_weight is None else aux_weight
        loss = loss + aux_weight * fields["aux_loss"]
    return FusedCausalLMOutput(loss=loss, label_mask=counted[:, kept], **fields)


def _balancing_loss(decoded: dict[str, Any], config: Any, mask: Tensor | None) -> Any:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    routed = decoded.get("router_logits")
    return load_balancing_loss_func(routed, routed[0].shape[-1], config.num_experts_per_tok, mask) if routed else 0


class Divergence:
    """TRL's distillation loss, in its two steps: each model's hidden states, and then the divergence of the logits."""

    def __init__(self) -> None:
        # For each model that has run, the student first: its head, with what the model does to its logits.
        self._heads: list[Callable[..., Any]] = []

    def hidden_states(self, model: nn.Module, last: int, **kwargs: Any) -> Tensor:
        """The states from which the `last` tokens of each row are predicted."""
        mask = kwargs["attention_mask"]
        read = F.pad(mask[:, -last:] != 0, (mask.shape[1] - last - 1, 1))
        found = head_input(without_wrappers(model), {**kwargs, "use_cache": False}, read)
        self._heads.append(partial(_head_of(model), **found.transform))
        return found.hidden[:, -last - 1 : -1]

    def loss(
        self,
        x: Tensor,
        teacher_x: Tensor,
        _weight: Tensor,
        _teacher_weight: Tensor,
        mask: Tensor,
        beta: float,
        *,
        num_items_in_batch: Any,
        temperature: float,
        **_known_from_the_models: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss against the teacher that ran last, the sum of the student's entropies, and the number of tokens."""
        teacher = self._heads[-1](teacher_x, as_teacher=True)
        options = {"beta": beta, "temperature": temperature, "reduction": "sum", "report": True}
        total, report = self._heads[0](x, teacher=teacher, mask=mask, **options)
        return total / num_items_in_batch, report.entropy, mask.count_nonzero()

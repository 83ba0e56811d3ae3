"""The methods of a model that sharding changes. They are set on the instance, never on its class.

All use of transformers' private names is here: `_init_weights`, `_is_hf_initialized`, `_require_grads_hooks` and
the name of the hook that the last one lists.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.checkpoint._model import unwrapped
from tpembed.distributed._layout import Layout, local
from tpembed.distributed._parameters import initialize, zero_row
from tpembed.distributed._random import share_random_state
from tpembed.distributed._state import with_gate_up_joined
from tpembed.integrations._families import decoder_of, family_of, logit_transform
from tpembed.nn import VocabParallelLMHead
from tpembed.nn._base import Layer


def _is_transformers_model(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def adapt(model: Any, layout: Layout, logits: str | None, attention_is_sharded: bool) -> None:
    """`logits` is `None` for a model whose loss is not to be fused."""
    if logits is not None:
        _override(model, "forward", _fused_forward(type(model).forward, logits, family_of(model)))
    # Ranks that drew different tokens, or different replicated weights, would add up parts of different models.
    holders = [part for part in model.modules() if layout.size > 1 and any(map(_is_sharded_layer, part.modules()))]
    for part, name in product(holders, ("generate", "initialize_weights")):
        if callable(patched := vars(part).get(name)):
            setattr(part, name, _with_shared_random_state(patched, layout))
        elif inspect.isfunction(method := inspect.getattr_static(type(part), name, None)):
            _override(part, name, _with_shared_random_state(method, layout))
    if attention_is_sharded:
        model.base_model.register_forward_pre_hook(_refuse_attention_maps, with_kwargs=True)
    for part in filter(_is_transformers_model, model.modules()):
        _override(part, "_init_weights", _init_weights)
        _override(part, "resize_token_embeddings", _refuse_resizing)
        _override(part, "save_pretrained", _save_unless_sharded)


def copy_initialized_marks(source: nn.Module, replacement: nn.Module) -> None:
    """`init_weights` skips marked modules, and would otherwise overwrite pretrained weights in their replacements."""
    for name, module in replacement.named_modules():
        if getattr(source.get_submodule(name), "_is_hf_initialized", False):
            module._is_hf_initialized = True  # type: ignore[assignment]


@contextmanager
def input_gradient_hooks_lifted(model: Any) -> Iterator[None]:
    """Gradient checkpointing hooks the embedding. Take that hook off, and put it on whichever is there afterwards."""
    hooked = bool(getattr(model, "_require_grads_hooks", None))
    if hooked:
        model.disable_input_require_grads()
        # PEFT asks for the hook again, and transformers then forgets the first one.
        hooks = model.get_input_embeddings()._forward_hooks
        for key in [key for key, hook in hooks.items() if getattr(hook, "__name__", "") == "make_inputs_require_grads"]:
            del hooks[key]
    try:
        yield
    finally:
        if hooked:
            model.enable_input_require_grads()


def _override(model: nn.Module, name: str, function: Callable[..., Any]) -> None:
    # A bound method, which `copy.deepcopy` binds to the copy.
    setattr(model, name, MethodType(function, model))


def _fused_forward(stock_forward: Callable[..., Any], logits: str, family: str | None) -> Callable[..., Any]:
    from transformers.loss.loss_utils import ForCausalLMLoss
    from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast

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
        divisor = kwargs.get("num_items_in_batch")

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

    return forward


def _is_watched(head: nn.Module) -> bool:
    """Whether a wrapper or a hook expects the head to give logits. FSDP's hooks take a loss as well."""
    plain = unwrapped(head)
    if not isinstance(plain, VocabParallelLMHead) or "forward" in plain.__dict__:
        return True
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    hooks = [hook for module in (head, plain) for kind in kinds for hook in getattr(module, kind).values()]
    return any(not getattr(hook, "__module__", "").startswith("torch.distributed.") for hook in hooks)


def _with_shared_random_state(stock_method: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
    @functools.wraps(stock_method)
    def method(*args: Any, **kwargs: Any) -> Any:
        share_random_state(layout)
        return stock_method(*args, **kwargs)

    return method


@torch.no_grad()
def _init_weights(self: Any, module: Any) -> None:
    """The stock method would skip tpembed's layers, and on a CPU give every rank the same shard of a DTensor."""
    if not _is_sharded_layer(module):
        type(self)._init_weights(self, module)
    elif module is (embedding := self.get_input_embeddings()) or module.weight is not embedding.weight:
        deviation = getattr(self.config, "initializer_range", None) or getattr(self.config, "init_std", 0.02)
        initialize(module.weight, lambda block, generator: block.normal_(std=deviation, generator=generator))
        if getattr(module, "bias", None) is not None:
            local(module.bias).zero_()
        if getattr(module, "padding_idx", None) is not None:
            zero_row(module.weight, module.padding_idx)
        if hasattr(module, "_initial_scale"):
            module.scale = module._initial_scale


def _is_sharded_layer(module: nn.Module) -> bool:
    return isinstance(module, Layer) or (isinstance(module, nn.Linear) and isinstance(module.weight, DTensor))


def _refuse_resizing(self: Any, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("call resize_token_embeddings before tpembed.parallelize, not after")


def _save_unless_sharded(self: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None and any(isinstance(parameter, DTensor) for parameter in self.parameters()):
        raise NotImplementedError(
            "save_pretrained cannot write a sharded model; call tpembed.checkpoint.export_hf(path, model) on every rank"
        )
    state = self.state_dict() if kwargs.get("state_dict") is None else kwargs["state_dict"]
    kwargs["state_dict"] = with_gate_up_joined(state, self)
    return type(self).save_pretrained(self, *args, **kwargs)


def _refuse_attention_maps(backbone: Any, args: object, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions", backbone.config.output_attentions):
        raise NotImplementedError(
            "output_attentions would give only this rank's heads; parallelize with attention=False"
        )

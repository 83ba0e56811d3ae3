"""The methods of a model that sharding changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.checkpoint._model import is_transformers_model
from tpembed.distributed._gate_up import with_gate_up_joined
from tpembed.distributed._layout import Layout
from tpembed.distributed._random import share_random_state
from tpembed.distributed._sharded_module import ShardedModule
from tpembed.integrations import _initialization
from tpembed.integrations._families import family_of
from tpembed.integrations._first_call import compare_copies_at_first_call
from tpembed.integrations._fused_forward import fused_forward
from tpembed.integrations._late_adapters import refuse_prompt_learning
from tpembed.integrations._overrides import override, surround
from tpembed.integrations._ties import keep_ties_on_assignment


def adapt(model: Any, layout: Layout, logits: str | None, attention_is_sharded: bool) -> None:
    """`logits` is `None` for a model whose loss is not to be fused."""
    if logits is not None:
        override(model, "forward", fused_forward(type(model), logits, family_of(model)))
    if attention_is_sharded:
        model.base_model.register_forward_pre_hook(_refuse_attention_maps, with_kwargs=True)
    model.register_load_state_dict_pre_hook(keep_ties_on_assignment)
    for part in filter(is_transformers_model, model.modules()):
        override(part, "_init_weights", _initialization.init_weights)
        override(part, "resize_token_embeddings", _refuse_resizing)
        override(part, "save_pretrained", _save_unless_sharded)
    if layout.mesh is None:
        return
    for holder in filter(_holds_a_shard, model.modules()):
        _initialization.draw_as_one(holder, layout)
        if layout.size > 1:
            surround(holder, "generate", partial(_with_shared_random_state, layout))
        if is_transformers_model(holder):
            # Of the class as it is now. FSDP's subclass would count as custom code, of which `init_weights` skips some.
            vars(holder)["is_custom_code"] = holder.is_custom_code
            for side in ("input", "output"):
                surround(holder, f"set_{side}_embeddings", partial(_set_only_sharded_embeddings, side))
    if layout.size > 1:
        compare_copies_at_first_call(model, layout)
        refuse_prompt_learning()


def _holds_a_shard(module: nn.Module) -> bool:
    return not isinstance(module, ShardedModule) and any(isinstance(each, DTensor) for each in module.parameters())


def _with_shared_random_state(
    layout: Layout, model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Ranks that drew different tokens would add up parts of different sequences."""
    share_random_state(layout)
    return generate(*args, **kwargs)


def _refuse_resizing(self: Any, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("call resize_token_embeddings before tpembed.parallelize, not after")


def _set_only_sharded_embeddings(
    side: str, model: Any, set_embeddings: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A plain layer could not be tied to a sharded one, and would differ between ranks with different seeds."""
    replaces_a_shard = isinstance(getattr(model, f"get_{side}_embeddings")(), ShardedModule)
    if replaces_a_shard and not any(isinstance(each, ShardedModule) for each in (*args, *kwargs.values())):
        raise NotImplementedError(
            f"call set_{side}_embeddings before tpembed.parallelize, or pass it a tpembed layer on the same mesh"
        )
    return set_embeddings(*args, **kwargs)


def _save_unless_sharded(self: Any, *args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> Any:
    state = self.state_dict() if state_dict is None else state_dict
    if any(isinstance(value, DTensor) for value in state.values()):
        raise NotImplementedError(
            "save_pretrained cannot write a sharded model; call tpembed.checkpoint.export_hf(path, model) on every rank"
        )
    return type(self).save_pretrained(self, *args, state_dict=with_gate_up_joined(state, self), **kwargs)


def _refuse_attention_maps(backbone: Any, args: object, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions", backbone.config.output_attentions):
        raise NotImplementedError(
            "output_attentions would give only this rank's heads; parallelize with attention=False"
        )

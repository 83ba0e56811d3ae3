"""Sharding a Llama-style attention module by heads, with PyTorch's own parallel styles."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module

from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import take_own_parts
from tpembed.distributed._random import seed_dropout
from tpembed.distributed._replicated import sum_gradients_over_tp
from tpembed.integrations._overrides import surround
from tpembed.nn._base import check_plain

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


def obstacle_to_sharding(attentions: list[nn.Module], config: Any, ranks: int) -> str | None:
    """Why attention must stay replicated, if it must."""
    if any(hasattr(attention, "qkv_proj") for attention in attentions):
        return "its queries, keys and values come from one matrix"
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % ranks or kv_heads % ranks:
        return f"{ranks} ranks do not divide its {heads} query heads and {kv_heads} key-value heads"
    for attention in attentions:
        if not type(attention).forward.__module__.startswith("transformers.") or "forward" in attention.__dict__:
            return f"{type(attention).__name__} has a forward of its own"
        known = (*PROJECTIONS, *_norms_within_heads(attention))
        if unknown := [name for name, _ in attention.named_parameters() if name.split(".")[0] not in known]:
            return f"it has parameters that tpembed does not recognise: {', '.join(unknown)}"
        try:
            for name in PROJECTIONS:
                check_plain(attention.get_submodule(name), nn.Linear, name)
        except NotImplementedError as refusal:
            return str(refusal)
    return None


def shard(attention: nn.Module, layout: Layout) -> None:
    plan: dict[str, Any] = {name: RowwiseParallel() if name == "o_proj" else ColwiseParallel() for name in PROJECTIONS}
    parallelize_module(attention, layout.mesh, plan)
    for name in PROJECTIONS:
        projection = attention.get_submodule(name)
        projection.register_load_state_dict_pre_hook(take_own_parts)
        surround(projection, "extra_repr", partial(_describe_shard, layout))
    # One DTensor for all three projections, so that their input gradients take one all-reduce and not three.
    replicated = {"hidden_states": Replicate()}
    prepare = PrepareModuleInput(input_kwarg_layouts=replicated, desired_input_kwarg_layouts=replicated)  # type: ignore[arg-type]
    parallelize_module(attention, layout.mesh, prepare)
    for name in _norms_within_heads(attention):
        sum_gradients_over_tp(attention.get_submodule(name), layout.mesh)
    if has_dropout(attention):
        seed_dropout(attention, layout, sharded=True)


def has_dropout(attention: nn.Module) -> bool:
    return getattr(attention, "attention_dropout", 0) > 0


def _describe_shard(layout: Layout, projection: nn.Module, extra_repr: Callable[[], str]) -> str:
    return extra_repr() + layout.describe()


def _norms_within_heads(attention: nn.Module) -> tuple[str, ...]:
    """Qwen3 and Gemma 3 normalise each head alone, so a rank can do so for its own heads."""
    return ("q_norm", "k_norm") if type(attention).__name__ in ("Qwen3Attention", "Gemma3Attention") else ()

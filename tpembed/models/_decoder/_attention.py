"""A model's attention as a few large operations: one matmul, one pass for norms and RoPE, attention, and one matmul."""

from collections.abc import Sequence
from typing import Any

import torch

from tpembed.models._decoder._batch import CausalMask
from tpembed.models._decoder._family import Family, OfFamily
from tpembed.nn._block import TwoWays, change_within
from tpembed.nn._hooks import global_hook
from tpembed.nn._projections import is_joinable, project_in, project_out, with_adapters
from tpembed.nn._region import run_region
from tpembed.ops._dispatch import needs_grad
from tpembed.ops.attention._causal import causal_attention
from tpembed.ops.attention._rotary import fits_angles, rotary_qkv

Tensor = torch.Tensor


class FusedAttention(OfFamily, TwoWays):
    """A further base class of attention that is not sharded. Sharded attention calls the same functions."""

    _fp8 = False

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._is_changed() and can_fuse(self, hidden_states, args, kwargs):
            return attend(self, hidden_states, kwargs)
        return super().forward(hidden_states, *args, **with_square_mask(hidden_states, kwargs))

    def _change(self) -> str | None:
        return change_within(self._modules) or global_hook() or self._family.attention_code.patch()


def with_square_mask(x: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments for the model's own code."""
    if type(mask := kwargs.get("attention_mask")) is not CausalMask:
        return kwargs
    if mask.unpadding is not None and mask.is_cached:
        raise NotImplementedError(
            "attention was changed during a call that leaves out padding, so its cache would be wrong; change it "
            "between calls, or pass use_cache=False"
        )
    return {**kwargs, "attention_mask": mask.square(x)}


def change_in_norms(attention: Any) -> str | None:
    family: Family = attention._family
    for name in (*family.head_norms, *family.joint_norms):
        if change := family.change_in_norm(name, attention._modules.get(name)):
            return change
    epsilons = [getattr(attention._modules[name], family.plan.epsilon) for name in family.head_norms]
    return "the norms of queries and keys differ in their epsilon" if epsilons[:1] != epsilons[1:] else None


def can_fuse(attention: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `attend` takes this call of an unchanged module. The answer is the same on all TP ranks."""
    family: Family = attention._family
    if args or x.ndim != 3 or not x.numel() or change_in_norms(attention):
        return False
    # A step of decoding is too small to pay for stacking the weights.
    cache = kwargs.get(family.cache_name)
    is_growing = type(cache) is family.modeling.DynamicCache
    if cache is not None and not (is_growing and cache.get_seq_length(attention.layer_idx) == 0):
        return False
    if family.cache_name == "cache" and "past_key_values" in kwargs:
        return False
    angles = kwargs.get("position_embeddings")
    return type(angles) is tuple and fits_angles(angles, x.shape, attention.head_dim) and not needs_grad(*angles)


def attend(attention: Any, x: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """What the module's own `forward` returns."""
    family: Family = attention._family
    modules = attention._modules
    projections, output = with_adapters([modules[name] for name in family.projections], modules[family.output])
    if family.head_norms or family.joint_norms or not is_joinable(projections):
        # Their gradients join the input's all-reduce.
        return run_region(attention, lambda x: _attend(attention, projections, output, x, kwargs), x, attention._layout)
    return _attend(attention, projections, output, x, kwargs)


def _attend(
    attention: Any, projections: list[Any], output: Any, x: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    family: Family = attention._family
    kwargs = dict(kwargs)
    angles, mask = kwargs.pop("position_embeddings"), kwargs.pop("attention_mask", None)
    query, key, value = heads_of(attention, project_in(projections, x, attention._fp8), angles)
    if (cache := kwargs.pop(family.cache_name, None)) is not None:
        if type(mask) is CausalMask and mask.unpadding is not None:
            store(cache, mask.unpadding.put_back(key), mask.unpadding.put_back(value), attention.layer_idx)
        else:
            key, value = store(cache, key, value, attention.layer_idx)
    dropout, maps = attention.attention_dropout if attention.training else 0.0, None
    if type(mask) is CausalMask:
        out = causal_attention(
            query, key, value, mask.sequences, window=mask.window, scale=attention.scaling, dropout=dropout
        )
    else:
        heads = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out, maps = _chosen_function(attention)(
            attention, *heads, mask, dropout=dropout, scaling=attention.scaling, **_options(attention), **kwargs
        )
    return project_out(output, out.reshape(*x.shape[:2], -1), attention._fp8), maps


def heads_of(attention: Any, qkv: Tensor, angles: Any, weights: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values from the joined projection's output. `weights` stand in for the per-head norms'."""
    family: Family = attention._family
    if family.plan.uses_rope is not None and not getattr(attention, family.plan.uses_rope):
        angles = None
    group = attention.num_key_value_groups
    key_value_heads = qkv.shape[2] // (attention.head_dim * (group + 2))
    if family.joint_norms:
        width = key_value_heads * attention.head_dim
        *parts, value = qkv.split((group * width, width, width), 2)
        # On several ranks the module sums the squares over them.
        norms, is_sharded = [attention._modules[name] for name in family.joint_norms], attention._layout.size > 1
        parts = [norm(x) if is_sharded else family.normalize(norm, x) for norm, x in zip(norms, parts, strict=True)]
        qkv = torch.cat((*parts, value), 2)
    if not family.head_norms:
        return rotary_qkv(qkv, group * key_value_heads, key_value_heads, angles)
    norms = [attention._modules[name] for name in family.head_norms]
    form, weights = family.form(norms[0], qkv.dtype), weights or [norm.weight for norm in norms]
    return rotary_qkv(
        qkv, group * key_value_heads, key_value_heads, angles, norm_weights=weights, eps=form.eps, offset=form.offset
    )


def store(cache: Any, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
    """Returns the cache's copies, so that the backward pass keeps no others."""
    key, value = cache.update(key.transpose(1, 2), value.transpose(1, 2), layer)
    return key.transpose(1, 2), value.transpose(1, 2)


def _chosen_function(attention: Any) -> Any:
    modeling, name = attention._family.modeling, attention.config._attn_implementation
    return modeling.ALL_ATTENTION_FUNCTIONS.get_interface(name, modeling.eager_attention_forward)


def _options(attention: Any) -> dict[str, Any]:
    """What the family passes to an attention function, for one that makes no use of the mask."""
    plan, options = attention._family.plan, {}
    if plan.windows != "none":
        owner = attention.config if plan.windows == "all" else attention
        options["sliding_window"] = getattr(owner, "sliding_window", None)
    if plan.softcap is not None:
        options["softcap"] = getattr(attention, plan.softcap)
    return options

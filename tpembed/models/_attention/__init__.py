"""Sharding a model's attention by heads. The fused code, or else the model's own, then runs it on this rank's heads."""

import inspect
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module

from tpembed.distributed._collectives import CopyToShards
from tpembed.distributed._layout import Layout
from tpembed.distributed._random import Seeding
from tpembed.models import _blocks
from tpembed.models._attention import _cache
from tpembed.models._attention._cache_layer import make_whole, show_whole
from tpembed.models._blocks import SplitBlock, _norms, has_dropout
from tpembed.models._blocks._units import call_on_narrow_input
from tpembed.models._decoder._attention import attend, can_fuse, with_square_mask
from tpembed.models._decoder._family import Family
from tpembed.models._plan import LINEAR_ROLES, BlockPlan, ModelPlan, Role, Run
from tpembed.models.families import family_of
from tpembed.nn._hooks import has_hooks, has_patched_forward
from tpembed.nn._region import run_region
from tpembed.nn._source import check_plain
from tpembed.nn._way import run_on_way

# Parts of the names of transformers' attention functions, which treat each head alone. A name with a slash is a kernel.
_WITHOUT_MAPS, _WITH_MAPS = ("sdpa", "flash_attention", "paged|", "/"), (None, "eager", "flex_attention")


class ShardedAttention(SplitBlock):
    # What the fused code knows of the model's family, and whether it runs in place of the model's own.
    _family: Family | None = None
    _fuses = _fp8 = False
    # The names of the arguments after the hidden states, for code that is not a family's, and may get them by position.
    _argument_names: tuple[str, ...] = ()

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._argument_names, args, strict=False), **kwargs) if args else kwargs
        cache = _cache_in(args, named)
        if getattr(cache, "offloading", False):
            # transformers 5.17 may prefetch a layer that is still being offloaded, if collectives hold the GPU back.
            cache.prefetch_stream.wait_stream(torch.accelerator.current_stream())
        gathered = self._is_changed() or run_on_way(True, self._needs_all_heads, cache, args, named)
        self._set_way(gathered)
        if not has_dropout(self):
            return run_on_way(not gathered, self._attend, hidden_states, cache, args, kwargs)
        # A family has no dropout around its heads, and its fused code does not call the projections.
        by_rank = self._code is not None and not gathered
        with self._drawing_by_rank() if by_rank else Seeding(self._layout, sharded=not gathered).during(self):
            return run_on_way(not gathered, self._attend, hidden_states, cache, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if has_patched_forward(self) and self._is_changed():
            run_on_way(True, self._gather_cache, _cache_in(args, kwargs))
        return super().__call__(*args, **kwargs)

    def _attend(self, hidden_states: torch.Tensor, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stock_forward = super().forward
        if not self._gathered and self._fuses and can_fuse(self, hidden_states, args, kwargs):
            output = attend(self, hidden_states, kwargs)
        else:
            kwargs = with_square_mask(hidden_states, kwargs)
            if self._gathered:
                run_on_way(True, self._gather_cache, cache)
                return stock_forward(hidden_states, *args, **kwargs)
            if self._plan.settings == "input":
                stock_forward = partial(call_on_narrow_input, self, self._plan, self._heads, stock_forward)
            with _reparametrize_module(self, self._own_rows()) if self._plan.per_head else nullcontext():
                output = run_region(self, lambda x: stock_forward(x, *args, **kwargs), hidden_states, self._layout)
        self._after_caching(cache)
        return output

    def _after_caching(self, cache: Any) -> None:
        """Make what the sharded way has put into the cache right for other readers, and for a later call's gradient."""
        if (layer := self._cached(cache)) is not None:
            if self._plan.groups > 1:
                show_whole(layer, self._share_of(cache))
            elif torch.is_grad_enabled():
                _cache.share_gradient(layer, self._layout)
        if (layer := self._trained_latents(cache)) is not None:
            layer._sums_gradient = True

    def _share_of(self, cache: Any) -> _cache.Share:
        return _cache.Share(self._heads, self._plan.groups, self._layout, getattr(cache, "offloading", False))

    def _own_rows(self) -> dict[str, torch.Tensor]:
        names, heads = self._plan.per_head, self._heads.queries
        copies = CopyToShards.apply(self._layout, *(getattr(self, name) for name in names))
        return {name: each[heads.start : heads.stop] for name, each in zip(names, copies, strict=True)}

    def _cached(self, cache: Any) -> Any:
        """This module's layer of the cache, if that has heads."""
        return _cache.filled_layer(cache, self.__dict__.get("layer_idx")) if self._plan.caches_heads else None

    def _trained_latents(self, cache: Any) -> Any:
        """Latent attention's layer of the cache, if a gradient flows into it. Only the sharded way sums that."""
        layer = _cache.filled_layer(cache, self.__dict__.get("layer_idx")) if self._plan.shared_from else None
        return layer if layer is not None and _cache.gets_gradient(layer) else None

    def _gather_cache(self, cache: Any) -> None:
        if hasattr(self._trained_latents(cache), "_sums_gradient"):
            raise NotImplementedError(
                "latent attention that is hooked or changed cannot train through a cache from before that change; "
                "fill the cache again, or parallelize with attention=False"
            )
        if self._plan.caches_heads and type(cache).__name__ == "PagedAttentionCache":
            raise NotImplementedError(_cache.ONLY_OWN_HEADS)
        if (layer := self._cached(cache)) is not None:
            make_whole(layer, self._share_of(cache))

    def _change(self) -> str | None:
        if isinstance(self.__dict__.get("scaling"), torch.Tensor):
            return "it has been given a tensor of its own"
        function = _setting(self, "_attn_implementation_internal")
        if function in _WITH_MAPS:
            # Without attention maps, a hook on the block itself sees only what is replicated.
            if has_hooks(self):
                return "it has a hook, which sees the attention maps"
            if self._code is not None and _maps_are_collected():
                return "the call returns the attention maps"
        elif function != "sdpa" and not any(part in function for part in _WITHOUT_MAPS):
            return f"its attention function is {function!r}"
        return super()._change() or (None if self._family is None else self._family.attention_code.patch())

    def _needs_all_heads(self, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call's arguments, besides the hidden states, need the gathered way."""
        if kwargs.get("output_attentions", _setting(self, "_output_attentions")):
            return True
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        if isinstance(mask, torch.Tensor) and mask.ndim == 4 and mask.shape[1] == self._plan.units > 1:
            return True
        layer = self._cached(cache)
        if layer is not None and _cache.needs_all_heads(layer, self._plan.groups):
            return True
        if (layer := self._trained_latents(cache)) is not None and not hasattr(layer, "_sums_gradient"):
            return True
        return torch.is_grad_enabled() and _any_requires_grad((*args, *kwargs.values()))


def _setting(attention: nn.Module, name: str) -> Any:
    """The private attribute behind a property of the config, whose own `__getattribute__` takes microseconds."""
    config = attention.__dict__.get("config")
    if torch.compiler.is_compiling():
        return getattr(config, name, None)
    try:
        return object.__getattribute__(config, name)
    except AttributeError:
        return None


def _maps_are_collected() -> bool:
    """GPT-2 keeps `output_attentions` from its layers, so ask the private collector that transformers' hooks fill."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    return capturing is not None and "attentions" in (capturing._active_collector.get() or ())


def _cache_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its keyword depends on the model and the version of transformers. Passed by position, it follows the mask."""
    for cache in (kwargs.get("cache"), kwargs.get("past_key_values"), kwargs.get("layer_past"), *args[2:]):
        if cache is not None and not isinstance(cache, torch.Tensor):
            return cache
    return None


def _any_requires_grad(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                return True
        elif isinstance(value, (tuple, list)) and _any_requires_grad(value):
            return True
    return False


def obstacle_to_sharding(model: nn.Module, plan: ModelPlan) -> str | None:
    """Why attention must stay replicated, if it must."""
    assert plan.decoder is not None
    family = family_of(model.get_submodule(plan.decoder))
    for attention in map(model.get_submodule, plan.attentions):
        if family_of(attention) != family or "forward" in attention.__dict__:
            return f"{type(attention).__name__} has a forward of its own"
        names = [name for name, _ in attention.named_parameters()]
        if unknown := [name for name in names if name.split(".")[0] not in plan.attention_roles]:
            return f"it has parameters that tpembed does not recognise: {', '.join(unknown)}"
        try:
            for name, role in plan.attention_roles.items():
                if role in LINEAR_ROLES:
                    check_plain(attention.get_submodule(name), nn.Linear, name)
                elif role != "head_norm":
                    _norms.check_norm_over_heads(attention.get_submodule(name), name)
        except NotImplementedError as refusal:
            return str(refusal)
    return None


def shard(attention: Any, plan: BlockPlan, layout: Layout, is_tried: bool) -> None:
    names = tuple(inspect.signature(attention.forward).parameters)[1:]
    _blocks.shard(attention, plan, layout, ShardedAttention, is_tried)
    attention._argument_names = names if is_tried else ()


def plan_from_roles(attention: Any, roles: dict[str, Role]) -> BlockPlan:
    """For a family, whose code reads `head_dim` and `num_key_value_groups` from the module."""
    named = {role: name for name, role in reversed(roles.items())}
    width = attention.head_dim
    heads = getattr(attention, named["output"]).in_features // width
    groups = heads // attention.num_key_value_groups
    runs: dict[Role, tuple[Run, ...]] = {
        "query": (Run(0, width, heads),),
        "key_value": (Run(0, width, groups),),
        "query_key_value": (
            Run(0, width, heads),
            *(Run(width * (heads + each), width, groups) for each in (0, groups)),
        ),
    }
    sources: dict[Role, Role] = {"query_norm": "query", "key_norm": "key_value"}
    return BlockPlan(
        is_attention=True,
        units=heads,
        groups=groups,
        columns={name: runs[role] for name, role in roles.items() if role in runs},
        output=named["output"],
        partial=tuple(name for name, role in roles.items() if role == "head_norm"),
        joint_norms={name: named[sources[role]] for name, role in roles.items() if role in sources},
        # That code cuts one projection's output in three, by the config's numbers.
        settings="config" if "query_key_value" in named else "counts",
    )

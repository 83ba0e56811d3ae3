"""Sharding a model's attention by heads. The fused code, or else the model's own, then runs it on this rank's heads.

The model's code must take the number of heads from its projections' outputs, and read `head_dim` and
`num_key_value_groups` from the module, as transformers' does.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._random import Seeding
from tpembed.distributed._redistribution import Spans
from tpembed.models._attention import _cache, _norms
from tpembed.models._decoder._attention import attend, can_fuse, with_square_mask
from tpembed.models._decoder._family import Family
from tpembed.models._initialization import replace_module
from tpembed.models._plan import LINEAR_ROLES, ModelPlan, Role
from tpembed.models.families import family_of
from tpembed.nn import ColumnParallelLinear, RowParallelLinear
from tpembed.nn._block import Block, change_within, mark_fitted
from tpembed.nn._hooks import global_hook, has_hooks, has_patched_forward
from tpembed.nn._region import mix_in, run_region
from tpembed.nn._source import check_plain
from tpembed.ops.attention._heads import Heads, split_heads

# Parts of the names of transformers' attention functions, which treat each head alone. A name with a slash is a kernel.
_WITHOUT_MAPS, _WITH_MAPS = ("sdpa", "flash_attention", "paged|", "/"), (None, "eager", "flex_attention")


class ShardedAttention(Block):
    """A further base class of a model's attention. It makes that one sharded region, with one all-reduce each way."""

    _heads: Heads
    # The numbers over all ranks.
    _all_heads: int
    _all_key_value_heads: int
    # Whether the code cuts one projection's output in three, for which it must be told the numbers.
    _is_joined: bool
    # What the fused code knows of the model's family, and whether it runs in place of the model's own.
    _family: Family | None = None
    _fuses = _fp8 = False
    config: Any
    layer_idx: int

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        cache = _cache_in(args, kwargs)
        if getattr(cache, "offloading", False):
            # transformers 5.17 may prefetch a layer that is still being offloaded, if collectives hold the GPU back.
            cache.prefetch_stream.wait_stream(torch.accelerator.current_stream())
        gathered = self._is_changed() or self._needs_all_heads(cache, args, kwargs)
        self._set_way(gathered)
        if not has_dropout(self):
            return self._attend(hidden_states, cache, args, kwargs)
        with Seeding(self._layout, sharded=not gathered).during(self):
            return self._attend(hidden_states, cache, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if has_patched_forward(self) and self._is_changed():
            self._gather_cache(_cache_in(args, kwargs))
        return super().__call__(*args, **kwargs)

    def _attend(self, hidden_states: torch.Tensor, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stock_forward = super().forward
        if not self._gathered and self._fuses and can_fuse(self, hidden_states, args, kwargs):
            output = attend(self, hidden_states, kwargs)
        else:
            kwargs = with_square_mask(hidden_states, kwargs)
            if self._gathered:
                self._gather_cache(cache)
                return stock_forward(hidden_states, *args, **kwargs)
            output = run_region(self, lambda x: stock_forward(x, *args, **kwargs), hidden_states, self._layout)
        has_sole_head = self._all_key_value_heads == 1 and torch.is_grad_enabled()
        if has_sole_head and (layer := _cache.filled_layer(cache, self.layer_idx)) is not None:
            _cache.share_gradient(layer, self._layout)
        return output

    def _gather_cache(self, cache: Any) -> None:
        _cache.gather_heads(cache, self.layer_idx, self._heads, self._all_key_value_heads, self._layout)

    def _change(self) -> str | None:
        if has_patched_forward(self):
            return "it has a patched forward"
        if self._parameters or isinstance(self.__dict__.get("scaling"), torch.Tensor):
            return "it has been given a tensor of its own"
        function = _setting(self.config, "_attn_implementation_internal")
        if function in _WITH_MAPS:
            # Without attention maps, a hook on the block itself sees only what is replicated.
            if has_hooks(self):
                return "it has a hook, which sees the attention maps"
        elif function != "sdpa" and not any(part in function for part in _WITHOUT_MAPS):
            return f"its attention function is {function!r}"
        # A patch may treat the heads differently, or keep what it sees.
        patch = None if self._family is None else self._family.attention_code.patch()
        return change_within(self._modules) or global_hook() or patch

    def _needs_all_heads(self, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call's arguments, besides the hidden states, need the gathered way."""
        if kwargs.get("output_attentions", _setting(self.config, "_output_attentions")):
            return True
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim == 4 and mask.shape[1] == self._all_heads > 1:
            return True
        layer = _cache.filled_layer(cache, self.layer_idx)
        if layer is not None and _cache.needs_all_heads(layer, self._all_key_value_heads):
            return True
        return torch.is_grad_enabled() and _any_requires_grad((*args, *kwargs.values()))

    def _switch(self, gathered: bool) -> None:
        """Set the numbers of heads that the model's code reads."""
        super()._switch(gathered)
        own = len(self._heads.queries), len(self._heads.key_values)
        heads, key_value_heads = (self._all_heads, self._all_key_value_heads) if gathered else own
        self.num_key_value_groups = heads // key_value_heads
        if self._is_joined:
            config = self.config._config if isinstance(self.config, _RankConfig) else self.config
            self.config = config if gathered else _RankConfig(config, self._heads)
            self.num_key_value_heads = key_value_heads


def _setting(config: Any, name: str) -> Any:
    """The private attribute behind a property of the config, whose own `__getattribute__` takes microseconds."""
    config = config._config if type(config) is _RankConfig else config
    return getattr(config, name) if torch.compiler.is_compiling() else object.__getattribute__(config, name)


def _cache_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its keyword depends on the version of transformers. Passed by position, it follows the mask."""
    for cache in (kwargs.get("cache"), kwargs.get("past_key_values"), *args[2:]):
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


def has_dropout(attention: nn.Module) -> bool:
    return getattr(attention, "attention_dropout", 0) > 0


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


def shard(attention: Any, roles: dict[str, Role], layout: Layout) -> None:
    (output,) = (getattr(attention, name) for name, role in roles.items() if role == "output")
    head_dim, heads = attention.head_dim, output.in_features // attention.head_dim
    key_value_heads = heads // attention.num_key_value_groups
    split = split_heads(heads, key_value_heads, layout.size)
    own = split[layout.rank]
    for name, role in roles.items():
        child, spans = (
            getattr(attention, name),
            [_spans(role, each, heads, key_value_heads, head_dim) for each in split],
        )
        if role in LINEAR_ROLES:
            linear = (RowParallelLinear if role == "output" else ColumnParallelLinear).from_module(
                child, mesh=layout.mesh
            )
            linear._compute_with(spans)
            replace_module(attention, name, linear)
        elif role == "head_norm":
            _norms.shard_per_head(child, layout)
        else:
            counted = not own.spare if role == "query_norm" else own.first_sharer
            _norms.shard_over_heads(child, spans[layout.rank], counted, layout)
    mix_in(attention, ShardedAttention)
    attention._layout, attention._heads = layout, own
    attention._all_heads, attention._all_key_value_heads = heads, key_value_heads
    attention._is_joined = "query_key_value" in roles.values()
    attention._switch(gathered=False)
    mark_fitted(attention.modules())


def _spans(role: Role, own: Heads, heads: int, key_value_heads: int, head_dim: int) -> Spans:
    """The features of a child with this role that belong to a rank's heads."""

    def features(chosen: range, heads_before: int = 0) -> tuple[int, int]:
        return (heads_before + chosen.start) * head_dim, len(chosen) * head_dim

    if role == "query_key_value":
        return features(own.queries), features(own.key_values, heads), features(own.key_values, heads + key_value_heads)
    if role == "output" and own.spare:
        return ()
    return (features(own.key_values if role in ("key_value", "key_norm") else own.queries),)


class _RankConfig:
    """The model's config, whose later changes show through, with this rank's numbers of heads."""

    def __init__(self, config: Any, heads: Heads) -> None:
        self._config = config
        self.num_attention_heads, self.num_key_value_heads = len(heads.queries), len(heads.key_values)

    def __getattr__(self, name: str) -> Any:
        # Copying asks for special methods before there is a config.
        if name == "_config" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._config, name)

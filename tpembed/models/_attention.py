"""Sharding a model's attention by heads. The model's own code goes on running it, on this rank's heads.

That code must take the number of heads from its projections' outputs, and read `head_dim` and `num_key_value_groups`
from the module, as transformers' does.
"""

from typing import Any

import torch
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._random import Seeding
from tpembed.distributed._redistribution import Spans
from tpembed.models import _attention_norms
from tpembed.models._initialization import replace_module
from tpembed.models._plan import LINEAR_ROLES, ModelPlan, Role
from tpembed.models.families import family_of
from tpembed.nn import ColumnParallelLinear, RowParallelLinear
from tpembed.nn._base import ShardedModule
from tpembed.nn._region import mix_in, run_region
from tpembed.nn._source import check_plain
from tpembed.ops.attention._heads import Heads, split_heads


class ShardedAttention(ShardedModule):
    """A further base class of a model's attention. It makes that one sharded region, with one all-reduce each way."""

    _heads: Heads

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Here and not in `forward`, which the user may replace.
        if not has_dropout(self):
            return super().__call__(*args, **kwargs)
        with Seeding(self._layout, sharded=True).during(self):
            return super().__call__(*args, **kwargs)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if getattr(cache := kwargs.get("past_key_values"), "offloading", False):
            # transformers 5.17 may prefetch a layer that is still being offloaded, if collectives hold the GPU back.
            cache.prefetch_stream.wait_stream(torch.accelerator.current_stream())  # type: ignore[union-attr]
        stock_forward = super().forward
        return run_region(self, lambda x: stock_forward(x, *args, **kwargs), hidden_states, self._layout)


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
                    _attention_norms.check_norm_over_heads(attention.get_submodule(name), name)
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
            _attention_norms.shard_per_head(child, layout)
        else:
            counted = not own.spare if role == "query_norm" else own.first_sharer
            _attention_norms.shard_over_heads(child, spans[layout.rank], counted, layout)
    mix_in(attention, ShardedAttention)
    attention._layout, attention._heads = layout, own
    attention.num_key_value_groups = len(own.queries) // len(own.key_values)
    if "query_key_value" in roles.values():
        # Code that cuts one projection's output in three must be told the numbers.
        attention.config = _RankConfig(attention.config, own)
        attention.num_key_value_heads = len(own.key_values)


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

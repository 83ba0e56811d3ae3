"""Which units of a block each rank computes, and what the block's own code must be told about them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from tpembed.distributed._layout import Layout
from tpembed.distributed._redistribution import Spans
from tpembed.models._plan import BlockPlan, Run
from tpembed.nn._hooks import BlindHook
from tpembed.ops.attention._heads import Heads, split_heads

# The attributes in which models keep their numbers of units and of key-value heads, and the features of all of those.
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "attention_heads")
_UNIT_COUNTS = (*HEAD_COUNTS, "intermediate_size")
_GROUP_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_heads")
_UNIT_WIDTHS = ("split_size", "all_head_size", "embed_dim", "hidden_size", "n_embd", "dim", "q_size")
_GROUP_WIDTHS = ("kv_dim", "kv_size")


def split_units(plan: BlockPlan, ranks: int) -> list[Heads]:
    """Each rank's units. An MLP's features are split as its weights are stored."""
    if plan.is_attention:
        return split_heads(plan.units, plan.groups, ranks)
    spans = [Layout(None, rank, ranks).span(plan.units) for rank in range(ranks)]
    return [Heads(range(start, start + length), range(start, start + length)) for start, length in spans]


def spans_of(runs: tuple[Run, ...], plan: BlockPlan, own: Heads) -> Spans:
    """The features of a projection that belong to a rank's units."""
    chosen = [own.queries if run.count == plan.units else own.key_values for run in runs]
    return tuple(
        (run.start + units.start * run.width, len(units) * run.width) for run, units in zip(runs, chosen, strict=True)
    )


def own_settings(block: Any, plan: BlockPlan, own: Heads) -> dict[str, Any]:
    """The attributes that a block with all its units needs in order to compute only these."""
    units, groups = (len(own.queries), plan.units), (len(own.key_values), plan.groups)

    def scaled(owner: Any, names: tuple[str, ...], part: int, whole: int, exact: bool) -> dict[str, int]:
        values = {name: value for name in names if type(value := getattr(owner, name, None)) is int}
        return {
            name: value // whole * part
            for name, value in values.items()
            if (value == whole if exact else value % whole == 0)
        }

    def counts(owner: Any) -> dict[str, int]:
        return scaled(owner, _UNIT_COUNTS, *units, True) | scaled(owner, _GROUP_COUNTS, *groups, True)

    settings: dict[str, Any] = counts(block)
    if hasattr(block, "num_key_value_groups") and plan.is_attention:
        settings["num_key_value_groups"] = units[0] // groups[0]
    if plan.settings != "counts":
        settings |= scaled(block, _UNIT_WIDTHS, *units, False) | scaled(block, _GROUP_WIDTHS, *groups, False)
    if plan.settings in ("config", "input") and hasattr(block, "config"):
        settings["config"] = RankConfig(block.config, counts(block.config))
    return settings


def call_on_narrow_input(
    block: Any, plan: BlockPlan, own: Heads, forward: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """For code that takes the width of all heads from its input, as nanoGPT's does. Its projections get all of `x`."""
    widening = _Widening(x[..., : x.shape[-1] // plan.units * len(own.queries)], x)
    with ExitStack() as hooks:
        for name in plan.columns:
            hooks.enter_context(getattr(block, name).register_forward_pre_hook(widening))
        return forward(widening.narrow, *args, **kwargs)


class _Widening(BlindHook):
    def __init__(self, narrow: Tensor, whole: Tensor) -> None:
        self.narrow, self._whole = narrow, whole

    def __call__(self, _: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self._whole if each is self.narrow else each for each in args)


class RankConfig:
    """The model's config, whose later changes show through, with this rank's numbers of heads."""

    def __init__(self, config: Any, counts: dict[str, int]) -> None:
        vars(self).update(counts, _config=config)

    def __getattr__(self, name: str) -> Any:
        # Copying asks for special methods before there is a config.
        if name == "_config" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._config, name)

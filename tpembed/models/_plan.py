"""`ModelPlan`: which module of a model has which role. It is data, and `_parallelize.py` applies it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import permutations
from typing import Literal, NamedTuple

from torch import nn

from tpembed.nn._mlp_source import GATE_UP, PROJECTIONS

# What a child of an attention module is. The role decides how its parameters are split and their gradients summed.
#   query, key_value    A linear layer whose outputs are these heads, one after another.
#   query_key_value     A linear layer whose outputs are the query heads, then the key heads, then the value heads.
#   output              A linear layer whose inputs are the query heads.
#   head_norm           A module that treats each head alone. Its parameters are replicated.
#   query_norm, key_norm  An RMSNorm over all these heads together.
Role = Literal["query", "key_value", "query_key_value", "output", "head_norm", "query_norm", "key_norm"]
LINEAR_ROLES = ("query", "key_value", "query_key_value", "output")


class Run(NamedTuple):
    """Outputs of a projection, from `start` on: `width` for each of `count` units."""

    start: int
    width: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True, kw_only=True)
class BlockPlan:
    """How attention or an MLP is split into units, which are heads or intermediate features. Strings name children."""

    is_attention: bool
    units: int
    # The number of key-value heads. Each serves equally many units.
    groups: int
    # The projections that are split by their outputs, in the order of their calls, and the one that takes all units.
    columns: dict[str, tuple[Run, ...]]
    output: str
    # Replicated modules that treat each unit alone, and RMSNorms over all outputs of a projection.
    partial: tuple[str, ...] = ()
    joint_norms: dict[str, str] = field(default_factory=dict)
    # Replicated projections whose outputs, from this one on, every head uses.
    shared_from: dict[str, int] = field(default_factory=dict)
    # The block's own parameters with a row for each head. They stay replicated.
    per_head: tuple[str, ...] = ()
    # What the code must be told about a rank's units. Each level includes those before it.
    settings: Literal["counts", "widths", "config", "input"] = "counts"
    # Whether a cache gets a rank's own heads, and whether the units draw random numbers in training.
    caches_heads: bool = True
    draws: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerPlan:
    """The form of a family's decoder layers. Each of their two branches computes `x + scale * after(block(before(x)))`.

    Strings name a layer's children or attributes, unless the comment says whose.
    """

    attention: str = "self_attn"
    mlp: str = "mlp"
    # Whether that is a mixture of experts, which runs the model's own code around its router.
    has_experts: bool = False
    # The children of that mixture which only weigh its experts.
    routers: tuple[str, ...] = ("gate", "router", "shared_expert_gate")
    # For attention's branch, and then the MLP's. `before` and `after` are RMSNorms, and dropout follows `after`.
    before: tuple[str | None, str | None] = ("input_layernorm", "post_attention_layernorm")
    after: tuple[str | None, str | None] = (None, None)
    dropout: tuple[str | None, str | None] = (None, None)
    scale: str | None = None

    # The norms' attribute with their epsilon, and what they add to their weight.
    epsilon: str = "variance_epsilon"
    norm_offset: float = 0.0
    # Whether a norm's result has its weight's dtype, where that is wider than its input's.
    norm_widens: bool = True

    # Which layers have the config's `sliding_window`: all, or those that its `layer_types` say.
    windows: Literal["none", "all", "by_type"] = "none"
    # Attention's attributes: the cap on its scores, and whether it has RoPE.
    softcap: str | None = None
    uses_rope: str | None = None
    # Whether each of the config's `layer_types` has angles of its own.
    rope_by_type: bool = False
    # The decoder's attribute by which it multiplies the embeddings.
    embedding_multiplier: str | None = None
    # Whether the decoder has code of its own around its layers, as for images' positions. That and its mask then stay.
    has_own_decoder: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """Modules are named by their paths, as `named_modules` gives them. Whatever has no role stays replicated."""

    # The module that runs the embedding and the layers. Known only in transformers' models.
    decoder: str | None = None
    embedding: str | None = None
    # Further tables with a row for each token, such as Gemma 4's for its layers.
    more_embeddings: tuple[str, ...] = ()
    head: str | None = None

    mlps: tuple[str, ...] = ()
    # The names of the gate, up and down projections.
    projections: tuple[str, ...] = PROJECTIONS

    # Modules that hold the stacked weights of a layer's experts.
    experts: tuple[str, ...] = ()

    attentions: tuple[str, ...] = ()
    attention_roles: dict[str, Role] = field(default_factory=dict)
    layer: LayerPlan | None = None
    fuse_layers: bool = True
    cuda_graphs: bool = True
    # `None` leaves the choice to each call's shape.
    sequence_parallel: bool | None = None

    # Attention and MLPs that were found by trying their code, and single linear layers that the user has named.
    blocks: dict[str, BlockPlan] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()

    # How a call with labels gets the fused loss: from the decoder and the head, as the next three fields say, or within
    # the model's own `forward`.
    loss: Literal["by_parts", "within_forward"] | None = None
    # The config's fields by which the model divides its logits, and at which it then caps them.
    logit_divisor: str | None = None
    logit_softcap: str | None = None
    # The class in `transformers.modeling_outputs` that the model returns.
    output_class: str = "CausalLMOutputWithPast"
    # What stays replicated against expectation, and why, for `summary`.
    replicated: dict[str, str] = field(default_factory=dict)

    def embeddings(self) -> list[str]:
        return [path for path in (self.embedding, *self.more_embeddings) if path is not None]

    def paths(self) -> list[str]:
        parts = (
            *self.embeddings(),
            self.head,
            *self.mlps,
            *self.experts,
            *self.attentions,
            *self.blocks,
            *self.columns,
            *self.rows,
        )
        return [path for path in parts if path is not None]

    def linear_layers(self) -> set[str]:
        """The paths of all that are sharded, except the head."""
        names = [name for name, role in self.attention_roles.items() if role in LINEAR_ROLES]
        return {
            *(f"{path}.{name}" for path in self.mlps for name in (*self.projections, GATE_UP)),
            *(f"{path}.{name}" for path in self.attentions for name in names),
            *(f"{path}.{name}" for path, block in self.blocks.items() for name in (*block.columns, block.output)),
            *self.columns,
            *self.rows,
        }

    def is_tied(self, model: nn.Module) -> bool:
        if self.embedding is None or self.head is None:
            return False
        return model.get_submodule(self.embedding).weight is model.get_submodule(self.head).weight

    def check_ties(self, model: nn.Module) -> None:
        parameters = list(model.named_parameters(remove_duplicate=False))
        uses = Counter(id(parameter) for _, parameter in parameters)
        if self.is_tied(model):
            uses[id(model.get_parameter(f"{self.head}.weight"))] -= 1
        replaced = {id(parameter) for path in self.paths() for parameter in model.get_submodule(path).parameters()}
        if shared := [name for name, parameter in parameters if id(parameter) in replaced and uses[id(parameter)] > 1]:
            raise NotImplementedError(
                f"of the parts to shard, only the head and the embedding may be tied, and only to each other, "
                f"but {', '.join(shared)} share weights; leave them out, and name other layers with columns= and rows="
            )


def plan_from_names(
    model: nn.Module,
    embedding: str | None,
    head: str | None,
    projections: Sequence[str],
    **lists: str | Sequence[str],
) -> ModelPlan:
    """The plan for the parts that a user has named. `lists` are `mlps`, `attention`, `columns` and `rows`."""

    def find(argument: str, pattern: object) -> list[str]:
        if not isinstance(pattern, str):
            kind = type(pattern).__name__
            raise TypeError(f"{argument} takes a module's name, as named_modules gives it, not a {kind}")
        if not (found := matches(model, pattern)):
            hint = "; a * stands for one part of a name, and matches no dot" if "*" in pattern else ""
            raise ValueError(f"{argument}={pattern!r} names no submodule of {type(model).__name__}{hint}")
        return found

    def find_one(argument: str, pattern: str | None) -> str | None:
        if pattern is None:
            return None
        first, *others = find(argument, pattern)
        if others:
            raise ValueError(f"{argument}={pattern!r} must name one module, but it names {first} and {others[0]}")
        return first

    def find_all(argument: str) -> tuple[str, ...]:
        patterns = given if isinstance(given := lists[argument], list | tuple) else [given]
        return tuple(dict.fromkeys(path for pattern in patterns for path in find(argument, pattern)))

    plan = ModelPlan(
        mlps=find_all("mlps"),
        attentions=find_all("attention"),
        columns=find_all("columns"),
        rows=find_all("rows"),
        embedding=find_one("embedding", embedding),
        head=find_one("head", head),
        projections=tuple(projections),
    )
    for outer, inner in permutations(plan.paths(), 2):
        if f"{inner}.".startswith(f"{outer}."):
            raise ValueError(f"{inner} is named twice, or lies within another part")
    return plan


def matches(model: nn.Module, pattern: str) -> list[str]:
    """The paths that fit. A wildcard matches within one component, so `blocks.*` is not also what the blocks hold."""
    wanted = pattern.split(".")
    paths = [path.split(".") for path, _ in model.named_modules(remove_duplicate=False) if path]
    return [".".join(path) for path in paths if len(path) == len(wanted) and all(map(fnmatchcase, path, wanted))]

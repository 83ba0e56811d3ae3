"""The fused way through a model's decoder, and the comparison with the model's own code that comes before it.

| Level     | Fuses                                     | Runs the model's own code when                        |
| --------- | ----------------------------------------- | ----------------------------------------------------- |
| Decoder   | Masks, padding and the last norm          | Any layer does, or the call asks for more than usual  |
| Layer     | Residual adds and norms                   | One of its children has a hook or has been changed    |
| Attention | Q, K and V, their norms and RoPE          | One of its children has, or the cache holds a past    |
"""

import copy
import math
from types import MethodType
from typing import Any

import torch
from torch import nn

from tpembed.distributed._ranks import Ranks
from tpembed.models import _adapters
from tpembed.models._decoder._attention import FusedAttention
from tpembed.models._decoder._family import Family
from tpembed.models._decoder._forward import (
    change_in_decoder,
    decoder_forward,
    family_of_layers,
    own_attention,
    reading_only,
)
from tpembed.models._decoder._layer import FusedLayer
from tpembed.models._decoder._replay import REPLAYER, is_replayed
from tpembed.models._decoder._split._choice import Splitting
from tpembed.models._decoder._split._choice import obstacle as obstacle_to_splitting
from tpembed.models._plan import ModelPlan
from tpembed.nn._base import ShardedModule
from tpembed.nn._block import Block, TwoWays, mark_fitted
from tpembed.nn._mixins import mix_in, unmixed

__all__ = [
    "REPLAYER",
    "Splitting",
    "decoder_forward",
    "describe",
    "describe_splitting",
    "family_of_layers",
    "fuse",
    "fuse_new_parts",
    "is_replayed",
    "reading_only",
    "split_alike",
]

# For each decoder class and tiny config: the family, and why it cannot be fused if it cannot.
_families: dict[tuple[type, str], tuple[Family | None, str | None]] = {}


class _Unchanged(TwoWays):
    """Stands for `SwiGLUMLP` in the comparison. That has one of its own."""

    def _change(self) -> None:
        return None


def fuse(decoder: Any, plan: ModelPlan) -> str | None:
    """Give the decoder's stock layers and attention their further base classes. Returns what prevents that."""
    kind = next(each for each in type(decoder).__mro__ if "forward" in vars(each))
    config = _tiny(decoder.config)
    if (key := (kind, config.to_json_string(use_diff=False) + config._attn_implementation)) not in _families:
        _families[key] = _compared(kind, config, plan)
    family, obstacle = _families[key]
    if family is not None:
        _mix_in(decoder, family, fuses=obstacle is None and plan.fuse_layers)
    return obstacle if plan.fuse_layers else "fuse_layers=False"


def fuse_new_parts(decoder: Any) -> None:
    """Include the layers and adapters that a fused decoder has been given since `fuse`."""
    if (family := family_of_layers(decoder)) is not None:
        _mix_in(decoder, family, fuses=True)


def split_alike(model: nn.Module, replicas: Ranks) -> None:
    """Make the model's decoders take as many parts as they do on these replicas, whatever their batches."""
    for own in map(vars, model.modules()):
        if "_tpembed_splitting" in own:
            own["_tpembed_splitting"] = own["_tpembed_splitting"]._replace(replicas=replicas)


def _holds_shards(attention: nn.Module) -> bool:
    """As one does that the user has built around the projections of a sharded one."""
    return any(isinstance(each, ShardedModule) and each._layout.size > 1 for each in attention.modules())


def _mix_in(decoder: Any, family: Family, fuses: bool) -> None:
    for layer in [each for each in decoder.modules() if isinstance(each, family.layer_class)]:
        attention: Any = getattr(layer, family.plan.attention)
        if isinstance(attention, Block):
            vars(attention).update(_family=family, _fuses=fuses)
        elif fuses and type(attention) is family.attention_class and not _holds_shards(attention):
            vars(mix_in(attention, FusedAttention))["_family"] = family
        if isinstance(attention, FusedAttention):
            for child in attention.children():
                is_stock = unmixed(type(child)) in (nn.Linear, family.norm_class)
                mark_fitted([child] if is_stock else _adapters.library.plain_parts(child))
        if fuses:
            vars(attention).setdefault("_fp8", getattr(getattr(layer, family.plan.mlp), "fp8", False))
            if type(layer) is family.layer_class:
                vars(mix_in(layer, FusedLayer))["_family"] = family


def _compared(kind: Any, config: Any, plan: ModelPlan) -> tuple[Family | None, str | None]:
    """Run a tiny decoder of this class both ways, on the CPU. transformers' code changes often."""
    family = None
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        try:
            theirs = kind(config).float().eval()
            family = Family(theirs, plan)
            torch.default_generator.manual_seed(0)
            for parameter in theirs.parameters():
                parameter.normal_(std=1 if parameter.ndim == 1 else parameter.shape[1] ** -0.5)
            ours = copy.deepcopy(theirs)
            for layer in () if family.plan.has_experts else ours.layers:
                mix_in(getattr(layer, family.plan.mlp), _Unchanged)
            _mix_in(ours, family, fuses=True)
            ours.forward = MethodType(decoder_forward(kind), ours)
            hidden = torch.randn(2, 6, theirs.config.hidden_size, dtype=torch.float32)
            for positions in (None, torch.tensor([[0, 1, 0, 1, 2, 3]])):
                inputs = {"inputs_embeds": hidden, "position_ids": positions, "use_cache": positions is None}
                if not torch.allclose(ours(**inputs)[0], theirs(**inputs)[0], rtol=1e-3, atol=1e-3):
                    return family, f"{kind.__name__} computes something else than tpembed expects"
        except Exception as error:
            return family, f"tpembed could not compare {kind.__name__} with its fused form: {error!r}"
    return family, None


def _tiny(config: Any) -> Any:
    """The size of a head stays, since RoPE's settings may depend on it."""
    tiny = copy.deepcopy(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layers = min(config.num_hidden_layers, 4)
    sizes = {"vocab_size": 2, "hidden_size": 2 * head_dim, "intermediate_size": 4, "num_hidden_layers": layers}
    vars(tiny).update(sizes, num_attention_heads=2, num_key_value_heads=1, pad_token_id=None)
    vars(tiny).update(moe_intermediate_size=4, shared_expert_intermediate_size=4)
    vars(tiny).update(_experts_implementation_internal="eager", output_router_logits=False)
    if getattr(config, "sliding_window", None) is not None:
        tiny.sliding_window = 3
    if kinds := list(dict.fromkeys(getattr(config, "layer_types", None) or ())):
        tiny.layer_types = (kinds * layers)[:layers]
    tiny._attn_implementation = "sdpa" if config._attn_implementation == "sdpa" else "eager"
    return tiny


def describe(decoder: Any, obstacle: str | None) -> str:
    """Which way the decoder's layers take, for `summary`."""
    if (family := family_of_layers(decoder)) is None:
        return f"Decoder layers: not fused, because {obstacle or 'the model has not been called since it was copied'}"
    if change := change_in_decoder(decoder, family):
        return f"Decoder layers: fused only where nothing could tell, and with transformers' mask, because {change}"
    if reason := own_attention(decoder, family):
        return f"Decoder layers: fused, with transformers' attention function and mask, because {reason}"
    return "Decoder layers: fused"


def describe_splitting(decoder: Any) -> str:
    """Which calls of a sharded decoder have sequence parallelism, for `summary`."""
    splitting: Splitting | None = vars(decoder).get("_tpembed_splitting")
    if splitting is None:
        return "Sequence parallelism: off"
    family = family_of_layers(decoder)
    if family is None or change_in_decoder(decoder, family) or own_attention(decoder, family):
        return "Sequence parallelism: off, because the decoder runs its own code"
    if reason := obstacle_to_splitting(decoder, family, splitting.layout):
        return f"Sequence parallelism: off, because {reason}"
    one, two, most = splitting.thresholds(decoder.config, is_replayed(decoder))
    if math.isfinite(most):
        return "Sequence parallelism: only for small batches that are replayed, because there is little traffic to hide"
    return (
        f"Sequence parallelism: {f'from {one:,} tokens a call' if one > 1 else 'on'}, with overlap from {two:,} tokens"
    )

"""Finding the plan for a transformers model. The plans themselves are in `_entries.py`."""

import inspect
import sys
from dataclasses import replace
from typing import Any

from torch import nn

from tpembed.checkpoint._joined import Joins
from tpembed.models._plan import ModelPlan, matches
from tpembed.models.families._entries import FAMILIES
from tpembed.nn._mlp import joined_gate_up

_REMEDY = "name its parts with embedding=, mlps= and head="


def family_of(module: object) -> str | None:
    """The family whose own code the module's `forward` is. A subclass or a patch that replaces it has none."""
    if not isinstance(module, nn.Module):
        return None
    namespace = getattr(inspect.unwrap(type(module).forward), "__globals__", None)
    for name in FAMILIES:
        modeling = sys.modules.get(f"transformers.models.{name}.modeling_{name}")
        if modeling is not None and vars(modeling) is namespace:
            return name
    return None


def plan_for(model: Any) -> ModelPlan:
    """The plan of the model's family, with this model's paths."""
    kind, family = type(model).__name__, family_of(getattr(model, "base_model", None))
    if family is None:
        known = ", ".join(sorted(FAMILIES))
        raise NotImplementedError(f"parallelize knows transformers' {known} models, not {kind}; {_REMEDY}")
    entry = FAMILIES[family]
    decoder = model.base_model.get_submodule(entry.decoder)
    prefix = next(path for path, module in model.named_modules() if module is decoder)

    def found(*patterns: str) -> tuple[str, ...]:
        return tuple(f"{prefix}.{path}".lstrip(".") for each in patterns for path in matches(decoder, each))

    assert entry.embedding is not None and entry.head is not None
    if not (embeddings := found(entry.embedding)):
        raise NotImplementedError(f"parallelize knows only text models, not {kind}; {_REMEDY}")
    if getattr(decoder, "layerdrop", 0) > 0:
        raise NotImplementedError("layerdrop is not supported, since ranks that skip different layers cannot meet")
    has_head = getattr(model, entry.head, None) is not None
    if has_head and not _is_stock_language_model(model):
        raise NotImplementedError(f"{kind} has its own forward, which the fused loss would skip; {_REMEDY}")
    only_vocabulary = {"each decoder layer": f"tpembed shards only the embedding and the head of {family} models"}
    return replace(
        entry,
        decoder=prefix,
        embedding=embeddings[0],
        head=entry.head if has_head else None,
        mlps=found(*entry.mlps),
        attentions=found(*entry.attentions),
        replicated={} if entry.mlps or entry.attentions else only_vocabulary,
    )


def with_known_parts(plan: ModelPlan, model: nn.Module) -> ModelPlan:
    """Add to a user's plan what the families know of its parts, such as the text embedding of a vision model."""
    if plan.embedding is not None and (family := family_of(model.get_submodule(plan.embedding))):
        plan = replace(plan, embedding_scale=FAMILIES[family].embedding_scale)
    # By the config, as an export from a checkpoint goes by that to join the matrix again.
    entry = FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    return plan if entry is None else replace(plan, joined_gate_up=entry.joined_gate_up)


def joins_for(config: dict[str, Any]) -> Joins:
    """The matrices that `parallelize` splits in a model with this `config.json`."""
    entry = FAMILIES.get(config.get("model_type", ""))
    return {} if entry is None else joined_gate_up(entry.joined_gate_up, entry.projections)


def _is_stock_language_model(model: Any) -> bool:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    stock_base: Any = next(kind for kind in type(model.base_model).__mro__ if "forward" in vars(kind))
    stock = MODEL_FOR_CAUSAL_LM_MAPPING[stock_base.config_class]
    return type(model).forward is stock.forward and family_of(model) is not None and "forward" not in vars(model)

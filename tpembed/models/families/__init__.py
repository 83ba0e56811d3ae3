"""Finding the plan for a transformers model. The plans themselves are in `_entries.py`."""

import inspect
import sys
from dataclasses import replace
from typing import Any

from torch import nn

from tpembed._provenance import is_from
from tpembed.checkpoint._model import is_transformers_model
from tpembed.models._plan import ModelPlan, matches
from tpembed.models.families._entries import FAMILIES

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
    """What is known of a transformers language model without trying it: its decoder, and its family's entry."""
    kind = type(model).__name__
    if not _is_language_model(model):
        raise NotImplementedError(f"parallelize knows transformers' causal language models, not {kind}; {_REMEDY}")
    decoder = _decoder_of(model)
    entry = FAMILIES.get(family_of(decoder) or "")
    prefix = next(path for path, module in model.named_modules() if module is decoder)
    # With any other `forward`, the user's own code may rely on getting logits.
    is_stock = "forward" not in vars(model) and is_from(type(model).forward, ("transformers", "transformers_modules"))
    loss: Any = "within_forward" if is_stock and model.can_generate() else None

    def found(*patterns: str) -> tuple[str, ...]:
        return tuple(f"{prefix}.{path}".lstrip(".") for each in patterns for path in matches(decoder, each))

    if entry is None or not (embeddings := found(entry.embedding or "")):
        return ModelPlan(decoder=prefix, loss=loss)
    if getattr(decoder, "layerdrop", 0) > 0:
        raise NotImplementedError("layerdrop is not supported, since ranks that skip different layers cannot meet")
    head = next((path for path, module in model.named_modules() if module is model.get_output_embeddings()), None)
    is_plain = head == entry.head and decoder is model.base_model.get_submodule(entry.decoder or "")
    # GLM-4's config says whether queries and keys have norms.
    roles = {
        name: role
        for name, role in entry.attention_roles.items()
        if found(*(f"{each}.{name}" for each in entry.attentions))
    }
    return replace(
        entry,
        decoder=prefix,
        embedding=embeddings[0],
        head=head,
        mlps=found(*entry.mlps),
        attentions=found(*entry.attentions),
        attention_roles=roles,
        loss=entry.loss if loss and is_plain and _is_stock_language_model(model) else loss,
    )


def _is_language_model(model: Any) -> bool:
    if not is_transformers_model(model) or model.config.is_encoder_decoder:
        return False
    from transformers.models.auto import modeling_auto as auto

    types = (model.config.model_type, model.config.get_text_config().model_type)
    known = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return model.can_generate() or any(each in known for each in types)


def _decoder_of(model: Any) -> nn.Module:
    """The innermost model that holds the embedding of the tokens."""
    embedding = model.get_input_embeddings()
    holders = [each for each in model.modules() if is_transformers_model(each) and embedding in set(each.modules())]
    with_layers = [each for each in holders if any(isinstance(part, nn.ModuleList) for part in each.modules())]
    return (with_layers or [model])[-1]


def _is_stock_language_model(model: Any) -> bool:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    stock_base: Any = next(kind for kind in type(model.base_model).__mro__ if "forward" in vars(kind))
    stock = MODEL_FOR_CAUSAL_LM_MAPPING.get(stock_base.config_class, None)
    return stock is not None and type(model).forward is stock.forward and family_of(model) is not None

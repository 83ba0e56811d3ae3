"""The transformers models whose code tpembed knows: where their parts are, and what they do to their logits."""

from typing import Any

from torch import nn

from tpembed.integrations._parts import Parts

_GATED = ("gemma2", "gemma3", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")
_FAMILIES = (*_GATED, "gpt2", "opt")
_REMEDY = "name its parts with embedding=, mlps= and head="


def family_of(module: object) -> str | None:
    """The transformers model whose code this object's `forward` is."""
    package = type(module).forward.__module__.split(".") if isinstance(module, nn.Module) else []
    return package[2] if package[:2] == ["transformers", "models"] else None


def is_stock(module: nn.Module, *class_names: str) -> bool:
    """Whether the module's `forward` is that of a transformers class whose name ends in one of these."""
    owner = type(module).forward.__qualname__.removesuffix(".forward")
    return family_of(module) in _FAMILIES and owner.endswith(class_names)


def known_parts(model: Any) -> Parts:
    family = family_of(getattr(model, "base_model", None))
    if family not in _FAMILIES:
        raise NotImplementedError(
            f"parallelize knows transformers' {', '.join(sorted(_FAMILIES))} models, not {type(model).__name__}; "
            + _REMEDY
        )
    decoder = decoder_of(model)
    embedding = getattr(decoder, "wte" if family == "gpt2" else "embed_tokens", None)
    if embedding is None:
        raise NotImplementedError(f"parallelize knows only text models, not {type(model).__name__}; {_REMEDY}")
    if getattr(decoder, "layerdrop", 0) > 0:
        raise NotImplementedError("layerdrop is not supported, since ranks that skip different layers cannot meet")
    path_of = {module: path for path, module in model.named_modules()}
    parts = Parts(embedding=path_of[embedding], decoder=path_of[decoder])
    if getattr(model, "lm_head", None) is not None:
        if not is_stock(model, "ForCausalLM", "LMHeadModel") or "forward" in model.__dict__:
            raise NotImplementedError(
                f"{type(model).__name__} has its own forward, which the fused loss would skip; {_REMEDY}"
            )
        parts.head = "lm_head"
    if family in _GATED:
        parts.mlps = [path_of[layer.mlp] for layer in decoder.layers]
        parts.attentions = [path_of[layer.self_attn] for layer in decoder.layers]
    else:
        parts.left_alone["each decoder layer"] = f"tpembed shards only the embedding and the head of {family} models"
    return parts


def decoder_of(model: Any) -> Any:
    """The module whose last hidden state the head takes."""
    return model.base_model.decoder if family_of(model.base_model) == "opt" else model.base_model


def logit_transform(family: str | None, config: Any) -> dict[str, Any]:
    """What the causal language model does between its head and its loss, as arguments for the fused loss."""
    if family in ("gemma2", "gemma3"):
        return {"softcap": config.final_logit_softcapping}
    return {"logit_scale": 1 / config.logits_scaling} if family == "granite" else {}

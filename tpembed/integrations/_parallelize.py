"""Turning a Llama-family Hugging Face model into a tensor-parallel one."""

import logging
from collections import Counter
from typing import Any, TypeVar

import torch
from torch import nn

from tpembed.distributed._collectives import from_first_rank
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._random import seed_dropout
from tpembed.distributed._replicas import ShardedModule, keep_gradients_equal
from tpembed.integrations import _attention, _model_methods
from tpembed.nn import SwiGLUMLP, VocabParallelEmbedding, VocabParallelLMHead
from tpembed.nn._base import check_plain
from tpembed.nn._embedding import check_embedding
from tpembed.nn._mlp_source import mlp_activation

_Model = TypeVar("_Model", bound=nn.Module)
_logger = logging.getLogger("tpembed")

# Their causal language models hand the head's output to the loss unchanged, so the two can be fused.
_FAMILIES = ("llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")


def parallelize(
    model: _Model,
    mesh: MeshLike = None,
    *,
    attention: bool = True,
    logits: str = "auto",
    recompute: bool = False,
    fp8: bool = False,
    dedupe: bool = False,
    fuse_grad_accumulation: bool = False,
) -> _Model:
    """Replace a model's embedding, MLPs and head by tpembed's, and shard its attention. In place, on every rank.

    The model ends up on the mesh's device, with the weights that it has on the first TP rank. Ties and state-dict keys
    stay as they are. Parameters are replaced, so build the optimizer afterwards. A model that cannot be reproduced
    exactly is refused, and left untouched.

    Args:
        attention: Whether to shard attention, where the ranks divide its query and key-value heads.
        logits: When a call with labels also returns logits: in eval mode (`"auto"`), `"always"` or `"never"`.
        recompute, fp8: As for `SwiGLUMLP`.
        dedupe, fuse_grad_accumulation: As for `VocabParallelEmbedding`.
    """
    if logits not in ("auto", "always", "never"):
        raise ValueError(f"logits must be 'auto', 'always' or 'never', not {logits!r}")
    lookup = {"dedupe": dedupe, "fuse_grad_accumulation": fuse_grad_accumulation}
    with _model_methods.input_gradient_hooks_lifted(model):
        _parallelize(model, Layout.of(mesh), attention, logits, {"recompute": recompute, "fp8": fp8}, lookup)
    return model


def _parallelize(
    model: nn.Module, layout: Layout, attention: bool, logits: str, mlp_options: dict[str, Any], lookup: dict[str, Any]
) -> None:
    backbone, head = _checked_parts(model)
    activations = [mlp_activation(layer.mlp, f"the MLP of layer {i}") for i, layer in enumerate(backbone.layers)]
    attentions = [layer.self_attn for layer in backbone.layers]
    shards_attention = attention and layout.size > 1
    if shards_attention and (obstacle := _attention.obstacle_to_sharding(attentions, backbone.config, layout.size)):
        shards_attention = False
        if torch.distributed.get_rank() == 0:
            _logger.warning("tpembed: attention stays replicated, because %s", obstacle)

    # Nothing below may refuse.
    tied = head is not None and head.weight is backbone.embed_tokens.weight
    _replace(
        backbone, "embed_tokens", VocabParallelEmbedding.from_module(backbone.embed_tokens, mesh=layout.mesh, **lookup)
    )
    if head is not None:
        _replace(model, "lm_head", VocabParallelLMHead.from_module(head, mesh=layout.mesh))
        if tied:
            model.get_submodule("lm_head").weight = backbone.embed_tokens.weight
    for layer, activation in zip(backbone.layers, activations, strict=True):
        mlp = SwiGLUMLP.from_module(layer.mlp, activation=activation, mesh=layout.mesh, **mlp_options)
        _replace(layer, "mlp", mlp)
        if shards_attention:
            _attention.shard(layer.self_attn, layout)
        if layout.mesh is not None and layer.self_attn.attention_dropout > 0:
            seed_dropout(layer.self_attn, layout, shards_attention)
    if layout.mesh is not None:
        _replicate_the_rest(model, layout)
        keep_gradients_equal(model, layout)
    _model_methods.adapt(model, layout, None if head is None else logits, shards_attention)


def _checked_parts(model: nn.Module) -> tuple[Any, Any]:
    """The decoder, and the language-model head if there is one."""
    if any(isinstance(module, ShardedModule) for module in model.modules()):
        raise ValueError("the model is already parallelized")
    backbone: Any = getattr(model, "base_model", None)
    if _family(backbone) not in _FAMILIES:
        raise NotImplementedError(
            f"parallelize knows transformers' {', '.join(_FAMILIES)} models, not {type(model).__name__}; "
            "in other models, replace layers with their from_module"
        )
    check_embedding(backbone.embed_tokens, "embed_tokens")
    head = getattr(model, "lm_head", None)
    if head is not None:
        if _family(model) not in _FAMILIES or "forward" in model.__dict__:
            raise NotImplementedError(f"{type(model).__name__} has its own forward, which the fused loss would skip")
        check_plain(head, nn.Linear, "lm_head")

    parameters = list(model.named_parameters(remove_duplicate=False))
    uses = Counter(id(parameter) for _, parameter in parameters)
    if head is not None and head.weight is backbone.embed_tokens.weight:
        uses[id(head.weight)] -= 1
    if shared := [name for name, parameter in parameters if uses[id(parameter)] > 1]:
        raise NotImplementedError(f"only the head and the embedding may be tied, but so are {', '.join(shared)}")
    return backbone, head


def _family(model: object) -> str | None:
    """The transformers model whose code this object's `forward` is."""
    package = getattr(type(model), "forward", model).__module__.split(".") if isinstance(model, nn.Module) else []
    return package[2] if package[:2] == ["transformers", "models"] else None


def _replace(parent: nn.Module, name: str, replacement: nn.Module) -> None:
    _model_methods.copy_initialized_marks(parent.get_submodule(name), replacement)
    setattr(parent, name, replacement)


@torch.no_grad()
def _replicate_the_rest(model: nn.Module, layout: Layout) -> None:
    device = layout.device(None)
    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.p > 0:
            seed_dropout(module, layout, sharded=False)
        for parameter in module.parameters(recurse=False):
            if type(parameter) is nn.Parameter and not parameter.is_meta:
                parameter.data = from_first_rank(parameter.data.to(device), layout)
        for buffer in module.buffers(recurse=False):
            if not buffer.is_meta:
                buffer.data = buffer.data.to(device)

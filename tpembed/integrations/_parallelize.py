"""Turning a whole model into a tensor-parallel one."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

from tpembed.distributed._agreement import model_settings
from tpembed.distributed._comparison import ranks_agree
from tpembed.distributed._debug import check_ranks, debug_requested
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._ranks import Ranks
from tpembed.distributed._replicated import replicate_the_rest
from tpembed.distributed._sharded_module import ShardedModule
from tpembed.integrations import _attention, _families, _gemma, _lora, _model_methods, _phi3
from tpembed.integrations._configs import config_settings
from tpembed.integrations._dropout import seed_replicated_dropout
from tpembed.integrations._initialization import copy_initialized_marks
from tpembed.integrations._input_hooks import input_gradient_hooks_lifted
from tpembed.integrations._late_adapters import check_late_adapters
from tpembed.integrations._parts import Parts, named_parts
from tpembed.nn import SwiGLUMLP, VocabParallelEmbedding, VocabParallelLMHead
from tpembed.nn._base import check_plain
from tpembed.nn._embedding import check_embedding
from tpembed.nn._mlp_source import PROJECTIONS, mlp_activation

_Model = TypeVar("_Model", bound=nn.Module)
_logger = logging.getLogger("tpembed")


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
    sequence_parallel: bool = False,
    embedding: str | None = None,
    mlps: str | Sequence[str] = (),
    head: str | None = None,
    projections: Sequence[str] = PROJECTIONS,
) -> _Model:
    """Replace a model's embedding, MLPs and head by tpembed's, and shard its attention. In place, on every rank.

    The model ends up on the mesh's device, with the weights that it has on the first TP rank. Ties stay as they are.
    Parameters are replaced, so build the optimizer afterwards. A model that cannot be reproduced exactly is refused,
    and left untouched, as is one whose shapes or settings differ between the mesh's ranks. It may have PEFT's LoRA
    adapters.

    Args:
        attention: Whether to shard attention, where the ranks divide its query and key-value heads.
        logits: When a call with labels also returns logits: in eval mode (`"auto"`), `"always"` or `"never"`.
        recompute, fp8: As for `SwiGLUMLP`.
        dedupe, fuse_grad_accumulation: As for `VocabParallelEmbedding`.
        sequence_parallel: Refused, since a model's own code expects whole sequences.
        embedding, mlps, head: For any other model, its parts as `named_modules` names them; `*` is a wildcard. Only
            these are replaced, and the model's `forward` stays its own.
        projections: What those MLPs call their gate, up and down projections.
    """
    layout = Layout.of(mesh)
    with ExitStack() as lifted:
        with ranks_agree("parallelize", Ranks.peers_and_replicas(mesh).exchange) as settings:
            _check_arguments(model, logits, sequence_parallel)
            base = _lora.base_model(model)
            if embedding is None and head is None and not mlps:
                parts = _families.known_parts(base)
            else:
                parts = named_parts(base, embedding, mlps, head, projections)
            adapters = _lora.Adapters(base, parts, fp8)
            settings.update(attention=attention, logits=logits, recompute=recompute, fp8=fp8, dedupe=dedupe)
            settings.update(fuse_grad_accumulation=fuse_grad_accumulation, TPEMBED_DEBUG=debug_requested())
            settings.update(config_settings(base) | model_settings(model))
            lifted.enter_context(input_gradient_hooks_lifted(base))
            lifted.enter_context(adapters.lifted())
            activations = _check(base, parts)
            _choose_attention(base, parts, layout, attention)
            settings.update(_plan(parts, activations))

        # Nothing below may refuse.
        _replace_vocabulary(base, parts, layout, {"dedupe": dedupe, "fuse_grad_accumulation": fuse_grad_accumulation})
        for path, activation in zip(parts.mlps, activations, strict=True):
            source, kind = _mlp_source(base, path)
            options: dict[str, Any] = {"activation": activation, "recompute": recompute, "fp8": fp8}
            mlp = kind.from_module(source, projections=parts.projections, mesh=layout.mesh, **options)
            _replace(base, path, source, mlp)
        for path in parts.attentions:
            _attention.shard(base.get_submodule(path), layout)
    adapters.fit_to_shards(layout)
    replicate_the_rest(base, layout)
    seed_replicated_dropout(base, parts, layout)
    fuses_loss = parts.decoder is not None and parts.head is not None
    _model_methods.adapt(base, layout, logits if fuses_loss else None, bool(parts.attentions))
    base.register_forward_pre_hook(check_late_adapters)
    vars(base).update(_tpembed_parts=parts, _tpembed_layout=layout)
    if debug_requested():
        check_ranks(model, mesh)
    return model


def _check_arguments(model: object, logits: str, sequence_parallel: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if logits not in ("auto", "always", "never"):
        raise ValueError(f"logits must be 'auto', 'always' or 'never', not {logits!r}")
    if sequence_parallel:
        raise NotImplementedError(
            "sequence_parallel=True is not supported on a whole model, whose positions, masks and attention need the "
            "whole sequence; build the model from tpembed's layers, which take that option"
        )
    if any(isinstance(module, ShardedModule) for module in model.modules()):
        raise ValueError("the model is already parallelized")


def _plan(parts: Parts, activations: list[str]) -> dict[str, object]:
    """What is about to be done, for the ranks to compare."""
    return {
        "embedding": parts.embedding,
        "head": parts.head,
        "projections": parts.projections,
        **{f"the fused activation of {path}": name for path, name in zip(parts.mlps, activations, strict=True)},
        "the order of the MLPs": parts.mlps,
        "the number of attention modules to shard": len(parts.attentions),
    }


def _check(model: Any, parts: Parts) -> list[str]:
    """Refuse what cannot be reproduced, and return each MLP's activation."""
    if parts.embedding is not None:
        check_embedding(_embedding_source(model, parts.embedding), parts.embedding)
    if parts.head is not None:
        check_plain(model.get_submodule(parts.head), nn.Linear, parts.head)
    activations = [
        mlp_activation(_mlp_source(model, path)[0], path, projections=parts.projections) for path in parts.mlps
    ]
    parts.check_ties(model)
    return activations


def _choose_attention(model: Any, parts: Parts, layout: Layout, wanted: bool) -> None:
    """Leave in `parts` only attention that is to be sharded."""
    if not parts.attentions or layout.size == 1:
        parts.attentions = []
        return
    attentions = [model.get_submodule(path) for path in parts.attentions]
    obstacle = _attention.obstacle_to_sharding(attentions, model.config, layout.size) if wanted else "attention=False"
    if obstacle:
        parts.attentions, parts.left_alone["attention"] = [], obstacle
        if wanted and torch.distributed.get_rank() == 0:
            _logger.warning("tpembed: attention stays replicated, because %s", obstacle)


def _embedding_source(model: Any, path: str) -> nn.Embedding:
    embedding = model.get_submodule(path)
    return _gemma.without_scale(embedding, path) if _gemma.is_scaled(embedding) else embedding


def _mlp_source(model: nn.Module, path: str) -> tuple[nn.Module, type[SwiGLUMLP]]:
    """The MLP in Llama's form, and the class that replaces it."""
    mlp = model.get_submodule(path)
    return (_phi3.Halves(mlp, path), _phi3.SplitMLP) if _phi3.is_joined(mlp, model) else (mlp, SwiGLUMLP)


def _replace_vocabulary(model: Any, parts: Parts, layout: Layout, options: dict[str, Any]) -> None:
    tied = parts.tied(model)
    if parts.embedding is not None:
        source, kind = model.get_submodule(parts.embedding), VocabParallelEmbedding
        if _gemma.is_scaled(source):
            kind, options = _gemma.ScaledEmbedding, {**options, "scale": _gemma.scale_of(source)}
        embedding = kind.from_module(_embedding_source(model, parts.embedding), mesh=layout.mesh, **options)
        if isinstance(embedding, _gemma.ScaledEmbedding):
            embedding._initial_scale = source.scalar_embed_scale
        _replace(model, parts.embedding, source, embedding)
    if parts.head is not None:
        source = model.get_submodule(parts.head)
        head = VocabParallelLMHead.from_module(source, mesh=layout.mesh)
        if tied:
            head.weight = embedding.weight
        _replace(model, parts.head, source, head)


def _replace(model: nn.Module, path: str, source: nn.Module, replacement: nn.Module) -> None:
    copy_initialized_marks(source, replacement)
    model.set_submodule(path, replacement)

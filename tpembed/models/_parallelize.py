"""`parallelize`: find a model's plan, check it on every rank, and apply it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._settings import ranks_agree
from tpembed.distributed.tensor._replaced import replacing_parameters
from tpembed.models import _adapters, _attention, _blocks, _discovery, _mlp, _vocabulary, families
from tpembed.models._configs import config_settings
from tpembed.models._initialization import replace_module
from tpembed.models._plan import ModelPlan, plan_from_names
from tpembed.models._state import ParallelState
from tpembed.nn import SwiGLUExperts
from tpembed.nn._base import ShardedModule
from tpembed.nn._conv1d import sharded_copy
from tpembed.nn._mlp_source import PROJECTIONS
from tpembed.training._check_ranks import check_ranks, debug_requested
from tpembed.training._model_settings import model_settings

_Model = TypeVar("_Model", bound=nn.Module)
_logger = logging.getLogger("tpembed")


def parallelize(
    model: _Model,
    mesh: MeshLike = None,
    *,
    attention: bool | str | Sequence[str] = True,
    fuse_layers: bool = True,
    cuda_graphs: bool = True,
    logits: str = "auto",
    recompute: bool = False,
    fp8: bool = False,
    dedupe: bool = False,
    fuse_grad_accumulation: bool = False,
    sequence_parallel: bool | None = None,
    embedding: str | None = None,
    mlps: str | Sequence[str] = (),
    head: str | None = None,
    projections: Sequence[str] = PROJECTIONS,
    columns: str | Sequence[str] = (),
    rows: str | Sequence[str] = (),
) -> _Model:
    """Replace a model's embedding, MLPs and head, shard its attention, and fuse its layers. In place, on every rank.

    The model ends up on the mesh's device, with the weights that it has on the first TP rank. Ties stay as they are.
    A model that cannot be reproduced exactly is refused, and left untouched, as is one whose shapes or settings differ
    between the mesh's ranks. It may have PEFT's LoRA adapters.

    Args:
        attention: Whether to shard attention by heads. For any other model, the modules to shard so, as for `mlps`.
        fuse_layers: Whether a decoder layer's norms, projections and RoPE may run as a few fused operations.
        cuda_graphs: Whether fused layers may be replayed from CUDA graphs, where steps repeat and wait for the host.
        logits: When a call with labels also returns logits: in eval mode (`"auto"`), `"always"` or `"never"`.
        recompute: As for `SwiGLUMLP`.
        fp8: Run the matmuls of the MLPs, and of fused attention's projections, in fp8.
        dedupe, fuse_grad_accumulation: As for `VocabParallelEmbedding`.
        sequence_parallel: Whether each rank adds and normalizes only its own tokens between fused layers' matmuls,
            where nothing could tell. By default that depends on the batch: a large one also overlaps its collectives.
        embedding, mlps, head: For any other model, its parts as `named_modules` names them; `*` is a wildcard. Only
            these are replaced, and the model's `forward` stays its own.
        projections: What those MLPs call their gate, up and down projections.
        columns, rows: Further linear layers, to be split by their outputs or by their inputs. They still take and
            return all features.
    """
    layout = Layout.of(mesh)
    with ExitStack() as lifted:
        with ranks_agree("parallelize", Ranks.peers_and_replicas(mesh)) as settings:
            _check_arguments(model, logits, sequence_parallel)
            base = _adapters.library.base_model(model)
            named = {
                "mlps": mlps,
                "attention": () if isinstance(attention, bool) else attention,
                "columns": columns,
                "rows": rows,
            }
            if embedding is None and head is None and not any(named.values()):
                plan = _found_plan(base, layout, bool(attention))
            else:
                plan = _named_plan(base, plan_from_names(base, embedding, head, projections, **named), layout)
            _check_options(
                plan, logits, recompute=recompute, fp8=fp8, dedupe=dedupe, fuse_grad_accumulation=fuse_grad_accumulation
            )
            adapters = _adapters.library.find_adapters(base, plan)
            settings.update(attention=attention, fuse_layers=fuse_layers, sequence_parallel=sequence_parallel)
            settings.update(cuda_graphs=cuda_graphs, logits=logits, recompute=recompute, fp8=fp8, dedupe=dedupe)
            settings.update(fuse_grad_accumulation=fuse_grad_accumulation, TPEMBED_DEBUG=debug_requested())
            settings.update(config_settings(base, _adapters.library.configs(base)) | model_settings(model))
            lifted.enter_context(replacing_parameters(base))
            lifted.enter_context(adapters.lifted())
            lifted.enter_context(_vocabulary.input_gradient_hooks_lifted(base))
            plan = replace(plan, fuse_layers=fuse_layers, cuda_graphs=cuda_graphs, sequence_parallel=sequence_parallel)
            _vocabulary.check(base, plan)
            activations = _mlp.check(base, plan)
            plan.check_ties(base)
            plan = _with_shardable_attention(base, plan, layout, bool(attention))
            _check_sequence_parallel(plan, layout)
            settings.update(_plan_settings(plan, activations))

        # Nothing below may refuse.
        _vocabulary.shard(base, plan, layout, dedupe=dedupe, fuse_grad_accumulation=fuse_grad_accumulation)
        _mlp.shard(base, plan, layout, activations, recompute=recompute, fp8=fp8)
        for path in plan.experts:
            replace_module(
                base, path, SwiGLUExperts.from_module(base.get_submodule(path), recompute=recompute, mesh=layout.mesh)
            )
        _shard_blocks(base, plan, layout)
    _adapters.library.fit(model, layout)
    ParallelState(layout, plan, logits).install(base, Ranks.replicas(mesh))
    if debug_requested():
        check_ranks(model, mesh)
    return model


def _check_arguments(model: object, logits: str, sequence_parallel: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if logits not in ("auto", "always", "never"):
        raise ValueError(f"logits must be 'auto', 'always' or 'never', not {logits!r}")
    if not (sequence_parallel is None or isinstance(sequence_parallel, bool)):
        raise TypeError(f"sequence_parallel must be True, False or None, not {sequence_parallel!r}")
    if any(isinstance(module, ShardedModule) for module in model.modules()):
        raise ValueError("the model is already parallelized")


def _found_plan(model: nn.Module, layout: Layout, attention: bool) -> ModelPlan:
    plan, bare = families.plan_for(model), _discovery.without_adapters(model)
    if plan.embedding is None:
        plan = _discovery.with_vocabulary(plan, bare)
    if not (plan.mlps and plan.attentions):
        plan = _discovery.with_layers(plan, bare, layout.size, attention)
    if plan.embedding is None and plan.head is None and not (plan.mlps or plan.experts):
        reason = next(iter(plan.replicated.values()), "it has none of those")
        raise NotImplementedError(
            f"neither the embedding nor the head of {type(model).__name__} can be sharded: {reason}"
        )
    return plan if plan.head is not None else replace(plan, loss=None)


def _named_plan(model: nn.Module, plan: ModelPlan, layout: Layout) -> ModelPlan:
    """An MLP with the projections of a gated one is replaced. Any other block keeps its code."""
    bare = _discovery.without_adapters(model)
    ungated = [path for path in plan.mlps if _discovery.is_ungated(bare.get_submodule(path))]
    blocks = _discovery.named_blocks(
        bare, dict.fromkeys(plan.attentions, True) | dict.fromkeys(ungated, False), layout.size
    )
    for path in (*plan.columns, *plan.rows):
        _discovery.check_linear(bare.get_submodule(path), path)
    plan = replace(plan, mlps=tuple(path for path in plan.mlps if path not in ungated), attentions=())
    return replace(plan, blocks=blocks) if layout.size > 1 else replace(plan, columns=(), rows=())


def _check_options(plan: ModelPlan, logits: str, **options: bool) -> None:
    if logits == "never" and plan.loss is None and (plan.decoder is None or plan.head is not None):
        raise ValueError(
            'logits="never" has no effect on a model that keeps its own forward; there, call the head with labels'
        )
    needs = {"recompute": ("gated MLP", plan.mlps or plan.experts), "fp8": ("gated MLP", plan.mlps)}
    for option in filter(options.get, options):
        part, found = needs.get(option, ("embedding", plan.embedding))
        if not found:
            raise ValueError(f"{option}=True has no effect, since no {part} of this model is replaced")


def _check_sequence_parallel(plan: ModelPlan, layout: Layout) -> None:
    if not plan.sequence_parallel:
        return
    if plan.layer is None or plan.layer.has_own_decoder:
        reason = "this model's own code runs its layers"
    elif not plan.fuse_layers:
        reason = "fuse_layers=False"
    elif layout.size > 1 and not plan.attentions:
        reason = "attention stays replicated"
    else:
        return
    raise NotImplementedError(f"sequence_parallel=True needs a fused decoder with sharded attention, but {reason}")


def _shard_blocks(model: nn.Module, plan: ModelPlan, layout: Layout) -> None:
    for attention in map(model.get_submodule, plan.attentions):
        _attention.shard(attention, _attention.plan_from_roles(attention, plan.attention_roles), layout, is_tried=False)
    # Attention first, since a layer may be a block that holds it.
    for path, block in sorted(plan.blocks.items(), key=lambda item: not item[1].is_attention):
        if block.is_attention:
            _attention.shard(model.get_submodule(path), block, layout, is_tried=True)
        else:
            _blocks.shard(model.get_submodule(path), block, layout, _blocks.ShardedFeedForward, is_tried=True)
    for path in (*plan.columns, *plan.rows):
        linear = sharded_copy(model.get_submodule(path), layout, by_inputs=path in plan.rows)
        linear._gathered = True
        replace_module(model, path, linear)


def _with_shardable_attention(model: nn.Module, plan: ModelPlan, layout: Layout, wanted: bool) -> ModelPlan:
    """The plan, without its attention if that is not to be sharded."""
    if not plan.attentions or layout.size == 1:
        return replace(plan, attentions=())
    if not (obstacle := _attention.obstacle_to_sharding(model, plan) if wanted else "attention=False"):
        return plan
    if wanted and torch.distributed.get_rank() == 0:
        _logger.warning("tpembed: attention stays replicated, because %s", obstacle)
    return replace(plan, attentions=(), replicated={**plan.replicated, "attention": obstacle})


def _plan_settings(plan: ModelPlan, activations: dict[str, str]) -> dict[str, object]:
    """What is about to be done, for the ranks to compare."""
    return {
        "embedding": plan.embedding,
        "the other embeddings": plan.more_embeddings,
        "head": plan.head,
        "projections": plan.projections,
        **{f"the fused activation of {path}": name for path, name in activations.items()},
        "the order of the MLPs": plan.mlps,
        "the number of attention modules to shard": len(plan.attentions),
        "the other blocks and linear layers to shard": [*plan.experts, *plan.blocks, *plan.columns, *plan.rows],
    }

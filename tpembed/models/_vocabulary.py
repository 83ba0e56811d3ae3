"""Replacing a model's embedding and head, and keeping them tied."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed._provenance import is_from
from tpembed.distributed._layout import Layout, local, sharded_over
from tpembed.distributed._parameters import shard_like
from tpembed.models._initialization import replace_module
from tpembed.models._plan import ModelPlan
from tpembed.nn import VocabParallelEmbedding, VocabParallelLMHead
from tpembed.nn._lookup._embedding import check_embedding
from tpembed.nn._source import check_plain, check_unmodified


def check(model: nn.Module, plan: ModelPlan) -> None:
    for path in plan.embeddings():
        check_embedding(_without_scale(model, path), path)
    if plan.head is not None:
        check_plain(model.get_submodule(plan.head), nn.Linear, plan.head)


def shard(model: nn.Module, plan: ModelPlan, layout: Layout, **embedding_options: Any) -> None:
    tied = plan.is_tied(model)
    for path in plan.embeddings():
        source = model.get_submodule(path)
        embedding = VocabParallelEmbedding.from_module(
            _without_scale(model, path), mesh=layout.mesh, **embedding_options
        )
        if (names := _scale_of(source)) is not None:
            name, initial = names[0], getattr(source, names[1])
            if name is None:
                embedding.scale = float(initial)
            else:
                buffer = getattr(source, name)
                embedding._set_rounded_scale(initial if buffer.is_meta else buffer.item())
                embedding._initial_scale = initial
        replace_module(model, path, embedding)
    if plan.head is not None:
        head = VocabParallelLMHead.from_module(model.get_submodule(plan.head), mesh=layout.mesh)  # type: ignore[arg-type]
        if tied:
            head.weight = model.get_parameter(f"{plan.embedding}.weight")  # type: ignore[assignment]
        replace_module(model, plan.head, head)


@torch.no_grad()
def _scale_of(embedding: Any) -> tuple[str | None, str] | None:
    """For one of transformers' scaled embeddings: the names of its buffer with the scale, if any, and of the number."""
    if not isinstance(embedding, nn.Embedding) or not hasattr(embedding, "embed_scale") or embedding._modules:
        return None
    has_buffer = "embed_scale" in embedding._buffers
    names = ("embed_scale", "scalar_embed_scale") if has_buffer else (None, "embed_scale")
    if not isinstance(getattr(embedding, names[1], None), int | float) or not is_from(
        type(embedding).forward, ("transformers",)
    ):
        return None
    probed, table = object.__new__(type(embedding)), torch.linspace(-40, 90, 6, device="cpu").view(2, 3)
    scale = torch.tensor(3.0, device="cpu") if has_buffer else 3.0
    vars(probed).update(
        vars(embedding), _parameters={"weight": table}, embed_scale=scale, padding_idx=None, max_norm=None
    )
    return names if torch.allclose(type(embedding).forward(probed, torch.arange(2, device="cpu")), 3 * table) else None


def _without_scale(model: nn.Module, path: str) -> Any:
    """The embedding itself or, if it is a scaled one, a plain one with the same table and settings."""
    embedding: Any = model.get_submodule(path)
    if _scale_of(embedding) is None:
        return embedding
    check_unmodified(embedding, path)
    options = ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse")
    plain = nn.Embedding(1, 1, device="meta")
    vars(plain).update({option: getattr(embedding, option) for option in options})
    if not isinstance(embedding.weight, nn.Parameter):
        raise NotImplementedError(f"{path} has parametrizations, which cannot be reproduced")
    plain.weight = embedding.weight
    return plain.train(embedding.training)


@contextmanager
def input_gradient_hooks_lifted(model: Any) -> Iterator[None]:
    """Move the hook that gradient checkpointing puts on the embedding to whichever embedding is there afterwards.

    This uses transformers' private `_require_grads_hooks`.
    """
    hooked = bool(getattr(model, "_require_grads_hooks", None))
    if hooked:
        model.disable_input_require_grads()
        # When PEFT asks for the hook again, transformers forgets the first one. Its function is defined in this method.
        nested = inspect.unwrap(model.enable_input_require_grads).__code__.co_consts
        hooks = model.get_input_embeddings()._forward_hooks
        for key in [key for key, hook in hooks.items() if inspect.isfunction(hook) and hook.__code__ in nested]:
            del hooks[key]
    try:
        yield
    finally:
        if hooked:
            model.enable_input_require_grads()


def keep_tie_on_assignment(model: nn.Module, plan: ModelPlan, state_dict: dict[str, Any], prefix: str) -> None:
    """Give both keys of a tie one parameter, since `load_state_dict(assign=True)` would make a new one for each.

    As in the unsharded model, a state with two different tensors unties them.
    """
    if plan.head is None or not plan.is_tied(model):
        return
    keys = [f"{prefix}{path}.weight" for path in (plan.embedding, plan.head)]
    weight: Any = model.get_submodule(plan.head).weight
    value, twin = map(state_dict.get, keys)
    if not isinstance(value, torch.Tensor) or not isinstance(twin, torch.Tensor) or value.shape != weight.shape:
        return
    if value is twin or (value.device == twin.device and (value.is_meta or _equal(value, twin))):
        if isinstance(weight, DTensor) and not isinstance(value, DTensor):
            value = shard_like(value, weight)
        state_dict.update(dict.fromkeys(keys, nn.Parameter(value.detach(), weight.requires_grad)))


def _equal(value: torch.Tensor, twin: torch.Tensor) -> bool:
    """On DTensors, `torch.equal` would wait for every rank of the job."""
    same = torch.tensor(int(torch.equal(local(value), local(twin))), device=value.device)
    for group in sharded_over(value):
        dist.all_reduce(same, dist.ReduceOp.MIN, group=group)
    return bool(same)

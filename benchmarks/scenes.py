"""What the cases with a whole model share: their reference, our portable kernels, and how they are listed."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import tpembed
from benchmarks import data
from benchmarks.case import Case, Step, Workload
from benchmarks.llama import LlamaShape
from benchmarks.records import OURS
from tpembed.ops.matmul import _gemm
from tpembed_kernels.matmul import hopper

PORTABLE, NO_GRAPHS = f"{OURS} (portable kernels)", f"{OURS} (cuda_graphs=False)"
# For their workloads. Roundings add up over the layers, down and back.
SETTINGS: dict[str, Any] = {"tolerance": 0.1, "fp8_tolerance": 0.6, "timed_apart": ["eager"]}
# The layers' kernels do not depend on the vocabulary, and the warm-up's processes must fit on the GPU together.
_REHEARSAL_VOCAB = 4096


def scene(name: str, heading: str, shape: LlamaShape, build: Callable[[LlamaShape, torch.device], Workload]) -> Case:
    rehearsal = partial(build, replace(shape, layers=1, vocab=min(shape.vocab, _REHEARSAL_VOCAB)))
    return Case(name, heading, partial(build, shape), max_rounds=7, rehearsal=rehearsal, profiled=True)


def checked_weights(shape: LlamaShape) -> list[str]:
    """The weights whose gradients are compared."""
    mlps = ["model.layers.0.mlp.gate_proj.weight", f"model.layers.{shape.layers - 1}.mlp.down_proj.weight"]
    # Rounding sends some tokens to other experts, which changes those experts' gradients.
    return ["model.embed_tokens.weight", "model.layers.0.self_attn.v_proj.weight", *([] if shape.experts else mlps)]


def fp32_reference(
    model: Any, documents: Sequence[Tensor], names: Sequence[str], max_norm: float | None = None
) -> dict[str, Tensor]:
    """The loss and the gradients of `names`, a document at a time. Given `max_norm`, the gradients are clipped."""
    wide = copy.deepcopy(model).float().requires_grad_(max_norm is not None)
    # Attention with grouped heads keeps its square matrices in fp32.
    wide.gradient_checkpointing_enable({"use_reentrant": False})
    checked = {name: wide.get_parameter(name).requires_grad_() for name in names}
    total, count = torch.zeros((), device=documents[0].device), sum(len(each) - 1 for each in documents)
    for ids in documents:
        loss = F.cross_entropy(wide(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="sum") / count
        loss.backward()
        total += loss.detach()
    if max_norm is not None:
        torch.nn.utils.clip_grad_norm_(wide.parameters(), max_norm)
    return {"loss": total} | {f"{name} gradient": data.gradient(weight) for name, weight in checked.items()}


def fused(model: Any) -> Any:
    """The model, unless a peer's patch to transformers has leaked and taken it off its default path."""
    if "Decoder layers: fused" not in (summary := tpembed.summary(model)).splitlines():
        raise RuntimeError(f"the model is not on the fused path:\n{summary}")
    return model


def on_portable_kernels(step: Step) -> Step:
    """Our step as a GPU without the Hopper matmul runs it."""

    def refuse(*_args: object, **_kwargs: object) -> None:
        raise RuntimeError("the Hopper matmul ran, although the portable kernels were forced")

    def run(iteration: int) -> Sequence[Tensor]:
        with (
            mock.patch.object(_gemm, "compute_capability", lambda _device: (8, 0)),
            mock.patch.object(hopper.Matmul, "launch", refuse),
        ):
            return step.run(iteration)

    return replace(step, run=run)

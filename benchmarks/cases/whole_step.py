"""A whole Llama, forward and backward, without the optimizer."""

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
from benchmarks.cases.loss import IGNORED, eager_loss
from benchmarks.llama import LLAMA_3_2_1B, TINY_LLAMA, LlamaShape, sharing_weights
from benchmarks.records import FP8, OURS
from benchmarks.steps import compiled, forward_backward


def cases(smoke: bool) -> list[Case]:
    label, shape, batch, length = ("tiny", TINY_LLAMA, 2, 16) if smoke else ("Llama-3.2-1B", LLAMA_3_2_1B, 8, 2048)
    name, heading = f"step {label} T={batch}x{length}", "Whole model, forward and backward"
    one_layer = partial(build, replace(shape, layers=1), batch, length)
    return [Case(name, heading, partial(build, shape, batch, length), max_rounds=7, rehearsal=one_layer)]


def compile_layers(model: Any) -> None:
    """The decoder layers, which share one compiled graph, and the norm after them."""
    for module in (*model.model.layers, model.model.norm):
        module.compile(fullgraph=True, dynamic=False)


def with_liger(model: Any, ids: Tensor, **options: int) -> Callable[[], Tensor]:
    """Liger also patches transformers' globals. Those are put back, and its RoPE holds only during its own passes."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    stock = {name: getattr(modeling_llama, name) for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP")}
    with mock.patch.multiple(modeling_llama, **stock):
        apply_liger_kernel_to_llama(model=model)
        rope = modeling_llama.apply_rotary_pos_emb

    def loss() -> Tensor:
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope):
            return model(input_ids=ids, labels=ids, **options).loss

    return loss


def fp32_reference(model: Any, ids: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
    """The loss and the gradients of `names`, a sequence at a time so that fp32 activations fit."""
    wide = copy.deepcopy(model).float().requires_grad_(False)
    checked = {name: wide.get_parameter(name).requires_grad_() for name in names}
    total = torch.zeros((), device=ids.device)
    for sequence in ids.split(1):
        loss = wide(input_ids=sequence, labels=sequence).loss / len(ids)
        loss.backward()
        total += loss.detach()
    return {"loss": total} | {f"{name} gradient": data.gradient(weight) for name, weight in checked.items()}


def build(shape: LlamaShape, batch: int, length: int, device: torch.device) -> Workload:
    stock = shape.build(device, data.DTYPE)
    ids = data.skewed_ids(batch * length, shape.vocab, device).view(batch, length)
    checked = [
        "model.embed_tokens.weight",
        "model.layers.0.self_attn.v_proj.weight",
        "model.layers.0.mlp.gate_proj.weight",
        f"model.layers.{shape.layers - 1}.mlp.down_proj.weight",
    ]

    def step(model: Any, loss: Callable[[], Tensor] | None = None) -> Step:
        names, parameters = zip(*model.named_parameters(), strict=True)
        run = forward_backward(loss or (lambda: model(input_ids=ids, labels=ids).loss), parameters)
        return Step(run, lambda value, *grads: (value, *(grads[names.index(name)] for name in checked)))

    def ours(*, compile: bool = False, fp8: bool = False) -> Step:
        model = tpembed.parallelize(sharing_weights(stock), fp8=fp8)
        if compile:
            compile_layers(model)
        return step(model)

    def layers_and_loss_compiled() -> Step:
        model, head_and_loss = sharing_weights(stock), compiled(eager_loss)
        compile_layers(model)

        def loss() -> Tensor:
            hidden = model.model(input_ids=ids).last_hidden_state
            labels = F.pad(ids[:, 1:], (0, 1), value=IGNORED)
            return head_and_loss(hidden.flatten(0, 1), model.lm_head.weight, labels.flatten())

        return step(model, loss)

    def liger(**options: int) -> Step:
        model = sharing_weights(stock)
        return step(model, with_liger(model, ids, **options))

    return Workload(
        partial(fp32_reference, stock, ids, checked),
        rivals={
            OURS: ours,
            f"{OURS} (layers compiled)": partial(ours, compile=True),
            f"{OURS} ({FP8}, layers compiled)": partial(ours, compile=True, fp8=True),
            "eager": partial(step, stock),
            "compile (layers and loss)": layers_and_loss_compiled,
            "Liger (chunk_mem_const=32)": partial(liger, chunk_mem_const=32),
            "Liger (default)": liger,
        },
        # Roundings add up over the layers, down and back.
        tolerance=0.1,
        fp8_tolerance=0.6,
    )

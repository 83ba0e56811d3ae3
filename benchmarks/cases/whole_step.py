"""A whole model, forward and backward, without the optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tpembed
from benchmarks import batches, data, megatron_group, model_rivals, scenes
from benchmarks.batches import Batch
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.llama import (
    LLAMA_3_2_1B,
    QWEN3_0_6B,
    QWEN3_30B_A3B,
    TINY_LLAMA,
    TINY_QWEN3,
    TINY_QWEN3_MOE,
    LlamaShape,
    sharing_weights,
)
from benchmarks.records import FP8, OURS
from benchmarks.steps import forward_backward

WHOLE, PACKED, PADDED = (f"Whole model, {kind}" for kind in ("forward and backward", "packed row", "padded batch"))
EXPERTS = "Whole model with experts, forward and backward"


def cases(smoke: bool) -> list[Case]:
    def case(name: str, heading: str, shape: LlamaShape, batch: Callable[..., Batch], fp8: bool = False) -> Case:
        return scenes.scene(name, heading, shape, partial(build, batch=batch, fp8=fp8))

    rows, packed, padded = batches.whole_rows, batches.packed_row, batches.padded_rows
    if smoke:
        return [
            case("step tiny T=2x16", WHOLE, TINY_LLAMA, partial(rows, 2, 16), fp8=True),
            case("step tiny Qwen3 T=2x16", WHOLE, TINY_QWEN3, partial(rows, 2, 16)),
            case("step-experts tiny T=2x16", EXPERTS, TINY_QWEN3_MOE, partial(rows, 2, 16)),
            case("step-packed tiny T=1x48", PACKED, TINY_LLAMA, partial(packed, 48, 4, 16)),
            case("step-padded tiny T=4x32", PADDED, TINY_LLAMA, partial(padded, 4, 32)),
        ]
    return [
        case("step Llama-3.2-1B T=8x2048", WHOLE, LLAMA_3_2_1B, partial(rows, 8, 2048), fp8=True),
        case("step Qwen3-0.6B T=4x4096", WHOLE, QWEN3_0_6B, partial(rows, 4, 4096)),
        case("step-experts Qwen3-30B-A3B, 4 layers T=4x2048", EXPERTS, QWEN3_30B_A3B, partial(rows, 4, 2048)),
        case("step-packed Llama-3.2-1B T=1x16384", PACKED, LLAMA_3_2_1B, partial(packed, 16384, 64, 1024)),
        case("step-padded Llama-3.2-1B T=16x1024", PADDED, LLAMA_3_2_1B, partial(padded, 16, 1024)),
    ]


def build(shape: LlamaShape, device: torch.device, *, batch: Callable[..., Batch], fp8: bool = False) -> Workload:
    stock, tokens = shape.build(device, data.DTYPE), batch(shape.vocab, device)
    checked = scenes.checked_weights(shape)

    def step(model: Any, prepare: model_rivals.Peer) -> Step:
        loss = prepare(model, tokens)
        names, parameters = zip(*model.named_parameters(), strict=True)
        run = forward_backward(loss, parameters)
        return Step(run, lambda value, *grads: (value, *(grads[names.index(name)] for name in checked)))

    def ours(**options: Any) -> Step:
        megatron_group.close()
        return step(scenes.fused(tpembed.parallelize(sharing_weights(stock), **options)), model_rivals.stock)

    def peer(prepare: model_rivals.Peer) -> Callable[[], Step]:
        return lambda: step(sharing_weights(stock), prepare)

    rivals: Rivals = {
        OURS: ours,
        scenes.PORTABLE: lambda: scenes.on_portable_kernels(ours(cuda_graphs=False)),
        "eager": peer(model_rivals.stock),
        "compile (layers and loss)": peer(model_rivals.all_compiled),
        "compile (layers, with Liger's loss)": peer(model_rivals.compiled_with_ligers_loss),
        "Liger": peer(model_rivals.liger),
    }
    if fp8:
        rivals |= {f"{OURS} ({FP8})": partial(ours, fp8=True), f"torchao ({FP8})": peer(model_rivals.torchao)}
    # Liger tunes its experts' kernels for minutes.
    slow_rivals = {"Liger": rivals.pop("Liger")} if shape.experts else {}
    reference = partial(scenes.fp32_reference, stock, tokens.documents, checked)
    return Workload(reference, rivals, slow_rivals, **scenes.SETTINGS)

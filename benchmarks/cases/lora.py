"""A whole model with LoRA on all its linear layers, forward and backward, without the optimizer."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import tpembed
from benchmarks import batches, data, megatron_group, model_rivals, scenes
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.llama import LLAMA_3_2_1B, TINY_LLAMA, LlamaShape, with_parameters
from benchmarks.records import FP8, OURS
from benchmarks.steps import forward_backward

HEADING = "Whole model with LoRA, forward and backward"
RANK = 16


def cases(smoke: bool) -> list[Case]:
    if find_spec("peft") is None:
        return []
    name, shape, rows, length = ("tiny", TINY_LLAMA, 2, 16) if smoke else ("Llama-3.2-1B", LLAMA_3_2_1B, 8, 2048)
    workload = partial(build, rows=rows, length=length)
    return [scenes.scene(f"step-lora {name} T={rows}x{length}", HEADING, shape, workload)]


def build(shape: LlamaShape, device: torch.device, *, rows: int, length: int) -> Workload:
    import peft

    # This keeps the factors in bf16, which is the peers' fastest setting.
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    stock = peft.inject_adapter_in_model(config, shape.build(device, data.DTYPE))
    for name, parameter in stock.named_parameters():
        if "lora_B" in name:
            # With zeros, the other factor would get no gradient to check.
            torch.nn.init.normal_(parameter, std=0.02)
    tokens = batches.whole_rows(rows, length, shape.vocab, device)
    places = ((0, "self_attn.v_proj"), (0, "mlp.gate_proj"), (shape.layers - 1, "mlp.down_proj"))
    checked = [f"model.layers.{layer}.{path}.lora_{side}.default.weight" for layer, path in places for side in "AB"]

    def copy() -> Any:
        return with_parameters(stock, lambda each: torch.nn.Parameter(each.detach(), each.requires_grad))

    def step(model: Any, prepare: model_rivals.Peer) -> Step:
        loss = prepare(model, tokens)
        names, parameters = zip(*(each for each in model.named_parameters() if each[1].requires_grad), strict=True)
        run = forward_backward(loss, parameters)
        return Step(run, lambda value, *grads: (value, *(grads[names.index(name)] for name in checked)))

    def ours(**options: Any) -> Step:
        megatron_group.close()
        return step(scenes.fused(tpembed.parallelize(copy(), **options)), model_rivals.stock)

    def peer(prepare: model_rivals.Peer) -> Callable[[], Step]:
        return lambda: step(copy(), prepare)

    rivals: Rivals = {
        OURS: ours,
        scenes.PORTABLE: lambda: scenes.on_portable_kernels(ours(cuda_graphs=False)),
        f"{OURS} ({FP8})": partial(ours, fp8=True),
        "eager": peer(model_rivals.stock),
        "compile (layers and loss)": peer(model_rivals.all_compiled),
        "compile (layers, with Liger's loss)": peer(model_rivals.compiled_with_ligers_loss),
        "Liger": peer(model_rivals.liger),
    }
    return Workload(partial(scenes.fp32_reference, stock, tokens.documents, checked), rivals, **scenes.SETTINGS)

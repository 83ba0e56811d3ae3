"""The README's loop: fp32 weights, bf16 compute, clipping and fused AdamW."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import tpembed
from benchmarks import batches, data, megatron_group, model_rivals, scenes
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.llama import LLAMA_3_2_1B, TINY_LLAMA, LlamaShape, sharing_weights, with_parameters
from benchmarks.records import OURS
from tpembed.distributed._layout import local

HEADING = "Training step, with clipping and fused AdamW"
MAX_NORM = 1.0
# A learning rate of 0 takes the same work, and keeps the weights those of the reference.
ADAMW: dict[str, Any] = {"lr": 0.0, "fused": True}
# With more tokens at a time, eager's activations and logits would not fit beside the other rivals' weights.
EAGER_TOKENS = 4096


def cases(smoke: bool) -> list[Case]:
    label, shape, length = ("tiny", TINY_LLAMA, 16) if smoke else ("Llama-3.2-1B", LLAMA_3_2_1B, 2048)
    return [
        scenes.scene(f"loop {label} T={rows}x{length}", HEADING, shape, partial(build, rows=rows, length=length))
        for rows in (8, 1)
    ]


def build(shape: LlamaShape, device: torch.device, *, rows: int, length: int) -> Workload:
    stock, batch = shape.build(device, torch.float32), batches.whole_rows(rows, length, shape.vocab, device)
    checked, weights = scenes.checked_weights(shape), list(stock.parameters())
    # All peers train these weights with this optimizer, since the GPU has no room for one each.
    shared_optimizer = torch.optim.AdamW(weights, **ADAMW)
    autocast = partial(torch.autocast, device.type, data.DTYPE)

    def step(model: Any, optimizer: Any, clip: Callable[..., object], backward: Callable[[], Tensor]) -> Step:
        compared = [model.get_parameter(name) for name in checked]

        def run(_iteration: int) -> Sequence[Tensor]:
            try:
                loss = backward()
                clip(model.parameters(), MAX_NORM)
                optimizer.step()
                return loss, *map(data.gradient, compared)
            finally:
                optimizer.zero_grad()

        return Step(run, lambda *tensors: [local(each) for each in tensors])

    peer_step = partial(step, stock, shared_optimizer, nn.utils.clip_grad_norm_)

    our_states: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def ours(**options: Any) -> Step:
        megatron_group.close()
        mesh = tpembed.init_mesh(device_type=device.type)
        model = tpembed.parallelize(sharing_weights(stock), mesh, **options)
        model = scenes.fused(tpembed.data_parallel(model, mesh, param_dtype=data.DTYPE))
        optimizer, loss = torch.optim.AdamW(tpembed.param_groups(model), **ADAMW), model_rivals.stock(model, batch)
        optimizer.state.update({each: our_states[name] for name, each in model.named_parameters()})
        return step(model, optimizer, tpembed.clip_grad_norm_, lambda: _backward(loss()))

    def eager() -> Step:
        parts = batch.inputs["input_ids"].split(max(EAGER_TOKENS // length, 1))
        loss = autocast()(lambda ids: stock(input_ids=ids, labels=ids).loss * len(ids) / rows)
        return peer_step(lambda: torch.stack([_backward(loss(ids)) for ids in parts]).sum())

    def under_autocast(prepare: model_rivals.Peer) -> Step:
        loss = autocast()(prepare(with_parameters(stock, lambda each: each), batch))
        return peer_step(lambda: _backward(loss()))

    @cache
    def low_precision() -> Any:
        return with_parameters(stock, lambda each: nn.Parameter(each.detach().to(data.DTYPE)))

    def on_a_copy(prepare: model_rivals.Peer) -> Step:
        """A bf16 model beside the fp32 weights, whose activations are all bf16, as ours are."""
        model = sharing_weights(low_precision())
        loss, copies = prepare(model, batch), list(model.parameters())

        def backward() -> Tensor:
            with torch.no_grad():
                torch._foreach_copy_(copies, weights)
            value = loss()
            narrow = list(torch.autograd.grad(value, copies))
            wide = [torch.empty_like(each) for each in weights]
            torch._foreach_copy_(wide, narrow)
            for weight, grad in zip(weights, wide, strict=True):
                weight.grad = grad
            return value.detach()

        return replace(peer_step(backward), kept_bytes=sum(each.nbytes for each in copies))

    rivals: Rivals = {OURS: ours, scenes.PORTABLE: lambda: scenes.on_portable_kernels(ours()), "eager": eager}
    rivals[scenes.NO_GRAPHS] = partial(ours, cuda_graphs=False)
    for name, prepare in (("compile", model_rivals.all_compiled), ("Liger", model_rivals.liger)):
        rivals[f"{name} (autocast)"] = partial(under_autocast, prepare)
        rivals[f"{name} (bf16 copy)"] = partial(on_a_copy, prepare)
    reference = partial(scenes.fp32_reference, stock, batch.documents, checked, MAX_NORM)
    return Workload(reference, rivals, **scenes.SETTINGS)


def _backward(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()

"""One rank's forward and backward pass through a sharded model, with its collectives and without the optimizer.

On one GPU the collectives are those of the modelled link, which computes no sums, so there is no result to compare.
Under torchrun they are real, and PyTorch's eager tensor parallelism is the reference.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import tpembed
from benchmarks import data, link, pytorch_tp, scenes
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.llama import LLAMA_3_8B, LLAMA_3_70B, QWEN2_5_7B, TINY_LLAMA, LlamaShape
from benchmarks.records import OURS
from tpembed.distributed._layout import local, wrap_like
from tpembed.distributed._parameters import own_part
from tpembed.ops.attention._heads import split_heads

MODELLED, MEASURED = "Tensor-parallel step, on a modelled link", "Tensor-parallel step"
_TINY = replace(TINY_LLAMA, heads=4, kv_heads=2, tied=False)
_TINY_UNEVEN = replace(_TINY, heads=3, kv_heads=1, head_dim=8, family="qwen2")
_FEW_LAYERS = "Llama 3 70B, 4 layers", replace(LLAMA_3_70B, layers=4)
_CHECKED = ("lm_head.weight", "model.layers.0.mlp.gate_proj.weight")


def cases(smoke: bool) -> list[Case]:
    if smoke:
        chosen = [("tiny", _TINY, 2, (2, 16)), ("tiny uneven", _TINY_UNEVEN, 2, (1, 16))]
    else:
        chosen = [("Llama 3 8B", LLAMA_3_8B, ranks, (2, 4096)) for ranks in (8, 4, 2)]
        chosen += [(*_FEW_LAYERS, 8, (2, 4096)), ("Qwen2.5-7B", QWEN2_5_7B, 8, (2, 4096))]
    return [
        _case(f"tp-link {name} TP={ranks}", shape, batch, partial(link.mesh_of, ranks), MODELLED)
        for name, shape, ranks, batch in chosen
    ]


def on_real_ranks(mesh: DeviceMesh, smoke: bool) -> list[Case]:
    models = [("Llama 3 8B", LLAMA_3_8B), _FEW_LAYERS, ("Qwen2.5-7B", QWEN2_5_7B)]
    return [
        _case(f"tp {name} TP={mesh.size()}", shape, (2, 16 if smoke else 4096), lambda _device: mesh, MEASURED)
        for name, shape in ([("tiny", _TINY), ("tiny uneven", _TINY_UNEVEN)] if smoke else models)
    ]


def _case(name: str, shape: LlamaShape, batch: tuple[int, int], mesh_on: Callable[..., Any], heading: str) -> Case:
    def workload(shape: LlamaShape, device: torch.device) -> Workload:
        return build(shape, mesh_on(device), device, batch, is_checked=heading == MEASURED)

    case = scenes.scene(f"{name} T={batch[0]}x{batch[1]}", heading, shape, workload)
    return replace(case, clock="ranks", max_rounds=5)


def build(
    shape: LlamaShape, mesh: DeviceMesh, device: torch.device, batch: tuple[int, int], is_checked: bool
) -> Workload:
    labels = data.skewed_ids(math.prod(batch), shape.vocab, device).view(batch)
    # On the link, another rank's row of the embedding would stay zero, where a norm's gradient overflows.
    ids, weights = labels if is_checked else labels % (shape.vocab // mesh.size()), _Weights(shape, mesh.size(), device)

    def step(model: Any, both_passes: Callable[[], Tensor]) -> Step:
        parameters, checked = list(model.parameters()), [model.get_parameter(name) for name in _CHECKED]

        def run(_iteration: int) -> Sequence[Tensor]:
            results = both_passes(), *(each.grad for each in checked)
            for each in parameters:
                each.grad = None
            return results

        def unpack(*results: Tensor) -> Sequence[Tensor]:
            # Values that are not finite draw less power, which would flatter the time.
            if not all(local(each).isfinite().all() for each in results):
                raise FloatingPointError("the loss or a gradient is not finite")
            return [local(each) for each in results] if is_checked else ()

        return Step(run, unpack)

    def ours(**options: Any) -> Step:
        model = tpembed.parallelize(shape.build(torch.device("meta"), data.DTYPE), mesh, **options)
        scenes.fused(weights.fill(model, pads_heads=False))

        def both_passes() -> Tensor:
            loss = model(input_ids=ids, labels=labels).loss
            loss.backward()
            return loss.detach()

        return step(model, both_passes)

    def peer(sequence_parallel: bool, compiles: bool) -> Step:
        model = pytorch_tp.shard(weights.padded_shape.build(torch.device("meta"), data.DTYPE), mesh, sequence_parallel)
        weights.fill(model, pads_heads=True)
        if compiles:
            pytorch_tp.compile_layers(model)
        return step(model, pytorch_tp.step(model, ids, labels))

    def reference() -> dict[str, Tensor]:
        if not is_checked:
            return {}
        eager, names = peer(False, False), ("loss", *(f"{name} gradient" for name in _CHECKED))
        return {name: each.float() for name, each in zip(names, eager.unpack(*eager.run(0)), strict=True)}

    rivals: Rivals = {
        OURS: ours,
        scenes.NO_GRAPHS: partial(ours, cuda_graphs=False),
        f"{OURS} (sequence_parallel=False)": partial(ours, sequence_parallel=False),
        f"{OURS} (sequence_parallel=True)": partial(ours, sequence_parallel=True),
        "eager": partial(peer, False, False),
        "eager (sequence parallel)": partial(peer, True, False),
        "compile (layers)": partial(peer, False, True),
        "compile (layers, sequence parallel)": partial(peer, True, True),
    }
    return Workload(reference, rivals, **scenes.SETTINGS)


class _Weights:
    """This rank's shards of one random model, which the rivals share.

    PyTorch needs heads that the ranks divide. Where they do not, it gets tpembed's heads on each rank, and heads of
    zeros to fill up. That is the same function, but for the sum over a repeated key-value head's gradients, which it is
    spared.
    """

    def __init__(self, shape: LlamaShape, ranks: int, device: torch.device) -> None:
        self._device, self._head_dim = device, shape.head_dim or shape.hidden // shape.heads
        split = split_heads(shape.heads, shape.kv_heads, ranks)
        self._queries = _filled_up([() if each.spare else each.queries for each in split])
        self._key_values = _filled_up([each.key_values for each in split])
        self.padded_shape = replace(
            shape, heads=len(self._queries), kv_heads=len(self._key_values), head_dim=self._head_dim
        )
        self._shapes = {
            name: each.shape for name, each in shape.build(torch.device("meta"), data.DTYPE).named_parameters()
        }
        self._shards: dict[tuple[str, torch.Size], Tensor] = {}

    def fill(self, model: Any, pads_heads: bool) -> Any:
        """Give a sharded model on the meta device its weights."""
        for name, empty in list(model.named_parameters()):
            if (key := (name, empty.shape)) not in self._shards:
                whole = self._with_padded_heads(name) if pads_heads else self._whole(name)
                shard = own_part(whole, empty) if isinstance(empty, DTensor) else whole
                self._shards[key] = shard.clone(memory_format=torch.contiguous_format)
            value = wrap_like(self._shards[key], empty) if isinstance(empty, DTensor) else self._shards[key]
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, nn.Parameter(value))
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(self._device)
        return model

    def _whole(self, name: str) -> Tensor:
        whole = torch.ones(self._shapes[name], device=self._device, dtype=data.DTYPE)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return whole if "norm" in name else whole.normal_(std=self._deviation(name), generator=generator)

    def _deviation(self, name: str) -> float:
        """Blocks add little to the residual stream, and logits are small, so values stay in range without the sums."""
        if "embed" in name:
            return 1.0
        gain = 0.1 if any(each in name for each in ("o_proj", "down_proj", "lm_head")) else 1.0
        return gain * self._shapes[name][-1] ** -0.5

    def _with_padded_heads(self, name: str) -> Tensor:
        whole, dim = self._whole(name), int("o_proj" in name)
        if "self_attn" not in name:
            return whole
        heads = whole.movedim(dim, 0).unflatten(0, (-1, self._head_dim))
        chosen = self._queries if "q_proj" in name or dim else self._key_values
        return torch.cat((heads, torch.zeros_like(heads[:1])))[chosen].flatten(0, 1).movedim(0, dim)


def _filled_up(heads: Sequence[Sequence[int]]) -> list[int]:
    """Each rank's heads in turn, with -1 where a rank has fewer than another."""
    most = max(map(len, heads))
    return [head for own in heads for head in (*own, *[-1] * (most - len(own)))]

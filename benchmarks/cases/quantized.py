"""Decoding rows of a quantized table into fp32. Every rival reads the same packed bytes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tpembed
from benchmarks import data
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.cases.lookup import ID_SETS, Shape
from benchmarks.records import FLOOR, OURS
from benchmarks.steps import compiled


def cases(smoke: bool) -> list[Case]:
    shape = Shape(96, 256, 16, shards=1) if smoke else Shape(8192, 128256, 4096, shards=1)
    heading = "Quantized lookup, under CUDA graphs"
    return [
        Case(f"quantized {layout} to fp32 {shape}", heading, partial(build, shape, layout), "graph")
        for layout in ("torch8", "torch4")
    ]


def decode_bytes(ids: Tensor, codes: Tensor, step_and_bias: Tensor) -> Tensor:
    pair = step_and_bias[ids]
    return torch.addcmul(pair[:, 1:], codes[ids], pair[:, :1])


def decode_nibbles(ids: Tensor, codes: Tensor, step_and_bias: Tensor) -> Tensor:
    pair = step_and_bias[ids].to(torch.promote_types(step_and_bias.dtype, torch.float32))
    shifts = torch.arange(0, 8, 4, device=ids.device, dtype=torch.uint8)
    return torch.addcmul(pair[:, 1:], (codes[ids].unsqueeze(2) >> shifts & 15).flatten(1), pair[:, :1])


def build(shape: Shape, layout: str, device: torch.device) -> Workload:
    weight = data.weights(shape.vocab, shape.width, device=device)
    id_sets = [data.skewed_ids(shape.tokens, shape.vocab, device) for _ in range(ID_SETS)]
    module = tpembed.QuantizedEmbedding.from_float(weight, layout=layout)
    table = module.table
    if layout == "torch8":
        decode, pair_dtype, bags = decode_bytes, torch.float32, torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    else:
        decode, pair_dtype, bags = decode_nibbles, torch.float16, torch.ops.quantized.embedding_bag_4bit_rowwise_offsets
    codes, pairs = table[:, : -2 * pair_dtype.itemsize], table.view(pair_dtype)[:, -2:]
    one_id_a_bag = torch.arange(shape.tokens, device=device)

    def step(lookup: Callable[[Tensor], Tensor]) -> Step:
        return Step(lambda iteration: (lookup(id_sets[iteration % ID_SETS]),))

    def write_output() -> Step:
        output = torch.empty(shape.tokens, shape.width, device=device)
        return Step(lambda _iteration: (output.fill_(1),))

    rivals: Rivals = {
        OURS: partial(step, module),
        "eager": lambda: step(partial(decode, codes=codes, step_and_bias=pairs)),
        "compile": lambda: step(partial(compiled(decode), codes=codes, step_and_bias=pairs)),
        "PyTorch's row-wise op": lambda: step(lambda ids: bags(table, ids, one_id_a_bag)),
        FLOOR: write_output,
    }
    return Workload(lambda: {"output": decode(id_sets[0], codes, pairs.double())}, rivals, tolerance=1e-6)

"""The embedding's forward, on a whole table and on its first shard. The backward family shares these lookups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tpembed
from benchmarks import data, megatron_group
from benchmarks.case import Case, Clock, Rivals, Step, Workload
from benchmarks.records import FLOOR, OURS
from benchmarks.steps import compiled

ID_SETS = 8

Lookup = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    tokens: int
    vocab: int
    width: int
    shards: int

    def __str__(self) -> str:
        part = "whole table" if self.shards == 1 else f"shard 0 of {self.shards}"
        return f"T={self.tokens} V={self.vocab} D={self.width}, {part}"

    def draw(self, device: torch.device) -> tuple[Tensor, list[Tensor]]:
        """The first shard's rows, and several batches of ids from the whole vocabulary."""
        table = data.weights(self.vocab // self.shards, self.width, device=device)
        return table, [data.skewed_ids(self.tokens, self.vocab, device) for _ in range(ID_SETS)]


def cases(smoke: bool) -> list[Case]:
    tokens, few_tokens, vocab, width = (96, 4, 256, 16) if smoke else (8192, 64, 128256, 4096)
    kinds: list[tuple[str, str, Clock, int]] = [
        ("lookup-forward", "Lookup, forward under CUDA graphs", "graph", tokens),
        ("lookup-host", "Lookup, host time a call", "host", few_tokens),
    ]
    return [
        Case(f"{kind} {shape}", heading, partial(build, shape, with_floor=clock == "graph"), clock)
        for kind, heading, clock, count in kinds
        for shape in (Shape(count, vocab, width, shards=1), Shape(count, vocab, width, shards=8))
    ]


def masked_embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """The first shard's lookup: send other shards' ids to row 0, then blank their results."""
    foreign = ids >= weight.shape[0]
    return F.embedding(ids.masked_fill(foreign, 0), weight).masked_fill_(foreign.unsqueeze(-1), 0)


def tpembed_lookup(shape: Shape, weight: nn.Parameter) -> Lookup:
    if shape.shards > 1:
        return lambda ids: tpembed.functional.sharded_embedding(ids, weight, 0)
    module = tpembed.VocabParallelEmbedding(shape.vocab, shape.width, device=weight.device, dtype=data.DTYPE)
    module.weight = weight
    return module


def torch_lookup(shape: Shape, weight: nn.Parameter, *, compile: bool = False) -> Lookup:
    function: Callable[..., Tensor] = masked_embedding if shape.shards > 1 else F.embedding
    if compile:
        function = compiled(function)
    return lambda ids: function(ids, weight)


def liger_lookup(shape: Shape, weight: nn.Parameter) -> Lookup:
    from liger_kernel.ops import LigerEmbeddingFunction

    return partial(LigerEmbeddingFunction.apply, weight)


def megatron_lookup(shape: Shape, weight: nn.Parameter, *, fuse_accumulation: bool = False) -> Lookup:
    from megatron.core import ModelParallelConfig
    from megatron.core.tensor_parallel import VocabParallelEmbedding

    config = ModelParallelConfig(
        params_dtype=weight.dtype,
        # The layer's own table is replaced below, so it is left untouched in host memory.
        use_cpu_initialization=True,
        perform_initialization=False,
        gradient_accumulation_fusion=fuse_accumulation,
    )
    group = megatron_group.first_rank_of(shape.shards)
    module = VocabParallelEmbedding(shape.vocab, shape.width, init_method=None, config=config, tp_group=group)
    module.weight = weight
    if fuse_accumulation:
        # Megatron's data-parallel wrapper sets these, and the layer fuses only if it finds them.
        vars(weight).update(main_grad=weight.grad, grad_added_to_main_grad=False)
    return module


def peer_lookups(shape: Shape) -> dict[str, Callable[[Shape, nn.Parameter], Lookup]]:
    peers: dict[str, Callable[[Shape, nn.Parameter], Lookup]] = {
        "eager": torch_lookup,
        "compile": partial(torch_lookup, compile=True),
        "Megatron": megatron_lookup,
    }
    # Liger has no sharded lookup.
    return peers if shape.shards > 1 else peers | {"Liger": liger_lookup}


def expected_rows(table: Tensor, ids: Tensor) -> Tensor:
    rows = table.new_zeros(len(ids), table.shape[1], dtype=torch.float64)
    owned = ids < len(table)
    rows[owned] = table[ids[owned]].double()
    return rows


def build(shape: Shape, device: torch.device, *, with_floor: bool) -> Workload:
    table, id_sets = shape.draw(device)

    def rival(make_lookup: Callable[[Shape, nn.Parameter], Lookup]) -> Step:
        lookup = make_lookup(shape, nn.Parameter(table, requires_grad=False))
        return Step(lambda iteration: (lookup(id_sets[iteration % ID_SETS]),))

    def write_output() -> Step:
        output = table.new_empty(shape.tokens, shape.width)
        return Step(lambda _iteration: (output.fill_(1),))

    rivals: Rivals = {OURS: partial(rival, tpembed_lookup)}
    rivals |= {name: partial(rival, make_lookup) for name, make_lookup in peer_lookups(shape).items()}
    if with_floor:
        rivals[FLOOR] = write_output
    return Workload(lambda: {"output": expected_rows(table, id_sets[0])}, rivals, tolerance=0.0)

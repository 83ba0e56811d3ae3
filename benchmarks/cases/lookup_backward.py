"""The embedding's forward and backward into an existing `.grad`, as under gradient accumulation."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import tpembed
from benchmarks import data, megatron_group
from benchmarks.case import Case, Step, Workload
from benchmarks.cases.lookup import ID_SETS, Lookup, Shape, expected_rows, megatron_lookup, peer_lookups, tpembed_lookup
from benchmarks.records import OURS

HEADING = "Lookup, forward and backward into an existing gradient"


def cases(smoke: bool) -> list[Case]:
    tokens, vocab, width = (96, 256, 16) if smoke else (8192, 128256, 4096)
    shapes = [Shape(tokens, vocab, width, 1), Shape(tokens, vocab, width, 8), Shape(4 * tokens, vocab, width, 8)]
    return [Case(f"lookup-backward {shape}", HEADING, partial(build, shape)) for shape in shapes]


def accumulating_lookup(shape: Shape, weight: nn.Parameter) -> Lookup:
    """The option belongs to the module, so a shard is the first rank of a fake group, as Megatron's is."""
    group = megatron_group.first_rank_of(shape.shards)
    mesh = DeviceMesh.from_group(group, weight.device.type) if shape.shards > 1 else None
    module = tpembed.VocabParallelEmbedding(
        shape.vocab, shape.width, fuse_grad_accumulation=True, mesh=mesh, device="meta"
    )
    if mesh is None:
        module.weight = weight
    else:
        # Views of the same memory, so that the check reads the gradient that the module adds to.
        module.weight = nn.Parameter(DTensor.from_local(weight.detach(), mesh, [Shard(0)]))
        module.weight.grad = DTensor.from_local(data.gradient(weight), mesh, [Shard(0)])
    return module


def build(shape: Shape, device: torch.device) -> Workload:
    table, id_sets = shape.draw(device)
    upstream = data.activations(shape.tokens, shape.width, device=device)

    def reference() -> dict[str, Tensor]:
        gradient = torch.zeros_like(table, dtype=torch.float64)
        for ids in (id_sets[-1], id_sets[0]):
            owned = ids < len(table)
            gradient.index_add_(0, ids[owned], upstream[owned].double())
        return {"output": expected_rows(table, id_sets[0]), "weight gradient": gradient}

    def rival(make_lookup: Callable[[Shape, nn.Parameter], Lookup]) -> Step:
        weight = nn.Parameter(table)
        weight.grad = torch.zeros_like(table)
        lookup = make_lookup(shape, weight)

        def run(iteration: int) -> Sequence[Tensor]:
            output = lookup(id_sets[iteration % ID_SETS])
            output.backward(upstream)
            return (output,)

        # An earlier batch, so that the check catches a rival that overwrites the gradient instead of adding to it.
        run(-1)
        return Step(run, unpack=lambda output: (output, data.gradient(weight)))

    lookups: dict[str, Callable[[Shape, nn.Parameter], Lookup]] = {
        OURS: tpembed_lookup,
        f"{OURS} (fused accumulation)": accumulating_lookup,
        **peer_lookups(shape),
        "Megatron (fused accumulation)": partial(megatron_lookup, fuse_accumulation=True),
    }
    return Workload(reference, {name: partial(rival, make_lookup) for name, make_lookup in lookups.items()})

"""Seeded runs with bags, accumulation, clipping, loss scaling, removal and eviction, on 1 to 4 ranks."""

import pytest

from support import seeded_mesh
from support.keyed_runs import OPTIMIZERS, check_runs
from tpembed.testing import run_ranks


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_on_one_device(optimizer, backend, device):
    seeds = [f"{optimizer} {number}" for number in range(12 if backend == "torch" else 1 if device == "cpu" else 3)]
    check_runs(seeds, 6 if backend == "torch" else 3, optimizer, device)


def on_a_mesh(tp, dp_shard, batch_per_rank):
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    for optimizer in OPTIMIZERS:
        check_runs([f"{optimizer} {mesh.shape} {batch_per_rank}"], 3, optimizer, device, mesh, batch_per_rank)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "tp", "dp_shard", "batch_per_rank"),
    [
        (1, 1, 1, True),
        (2, 2, 1, False),
        (2, 1, 1, True),
        (3, 3, 1, False),
        (3, 3, 1, True),
        (4, 2, 1, False),
        (4, 1, 2, False),
        (4, 2, 2, True),
    ],
)
def test_on_a_mesh(ranks, tp, dp_shard, batch_per_rank):
    run_ranks(on_a_mesh, ranks, args=[tp, dp_shard, batch_per_rank])

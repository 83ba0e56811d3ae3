"""Checking that copies of a weight are equal. Unlike `check_ranks`, this is cheap enough to be always on."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._layout import Layout, layers_weights, local, tp_shards
from tpembed.distributed._mesh import tp_dim
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._checksum import checksum
from tpembed.distributed.agreement._protocol import agree

SAME_UPDATES = (
    "give all replicas the same learning rate, as by averaging the loss that a scheduler gets, and the same seed for "
    "any noise that is added to weights or gradients"
)
_SAMPLES = 1024


def unequal_copy(model: nn.Module, layout: Layout) -> str | None:
    """The name of a replicated parameter that differs between the TP ranks, if one does. Call it on all of them."""
    copies = {name: weight for name, weight in layers_weights(model) if tp_shards(weight) == 1}
    return first_unequal(copies, Ranks.tp_peers(layout))


def check_copies_equal(weights: Mapping[str, torch.Tensor], layout: Layout, in_full: bool) -> None:
    """Raise on all TP peers if one of these weights that is replicated differs between them."""
    copies, peers = {name: each for name, each in weights.items() if tp_shards(each) == 1}, Ranks.tp_peers(layout)
    if (in_full or _samples_differ(copies, peers)) and (name := first_unequal(copies, peers)):
        raise ValueError(
            f"{name} is replicated, but differs between ranks {dist.get_process_group_ranks(layout.group)}; give TP "
            "peers the same seed wherever they create, initialise or add noise to a layer that is not sharded. If it "
            "is a shard that you made yourself, set its tensor_model_parallel to True"
        )


def check_gradients_close(weights: Mapping[str, torch.Tensor], layout: Layout) -> None:
    """Raise on all TP peers if their gradients of one of these replicated weights differ by more than rounding."""
    peers = Ranks.tp_peers(layout)
    gradients = {name: grad for name, each in weights.items() if (grad := each.grad) is not None and not grad.is_sparse}
    if not agree(peers, lambda: list(gradients), _same_names):
        return
    ours = [_sample(grad, peers) for grad in gradients.values()]
    peers.broadcast_in_buckets_(firsts := [each.clone() for each in ours])
    sizes = torch.stack([each.norm() for each in firsts])
    # A gradient that is zero in theory, as a key bias's is, consists of rounding errors.
    allowed = 0.1 * sizes + 0.01 * sizes.max()
    apart = torch.stack([(own - first).norm() for own, first in zip(ours, firsts, strict=True)]) > allowed

    def check() -> None:
        for name in compress(gradients, apart.tolist()):
            raise ValueError(
                f"{name} is replicated, but TP peers computed different gradients for it. If it sees only this rank's "
                "tokens or features, mark its module with tpembed.sum_gradients_over_tp. Otherwise give the peers the "
                "same batch and the same seed for dropout"
            )

    agree(peers, check)


def _same_names(by_rank: dict[int, list[str]]) -> bool:
    """Whether there are any. All ranks must have the same."""
    first, *others = map(set, by_rank.values())
    if odd := sorted(name for other in others for name in first ^ other):
        raise ValueError(f"{odd[0]} is replicated, but has a gradient on only some TP peers; run the same code on all")
    return bool(first)


def _sample(tensor: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """Some of this rank's values, in a time that does not grow with their number."""
    values = local(tensor).detach().flatten()
    return values[:: max(len(values) // _SAMPLES, 1) | 1].real.to(ranks.device, torch.float32)


def check_replicas_equal(weights: Mapping[str, torch.Tensor], replicas: Ranks) -> None:
    """Raise on all replicas if they hold different values of one of these weights."""
    plain = {name: each for name, each in weights.items() if not _is_on_data_mesh(each)}
    if _samples_differ(plain, replicas) and (name := first_unequal(plain, replicas)):
        raise ValueError(
            f"{name} differs between the mesh's replicas, so nothing averages its gradients; call "
            "tpembed.data_parallel(model, mesh) on the outermost module, once it has all its layers. If the replicas "
            'are meant to differ, give parallelize mesh["tp"] as its mesh'
        )
    # Along `dp_shard`, FSDP's ranks hold different parts.
    averaged: dict[str, Any] = {name: each for name, each in weights.items() if _has_replicas(each)}
    if averaged:
        copies = Ranks.replicas(next(iter(averaged.values())).device_mesh["dp_replicate"])
        if _samples_differ(averaged, copies) and (name := first_unequal(averaged, copies)):
            raise ValueError(
                f"{name} differs between the mesh's replicas, although its gradients are averaged; {SAME_UPDATES}"
            )


def _has_replicas(weight: torch.Tensor) -> bool:
    return isinstance(weight, DTensor) and "dp_replicate" in (weight.device_mesh.mesh_dim_names or ())


def _is_on_data_mesh(weight: torch.Tensor) -> bool:
    return isinstance(weight, DTensor) and (weight.device_mesh.ndim > 1 or tp_dim(weight.device_mesh) is None)


@torch.no_grad()
def _samples_differ(weights: Mapping[str, torch.Tensor], ranks: Ranks) -> bool:
    if ranks.size == 1:
        return False
    samples = [_sample(each, ranks) for each in weights.values() if not each.is_meta]
    return first_unequal({"": torch.cat(samples)} if samples else {}, ranks) is not None


@torch.no_grad()
def first_unequal(weights: Mapping[str, torch.Tensor], ranks: Ranks) -> str | None:
    def read() -> dict[str, int]:
        sums = {
            name: checksum(own).to(ranks.device) for name, each in weights.items() if not (own := local(each)).is_meta
        }
        return dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)) if sums else {}

    def compare(by_rank: dict[int, dict[str, int]]) -> str | None:
        names = (name for own in by_rank.values() for name in own)
        return next((name for name in names if len({own.get(name) for own in by_rank.values()}) > 1), None)

    return agree(ranks, read, compare)

"""Looking rows up by 63-bit key. The largest table takes 48 GiB, which all the rivals share."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tpembed
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.cases.lookup import ID_SETS
from benchmarks.records import FLOOR, OURS
from benchmarks.steps import compiled

# Coprime with the tables' sizes, so multiplying by it shuffles their rows.
SHUFFLE = 2_654_435_761


def cases(smoke: bool) -> list[Case]:
    tokens, count, width = (96, 1000, 16) if smoke else (262144, 10_000_000, 128)
    tables = [(count, "random"), (count, "equal low bits"), (count, "equal high bits"), (10 * count, "random")]
    return [
        Case(
            f"keyed fp32 T={tokens} D={width}, {size} keys, {kind}",
            "Keyed lookup, under CUDA graphs",
            partial(build, tokens, size, width, kind),
            "graph",
        )
        for size, kind in tables
    ]


def sorted_keys(count: int, kind: str, device: torch.device) -> Tensor:
    if kind == "random":
        return torch.randint(1, 2**62 // count, (count,), device=device).cumsum(0)
    serial = torch.arange(count, device=device)
    return serial << 32 | 12345 if kind == "equal low bits" else 12345 << 32 | serial


def skewed_rows(tokens: int, count: int, device: torch.device) -> Tensor:
    """Drawn with a probability near 1/rank, with the common rows anywhere in the table."""
    rank = (count ** torch.rand(tokens, device=device, dtype=torch.float64)).long()
    return rank * SHUFFLE % count


def search_and_gather(queries: Tensor, keys: Tensor, weight: Tensor) -> Tensor:
    """Less than tpembed does: it needs rows sorted by key, and does not notice an unknown key."""
    return F.embedding(torch.searchsorted(keys, queries), weight)


def build(tokens: int, count: int, width: int, kind: str, device: torch.device) -> Workload:
    keys, weight = sorted_keys(count, kind, device), torch.randn(count, width, device=device)
    row_sets = [skewed_rows(tokens, count, device) for _ in range(ID_SETS)]
    query_sets = [keys[rows] for rows in row_sets]

    def ours() -> Step:
        module = tpembed.KeyedEmbedding(count, width, device="meta").requires_grad_(False)
        module.load_state_dict({"weight": weight, "row_keys": keys}, assign=True)
        return Step(lambda iteration: (module(query_sets[iteration % ID_SETS]),))

    def in_torch(function: Callable[..., Tensor]) -> Step:
        return Step(lambda iteration: (function(query_sets[iteration % ID_SETS], keys, weight),))

    def write_output() -> Step:
        output = weight.new_empty(tokens, width)
        return Step(lambda _iteration: (output.fill_(1),))

    rivals: Rivals = {
        OURS: ours,
        "eager": partial(in_torch, search_and_gather),
        "compile": lambda: in_torch(compiled(search_and_gather)),
        FLOOR: write_output,
    }
    return Workload(lambda: {"output": weight[row_sets[0]].double()}, rivals, tolerance=0.0)

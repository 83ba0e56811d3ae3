"""A keyed table's lookup, backward pass and optimizer step. The largest table takes 48 GiB, which the rivals share.

The peers have no index: they are handed each key's row.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tpembed
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.cases.keyed import skewed_rows, sorted_keys
from benchmarks.cases.lookup import ID_SETS
from benchmarks.records import FLOOR, OURS

LR, EPS = 0.01, 1e-8


class Shape(NamedTuple):
    rule: str
    tokens: int
    rows: int
    width: int
    # The keys in a bag, or 0 for a row for each key.
    bag: int = 0

    def __str__(self) -> str:
        bags = f" in bags of {self.bag}" if self.bag else ""
        return f"{self.rule} fp32 T={self.tokens}{bags} D={self.width}, {self.rows} keys"


def cases(smoke: bool) -> list[Case]:
    tokens, count, width = (96, 1000, 16) if smoke else (1 << 20, 10_000_000, 128)
    shapes = [Shape(rule, tokens, size, width) for rule in ("SGD", "Adagrad") for size in (count, 10 * count)]
    # Adam's moments for the larger table would not fit on the GPU.
    shapes += [Shape("Adam", tokens, count, width), Shape("SGD", tokens, count, width, bag=32)]
    return [Case(f"keyed-training {shape}", "Keyed training step", partial(build, shape)) for shape in shapes]


class EagerRowwiseAdagrad(torch.optim.Optimizer):
    """PyTorch has no such optimizer."""

    def __init__(self, params: Any, lr: float, eps: float) -> None:
        super().__init__(params, {"lr": lr, "eps": eps})
        (self.table,) = self.param_groups[0]["params"]
        self.sums = self.table.new_zeros(len(self.table))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        grad = self.table.grad.coalesce()
        rows, values = grad.indices()[0], grad.values()
        sums = self.sums[rows] = self.sums[rows] + values.square().mean(1)
        self.table.index_add_(0, rows, values / (sums.sqrt() + EPS)[:, None], alpha=-LR)


# Ours, and the peer's.
OPTIMIZERS: dict[str, tuple[Any, Any]] = {
    "SGD": (tpembed.optim.SparseSGD, torch.optim.SGD),
    "Adam": (tpembed.optim.SparseAdam, torch.optim.SparseAdam),
    "Adagrad": (partial(tpembed.optim.RowwiseAdagrad, eps=EPS), partial(EagerRowwiseAdagrad, eps=EPS)),
}


def bytes_to_move(shape: Shape, distinct: float) -> int:
    """The keys, the output and its gradient once. Each distinct row is read, then read and written with its state."""
    state = {"SGD": 0, "Adagrad": 1, "Adam": 2 * shape.width}[shape.rule]
    outputs = shape.tokens // (shape.bag or 1)
    return int(8 * shape.tokens + 4 * (2 * outputs * shape.width + distinct * (3 * shape.width + 2 * state)))


def first_update(rule: str, grad: Tensor) -> Tensor:
    if rule == "Adam":
        return -LR * grad / (grad.abs() + EPS / 0.001**0.5)
    return -LR * (grad / (grad.square().mean(1, keepdim=True).sqrt() + EPS) if rule == "Adagrad" else grad)


def build(shape: Shape, device: torch.device) -> Workload:
    rule, tokens, count, width, bag = shape
    keys, weight = sorted_keys(count, "random", device), torch.randn(count, width, device=device)
    row_sets = [skewed_rows(tokens, count, device).view((-1, bag) if bag else -1) for _ in range(ID_SETS)]
    query_sets = [keys[rows] for rows in row_sets]
    upstream = torch.randn(len(row_sets[0]), width, device=device)
    touched, places = row_sets[0].flatten().unique(return_inverse=True)
    original = weight[touched]

    def reference() -> dict[str, Tensor]:
        grad = torch.zeros_like(original, dtype=torch.float64)
        grad.index_add_(0, places, upstream.double().repeat_interleave(bag or 1, 0))
        output = original.double()[places].view(len(upstream), -1, width).sum(1)
        return {"output": output, "update": first_update(rule, grad)}

    def checked(run: Callable[[int], Sequence[Tensor]]) -> Step:
        # The rival before this one has trained the rows.
        weight[touched] = original
        return Step(run, unpack=lambda output: (output, weight[touched] - original))

    def training(table: nn.Module, optimizer: torch.optim.Optimizer, id_sets: list[Tensor]) -> Step:
        def run(iteration: int) -> Sequence[Tensor]:
            output = table(id_sets[iteration % ID_SETS])
            output.backward(upstream)
            optimizer.step()
            optimizer.zero_grad()
            return (output.detach(),)

        return checked(run)

    def ours(missing: str | None) -> Step:
        kind: Any = tpembed.KeyedEmbeddingBag if bag else tpembed.KeyedEmbedding
        table = kind(count, width, missing=missing, sparse=True, device="meta")
        table.load_state_dict({"weight": weight, "row_keys": keys}, assign=True)
        return training(table, OPTIMIZERS[rule][0](table.parameters(), lr=LR), query_sets)

    def eager() -> Step:
        make: Any = partial(nn.EmbeddingBag.from_pretrained, mode="sum") if bag else nn.Embedding.from_pretrained
        table = make(weight, freeze=False, sparse=True)
        return training(table, OPTIMIZERS[rule][1](table.parameters(), lr=LR), row_sets)

    def by_hand(iteration: int) -> Sequence[Tensor]:
        """No autograd and no gradient to clip, and its atomic additions give other bits on every run."""
        output = weight.index_select(0, rows := row_sets[iteration % ID_SETS])
        weight.index_add_(0, rows, upstream, alpha=-LR)
        return (output,)

    def copy() -> Step:
        distinct = sum(len(rows.unique()) for rows in row_sets) / ID_SETS
        # A copy moves each byte twice.
        source, target = torch.randn(2, bytes_to_move(shape, distinct) // 128 * 16, device=device)
        return Step(lambda _iteration: (target.copy_(source),))

    rivals: Rivals = {OURS: partial(ours, None), f"{OURS} (missing=insert)": partial(ours, "insert"), "eager": eager}
    if rule == "SGD" and not bag:
        rivals["eager (index_add_)"] = partial(checked, by_hand)
    return Workload(reference, rivals | {FLOOR: copy})

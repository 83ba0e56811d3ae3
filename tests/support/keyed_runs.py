"""Randomly drawn training runs of a keyed table, beside `nn.EmbeddingBag` in fp64 under PyTorch's sparse optimizers."""

import random
from itertools import accumulate

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tpembed
from support import whole


class PlainRowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr, initial_accumulator_value):
        super().__init__(params, {"lr": lr})
        (self.table,), self.first = self.param_groups[0]["params"], initial_accumulator_value
        self.state[self.table]["sum"] = torch.full((len(self.table),), self.first, dtype=torch.float64)

    @torch.no_grad()
    def step(self):
        grad, sums = self.table.grad.coalesce(), self.state[self.table]["sum"]
        for row, values in zip(grad.indices()[0].tolist(), grad.values(), strict=True):
            sums[row] += values.square().mean()
            self.table[row] -= self.param_groups[0]["lr"] * values / (sums[row].sqrt() + 1e-10)


# Ours, the oracle's, and the options of both. Adam's large epsilon keeps rounding from deciding a step's direction.
ADAM = {"betas": (0.8, 0.9), "eps": 1e-2}
OPTIMIZERS = {
    "sgd": (tpembed.optim.SparseSGD, torch.optim.SGD, {}),
    "adam": (tpembed.optim.SparseAdam, torch.optim.SparseAdam, ADAM),
    "adagrad": (tpembed.optim.RowwiseAdagrad, PlainRowwiseAdagrad, {"initial_accumulator_value": 0.25}),
    "PyTorch's sgd": (torch.optim.SGD, torch.optim.SGD, {"foreach": True}),
    "PyTorch's adam": (torch.optim.SparseAdam, torch.optim.SparseAdam, ADAM),
}


def rows_by_key(table):
    keys = whole(table.row_keys)
    in_use = whole(table.row_in_use) if table.negative_keys else keys >= 0
    return dict(zip(keys[in_use].tolist(), in_use.nonzero().flatten().tolist(), strict=True))


class Run:
    """The oracle has a row for every key that may ever come, so it knows nothing of the table's rows."""

    def __init__(self, seed, optimizer, device, mesh=None, batch_per_rank=False):
        draw = self.draw = random.Random(seed)
        torch.manual_seed(draw.randrange(2**32))
        self.device, (self.replica, self.replicas) = device, tpembed.data_rank(mesh)
        if batch_per_rank:
            self.replica, self.replicas = dist.get_rank(), dist.get_world_size()
        negative, self.width = draw.random() < 0.5, draw.choice([1, 5, 16])
        self.keys = [0, 2**63 - 1, *([-1, -(2**63)] if negative else [])]
        self.keys += [draw.randrange(-(2**63) * negative, 2**63) for _ in range(36)]
        self.padding = draw.choice([None, *self.keys[:4]])
        self.mode, evict = draw.choice([None, "sum", "sum", "mean"]), draw.random() < 0.7
        options = {"padding_idx": self.padding, "missing": "insert", "sparse": True, "evict": evict}
        options.update(negative_keys=negative, batch_per_rank=batch_per_rank, mesh=mesh, device=device)
        if self.mode:
            options.update(mode=self.mode, include_last_offset=draw.random() < 0.5)
        kind = tpembed.KeyedEmbeddingBag if self.mode else tpembed.KeyedEmbedding
        self.dtype = draw.choice([torch.float32, torch.float64])
        self.table = kind(13 if evict else len(self.keys), self.width, dtype=self.dtype, **options)
        padding_row = None if self.padding is None else self.keys.index(self.padding)
        self.oracle = nn.EmbeddingBag(
            len(self.keys), self.width, mode=self.mode or "sum", sparse=True, padding_idx=padding_row
        ).double()
        ours, theirs, settings = OPTIMIZERS[optimizer]
        self.optimizer = ours(self.table.parameters(), lr=0.3, **settings)
        self.oracles_optimizer = theirs(self.oracle.parameters(), lr=0.3, **settings)
        self.schedulers = [
            torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (self.optimizer, self.oracles_optimizer)
        ]
        scaler = draw.choice([torch.amp.GradScaler, tpembed.GradScaler])
        self.scaler = scaler(device, init_scale=64.0, enabled=self.dtype == torch.float32 and draw.random() < 0.6)
        self.rows, self.last_used, self.calls, self.awaited = {}, {}, 0, set()
        self.values = whole(self.table.weight).cpu().clone()
        self.never_used = set(range(self.table.capacity))

    def close(self, actual, expected):
        tolerance = 1e-4 if self.dtype == torch.float32 else 1e-9
        torch.testing.assert_close(actual.detach().cpu().double(), expected.detach(), rtol=tolerance, atol=tolerance)

    def step(self):
        draw, pool = self.draw, self.draw.sample(self.keys, 9)
        calls = [self.call(pool) for _ in range(draw.randint(1, 2))]
        for backward in calls:
            self.sometimes_remove()
            backward()
        self.call(pool)()
        self.sometimes_remove()
        self.scaler.unscale_(self.optimizer)
        exact = self.oracle.weight.grad = self.oracle.weight.grad.coalesce()
        if draw.random() < 0.5:
            norm = exact.values().norm()
            self.close(tpembed.clip_grad_norm_(self.table.parameters(), 0.5).cpu().double(), norm)
            exact.values().mul_(min(0.5 / (norm + 1e-6), 1))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.oracles_optimizer.step()
        for scheduler in self.schedulers:
            scheduler.step()
        self.table.zero_grad(set_to_none=draw.random() < 0.7)
        self.oracle.zero_grad()
        self.awaited = set()
        self.values = whole(self.table.weight).cpu().clone()
        self.close(self.values[list(self.rows.values())], self.oracle.weight[[*map(self.keys.index, self.rows)]])

    def call(self, pool):
        """Look up a batch on each replica, and return the backward pass."""
        draw, sizes = self.draw, [0, 1, 2, 7] if self.mode else [1]
        pool = pool + [self.padding] * (self.padding is not None)
        batches = [
            [draw.choices(pool, k=draw.choice(sizes)) for _ in range(draw.choice([0, 3, 30]))]
            for _ in range(self.replicas)
        ]
        batches[-1].append(draw.choices(pool))
        flat = [[key for bag in bags for key in bag] for bags in batches]
        weighted = self.mode == "sum" and draw.random() < 0.6
        weights = [torch.randn(len(keys), dtype=torch.float64).requires_grad_() if weighted else None for keys in flat]
        starts = [torch.tensor([0, *accumulate(map(len, bags))]) for bags in batches]
        upstreams = [torch.randn(len(bags), self.width, dtype=torch.float64) for bags in batches]

        own, own_weights = self.replica, None
        inputs = [torch.tensor(flat[own], dtype=torch.long, device=self.device)]
        if weighted:
            own_weights = weights[own].detach().to(self.device, self.dtype).requires_grad_()
        if self.mode:
            inputs += [starts[own][: None if self.table.include_last_offset else -1].to(self.device), own_weights]
        out = self.table(*inputs)
        self.follow_insertions({key for keys in flat for key in keys} - {self.padding})

        # A copy, since the oracle's rows are written to before its backward pass.
        rows, exact = self.oracle.weight.detach().clone().requires_grad_(), []
        for keys, offsets, scales in zip(flat, starts, weights, strict=True):
            ids = torch.tensor([*map(self.keys.index, keys)], dtype=torch.long)
            options = {"mode": self.oracle.mode, "padding_idx": self.oracle.padding_idx, "sparse": True}
            exact.append(
                F.embedding_bag(ids, rows, offsets[:-1], per_sample_weights=scales, **options) if keys else None
            )
        self.close(out, torch.zeros_like(upstreams[own]) if exact[own] is None else exact[own])
        insertions = {key: self.last_used[key][1] for key in self.rows}

        def backward():
            self.scaler.scale((out * upstreams[own].to(out)).sum()).backward()
            sum((each * up).sum() for each, up in zip(exact, upstreams, strict=True) if each is not None).backward()
            stayed = [key for key in self.rows if insertions.get(key) == self.last_used[key][1]]
            grad, earlier = only_rows(rows.grad / self.replicas, map(self.keys.index, stayed)), self.oracle.weight.grad
            self.oracle.weight.grad = grad if earlier is None else earlier + grad
            if weighted and flat[own] and len(stayed) == len(insertions):
                self.close(own_weights.grad / self.scaler.get_scale(), weights[own].grad)

        return backward

    def follow_insertions(self, used):
        """Check the table's keys against a plain model of eviction, and give the oracle the new keys' first values."""
        self.calls += 1
        self.awaited |= used
        new, rows = used - self.rows.keys(), rows_by_key(self.table)
        by_age = sorted(self.rows.keys() - self.awaited, key=lambda key: (self.last_used[key][0], self.rows[key]))
        evicted = by_age[: max(len(self.rows) + len(new) - self.table.capacity, 0)]
        assert rows.keys() == (self.rows.keys() - set(evicted)) | new and self.table.num_keys == len(rows)
        assert all(rows[key] == row for key, row in self.rows.items() if key in rows)
        values = whole(self.table.weight).cpu()
        for key in new:
            index, row = self.keys.index(key), rows[key]
            if row in self.never_used:
                assert torch.equal(values[row], self.values[row])
            elif row in [self.rows[each] for each in evicted]:
                assert not torch.equal(values[row], self.values[row])
            self.never_used.discard(row)
            self.oracle.weight.data[index] = values[row]
            for name, state in self.oracles_optimizer.state[self.oracle.weight].items():
                if name != "step" and state is not None:
                    state[index] = getattr(self.oracles_optimizer, "first", 0)
        # The call that last used each key, and the one that inserted it.
        self.last_used.update({key: (self.calls, self.calls if key in new else self.last_used[key][1]) for key in used})
        self.rows = rows

    def sometimes_remove(self):
        if self.draw.random() < 0.3:
            named = [self.draw.choices(self.keys, k=self.draw.randint(0, 8)) for _ in range(self.replicas)]
            removed = {key for keys in named for key in keys} & self.rows.keys()
            own = torch.tensor(named[self.replica], dtype=torch.long, device=self.device)
            assert self.table.remove(own) == len(removed)
            self.rows = {key: row for key, row in self.rows.items() if key not in removed}
            assert rows_by_key(self.table) == self.rows
            if (grad := self.oracle.weight.grad) is not None:
                self.oracle.weight.grad = only_rows(grad, map(self.keys.index, self.rows))


def only_rows(grad, rows):
    grad = grad.coalesce()
    kept = torch.isin(grad.indices()[0], torch.tensor(list(rows), dtype=torch.long))
    return torch.sparse_coo_tensor(grad.indices()[:, kept], grad.values()[kept], grad.shape, check_invariants=True)


def check_runs(seeds, steps, *arguments, **options):
    for seed in seeds:
        try:
            run = Run(seed, *arguments, **options)
            for _ in range(steps):
                run.step()
        except Exception as error:
            raise AssertionError(f"seed {seed}, {arguments[0]}") from error

"""Removal and eviction in the situations that `test_keyed_training.py` does not draw."""

import copy
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tpembed
from support.keyed_runs import rows_by_key
from tpembed import KeyedEmbedding, KeyedEmbeddingBag


def evicting(capacity, width=2, **options):
    return KeyedEmbedding(capacity, width, missing="insert", sparse=True, evict=True, **options)


def keys(*values):
    return torch.tensor(values)


def test_a_long_run_evicts_in_exact_order(backend, device, monkeypatch):
    """Long enough to refill the queue of old rows, in several blocks, and to rebuild the index."""
    monkeypatch.setattr("tpembed.ops.lookup.keyed._recency._SCANNED_ROWS", 1)
    monkeypatch.setattr("tpembed.ops.lookup.keyed._recency._QUEUED_ONE_IN", 4)
    table, draw, rows, stamps = evicting(32, negative_keys=True, device=device), random.Random(0), {}, {}
    for call in range(300 if backend == "torch" else 25):
        batch = [draw.randrange(-40, 40) for _ in range(draw.choice([1, 2, 9]))]
        with torch.no_grad():
            out = table(torch.tensor(batch, device=device))
        stamps.update(dict.fromkeys(batch, call))
        newest = sorted(stamps, key=lambda key: (stamps[key], rows.get(key, 0)))[-32:]
        stamps, rows = {key: stamps[key] for key in newest}, rows_by_key(table)
        assert rows.keys() == stamps.keys() and torch.equal(out, table.weight[[rows[key] for key in batch]])
    assert (table._slots == 2**31 - 1).float().mean() >= 0.3


@pytest.mark.parametrize("awaits", ["backward", "second backward", "zero_grad", "reentrant", "checkpoint"])
def test_a_row_that_awaits_its_gradient_stays(awaits):
    table = evicting(2)
    optimizer, one = tpembed.optim.SparseSGD(table.parameters(), lr=1), torch.ones((), requires_grad=True)
    if awaits in ("reentrant", "checkpoint"):
        loss = checkpoint(lambda one: (table(keys(1)) * one).sum(), one, use_reentrant=awaits == "reentrant")
    else:
        loss = table(keys(1)).sum()
    if awaits in ("second backward", "zero_grad"):
        loss.backward(retain_graph=awaits == "second backward")
    if awaits == "second backward":
        table.zero_grad()
    if awaits != "zero_grad":
        # As for an earlier batch, while this one has been prefetched.
        optimizer.step()
    with torch.no_grad():
        for key in (2, 3, 4):
            table(keys(key))
        before = copy.deepcopy(table.state_dict())
        with pytest.raises(RuntimeError, match="Only 1 rows can be evicted"):
            table(keys(5, 6))
    torch.testing.assert_close(table.state_dict(), before, rtol=0, atol=0)
    if awaits != "zero_grad":
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    assert table.row_keys.tolist() == [1, 4]
    torch.testing.assert_close(table.weight, before["weight"] - torch.tensor([[1], [0]]))
    table(keys(5, 6))
    assert table.row_keys.tolist() == [5, 6]


def test_evaluation_and_dropped_outputs_keep_no_row():
    table = evicting(2)
    with torch.inference_mode():
        table(keys(1))
        table(keys(2))
        table(keys(3))
    table.eval()(keys(2, 9))
    checkpoint(lambda one: table.train()(keys(3)) * one, torch.ones((), requires_grad=True), use_reentrant=True)
    table(keys(4))
    assert table.row_keys.tolist() == [3, 4]
    cycle = [table(keys(5, 6))]
    assert table.row_keys.tolist() == [5, 6]
    cycle.append(cycle)
    del cycle
    table(keys(7, 8))
    assert table.row_keys.tolist() == [7, 8]


@pytest.mark.parametrize(
    ("sparse", "make"),
    [
        (True, lambda table: tpembed.optim.RowwiseAdagrad(table.parameters(), initial_accumulator_value=0.5)),
        (True, lambda table: torch.optim.SGD(table.parameters(), lr=0.1, momentum=0.9)),
        (False, lambda table: torch.optim.Adagrad(table.parameters(), initial_accumulator_value=0.5)),
        (False, lambda table: torch.optim.RMSprop(table.parameters(), momentum=0.5)),
    ],
)
@pytest.mark.parametrize("reloaded", [False, True])
def test_a_removed_keys_row_trains_as_an_unused_one(sparse, make, reloaded):
    table = KeyedEmbedding(3, 2, missing="insert", sparse=sparse, init_std=0.0)
    optimizer = make(table)
    table(keys(1, 2)).sum().backward()
    optimizer.step()
    if reloaded:
        table, state = copy.deepcopy(table), copy.deepcopy(optimizer.state_dict())
        (optimizer := make(table)).load_state_dict(state)
    late = table(keys(1, 2))
    assert table.remove(keys(1, 1, 99)) == 1 and table.row_keys.tolist() == [-1, 2, -1]
    (late.sum() + table(keys(7, 8)).sum()).backward()
    optimizer.step()
    assert table.row_keys.tolist() == [7, 2, 8] and table.weight[0].all()
    assert torch.equal(table.weight[0], table.weight[2])


@pytest.mark.parametrize(
    ("kind", "missing", "compiler"),
    [
        (KeyedEmbedding, "zeros", "inductor"),
        (KeyedEmbedding, "insert", "aot_eager"),
        (KeyedEmbeddingBag, "insert", "aot_eager"),
    ],
)
def test_a_compiled_call_drops_a_removed_keys_gradient(kind, missing, compiler):
    torch.compiler.reset()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    table = kind.from_rows(keys(1, 2, 3), torch.randn(3, 2), missing=missing, device=device)
    compiled = torch.compile(table, backend=compiler, fullgraph=missing != "insert")
    batch = keys(1, 2, 3).to(device)[None]
    for removed, expected in ((1, [0, 1, 1]), (3, [1, 1, 0])):
        before = compiled(batch)
        table.remove(keys(removed).to(device))
        # The key comes back, and to the same row. Only calls from then on train it.
        table.row_keys.copy_(batch[0])
        (before.sum() + 10 * compiled(batch).sum()).backward()
        assert (table.weight.grad[:, 0] - 10).tolist() == expected
        table.zero_grad()
    assert torch.equal(copy.deepcopy(table)(batch), table(batch))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_a_call_does_not_bring_a_removed_key_back(reentrant):
    table, one = KeyedEmbedding(4, 2, missing="insert", sparse=True), torch.ones((), requires_grad=True)
    first, second = (
        checkpoint(lambda one, key: (table(key) * one).sum(), one, keys(key), use_reentrant=reentrant) for key in (1, 2)
    )
    table.remove(keys(2))
    first.backward()
    with pytest.raises(RuntimeError, match="call remove after the backward pass"):
        second.backward()
    assert rows_by_key(table) == {1: 0}


def test_a_reused_row_is_drawn_as_the_first_ones_were():
    table = evicting(64, 64, init_std=0.01)
    average = tpembed.MovingAverage(table)
    first = table(torch.arange(64)).detach()
    average.step()
    second = table(torch.arange(64, 128)).detach()
    assert first.std().item() == pytest.approx(0.01, rel=0.05) and second.std().item() == pytest.approx(0.01, rel=0.05)
    assert (first != second).all() and torch.equal(average.state[table.weight]["average"], second)


@pytest.mark.parametrize("padding", [-2, 2**64 - 2])
def test_all_64_bits_are_keys(padding, device):
    table = KeyedEmbedding(4, 2, missing="insert", negative_keys=True, padding_idx=padding, device=device)
    unsigned = torch.tensor([2**64 - 1, 2**63, 2**64 - 2], dtype=torch.uint64).to(device)
    assert not table.eval()(unsigned).any()
    out = table.train()(unsigned)
    assert rows_by_key(table) == {-1: 0, -(2**63): 1} and torch.equal(out[:2], table.weight[:2]) and not out[2].any()
    assert torch.equal(copy.deepcopy(table).eval()(unsigned.view(torch.int64)), out)
    assert table.remove(unsigned[:1]) == 1 and not table.eval()(unsigned[:1]).any()


def test_state_moves_between_tables_with_other_options(tmp_path):
    plain, full = KeyedEmbedding.from_rows(keys(5, 6), torch.randn(2, 2)), evicting(2, negative_keys=True)
    tpembed.checkpoint.save(tmp_path / "plain", plain)
    tpembed.checkpoint.load(tmp_path / "plain", full)
    assert torch.equal(full(keys(5, -1))[0], plain.weight[0]) and rows_by_key(full) == {5: 0, -1: 1}
    tpembed.checkpoint.save(tmp_path / "full", full)
    with pytest.raises(ValueError, match="it also has row_in_use"):
        tpembed.checkpoint.load(tmp_path / "full", plain)
    served = KeyedEmbedding(2, 2, negative_keys=True)
    tpembed.checkpoint.load(tmp_path / "full", served)
    assert torch.equal(served(keys(5, -1)), full.weight)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: KeyedEmbedding(2, 2, evict=True, missing="insert"), ValueError, "evict=True needs"),
        (lambda: KeyedEmbedding(2, 2, batch_per_rank=True), ValueError, "needs sparse=True"),
        (lambda: KeyedEmbedding(2, 2, init_std=-1), ValueError, "init_std"),
        (lambda: evicting(2)(keys(1).to(torch.uint64)), TypeError, "need negative_keys=True"),
        (lambda: evicting(2).remove(keys(-1)), IndexError, "key -1 is negative"),
        (lambda: evicting(2)(keys(1, 2, 3)), RuntimeError, "capacity is 2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

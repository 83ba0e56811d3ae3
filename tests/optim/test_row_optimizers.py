"""What `tests/nn/test_keyed_training.py` leaves out: 16-bit tables, wide rows, state and bad input."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tpembed
from support import assert_rounds_to
from support.keyed_runs import OPTIMIZERS
from tpembed import KeyedEmbedding
from tpembed.optim import RowwiseAdagrad, SparseAdam, SparseSGD

NARROW = pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)


def table_of(values, device="cpu"):
    return KeyedEmbedding.from_rows(torch.arange(len(values)), values, sparse=True, device=device)


def train(table, optimizer, ids, upstream):
    weight = table.weight
    table(ids.to(weight.device)).backward(upstream.to(weight))
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("name", ["sgd", "adam", "adagrad"])
def test_wide_strided_rows_of_a_stock_embedding(name, device):
    ours, theirs, options = OPTIMIZERS[name]
    values = torch.randn(1100, 6).T
    table = nn.Embedding.from_pretrained(values.to(device, copy=True), freeze=False, sparse=True)
    oracle = nn.Embedding.from_pretrained(values.double().contiguous(), freeze=False, sparse=True)
    optimizers = ours(table.parameters(), lr=0.1, **options), theirs(oracle.parameters(), lr=0.1, **options)
    for ids in ([4, 1, 4, 4], [5, 4, 0, 0]):
        upstream = torch.randn(4, 1100)
        for each, optimizer in zip((table, oracle), optimizers, strict=True):
            train(each, optimizer, torch.tensor(ids), upstream)
    assert_rounds_to(table.weight.cpu(), oracle.weight)
    assert torch.equal(table.weight[2:4].cpu(), values[2:4])


@NARROW
@pytest.mark.parametrize("kind", [SparseSGD, SparseAdam, RowwiseAdagrad])
def test_updates_far_below_the_last_place_add_up(kind, narrow):
    moved = []
    for dtype in (narrow, torch.float64):
        table = table_of(torch.ones(8, 1024, dtype=dtype), "cuda" if torch.cuda.is_available() else "cpu")
        optimizer = kind(table.parameters(), lr=torch.finfo(narrow).eps / 20)
        for _ in range(40):
            train(table, optimizer, torch.arange(8), torch.ones(8, 1024))
        moved.append(1 - table.weight.double().mean().item())
    assert moved[0] == pytest.approx(moved[1], rel=0.05)


@NARROW
@pytest.mark.parametrize("backend", ["triton"])
def test_rounding_gives_a_neighbour_and_the_same_one_in_both_paths(narrow, device, monkeypatch):
    values = (torch.randn(6, 40) * torch.tensor([1, 1, 1e-3, 1e-6, 1e3, 0])[:, None]).to(narrow)
    values[0, :2] = torch.tensor([torch.inf, torch.nan])
    upstream = (values.roll(1, 1).nan_to_num(0, 0) * (torch.arange(6) != 1)[:, None] / 8).to(narrow)
    results = []
    for place in (device, "cpu"):
        table = table_of(values, place)
        train(table, SparseSGD(table.parameters(), lr=0.25), torch.arange(6), upstream)
        results.append(table.weight.detach().cpu())
        monkeypatch.setattr("tpembed.ops._dispatch.uses_kernels", lambda tensor: False)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    exact, limits = values.double() - upstream.double() / 4, torch.finfo(narrow)
    torch.testing.assert_close(
        results[0].double(), exact, rtol=limits.eps, atol=limits.tiny * limits.eps, equal_nan=True
    )
    assert torch.equal(results[0][1], values[1])


def test_a_scaled_fp16_gradient_is_summed_in_fp32():
    table = table_of(torch.zeros(2, 1, dtype=torch.float16))
    optimizer, scaler = SparseSGD(table.parameters(), lr=2**-10), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for _ in range(2):
        scaler.scale(table(torch.zeros(512, dtype=torch.long)).float().sum()).backward()
    scaler.step(optimizer)
    assert table.weight.flatten().tolist() == [-1, 0]


@pytest.mark.parametrize("kind", [SparseAdam, RowwiseAdagrad])
@pytest.mark.parametrize("how", ["state_dict", "pickle", "checkpoint"])
def test_a_16_bit_table_resumes_to_the_bit(kind, how, tmp_path):
    table, other = (table_of(torch.randn(5, 8).bfloat16()) for _ in range(2))
    optimizer, resumed = kind(table.parameters(), lr=0.01), kind(other.parameters())
    ids, upstream = torch.tensor([0, 3, 3]), torch.randn(3, 8)
    train(table, optimizer, ids, upstream)
    if how == "pickle":
        other, resumed = pickle.loads(pickle.dumps((table, optimizer)))
    elif how == "checkpoint":
        tpembed.checkpoint.save(tmp_path, table, optimizer)
        tpembed.checkpoint.load(tmp_path, other, resumed)
    else:
        other.load_state_dict(table.state_dict())
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for pair in ((table, optimizer), (other, resumed)):
        train(*pair, ids, upstream)
    assert torch.equal(other.weight, table.weight)
    torch.testing.assert_close(resumed.state[other.weight], optimizer.state[table.weight], rtol=0, atol=0)
    assert all(value.dtype == torch.float32 for name, value in resumed.state[other.weight].items() if name != "step")


def test_a_step_on_one_backward_pass_does_not_sort_again(monkeypatch):
    table = table_of(torch.zeros(3, 1))
    monkeypatch.setattr("tpembed.ops.lookup.keyed._gradients.Runs", None)
    train(table, SparseSGD(table.parameters(), lr=1), torch.tensor([2, 0, 2]), torch.ones(3, 1))
    assert table.weight.flatten().tolist() == [-1, 0, -2]


def test_a_dense_gradient_is_refused_before_any_table_changes():
    table, dense = table_of(torch.zeros(3, 1)), nn.Linear(1, 1)
    optimizer = SparseAdam([*table.parameters(), *dense.parameters()])
    dense(table(torch.tensor([1]))).sum().backward()
    with pytest.raises(RuntimeError, match=r"shape \(1, 1\) has a dense one"):
        optimizer.step()
    assert not table.weight.any() and not optimizer.state


@pytest.mark.parametrize("options", [{"lr": -1}, {"eps": torch.nan}, {"betas": (0.9, 1)}, {"weight_decay": 0.1}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SparseAdam([{"params": table_of(torch.zeros(3, 1)).parameters(), **options}])


@pytest.mark.parametrize("swaps", [False, True])
def test_a_table_that_is_cast_after_its_optimizer_was_built_keeps_fp32_sums(swaps, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swaps)
    table = tpembed.KeyedEmbedding(2, 4, missing="insert", sparse=True, init_std=0.0)
    optimizer = tpembed.optim.SparseSGD(table.parameters(), lr=2**-17)
    table.half()(torch.ones(128, dtype=torch.long)).float().sum().mul(1024).backward()
    optimizer.step()
    assert table.weight[0].tolist() == [-1] * 4


def test_another_rules_state_is_refused():
    table = tpembed.KeyedEmbedding(2, 4, missing="insert", sparse=True)
    table(torch.tensor([1])).sum().backward()
    (adagrad := tpembed.optim.RowwiseAdagrad(table.parameters())).step()
    with pytest.raises(ValueError, match="not a SparseAdam's"):
        tpembed.optim.SparseAdam(table.parameters()).load_state_dict(adagrad.state_dict())

"""Ragged, quantized and keyed tables through checkpoints, across TP sizes."""

import pytest
import torch
from torch import nn

import tpembed
from support.checkpoints import assert_identical, state_of
from tpembed import checkpoint
from tpembed.testing import run_ranks

ROWS, WIDTH = 7, 8
IDS = torch.arange(ROWS)
KEYS = torch.tensor([2**62 + 1, 5, 2**40, 0])
LAYOUTS = ("paddle8", "torch8", "torch4")


def tables(mesh, seed):
    torch.manual_seed(seed)
    codes = torch.randint(-100, 100, (len(KEYS), WIDTH), dtype=torch.int8)
    model = nn.ModuleDict(
        {
            "ragged": tpembed.RaggedEmbedding(ROWS, WIDTH, max_positions=5, mesh=mesh),
            "keyed": tpembed.KeyedEmbedding(ROWS, WIDTH, missing="insert", mesh=mesh),
            "codes": tpembed.KeyedEmbedding.from_rows(KEYS + seed, codes, mesh=mesh),
        }
    )
    for layout in LAYOUTS:
        model[layout] = tpembed.QuantizedEmbedding.from_float(torch.randn(ROWS, WIDTH), layout=layout, mesh=mesh)
    return model, torch.optim.AdamW(tpembed.param_groups(model), lr=0.1, eps=1e-3)


def step(model, optimizer, keys):
    """What every table gives, before the update."""
    device = model.keyed.row_keys.device
    ids, batch = IDS.to(device), tpembed.RaggedBatch.from_lengths([3, 4], device=device)
    outputs = {"ragged": model.ragged(ids, batch), "keyed": model.keyed(keys.to(device))}
    sum(output.square().sum() for output in outputs.values()).backward()
    optimizer.step()
    optimizer.zero_grad()
    outputs.update({layout: model[layout](ids) for layout in LAYOUTS}, codes=model.codes(KEYS.to(device)))
    return {name: output.detach().cpu() for name, output in outputs.items()}


def save_then_continue(path):
    model, optimizer = tables(tpembed.init_mesh(), seed=0)
    step(model, optimizer, KEYS)
    checkpoint.save(path, model, optimizer)
    # Two known keys, and two that must take the next free rows.
    return state_of(model, optimizer), step(model, optimizer, torch.tensor([9, 5, 2**40, 8])), state_of(model)


def load_then_continue(path, sharded):
    model, optimizer = tables(tpembed.init_mesh() if sharded else None, seed=1)
    model.keyed(torch.tensor([8, 77], device=model.keyed.row_keys.device))
    checkpoint.load(path, model, optimizer)
    assert model.keyed.num_keys == len(KEYS)
    return state_of(model, optimizer), step(model, optimizer, torch.tensor([9, 5, 2**40, 8])), state_of(model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("lookups")
    return path, run_ranks(save_then_continue, 2, args=[path])[0]


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [None, 2, 3])
def test_tables_saved_on_two_ranks_continue(saved, ranks):
    path, (state, *continued) = saved
    results = run_ranks(load_then_continue, ranks, args=[path, True]) if ranks else [load_then_continue(path, False)]
    for loaded, *ours in results:
        assert_identical(loaded, state)
        (assert_identical if ranks == 2 else torch.testing.assert_close)(ours, continued)


def test_a_table_in_another_layout_is_refused(tmp_path):
    checkpoint.save(tmp_path, tpembed.QuantizedEmbedding.from_float(torch.randn(ROWS, WIDTH), layout="paddle8"))
    with pytest.raises(ValueError, match="it lacks torch8_table"):
        checkpoint.load(tmp_path, tpembed.QuantizedEmbedding(ROWS, WIDTH, layout="torch8"))


def test_a_sparse_table_continues_with_sparse_adam(tmp_path):
    results = []
    for seed in range(2):
        torch.manual_seed(seed)
        table = tpembed.KeyedEmbedding(ROWS, WIDTH, missing="insert", sparse=True)
        optimizer = torch.optim.SparseAdam(table.parameters())
        for number, keys in enumerate([KEYS + seed, KEYS[1:]]):
            if number == 1:
                (checkpoint.load if seed else checkpoint.save)(tmp_path, table, optimizer)
            table(keys).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(state_of(table, optimizer))
    assert_identical(*results)

"""Several optimizers in one checkpoint, and state that does not have its parameter's shape."""

import json

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

import tpembed
from support.checkpoints import ADAM, VOCAB, DenseLM, assert_identical, build, state_of, train
from tpembed import checkpoint
from tpembed.testing import run_ranks

IDS = torch.arange(VOCAB)


def muon_and_adamw(model, lr=0.02):
    matrices = {name: each for name, each in model.named_parameters() if name.endswith("proj.weight")}
    others = [each for name, each in model.named_parameters() if name not in matrices]
    return [torch.optim.Muon(matrices.values(), lr=lr), torch.optim.AdamW(others, **ADAM, foreach=False)]


def adafactor(model, lr=0.02):
    return [torch.optim.Adafactor(model.parameters(), lr=lr)]


def two_for_each_weight(model, lr=0.02):
    return [torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum) for momentum in (0.5, 0.9)]


def steps(model, optimizers):
    for _ in range(2):
        model.zero_grad()
        model(IDS).backward()
        for optimizer in optimizers:
            optimizer.step()
    return [state_of(model, optimizer) for optimizer in optimizers]


def reshard(source, target, make, tp, dp_shard, expected):
    model, _ = build(tpembed.init_mesh(tp, dp_shard=dp_shard), seed=1)
    checkpoint.load(source, model, optimizers := make(model, lr=1.0))
    assert_identical([state_of(model, optimizer) for optimizer in optimizers], expected)
    for parameter, state in optimizers[0].state.items():
        # As torch's Adafactor may lay out its factors: split where the parameter is, unless that size is 1.
        if dp_shard == 1 and isinstance(parameter, DTensor):
            for key in sorted(state.keys() & {"row_var", "col_var"}):
                split = [
                    each if each.is_shard() and state[key].shape[each.dim] > 1 else Replicate()
                    for each in parameter.placements
                ]
                state[key] = distribute_tensor(state[key], parameter.device_mesh, split)
    checkpoint.save(target, model, optimizers)


@pytest.mark.ranks
@pytest.mark.parametrize("make", [muon_and_adamw, adafactor, two_for_each_weight])
def test_a_dense_run_continues_exactly_after_passing_through_other_layouts(tmp_path, make):
    dense, resumed = DenseLM(), DenseLM()
    state = steps(dense, optimizers := make(dense))
    checkpoint.save(tmp_path / "dense", dense, optimizers)
    run_ranks(reshard, 2, args=[tmp_path / "dense", tmp_path / "tp", make, 2, 1, state])
    run_ranks(reshard, 4, args=[tmp_path / "tp", tmp_path / "both", make, 2, 2, state])
    checkpoint.load(tmp_path / "both", resumed, loaded := tuple(make(resumed, lr=1.0)))
    assert_identical(steps(resumed, loaded), steps(dense, optimizers))


def test_other_optimizers_than_the_saved_ones_are_refused(tmp_path):
    model = DenseLM()
    steps(model, optimizers := muon_and_adamw(model))
    checkpoint.save(tmp_path, model, optimizers)
    for others in (optimizers[0], optimizers[1:], optimizers[::-1]):
        with pytest.raises(ValueError, match=r"holds the state of Muon \+ AdamW, not of .*pass a list"):
            checkpoint.load(tmp_path, model, others)
    # Release 0.1 compares this with its one optimizer's class, and so refuses.
    assert json.loads(next(tmp_path.glob("*-index.json")).read_text())["optimizer"]["class"] == "Muon + AdamW"


def test_a_list_of_one_is_the_optimizer_itself(tmp_path):
    (model, optimizer), (other, loaded) = build(), build(seed=1)
    train(model, optimizer)
    checkpoint.save(tmp_path, model, [optimizer])
    checkpoint.load(tmp_path, other, loaded)
    assert_identical(state_of(other, loaded), state_of(model, optimizer))

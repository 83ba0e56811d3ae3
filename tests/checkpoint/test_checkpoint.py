"""Saving and resuming on several ranks."""

import errno
import random
import resource
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import tpembed
from support.checkpoints import (
    ADAM,
    VOCAB,
    DenseLM,
    assert_identical,
    barrier,
    build,
    files_in,
    state_of,
    train,
)
from tpembed import checkpoint
from tpembed.distributed._layout import local
from tpembed.testing import run_ranks

IDS = torch.arange(VOCAB)


def draws(device):
    return random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=device).item()


def continues_bit_for_bit(path, tp, dp_shard, adam, background):
    mesh = tpembed.init_mesh(tp, dp_shard=dp_shard)
    model, optimizer = build(mesh, adam=adam, dropout=0.3)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    torch.manual_seed(tpembed.data_rank(mesh)[0])

    def steps(count):
        return [(train(model, optimizer), scheduler.step()) for _ in range(count)]

    steps(2)
    extra = {"scheduler": scheduler.state_dict(), "rank": dist.get_rank()}
    checkpoint.save(path, model, optimizer, extra=extra, background=background)
    expected = steps(3), draws(mesh.device_type), state_of(model, optimizer)

    model, optimizer = build(mesh, seed=1, adam={**adam, "lr": 1.0}, dropout=0.3)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [100])
    # The second time, the optimizer has state and FSDP has run.
    for _ in range(2):
        restored = checkpoint.load(path, model, optimizer)
        assert restored == extra
        scheduler.load_state_dict(restored["scheduler"])
        assert (steps(3), draws(mesh.device_type)) == expected[:2]
        assert_identical(state_of(model, optimizer), expected[2])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "tp", "dp_shard", "adam", "background"),
    [
        (2, 2, 1, {"fused": True}, False),
        (2, 2, 1, {"foreach": True}, True),
        (2, 1, 1, {"foreach": False}, False),
        (4, 2, 2, {"fused": True}, True),
    ],
    ids=str,
)
def test_the_same_layout_continues_bit_for_bit(tmp_path, ranks, tp, dp_shard, adam, background):
    run_ranks(continues_bit_for_bit, ranks, args=[tmp_path, tp, dp_shard, adam, background])


def resume_and_save(source, target, tp, dp_shard, expected):
    mesh = None if tp is None else tpembed.init_mesh(tp, dp_shard=dp_shard)
    model, optimizer = build(mesh, seed=7, adam={"lr": 5.0, "fused": tp != 3})
    assert checkpoint.load(source, model, optimizer) == {"from": source.name}
    assert_identical(state_of(model, optimizer), expected)
    assert model.head.weight is model.embedding.weight
    assert [group["lr"] for group in optimizer.param_groups] == [ADAM["lr"]] * 2
    train(model, optimizer, ids=IDS)
    checkpoint.save(target, model, optimizer, extra={"from": target.name})
    return state_of(model, optimizer)


@pytest.mark.ranks
@pytest.mark.slow
def test_a_run_that_changes_layout_at_every_step_follows_dense_pytorch(tmp_path):
    dense = DenseLM()
    optimizer = torch.optim.AdamW(dense.parameters(), **ADAM)
    train(dense, optimizer, 3, IDS)
    checkpoint.save(tmp_path / "0", dense, optimizer, extra={"from": "0"})
    state = state_of(dense, optimizer)
    layouts = [(2, 2, 1), (3, 3, 1), (4, 2, 2), (4, 4, 1), (4, 2, 1), (3, 1, 3), (0, None, 1), (2, 2, 1)]
    for number, (ranks, tp, dp_shard) in enumerate(layouts):
        args = [tmp_path / str(number), tmp_path / str(number + 1), tp, dp_shard, state]
        state = run_ranks(resume_and_save, ranks, args=args)[0] if ranks else resume_and_save(*args)
        train(dense, optimizer, 1, IDS)
        torch.testing.assert_close(state, state_of(dense, optimizer), rtol=1e-3, atol=1e-4)


def save_trained(path, tp):
    model, optimizer = build(tpembed.init_mesh(tp))
    train(model, optimizer)
    checkpoint.save(path, model, optimizer)
    return state_of(model)


@pytest.mark.ranks
def test_ranks_write_their_own_shards_and_nothing_twice(tmp_path):
    state = run_ranks(save_trained, 4, args=[tmp_path, 2])[0]
    first, second = (load_file(path) for path in sorted(tmp_path.glob("*-model-*.safetensors")))
    assert_identical([first["model/embedding.weight"], second["model/embedding.weight"]], state["head.weight"].chunk(2))
    del state["head.weight"]
    assert sum(t.numel() for t in (*first.values(), *second.values())) == sum(t.numel() for t in state.values())


def save_by_replica(path):
    mesh = tpembed.init_mesh(1)
    model, _ = build(mesh)
    torch.manual_seed(100 + dist.get_rank())
    random.seed(3)
    checkpoint.save(path, model, extra=torch.tensor(dist.get_rank()))
    return torch.rand(()).item(), random.random()


def load_by_replica(path, tp):
    model, _ = build(tpembed.init_mesh(tp), seed=5)
    return int(checkpoint.load(path, model)), torch.rand(()).item(), random.random()


@pytest.mark.ranks
def test_extra_and_random_state_follow_the_replica(tmp_path):
    (first, shared), (second, _) = run_ranks(save_by_replica, 2, args=[tmp_path])
    replicas = [(0, first, shared), (1, second, shared)]
    assert run_ranks(load_by_replica, 4, args=[tmp_path, 2]) == [replicas[0]] * 2 + [replicas[1]] * 2
    assert run_ranks(load_by_replica, 2, args=[tmp_path, 2]) == [replicas[0]] * 2
    *old, (extra, drawn, python_drawn) = run_ranks(load_by_replica, 3, args=[tmp_path, 1])
    assert old == replicas and (extra, python_drawn) == (0, shared) and drawn not in (first, second)


def damage_is_refused(tmp_path):
    mesh, folder = tpembed.init_mesh(), tmp_path / "damaged"
    model, optimizer = build(mesh, seed=1)
    train(model, optimizer)
    before, random_state = state_of(model, optimizer), torch.get_rng_state()
    files = files_in(tmp_path / "good")
    assert len(files) == 6
    for name, content in sorted(files.items()):
        flipped = [bytes([*content[:at], content[at] ^ 1, *content[at:][1:]]) for at in (20, len(content) - 1)]
        for replacement in (None, b"", content[:-1], *flipped):
            if dist.get_rank() == 0:
                shutil.copytree(tmp_path / "good", folder, dirs_exist_ok=True)
                (folder / name).unlink() if replacement is None else (folder / name).write_bytes(replacement)
            barrier()
            with pytest.raises(FileNotFoundError if replacement is None else ValueError, match=name):
                checkpoint.load(folder, model, optimizer)
    assert_identical(state_of(model, optimizer), before)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.ranks
def test_every_rank_names_a_damaged_file_and_changes_nothing(tmp_path):
    run_ranks(save_trained, 2, args=[tmp_path / "good", 2])
    run_ranks(damage_is_refused, 3, args=[tmp_path])


def one_rank_errs(path):
    mesh, last = tpembed.init_mesh(), dist.get_rank() == 1
    model, optimizer = build(mesh)
    train(model, optimizer)
    checkpoint.save(path, model, optimizer)
    saved = files_in(path)
    with pytest.raises(TypeError, match=r"extra\['loader'\] is a range"):
        checkpoint.save(path, model, extra={"loader": range(3) if last else 0})
    with pytest.raises(TypeError, match="extra is a DTensor"):
        checkpoint.save(path, model, extra=model.embedding.weight)
    with pytest.raises(ValueError, match="one folder"):
        checkpoint.save(path / str(last), model)
    with pytest.raises(ValueError, match="only one of ranks 0 and 1 passed an optimizer"):
        checkpoint.save(path, model, optimizer if last else None)
    with pytest.raises(ValueError, match="ranks 0 and 1 passed different optimizers"):
        checkpoint.save(path, model, [optimizer] * (1 + last))
    optimizer.state[model.embedding.weight]["scales"] = torch.full((2,), float(last))
    with pytest.raises(ValueError, match=r"embedding.weight/scales differs between ranks 0 and 1.*whole and equal"):
        checkpoint.save(path, model, optimizer)
    other, _ = build(mesh, seed=1)
    before = state_of(other)
    if last:
        other.register_buffer("surplus", torch.zeros(1))
    with pytest.raises(ValueError, match="differs between ranks 0 and 1, at surplus"):
        checkpoint.save(path, other)
    with pytest.raises(ValueError, match="it lacks surplus"):
        checkpoint.load(path, other)
    assert_identical({key: value for key, value in state_of(other).items() if key != "surplus"}, before)
    assert files_in(path) == saved


@pytest.mark.ranks
def test_a_mistake_on_one_rank_raises_on_all(tmp_path):
    run_ranks(one_rank_errs, 2, args=[tmp_path])


def writing_fails(path, background):
    model, optimizer = build(tpembed.init_mesh())
    checkpoint.save(path, model, optimizer, extra="old")
    saved = files_in(path)
    train(model, optimizer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Large enough for the file through which the ranks talk, and too small for this rank's `extra`.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 25, limits[1]))
    try:
        with pytest.raises(OSError, match=r"state-00001\.safetensors") as failure:
            extra = torch.zeros(dist.get_rank() << 25, dtype=torch.uint8)
            checkpoint.save(path, model, optimizer, extra=extra, background=background)
            assert background
            checkpoint.save(path, model, optimizer, extra="never")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert checkpoint.load(path, model) == "old" and files_in(path) == saved


@pytest.mark.ranks
@pytest.mark.parametrize("background", [False, True])
def test_a_failed_write_reaches_every_caller_and_keeps_the_old_checkpoint(tmp_path, background):
    run_ranks(writing_fails, 2, args=[tmp_path, background])


def saves_alone(path):
    mesh = tpembed.init_mesh()
    # PyTorch then gives the next table of this shape the same mesh.
    tpembed.VocabParallelEmbedding(VOCAB, 4, mesh=mesh)
    barrier()
    impatient = tpembed.VocabParallelEmbedding(VOCAB, 4, mesh=tpembed.init_mesh(timeout=3))
    if dist.get_rank() == 0:
        start = time.monotonic()
        with pytest.raises(TimeoutError, match=r"checkpoint.save must be called on every rank.*rank\(s\) \[1\]"):
            checkpoint.save(path, impatient)
        with pytest.raises(TimeoutError, match=r"full_state_dict must be called on every rank.*rank\(s\) \[1\]"):
            tpembed.full_state_dict(impatient)
        assert time.monotonic() - start < 30 and not path.exists()
    barrier()
    model, _ = build(mesh)
    checkpoint.save(path, model, extra="together")
    return checkpoint.load(path, model)


@pytest.mark.ranks
def test_a_save_on_one_rank_times_out_and_the_next_one_works(tmp_path):
    assert run_ranks(saves_alone, 2, args=[tmp_path / "new"]) == ["together"] * 2


def one_replica_gathers():
    mesh = tpembed.init_mesh(2)
    model, _ = build(mesh)
    expected = state_of(model)
    if tpembed.data_rank(mesh)[0] == 1:
        assert_identical(tpembed.full_state_dict(model), expected)
    barrier()


@pytest.mark.ranks
def test_full_state_dict_needs_only_the_ranks_that_hold_the_shards():
    run_ranks(one_replica_gathers, 4)


def replicas_train_apart(path):
    mesh = tpembed.init_mesh(2)
    replica, device = tpembed.data_rank(mesh)[0], mesh.device_type
    torch.manual_seed(0)
    model = nn.Sequential(tpembed.VocabParallelEmbedding(VOCAB, 4, mesh=mesh), nn.BatchNorm1d(4, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(average):
        optimizer.zero_grad()
        model(IDS[replica : replica + 3].to(device)).pow(3).sum().backward()
        for parameter in model.parameters() if average else ():
            dist.all_reduce(local(parameter.grad), group=mesh.get_group("dp_replicate"))
        optimizer.step()

    step(average=True)
    checkpoint.save(path, model, optimizer)
    saved, expected = files_in(path), state_of(model)
    step(average=False)
    with pytest.raises(ValueError, match=r"model/0.weight differs between ranks 0 and 2.*tpembed.data_parallel"):
        checkpoint.save(path, model, optimizer, background=True)
    checkpoint.load(path, model, optimizer)
    if dist.get_rank() % 2:
        model[1].bias.data[3] += 1e-4
    with pytest.raises(ValueError, match=r"model/1.bias differs between ranks 0 and 1.*TP peers"):
        checkpoint.save(path, model)
    assert files_in(path) == saved
    return expected["1.running_mean"], model[1].running_mean.cpu()


@pytest.mark.ranks
def test_weights_that_differ_between_ranks_are_refused_and_buffers_are_not(tmp_path):
    results = run_ranks(replicas_train_apart, 4, args=[tmp_path])
    assert not torch.equal(results[0][0], results[2][0])
    assert_identical([loaded for _, loaded in results], [results[0][0]] * 4)


def on_local_disks(root):
    model, _ = build(tpembed.init_mesh())
    checkpoint.save(root / "0" / "copied", model)
    (disk := root / str(dist.get_rank())).mkdir(exist_ok=True)
    # One path that leads each rank to another folder, as on nodes that share no filesystem.
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(disk)
        patch.setattr(Path, "resolve", lambda path: path)
        with pytest.raises(FileNotFoundError, match="all ranks must save to one shared filesystem"):
            checkpoint.save("/proc/self/cwd/run", model, step=1)
        with pytest.raises(FileNotFoundError, match=r"rank 1 finds none.*shared filesystem"):
            checkpoint.load("/proc/self/cwd/copied", model)
    assert (disk / "run/step-00000001").is_dir()


@pytest.mark.ranks
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_each_rank_creates_the_folder_and_separate_disks_are_named(tmp_path):
    run_ranks(on_local_disks, 2, args=[tmp_path])

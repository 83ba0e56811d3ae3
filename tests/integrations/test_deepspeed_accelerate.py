"""Accelerate's DeepSpeed plugin, and the example."""

import contextlib
import copy
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import tpembed
from support import assert_equal_across_ranks, from_every_rank, run_as_user, seeded_mesh, torchrun
from support.deepspeed_runs import (
    ADAM,
    CLIP,
    MICRO_BATCHES,
    StockRun,
    assert_same_weights,
    deepspeed,
    mean_over_ranks,
    qwen3,
    zero_config,
)
from support.stacks import NoisySamples, accelerate, forget_accelerate
from support.tiny_models import VOCAB
from tpembed.integrations.deepspeed import prepare
from tpembed.testing import run_ranks


@contextlib.contextmanager
def accelerator_for(mesh, plugin, **options):
    """Accelerate keeps its state in the process and its environment, and other tests reuse the ranks."""
    with mock.patch.dict(os.environ):
        forget_accelerate()
        if mesh.device_type == "cpu":
            accelerate.PartialState(cpu=True)
        try:
            yield accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(**plugin), **options)
        finally:
            forget_accelerate()


def schedule(step):
    return 1 / (1 + step)


def prepared(accelerator, dense, mesh):
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), **ADAM)
    torch.manual_seed(0)
    loader = DataLoader(torch.randint(VOCAB, (4 * dist.get_world_size(), 12)), batch_size=2, shuffle=True)
    torch.manual_seed(dist.get_rank())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    return prepare(accelerator, model, optimizer, loader, scheduler, mesh=mesh)


def train_an_epoch(accelerator, objects, stock, mesh):
    engine, optimizer, loader, scheduler = objects
    tp, replicas = mesh["tp"].size(), tpembed.data_rank(mesh)[1]
    seen, losses = [], []
    for ids in loader:
        assert_equal_across_ranks(ids, mesh.get_group("tp"))
        seen.append(torch.cat(from_every_rank(ids)[::tp]))
        position = scheduler.scheduler.last_epoch
        with accelerator.accumulate(engine):
            loss = engine(input_ids=ids, labels=ids).loss
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(engine.parameters(), CLIP)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        losses.append(mean_over_ranks(loss.detach()))
        if accelerator.sync_gradients:
            assert scheduler.scheduler.last_epoch == position + replicas
            stock.optimizer.param_groups[0]["lr"] = ADAM["lr"] * schedule(position)
            rows = torch.cat(seen[-MICRO_BATCHES:])
            ours = sum(losses[-MICRO_BATCHES:]) / MICRO_BATCHES, norm
            assert ours == pytest.approx(stock.step({"input_ids": rows, "labels": rows}), rel=1e-4)
    assert len(torch.cat(seen).unique(dim=0)) == len(torch.cat(seen)) == len(loader.dataset)
    assert_same_weights(accelerator.unwrap_model(engine), stock)


def trains_and_resumes(stage, changes, folder):
    mesh, device = seeded_mesh(tp=2)
    dense, other = qwen3(**changes), qwen3(**changes)
    stock, stock_initialize = StockRun(dense, device), deepspeed.initialize
    automatic = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    config = {key: value for key, value in zero_config(stage, **automatic).items() if key != "optimizer"}
    with accelerator_for(mesh, {"hf_ds_config": copy.deepcopy(config)}) as accelerator:
        objects = prepared(accelerator, dense, mesh)
        assert deepspeed.initialize is stock_initialize
        assert objects[0].train_batch_size() == 2 * MICRO_BATCHES * tpembed.data_rank(mesh)[1]
        train_an_epoch(accelerator, objects, stock, mesh)
        accelerator.save_state(folder)
        dist.barrier()
        position = objects[-1].scheduler.last_epoch

    mesh = tpembed.init_mesh(tp=4 if dist.get_world_size() == 4 else 1)
    with accelerator_for(mesh, {"hf_ds_config": config}) as accelerator:
        objects = prepared(accelerator, other, mesh)
        accelerator.load_state(folder)
        assert objects[-1].scheduler.last_epoch == position
        train_an_epoch(accelerator, objects, stock, mesh)


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "stage", "tied"), [(2, 1, False), (4, 2, True)])
def test_trains_as_one_process_and_resumes_at_another_tp_size(ranks, stage, tied, tmp_path):
    run_ranks(trains_and_resumes, ranks, args=[stage, {"tie_word_embeddings": tied}, str(tmp_path)])


def optimizer_from_the_config():
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3()
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    decay = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": "auto"}}
    plugin = {"hf_ds_config": zero_config(scheduler=decay, gradient_accumulation_steps=1)}
    with accelerator_for(mesh, plugin, mixed_precision="bf16") as accelerator:
        optimizer = accelerate.utils.DummyOptim(model.parameters())
        scheduler = accelerate.utils.DummyScheduler(optimizer, total_num_steps=100)
        engine, *_ = prepare(accelerator, model, optimizer, scheduler, mesh=mesh)
        assert engine.lr_scheduler.total_num_steps == 50 and model.dtype == torch.bfloat16
        ids = torch.randint(VOCAB, (1, 12), device=device)
        loss = engine(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)
        expected = StockRun(dense, device, torch.bfloat16).step({"input_ids": ids, "labels": ids})
        assert (loss.item(), float(engine.get_global_grad_norm())) == pytest.approx(expected, rel=0.02)


@pytest.mark.ranks
def test_bf16_with_the_optimizer_and_scheduler_in_the_config():
    run_ranks(optimizer_from_the_config, 4)


def data_and_metrics(folder):
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3(tie_word_embeddings=False)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    objects = model, torch.optim.AdamW(model.parameters()), DataLoader(NoisySamples(), 2)
    with accelerator_for(mesh, {"zero_stage": 2}) as accelerator:
        torch.manual_seed(dist.get_rank())
        prepare(accelerator, mesh=mesh)
        assert (accelerator.process_index, accelerator.num_processes) == tpembed.data_rank(mesh)
        engine, _, noisy = prepare(accelerator, *objects, mesh=mesh)
        assert accelerator.gather(torch.tensor(accelerator.process_index, device=device)).tolist() == [0, 1]
        for batch in (*noisy, *accelerator.skip_first_batches(noisy, 1)):
            assert_equal_across_ranks(batch["input_ids"], mesh.get_group("tp"))
        later = accelerator.prepare(DataLoader(range(7), 2, shuffle=True))
        assert sorted(each for batch in later for each in accelerator.gather_for_metrics(batch).tolist()) == [*range(7)]
        accelerator.save_model(engine, folder)
        accelerator.wait_for_everyone()
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(dense.state_dict()))
    ids = torch.arange(8, device=device).roll(dist.get_rank())[None]
    with pytest.raises(ValueError, match="got different batches"):
        engine(input_ids=ids, labels=ids)


@pytest.mark.ranks
def test_peers_share_random_data_metrics_count_it_once_and_saved_weights_are_whole(tmp_path):
    run_ranks(data_and_metrics, 4, args=[tmp_path])


def refusals():
    mesh, _ = seeded_mesh(tp=2)
    model = tpembed.parallelize(qwen3(), mesh)
    objects = model, torch.optim.AdamW(tpembed.param_groups(model)), DataLoader(range(4))
    for option in ("split_batches", "dispatch_batches"):
        loading = accelerate.DataLoaderConfiguration(**{option: True})
        with (
            accelerator_for(mesh, {"zero_stage": 2}, dataloader_config=loading) as accelerator,
            pytest.raises(NotImplementedError, match=option),
        ):
            prepare(accelerator, *objects, mesh=mesh)
    with (
        accelerator_for(mesh, {"zero_stage": 3, "zero3_init_flag": False}) as accelerator,
        pytest.raises(NotImplementedError, match="ZeRO-3"),
    ):
        prepare(accelerator, *objects, mesh=mesh)
    with accelerator_for(mesh, {"zero_stage": 2}) as accelerator:
        accelerator.prepare(DataLoader(range(4)))
        with pytest.raises(ValueError, match="already split a loader"):
            prepare(accelerator, *objects, mesh=mesh)
    # The plugin's default config is accepted.
    with accelerator_for(mesh, {"zero_stage": 2}) as accelerator:
        assert prepare(accelerator, *objects, mesh=mesh)[0].mp_world_size == 2


@pytest.mark.ranks
def test_refusals():
    run_ranks(refusals, 2)


@pytest.mark.ranks(pooled=False)
@pytest.mark.slow
def test_the_example_trains_saves_and_exports(tmp_path):
    options = ["--config", "examples/tiny_llama.json", "--steps", 10, "--output", tmp_path, "--share-gpu"]
    run = run_as_user([*torchrun(2), "--", "examples/train_deepspeed.py", *options])
    assert run.returncode == 0, run.stderr
    first, *_, last = map(float, re.findall(r"step \d+ +loss (\S+)", run.stdout))
    assert last < 0.85 * first
    assert tpembed.checkpoint.latest(tmp_path / "checkpoints").name == "step-00000010"
    assert (tmp_path / "model" / "model.safetensors").exists()

"""One training loop, under the stock Accelerator in one process and under tpembed's on several ranks."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import tpembed
from support import assert_equal_across_ranks, whole
from support.stacks import NoisySamples, accelerate, assert_same_run, forget_accelerate, new_model, samples
from tpembed.distributed._layout import Layout
from tpembed.integrations.accelerate import Accelerator
from tpembed.integrations.accelerate._data import from_first_peer
from tpembed.testing import run_ranks

ACCUMULATION, STEPS_AN_EPOCH, SAVED_STEP = 2, 3, 4
SCALING = [accelerate.GradScalerKwargs(init_scale=256.0)]
LAYOUTS = {"tp2": (1, 1, 2), "shard2_tp2": (1, 2, 2), "replicate2_tp2": (2, 1, 2)}


def sharded_accelerator(dp_replicate=1, dp_shard=1, tp=2, **options):
    forget_accelerate()
    if dp_replicate > 1:
        # Accelerate 1.15 cannot describe this layout.
        return Accelerator(mesh=tpembed.init_mesh(tp, dp_shard=dp_shard), **options)
    return Accelerator(parallelism_config=accelerate.ParallelismConfig(tp_size=tp, dp_shard_size=dp_shard), **options)


def train(layout=None, save=None, resume=None, mixed_precision="no"):
    loading = accelerate.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1)
    # A step's batches are read ahead, so the loader's end must not trigger a sync.
    accumulation = accelerate.utils.GradientAccumulationPlugin(num_steps=ACCUMULATION, sync_with_dataloader=False)
    options = {"gradient_accumulation_plugin": accumulation, "dataloader_config": loading}
    model, replicas = new_model(seed=int(resume is not None)), 1
    if layout is None:
        forget_accelerate()
        accelerator = accelerate.Accelerator(cpu=True, **options)
    else:
        accelerator = sharded_accelerator(*layout, mixed_precision=mixed_precision, kwargs_handlers=SCALING, **options)
        assert accelerator.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
        model, replicas = tpembed.parallelize(model, accelerator.mesh), layout[0] * layout[1]
    # A large eps keeps the gradients' scale visible in the weights. foreach is the default on GPUs.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, foreach=True)
    # Accelerate's schedules count the batches of all replicas.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda batches: 0.8 ** (batches / replicas))
    loader = DataLoader(samples(), batch_size=4 // replicas, shuffle=True)
    scheduler, optimizer, model, loader = accelerator.prepare(scheduler, optimizer, model, loader)
    if resume:
        accelerator.load_state(resume)

    steps, step = [], SAVED_STEP if resume else 0
    for epoch in range(step // STEPS_AN_EPOCH, 2):
        loader.set_epoch(epoch)
        done = step % STEPS_AN_EPOCH * ACCUMULATION
        batches = iter(accelerator.skip_first_batches(loader, done) if done else loader)
        for _ in range(step % STEPS_AN_EPOCH, STEPS_AN_EPOCH):
            micro_batches = [next(batches) for _ in range(ACCUMULATION)]
            steps.append(one_step(accelerator, model, optimizer, scheduler, micro_batches))
            if (step := step + 1) == SAVED_STEP and save:
                accelerator.save_state(save)
        assert next(batches, None) is None
    return {"steps": steps, "weights": tpembed.full_state_dict(model)}


def one_step(accelerator, model, optimizer, scheduler, micro_batches):
    tokens = accelerator.gather(sum((batch["labels"][:, 1:] != -100).sum() for batch in micro_batches)).sum()
    total = 0
    for number, batch in enumerate(micro_batches):
        with accelerator.accumulate(model):
            loss = model(**batch, num_items_in_batch=tokens).loss * accelerator.num_processes
            accelerator.backward(loss * ACCUMULATION)
            total += accelerator.reduce(loss.detach(), "mean").item()
            assert accelerator.sync_gradients == (number == ACCUMULATION - 1)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.5).item()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return total, norm, scheduler.get_last_lr()[0]


@pytest.fixture(scope="module")
def stock():
    run = train()
    forget_accelerate()
    assert all(norm > 0.5 for _, norm, _ in run["steps"])
    return run


@pytest.mark.ranks
@pytest.mark.parametrize(("name", "resumed_as"), [("tp2", "tp2"), ("shard2_tp2", "replicate2_tp2")])
def test_training_and_resuming_match_one_process(stock, tmp_path, name, resumed_as):
    ranks = 2 if name == "tp2" else 4
    for run in run_ranks(train, ranks, args=[LAYOUTS[name]], kwargs={"save": tmp_path}):
        assert_same_run(run, stock)
    for run in run_ranks(train, ranks, args=[LAYOUTS[resumed_as]], kwargs={"resume": tmp_path}):
        assert_same_run(run, stock, SAVED_STEP)


@pytest.mark.ranks
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(stock, precision):
    run, _ = run_ranks(train, 2, args=[LAYOUTS["tp2"]], kwargs={"mixed_precision": precision})
    assert run["steps"][0] != pytest.approx(stock["steps"][0], rel=2e-6)
    torch.testing.assert_close(torch.tensor(run["steps"]), torch.tensor(stock["steps"]), rtol=0.05, atol=0)
    assert {weight.dtype for weight in run["weights"].values()} == {torch.float32}


def overflow_on_one_rank():
    accelerator = sharded_accelerator(mixed_precision="fp16", kwargs_handlers=SCALING)
    model = tpembed.parallelize(new_model(), accelerator.mesh)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    before, ids = tpembed.full_state_dict(model), torch.arange(8, device=accelerator.device)[None]
    accelerator.backward(model(input_ids=ids, labels=ids).loss)
    if dist.get_rank() == 1:
        model.lm_head.weight.grad.to_local()[0, 0] = torch.inf
    optimizer.step()
    assert accelerator.optimizer_step_was_skipped and accelerator.scaler.get_scale() == 128
    torch.testing.assert_close(tpembed.full_state_dict(model), before, rtol=0, atol=0)


@pytest.mark.ranks
def test_an_fp16_overflow_skips_the_step_on_every_rank():
    run_ranks(overflow_on_one_rank, 2)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


class SizedStream(Stream):
    def __len__(self):
        return 5


class MovesInPlace:
    """As a tokenizer's `BatchEncoding` does."""

    def to(self, device, non_blocking=False):
        self.device = device
        return self


def read_batches():
    accelerator = sharded_accelerator(dp_shard=dist.get_world_size() // 2)
    peers = accelerator.mesh.get_group("tp")
    torch.manual_seed(dist.get_rank())
    for loader in (DataLoader(range(8), 2, shuffle=True), DataLoader(SizedStream(), 2), DataLoader(range(7), 2)):
        seen, names = [], []
        for batch in accelerator.prepare(accelerator.prepare(loader)):
            assert batch.device.type == accelerator.device.type
            assert_equal_across_ranks(batch, peers)
            seen += accelerator.gather_for_metrics({"ids": batch})["ids"].tolist()
            names += accelerator.gather_for_metrics(list(map(str, batch.tolist())))
        assert sorted(seen) == list(loader.dataset) and names == list(map(str, seen))
    accelerator.dataloader_config.dispatch_batches = False
    seen = [accelerator.gather_for_metrics(batch) for batch in accelerator.prepare(DataLoader(SizedStream(), 2))]
    assert torch.cat(seen).tolist() == list(Stream())
    with pytest.warns(match="__len__") if dist.get_world_size() > 2 else contextlib.nullcontext():
        seen = [accelerator.gather_for_metrics(batch) for batch in accelerator.prepare(DataLoader(Stream(), 2))]
    assert torch.cat(seen)[:5].tolist() == list(Stream())
    noisy = accelerator.prepare(DataLoader(NoisySamples(), 2))
    for batch in (*noisy, *accelerator.skip_first_batches(noisy, 1)):
        assert_equal_across_ranks(batch["input_ids"], peers)
    (moved,) = from_first_peer(iter([MovesInPlace()]), Layout.of(accelerator.mesh), torch.device("meta"))
    assert moved.device == torch.device("meta")


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [2, 4])
def test_peers_share_batches_and_metrics_count_each_sample_once(ranks):
    run_ranks(read_batches, ranks)


def everyday_counts(accelerator):
    replica, count = accelerator.process_index, accelerator.num_processes
    own = torch.arange(12.0, device=accelerator.device)[replica::count]
    leaf = own.clone().requires_grad_()
    accelerator.reduce(leaf.square().sum()).backward()
    ragged = accelerator.pad_across_processes(own[None, : replica + 1], dim=1)
    return {
        "counts": (replica, count),
        "gathered": accelerator.gather({"loss": own.mean(), "rows": [own.view(2, 3), own[:0], ragged]}),
        "reduced": [accelerator.reduce({"x": own}, kind) for kind in ("sum", "mean", "max")],
        "tokens": accelerator.reduce(own.long().sum()),
        "gradient": leaf.grad,
        "own": own,
    }


def count_with_a_process_for_each_replica():
    forget_accelerate()
    stock = accelerate.Accelerator(cpu=not torch.cuda.is_available())
    return accelerate.utils.send_to_device(everyday_counts(stock), "cpu")


def count_replicas(folder):
    accelerator, rank = sharded_accelerator(2), dist.get_rank()
    assert (accelerator.is_main_process, accelerator.is_last_process) == (rank == 0, rank == 3)
    # Peers that pass different values still get the same result.
    own = torch.tensor(rank + 1, device=accelerator.device)
    assert accelerator.gather(own).tolist() == [1, 3] and accelerator.reduce(own) == 4
    ran = []
    accelerator.on_process(lambda: ran.append(0), 0)()
    accelerator.on_process(process_index=1)(lambda: ran.append(1))()
    assert ran == ([] if rank % 2 else [accelerator.process_index])
    weight = tpembed.ColumnParallelLinear(2, 4, mesh=accelerator.mesh).weight.detach().fill_(rank // 2)
    assert accelerator.gather(weight.sum()).tolist() == [0, 8]
    with accelerator.join_uneven_inputs([torch.nn.Identity()]):
        pass
    with pytest.raises(NotImplementedError, match="even_batches=False"), accelerator.join_uneven_inputs([], False):
        pass
    if rank == 1:
        accelerator.set_trigger()
    assert accelerator.check_trigger()
    with accelerator.profile(accelerate.ProfileKwargs(activities=["cpu"], output_trace_dir=folder)):
        assert accelerator.num_processes == 2
    return accelerate.utils.send_to_device(everyday_counts(accelerator), "cpu")


@pytest.mark.ranks
def test_counts_gathers_and_sums_are_those_of_one_process_for_each_replica(tmp_path):
    first, second = run_ranks(count_with_a_process_for_each_replica, 2)
    ours = run_ranks(count_replicas, 4, args=[str(tmp_path)])
    torch.testing.assert_close(ours, [first, first, second, second], rtol=0, atol=0)
    assert len(list(tmp_path.iterdir())) == 4


def draw_in_the_loop():
    accelerator = sharded_accelerator(2)

    def draw():
        return torch.rand(1, device=accelerator.device).item(), random.random(), np.random.rand()

    for dataset in (range(4), Stream()):
        loader = accelerator.prepare(DataLoader(dataset, 2))
        accelerate.utils.set_seed(0, device_specific=True)
        dist.all_gather_object(draws := [None] * 4, [draw() for _ in loader])
        assert draws[0] == draws[1] != draws[2] == draws[3]


@pytest.mark.ranks
def test_a_seed_for_each_device_is_one_for_each_replica():
    run_ranks(draw_in_the_loop, 4)


class ShuffledStream(torch.utils.data.IterableDataset):
    """Has no length, and each rank reads it in an order of its own."""

    def __init__(self, count):
        self.order = torch.randperm(count, generator=torch.Generator().manual_seed(dist.get_rank())).tolist()

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.order if worker is None else self.order[worker.id :: worker.num_workers])


def read_streams():
    accelerator = sharded_accelerator(dp_shard=2)
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    for count, size, options in [(1, 2, {}), (5, 2, {}), (7, 2, {}), (8, 2, {}), (5, None, {}), (14, 3, workers)]:
        loader = accelerator.prepare(DataLoader(ShuffledStream(count), size, collate_fn=torch.tensor, **options))
        for _ in range(2):
            seen, names = [], []
            for batch in loader:
                assert batch.device.type == accelerator.device.type and batch.numel() == (size or 1)
                assert_equal_across_ranks(batch, accelerator.mesh.get_group("tp"))
                seen += accelerator.gather_for_metrics(batch).tolist()
                names += accelerator.gather_for_metrics(list(map(str, batch.view(-1).tolist())))
            assert sorted(seen) == list(range(count)) and names == list(map(str, seen))

    def gathered(loader):
        return [accelerator.gather_for_metrics(batch).tolist() for batch in loader]

    loader = accelerator.prepare(DataLoader(SizedStream(), 2))
    assert len(loader) == 2 and gathered(loader) == [[0, 1, 2, 3], [4]]
    assert (
        gathered(accelerator.skip_first_batches(loader, 1))
        == gathered(accelerate.skip_first_batches(loader, 1))
        == [[4]]
    )
    assert gathered(accelerator.prepare(DataLoader(Stream(), 2, drop_last=True))) == [[0, 1, 2, 3]]
    accelerator.dataloader_config.split_batches = True
    assert gathered(accelerator.prepare(DataLoader(Stream(), 4))) == [[0, 1, 2, 3], [4]]


@pytest.mark.ranks
def test_replicas_get_each_sample_of_a_stream_once():
    run_ranks(read_streams, 4, timeout=120)


def schedule(kind, optimizer, length):
    schedulers = torch.optim.lr_scheduler
    if kind == "cosine":
        return schedulers.CosineAnnealingLR(optimizer, length)
    # Flat at first, so that the saved learning rate fits any early position.
    return schedulers.LambdaLR(optimizer, lambda n: min(1, 2 - 2 * n / length) if kind == "flat" else 1 - n / length)


def resume_schedules(folder):
    def rates(replicas, kind, length, batch, steps, resume=False):
        accelerator = sharded_accelerator(replicas, tp=2 // replicas)
        model = accelerator.prepare(tpembed.parallelize(new_model(), accelerator.mesh))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        loader = DataLoader(range(32), batch)
        optimizer, scheduler, _ = accelerator.prepare(optimizer, schedule(kind, optimizer, length), loader)
        if resume:
            accelerator.load_state(folder)
        seen = []
        for _ in range(steps):
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        if not resume:
            accelerator.save_state(folder)
        return seen

    def alone(kind, length):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        scheduler = schedule(kind, optimizer, length)
        return [(scheduler.get_last_lr()[0], optimizer.step(), scheduler.step())[0] for _ in range(length)]

    for kind in ("flat", "cosine", "linear"):
        # Eight steps of four samples, of which two replicas take the first two steps.
        before = rates(2, kind, 16, 2, 2)
        assert before + rates(1, kind, 8, 4, 6, resume=True) == pytest.approx(alone(kind, 8)), kind
        # Sixteen batches of two samples, of which those replicas have taken four.
        assert rates(1, kind, 16, 2, 12, resume=True) == pytest.approx(alone(kind, 16)[4:]), kind
    with pytest.raises(ValueError, match=r"saved with 2 replica.*num_processes"):
        rates(1, "linear", 100, 4, 1, resume=True)


@pytest.mark.ranks
def test_a_schedule_goes_on_at_another_number_of_replicas(tmp_path):
    run_ranks(resume_schedules, 2, args=[tmp_path])


def use_parameters_from_before_prepare():
    def clip_and_step(model, optimizer, parameters, tools):
        ids = torch.arange(8, device=model.device)[None]
        model(input_ids=ids, labels=ids).loss.backward()
        assert tools.clip_grad_norm_(parameters, 0.5) > 1
        tools.clip_grad_value_(parameters, 0.01)
        optimizer.step()
        return tpembed.full_state_dict(model)

    def adagrad(model):
        """It creates its state at once. A large eps keeps the gradients' scale visible."""
        return torch.optim.Adagrad(model.parameters(), lr=1, eps=1.0)

    dense = new_model()
    expected = clip_and_step(dense, adagrad(dense), list(dense.parameters()), torch.nn.utils)
    for tp, prepares_optimizer in ((1, False), (1, True), (2, True)):
        accelerator, model = sharded_accelerator(2 // tp, tp=tp), new_model()
        parameters, optimizer = list(model.parameters()), adagrad(model)
        model = accelerator.prepare(tpembed.parallelize(model, accelerator.mesh) if tp > 1 else model)
        optimizer = accelerator.prepare(optimizer) if prepares_optimizer else optimizer
        torch.testing.assert_close(clip_and_step(model, optimizer, parameters, accelerator), expected)


@pytest.mark.ranks
def test_parameters_listed_before_prepare_are_clipped_and_stepped():
    run_ranks(use_parameters_from_before_prepare, 2)


def resume_replicas_as_peers(folder):
    saving = sharded_accelerator(2, tp=1)
    saving.prepare(new_model())
    torch.manual_seed(dist.get_rank())
    saving.save_state(folder)
    loading = sharded_accelerator()
    loading.prepare(tpembed.parallelize(new_model(1), loading.mesh))
    torch.manual_seed(7)
    loading.load_state(folder)
    return torch.initial_seed()


@pytest.mark.ranks
def test_peers_resume_with_their_replicas_random_state(tmp_path):
    assert run_ranks(resume_replicas_as_peers, 2, args=[tmp_path]) == [0, 0]


def keep_two_models(folder):
    project = accelerate.utils.ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = sharded_accelerator(project_config=project, mixed_precision="bf16")
    student, teacher = tpembed.parallelize(new_model(), accelerator.mesh), new_model(1).requires_grad_(False)
    student, teacher, _ = accelerator.prepare(student, teacher, torch.optim.SGD(student.parameters(), lr=1))
    saved = [tpembed.full_state_dict(model) for model in (student, teacher)]
    accelerator.save_state()
    accelerator.save_state()
    with torch.no_grad():
        for parameter in (*student.parameters(), *teacher.parameters()):
            parameter.zero_()
    accelerator.load_state()
    torch.testing.assert_close([tpembed.full_state_dict(model) for model in (student, teacher)], saved, rtol=0, atol=0)

    ids = torch.arange(8, device=accelerator.device)[None]
    plain = accelerator.unwrap_model(student, keep_fp32_wrapper=False)
    output = plain(input_ids=ids, labels=ids)
    assert output.logits is None
    expected = new_model()(input_ids=ids.cpu(), labels=ids.cpu()).loss
    torch.testing.assert_close(output.loss.cpu(), expected, rtol=1e-5, atol=0)
    output.loss.backward()
    accelerator.clip_grad_value_(student.parameters(), 1e-3)
    assert max(whole(parameter.grad).abs().max().item() for parameter in student.parameters()) == pytest.approx(1e-3)
    accelerator.save_model(student, folder / "model")


@pytest.mark.ranks
def test_named_checkpoints_of_two_models_and_the_whole_weights(tmp_path):
    run_ranks(keep_two_models, 2, args=[tmp_path])
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_1"]
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), dict(new_model().named_parameters()))


def refuse():
    config, loading = accelerate.ParallelismConfig, accelerate.DataLoaderConfiguration
    for options, message in [
        ({"mixed_precision": "fp8"}, "mixed_precision='fp8'"),
        ({"fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)}, "fsdp_plugin"),
        ({"project_config": accelerate.utils.ProjectConfiguration(save_on_each_node=True)}, "save_on_each_node"),
        ({"parallelism_config": config(cp_size=2, tp_size=2)}, "cp_size=2"),
        ({"parallelism_config": config(tp_size=2)}, "tp=2, but the job has 4"),
        ({"parallelism_config": config(tp_size=4), "mesh": tpembed.init_mesh(2)}, "tp=4, but the mesh is .*tp=2"),
        ({"mesh": tpembed.init_mesh(2)["tp"]}, "must have the dimensions"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=message):
            Accelerator(**options)
    for name, value in (("dispatch_batches", True), ("even_batches", False)):
        with pytest.raises(NotImplementedError, match=name):
            sharded_accelerator(2, dataloader_config=loading(**{name: value})).prepare(DataLoader(range(8)))

    accelerator, model = sharded_accelerator(2), new_model()
    with pytest.raises(ValueError, match="is not sharded"):
        accelerator.prepare(model)
    with pytest.raises(ValueError, match="the accelerator's mesh is"):
        accelerator.prepare(tpembed.parallelize(new_model(), tpembed.init_mesh(2, dp_shard=2)))
    with pytest.raises(NotImplementedError, match="split_between_processes"):
        accelerator.split_between_processes([1, 2, 3, 4])
    optimizer = torch.optim.AdamW(tpembed.parallelize(model, accelerator.mesh).parameters())
    with pytest.raises(ValueError, match="prepare the optimizer with its model"):
        accelerator.prepare(optimizer)
    accelerator.prepare(model, optimizer)
    ids = torch.arange(8, device=accelerator.device).roll(dist.get_rank())[None]
    with pytest.raises(ValueError, match="got different batches"):
        model(input_ids=ids, labels=ids)


@pytest.mark.ranks
def test_what_cannot_work_is_refused_on_every_rank():
    run_ranks(refuse, 4)


def use_private_names():
    accelerator = sharded_accelerator(mixed_precision="bf16")
    model = tpembed.parallelize(new_model(), accelerator.mesh)
    fused = model.forward
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert accelerator._models == [model] and accelerator._optimizers == [optimizer]
    assert model._original_forward == fused
    assert accelerator.mesh["tp"]._get_root_mesh() == accelerator.mesh
    # What `_is_accelerate_prepared` is set for.
    assert accelerator.prepare(optimizer) is optimizer
    accelerator.prepare(optimizer.optimizer).step()
    assert len(optimizer.param_groups) == 1


@pytest.mark.ranks
def test_private_names_are_where_they_were():
    run_ranks(use_private_names, 2)

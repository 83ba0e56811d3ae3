"""Training under DeepSpeed's ZeRO, against unmodified single-process transformers."""

import copy
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import tpembed
from support import assert_equal_across_ranks, from_every_rank, seeded_mesh
from support.deepspeed_runs import (
    ADAM,
    StockRun,
    allow_fp16,
    assert_steps_match,
    deepspeed,
    engine_for,
    engine_step,
    error_of_update,
    initialize,
    qwen3,
    seeded_batch,
    zero_config,
)
from support.overlap import overlapping, traffic
from tpembed.testing import run_ranks

FUSED = {"fuse_grad_accumulation": True}
HEADS = {"tied": {}, "untied": {"tie_word_embeddings": False}}


def assert_replicated_weights_are_bit_equal(engine, mesh):
    for value in engine.module.state_dict().values():
        if not isinstance(value, DTensor):
            assert_equal_across_ranks(value, mesh.get_group("tp"))


def training_matches(config, changes, options, dp_shard=1):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    dense = qwen3(**changes)
    engine = engine_for(dense, mesh, config, options)
    assert isinstance(engine.module.model.layers[0].self_attn.q_proj.weight, DTensor) == options.get("attention", True)
    assert_steps_match(engine, StockRun(dense, device), mesh, range(3))
    assert_replicated_weights_are_bit_equal(engine, mesh)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "stage", "head"), [(2, 1, "tied"), (2, 2, "untied"), (4, 1, "untied"), (4, 2, "tied")]
)
def test_fp32_matches(ranks, stage, head):
    run_ranks(training_matches, ranks, args=[zero_config(stage), HEADS[head], FUSED if ranks == 4 else {}])


@pytest.mark.ranks
def test_fused_accumulation_where_deepspeed_sets_no_gradient_hooks():
    run_ranks(training_matches, 2, args=[zero_config(1, {"contiguous_gradients": False}), HEADS["untied"], FUSED])


@pytest.mark.ranks
def test_other_settings_match():
    zero = {"overlap_comm": True, "round_robin_gradients": True, "parameter_alignment": True}
    options = {"attention": False, "dedupe": True, "recompute": True}
    run_ranks(training_matches, 4, args=[zero_config(2, zero), {}, options, 2])


def overlapped_training_matches(config):
    with overlapping(), traffic() as events:
        training_matches(config, {}, {})
    assert events.count("gather") >= 6 * 16


@pytest.mark.ranks
def test_overlap_matches():
    run_ranks(overlapped_training_matches, 4, args=[zero_config(2, {"overlap_comm": True})])


def replicas_stay_equal(stage):
    mesh, device = seeded_mesh(tp=2)
    engine = engine_for(qwen3(attention_bias=True), mesh, zero_config(stage))
    noise = torch.Generator(device).manual_seed(dist.get_rank())

    def jitter(module, args, output):
        # What a nondeterministic backward kernel does.
        output.register_hook(lambda grad: grad * (1 + 0.01 * torch.randn(grad.shape, generator=noise, device=device)))

    engine.module.model.norm.register_forward_hook(jitter)
    for step in range(2):
        engine_step(engine, mesh, seeded_batch(step, device))
    assert_replicated_weights_are_bit_equal(engine, mesh)


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "stage"), [(2, 1), (4, 2)])
def test_replicated_weights_stay_equal_despite_jitter(ranks, stage):
    run_ranks(replicas_stay_equal, ranks, args=[stage])


def users_own_setup(folder):
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3()
    dense.model.layers[0].mlp.requires_grad_(False)
    dense.gradient_checkpointing_enable()

    def optimizer_for(model):
        groups = tpembed.param_groups(model, no_decay=lambda name, parameter: "self_attn" in name)
        return torch.optim.AdamW(groups, **ADAM)

    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    if tpembed.data_rank(mesh)[0] == 1:
        model.load_state_dict(qwen3().state_dict())
    path = folder / f"{dist.get_rank()}.json"
    path.write_text(json.dumps(zero_config(optimizer={})))
    engine, optimizer, loader, scheduler = initialize(
        model=model,
        mesh=mesh,
        config=path,
        optimizer=optimizer_for(model),
        training_data=torch.utils.data.TensorDataset(torch.arange(8)),
        lr_scheduler=partial(torch.optim.lr_scheduler.ConstantLR, factor=1.0),
    )
    assert isinstance(engine, deepspeed.DeepSpeedEngine) and optimizer is engine.optimizer
    assert engine.train_batch_size() == 4 and engine.device == model.device
    assert_steps_match(engine, StockRun(dense, device, optimizer=optimizer_for), mesh, range(2))
    assert scheduler.last_epoch == 2
    return list(loader.data_sampler)


@pytest.mark.ranks
def test_own_optimizer_frozen_weights_recomputation_and_data(tmp_path):
    first, peer, other, others_peer = run_ranks(users_own_setup, 4, args=[tmp_path])
    assert first == peer and other == others_peer and sorted(first + other) == list(range(8))


def empty_shard():
    mesh, device = seeded_mesh(tp=4)
    dense = qwen3(intermediate_size=5)
    engine = engine_for(dense, mesh, zero_config(optimizer={}), optimizer=partial(torch.optim.AdamW, **ADAM))
    assert_steps_match(engine, StockRun(dense, device), mesh, range(2))


@pytest.mark.ranks
def test_a_rank_may_hold_an_empty_shard():
    run_ranks(empty_shard, 4)


def bf16_matches(config, changes, folder):
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3(**changes)
    for parameter in dense.parameters():
        parameter.data = parameter.data.bfloat16().float()
    engine = engine_for(dense, mesh, config, FUSED)
    exact, stock = StockRun(dense, device), StockRun(dense, device, torch.bfloat16)
    for step in range(3):
        inputs = seeded_batch(step, device)
        exact.step(inputs)
        assert engine_step(engine, mesh, inputs) == pytest.approx(stock.step(inputs), rel=0.02)
    assert {parameter.dtype for parameter in engine.parameters()} == {torch.bfloat16}
    assert_replicated_weights_are_bit_equal(engine, mesh)
    tpembed.checkpoint.save(folder, engine)
    start = copy.deepcopy(dense.state_dict())
    tpembed.checkpoint.load(folder, dense)
    errors = [error_of_update(weights, exact.weights(), start) for weights in (dense.state_dict(), stock.weights())]
    assert errors[0] <= 2 * errors[1] < 0.2


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "stage", "head", "accumulate"),
    [(2, 2, "untied", "fp32"), pytest.param(4, 1, "untied", None, marks=pytest.mark.slow), (4, 2, "tied", None)],
)
def test_bf16_is_as_exact_as_in_one_process(ranks, stage, head, accumulate, tmp_path):
    config = zero_config(stage, bf16={"enabled": True}, data_types={"grad_accum_dtype": accumulate})
    run_ranks(bf16_matches, ranks, args=[config, HEADS[head], tmp_path])


def overflow(stage):
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3()
    with pytest.MonkeyPatch.context() as patch:
        allow_fp16(patch)
        fp16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
        engine = engine_for(dense, mesh, zero_config(stage, fp16=fp16))
    before = tpembed.full_state_dict(engine.module)
    # In one shard of one replica, from where no backward collective carries it to the TP peer.
    shard = dict(engine.module.named_parameters())["model.layers.0.mlp.up_proj.weight"]
    hook = shard.register_hook(lambda grad: grad + (torch.inf if dist.get_rank() == dist.get_world_size() - 1 else 0))
    engine_step(engine, mesh, seeded_batch(0, device))
    hook.remove()
    assert engine.skipped_steps == 1 and engine.optimizer.loss_scale == 128
    torch.testing.assert_close(tpembed.full_state_dict(engine.module), before, rtol=0, atol=0)

    stock = StockRun(dense, device)
    for step in range(2):
        inputs = seeded_batch(step, device)
        assert engine_step(engine, mesh, inputs) == pytest.approx(stock.step(inputs), rel=0.01)
    assert engine.skipped_steps == 1


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "stage"), [(2, 1), (4, 2)])
def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, stage):
    run_ranks(overflow, ranks, args=[stage])


def places_in_the_flat_buffer():
    mesh, _ = seeded_mesh(tp=2)
    engine = engine_for(qwen3(), mesh, zero_config())
    places = torch.tensor([parameter.storage_offset() for parameter in engine.parameters()], device=engine.device)
    return [each.tolist() for each in from_every_rank(places)]


@pytest.mark.ranks
def test_uneven_shards_leave_replicated_weights_in_the_same_place():
    first, second = run_ranks(places_in_the_flat_buffer, 2)[0]
    assert first == second == sorted(set(first))

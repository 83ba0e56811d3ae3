"""Everyday habits around ZeRO's step, against unmodified single-process transformers."""

from unittest import mock

import pytest
import torch

import tpembed
from support import seeded_mesh
from support.deepspeed_runs import StockRun, assert_steps_match, engine_for, qwen3, seeded_batch, zero_config
from tpembed.integrations.deepspeed._steps import Steps
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks


def edits_freezes_and_rolls_back(stage, folder):
    mesh, device = seeded_mesh(tp=1)
    dense = qwen3()
    dense.unused = torch.nn.Linear(32, 32)
    engine, stock = engine_for(dense, mesh, zero_config(stage)), StockRun(dense, device)
    assert_steps_match(engine, stock, mesh, [0])

    def edit():
        for model in (engine.module, stock.model):
            model.model.norm.weight.data.mul_(1.5)
            model.lm_head.weight.data.mul_(0.5)

    edit()
    assert_steps_match(engine, stock, mesh, [1])

    edit()
    tpembed.checkpoint.save(folder, engine, engine.optimizer)
    engine.backward(engine(**seeded_batch(9, device)).loss * torch.nan)
    engine.step()
    tpembed.checkpoint.load(folder, engine, engine.optimizer)
    assert_steps_match(engine, stock, mesh, [2])

    for model in (engine.module, stock.model):
        model.model.layers[0].requires_grad_(False)
    assert_steps_match(engine, stock, mesh, [3])


@pytest.mark.parametrize("stage", [1, 2])
def test_edits_stay_unused_weights_keep_still_and_a_load_drops_gradients(stage, tmp_path):
    run_ranks(edits_freezes_and_rolls_back, 2, args=[stage, tmp_path])


def edits_rows_across_shards():
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3()
    engine, stock = engine_for(dense, mesh, zero_config()), StockRun(dense, device)
    assert_steps_match(engine, stock, mesh, [0])
    for model in (engine.module, stock.model):
        with tpembed.whole_weights(model.model.layers[0]) as layer:
            layer.mlp.up_proj.weight.data[-3:] = 0.25
        model.lm_head.weight.data[-1] = model.lm_head.weight.data[0]
    assert_steps_match(engine, stock, mesh, [1])
    with pytest.raises(NotImplementedError, match="whole_weights"):
        engine.module.lm_head.weight.data = stock.model.lm_head.weight.data


def test_whole_weights_and_rows_may_be_edited():
    run_ranks(edits_rows_across_shards, 2)


def edits_with_an_offloaded_optimizer(folder):
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3()
    config = zero_config(zero={"offload_optimizer": {"device": "cpu"}}, zero_force_ds_cpu_optimizer=False)
    engine, stock = engine_for(dense, mesh, config), StockRun(dense, device)
    models = engine.module, stock.model
    for step in range(2):
        for model in models:
            model.model.norm.weight.data.mul_(1.5)
            model.lm_head.weight.data[-1] = model.lm_head.weight.data[0]
        assert_steps_match(engine, stock, mesh, [step])
    for model in models:
        with tpembed.whole_weights(model.model.layers[0]) as layer:
            layer.mlp.up_proj.weight.data[-3:] = 0.25
    assert_steps_match(engine, stock, mesh, [2])

    # Other weights are swapped in to be saved, as a moving average is, and the model ends as the last step left it.
    engine.module.model.norm.weight.data.mul_(2)
    tpembed.checkpoint.save(folder, engine)
    engine.module.model.norm.weight.data.div_(2)
    assert_steps_match(engine, stock, mesh, [3])

    with mock.patch.object(Steps, "_take_edits") as fetch:
        assert_steps_match(engine, stock, mesh, [4])
    assert not fetch.called


def test_edits_stay_with_an_offloaded_optimizer_and_only_they_fetch_the_weights(tmp_path):
    run_ranks(edits_with_an_offloaded_optimizer, 2, args=[tmp_path])


def refuses(stage):
    def train(engine):
        for _ in range(2):
            engine.backward(engine(**seeded_batch(0, device)).loss)
            engine.step()

    mesh, device = seeded_mesh(tp=1)
    dense = qwen3()
    dense.model.norm.requires_grad_(False)
    engine = engine_for(dense, mesh, zero_config(stage))
    with pytest.raises(NotImplementedError, match="gradient_clipping"):
        tpembed.clip_grad_norm_(engine.parameters(), 1.0)
    engine.module.requires_grad_()
    with pytest.raises(NotImplementedError, match=r"model\.norm\.weight was frozen at initialize"):
        train(engine)

    # On a GPU this error ends the CUDA context.
    if device == "cpu":
        engine = engine_for(qwen3(), mesh, zero_config(stage))
        engine.module.model.layers[tpembed.data_rank(mesh)[0]].mlp.forward = torch.zeros_like
        with pytest.raises(RuntimeError, match=r"all replicas must use the same parameters.*data_parallel"):
            train(engine)


@pytest.mark.parametrize("stage", [1, 2])
def test_late_parameters_and_replicas_that_use_different_ones_are_refused(stage):
    run_ranks(refuses, 2, args=[stage])

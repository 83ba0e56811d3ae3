"""Saving and resuming runs under ZeRO."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist

import tpembed
from support import seeded_mesh
from support.checkpoints import SPLIT_PHI3
from support.deepspeed_runs import (
    ADAM,
    StockRun,
    allow_fp16,
    assert_same_weights,
    assert_steps_match,
    deepspeed,
    engine_for,
    engine_step,
    qwen3,
    seeded_batch,
    zero_config,
)
from support.tiny_models import transformers
from tpembed import checkpoint
from tpembed._cli import main
from tpembed.testing import run_ranks

WARMUP = {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 1e-2, "warmup_num_steps": 10}}
exactly = partial(torch.testing.assert_close, rtol=0, atol=0)


def moments(run):
    return {name: run.optimizer.state[parameter] for name, parameter in run.model.named_parameters()}


def resumes_at_other_sizes(folder, changes, zero):
    mesh, device = seeded_mesh(tp=2)
    dense, other = qwen3(**changes), qwen3(**changes)
    stock = StockRun(dense, device)
    engine = engine_for(dense, mesh, zero_config(2, zero))
    assert_steps_match(engine, stock, mesh, range(2))
    checkpoint.save(folder / "zero", engine, engine.optimizer, extra={"epoch": 1}, background=True)

    plain = StockRun(other, device)
    checkpoint.load(folder / "zero", plain.model, plain.optimizer)
    exactly(plain.weights(), tpembed.full_state_dict(engine.module))
    torch.testing.assert_close(moments(plain), moments(stock), rtol=1e-3, atol=1e-6)
    checkpoint.save(folder / "plain", plain.model, plain.optimizer)

    for source, tp, stage in [("zero", 4, 1), ("plain", 2, 2)]:
        mesh = tpembed.init_mesh(tp=tp)
        engine = engine_for(other, mesh, zero_config(stage, zero))
        with pytest.MonkeyPatch.context() as patch:
            # So that a partition ends within one of a shard's several blocks.
            patch.setattr("tpembed.checkpoint._storage._files._BLOCK_BYTES", 2500)
            extra = checkpoint.load(folder / source, engine, engine.optimizer)
        assert (extra, engine.global_steps) == (({"epoch": 1}, 2) if source == "zero" else (None, 0))
        assert_steps_match(engine, copy.deepcopy(stock), mesh, [2])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("changes", "zero"),
    [
        ({}, {}),
        pytest.param(
            {"tie_word_embeddings": False},
            {"round_robin_gradients": True, "offload_optimizer": {"device": "cpu"}},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["tied", "untied"],
)
def test_resumes_at_another_tp_size_and_without_deepspeed(changes, zero, tmp_path):
    run_ranks(resumes_at_other_sizes, 4, args=[tmp_path, changes, zero])


def continues_exactly(folder, precision):
    mesh, device = seeded_mesh(tp=2)
    config = zero_config(scheduler=WARMUP, **precision)
    with pytest.MonkeyPatch.context() as patch:
        allow_fp16(patch)
        first, second = (engine_for(qwen3(), mesh, config) for _ in range(2))
        resharded = engine_for(qwen3(), tpembed.init_mesh(tp=1), config)
    assert second.load_checkpoint(folder) == (None, None)
    for step in range(2):
        engine_step(first, mesh, seeded_batch(step, device))
    first.save_checkpoint(folder, client_state={"epoch": 1})
    for engine in (second, resharded):
        assert engine.load_checkpoint(folder) == (str(folder / "global_step2"), {"epoch": 1})
        assert engine.get_lr() == first.get_lr() and engine.optimizer.loss_scale == first.optimizer.loss_scale

    # Through DeepSpeed's own accessors, which see the fp32 weights behind the rounded ones.
    norms = [engine.module.model.norm.weight for engine in (first, resharded)]
    exactly(*map(deepspeed.utils.safe_get_full_fp32_param, norms))
    exactly(*(deepspeed.utils.safe_get_full_optimizer_state(norm, "exp_avg_sq") for norm in norms))
    results = []
    for engine in (first, second):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            results.append(engine_step(engine, mesh, seeded_batch(2, device)))
        results[-1] += (engine.get_lr(), engine.optimizer.loss_scale, engine.global_samples)
    assert results[0] == results[1] and first.skipped_steps == 0
    exactly(*(tpembed.full_state_dict(engine.module) for engine in (first, second)))
    return first.optimizer.loss_scale


@pytest.mark.ranks
def test_bf16_continues_bit_for_bit(tmp_path):
    run_ranks(continues_exactly, 4, args=[tmp_path, {"bf16": {"enabled": True}}])


@pytest.mark.ranks
def test_fp16_continues_with_its_loss_scale(tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}
    assert run_ranks(continues_exactly, 2, args=[tmp_path, {"fp16": fp16}]) == [64] * 2


def loaded_weights_are_trained(folder):
    mesh, device = seeded_mesh(tp=2)
    engine = engine_for(qwen3(), mesh, zero_config(optimizer={"type": "SGD", "params": {"lr": 0.1}}))
    model = engine.module

    def from_checkpoint(dense):
        checkpoint.save(folder, dense)
        checkpoint.load(folder, engine)

    for load, dense in [
        (lambda dense: model.load_state_dict(dense.state_dict()), qwen3()),
        (lambda dense: model.load_state_dict(tpembed.parallelize(copy.deepcopy(dense), mesh).state_dict()), qwen3()),
        (from_checkpoint, qwen3()),
    ]:
        load(dense)
        stock = StockRun(dense, device, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        assert_steps_match(engine, stock, mesh, [0])

    checkpoint.export_hf(folder / "export", engine)
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(folder / "export"), stock)


@pytest.mark.ranks
def test_weights_loaded_after_initialize_are_trained_and_exported(tmp_path):
    run_ranks(loaded_weights_are_trained, 4, args=[tmp_path])


def resumes_the_halves(export):
    mesh, device = seeded_mesh(tp=2)
    config = zero_config(gradient_accumulation_steps=1, gradient_clipping=0.0)
    engine = engine_for(transformers.AutoModelForCausalLM.from_pretrained(export), mesh, config)
    extra = checkpoint.load(SPLIT_PHI3, engine, engine.optimizer)
    engine.backward(engine(ids := extra["ids"].to(device), labels=ids).loss)
    engine.step()
    torch.testing.assert_close(tpembed.full_state_dict(engine.module), extra["next"], rtol=1e-4, atol=1e-4)


@pytest.mark.ranks
@pytest.mark.slow
def test_release_0_1s_halves_of_gate_up_proj_resume(tmp_path):
    assert main(["export", str(SPLIT_PHI3), str(tmp_path)]) == 0
    run_ranks(resumes_the_halves, 2, args=[tmp_path])


def refusals(folder):
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3()
    engine = engine_for(dense, mesh, zero_config(scheduler=WARMUP))
    model, before = engine.module, tpembed.full_state_dict(engine.module)
    model.save_pretrained(folder / "saved")
    torch.testing.assert_close(type(dense).from_pretrained(folder / "saved").state_dict(), before)
    for save in (engine.save_16bit_model, model.model.save_pretrained):
        with pytest.raises(NotImplementedError, match="export_hf"):
            save(folder)
    with pytest.raises(ValueError, match=r"embed_tokens.weight has the shape \(101, 32\)"):
        model.load_state_dict({"model.embed_tokens.weight": torch.zeros(51, 32)}, strict=False)
    with pytest.raises(NotImplementedError, match="assign=True"):
        model.load_state_dict(before, assign=True)
    with pytest.raises(NotImplementedError, match="copy it before initialize"):
        copy.deepcopy(model)
    assert tpembed.summary(model).startswith("Sharded over 2 TP ranks")
    state = model.state_dict()
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    with pytest.raises(ValueError, match="only one of ranks 0 and 1 passed an optimizer"):
        checkpoint.save(folder, engine, engine.optimizer if dist.get_rank() else None)

    for call in (engine.save_checkpoint, engine.load_checkpoint):
        with pytest.raises(ValueError, match="is a URL"):
            call("s3://bucket/run")
    with pytest.raises(ValueError, match="an engine has one optimizer"):
        checkpoint.save(folder, engine, [engine.optimizer] * 2)
    stock = StockRun(qwen3(), device)
    with pytest.raises(ValueError, match="not this model's"):
        checkpoint.save(folder, engine, stock.optimizer)
    stock.step(seeded_batch(0, device))
    stock.optimizer.state[stock.model.model.norm.weight]["step"] += 1
    checkpoint.save(folder, stock.model, stock.optimizer)
    with pytest.raises(ValueError, match=r"model\.norm\.weight were saved with different step"):
        checkpoint.load(folder, engine, engine.optimizer)

    constant = engine_for(
        qwen3(),
        mesh,
        zero_config(),
        optimizer=partial(torch.optim.AdamW, **ADAM),
        lr_scheduler=torch.optim.lr_scheduler.ConstantLR,
    )
    checkpoint.save(folder, constant, constant.optimizer)
    with pytest.raises(ValueError, match="scheduler is ConstantLR, not WarmupLR"):
        checkpoint.load(folder, engine, engine.optimizer)
    exactly(tpembed.full_state_dict(model), before)


@pytest.mark.ranks
def test_what_would_save_or_load_wrongly_is_refused(tmp_path):
    run_ranks(refusals, 2, args=[tmp_path])

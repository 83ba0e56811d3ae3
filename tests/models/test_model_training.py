"""Training whole models, data-parallel too, against unmodified single-process transformers."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tpembed
from support import (
    assert_equal_across_ranks,
    relative_error,
    seeded_mesh,
    whole,
)
from support.tiny_models import batch, tiny_config, tiny_model, transformers
from support.training_oracle import assert_trains_alike
from tpembed.nn import _head
from tpembed.testing import run_ranks

close = torch.testing.assert_close


def training_matches(dp_shard, changes, options):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    dense = tiny_model("qwen3", **changes)
    model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh, **options), mesh)
    dense.to(device)
    # A forward pass with no backward pass must not leave gathered copies for the optimizer to pick up.
    model(**batch(device))
    assert_trains_alike(model, dense, mesh, steps=10, foreach=True)


@pytest.mark.ranks
@pytest.mark.parametrize("dp_shard", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param({"tie_word_embeddings": False, "num_key_value_heads": 1}, marks=pytest.mark.slow)],
    ids=str,
)
def test_ten_steps_at_dp2_tp2(dp_shard, changes):
    # Each kind of model, and each kind of data parallelism, runs once with the embedding's options and once without.
    options = {"dedupe": True, "fuse_grad_accumulation": True} if (dp_shard == 2) == bool(changes) else {}
    run_ranks(training_matches, 4, args=[dp_shard, changes, options])


def own_fsdp_groups(tied):
    mesh, device = seeded_mesh(tp=2, dp_shard=2)
    dense = tiny_model("granite", tie_word_embeddings=tied)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    embedding, head = model.model.embed_tokens, model.lm_head
    # Tied weights stay with the root, and untied ones are gathered only while their own module runs.
    for module in (*model.model.layers, *(() if tied else (embedding, head)), model):
        fully_shard(module, mesh=mesh["dp_shard"])
    assert_trains_alike(model, dense.to(device), mesh)
    # FSDP's hooks on the head must not cost the fused loss.
    with mock.patch.object(_head, "sharded_cross_entropy", wraps=_head.sharded_cross_entropy) as fused_loss:
        model(**batch(device))
    assert fused_loss.called


@pytest.mark.ranks
@pytest.mark.parametrize("tied", [False, True])
def test_fully_shard_applied_by_hand(tied):
    run_ranks(own_fsdp_groups, 4, args=[tied])


def fp16_overflow(dp_shard, fused):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    dense = tiny_model()
    model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh), mesh)
    runs = [
        (model, tpembed.param_groups(model), tpembed.GradScaler(device, 256.0), tpembed.clip_grad_norm_),
        (dense.to(device), dense.parameters(), torch.amp.GradScaler(device, 256.0), torch.nn.utils.clip_grad_norm_),
    ]
    batches, start, results = [batch(device) for _ in range(3)], tpembed.full_state_dict(model), []
    for each, parameters, scaler, clip in runs:
        optimizer = torch.optim.AdamW(parameters, lr=1e-2, eps=1e-2, fused=fused)
        norms = []
        for step, inputs in enumerate(batches):
            with torch.autocast(device, torch.float16):
                scaler.scale(each(**inputs).loss).backward()
            if step == 0 and (each is dense or dist.get_rank() == 1):
                grad = each.model.layers[0].mlp.up_proj.weight.grad
                (grad if each is dense else grad.to_local())[0, 0] = torch.inf
            # Clipping would spread the overflow to the other ranks, and hide a scaler that does not.
            if step > 0:
                scaler.unscale_(optimizer)
                norms.append(clip(each.parameters(), 0.5))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert scaler.get_scale() == 128
            if step == 0:
                close(tpembed.full_state_dict(each), start, rtol=0, atol=0)
        state = tpembed.full_state_dict(each)
        results.append((torch.stack(norms), torch.cat([(state[key] - start[key]).flatten() for key in start])))
    for ours, theirs in zip(*results, strict=True):
        assert relative_error(ours, theirs) < 0.02


@pytest.mark.ranks
@pytest.mark.parametrize(("dp_shard", "fused"), [(1, False), (1, True), (2, True)])
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(dp_shard, fused):
    run_ranks(fp16_overflow, 2 * dp_shard, args=[dp_shard, fused])


def mixed_precision(tp):
    mesh, device = seeded_mesh(tp=tp)
    exact = tiny_model()
    model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(exact), mesh), mesh, param_dtype=torch.bfloat16)
    dense = copy.deepcopy(exact).to(device, torch.bfloat16)
    inputs = batch(device)
    for each in (model, dense, exact.to(device, torch.float64)):
        each(**inputs).loss.backward()
    with torch.no_grad():
        assert model(inputs_embeds=torch.ones(1, 2, 32, device=device)).logits.dtype == torch.bfloat16
        # bf16 has no 257.
        losses = [model(**inputs, num_items_in_batch=torch.tensor(count)).loss for count in (257.0, 1.0)]
        close(257 * losses[0], losses[1])
        close(*(each.get_input_embeddings()(inputs["input_ids"]) for each in (model, dense)))
    for ours, theirs, truth in zip(model.parameters(), dense.parameters(), exact.parameters(), strict=True):
        assert ours.dtype == ours.grad.dtype == torch.float32
        assert relative_error(ours.grad, truth.grad) <= 2 * relative_error(theirs.grad, truth.grad)


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "tp"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_fp32_weights_with_bf16_compute(ranks, tp):
    run_ranks(mixed_precision, ranks, args=[tp])


def replicas_stay_equal(attention, param_dtype):
    mesh, device = seeded_mesh()
    inputs = batch(device)
    torch.manual_seed(dist.get_rank())
    model = tiny_model(attention_dropout=0.5, attention_bias=True, mlp_bias=True)
    model = tpembed.data_parallel(tpembed.parallelize(model, mesh, attention=attention), mesh, param_dtype=param_dtype)

    def jitter(module, args, output):
        # What a nondeterministic backward kernel does.
        assert_equal_across_ranks(output)
        output.register_hook(lambda grad: grad * (1 + 0.01 * torch.randn_like(grad)))

    model.model.norm.register_forward_hook(jitter)
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=0.01)
    for _ in range(3):
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for parameter in model.parameters():
        assert_equal_across_ranks(whole(parameter))


@pytest.mark.ranks
@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("param_dtype", [None, torch.bfloat16], ids=str)
def test_replicated_weights_stay_equal_despite_seeds_dropout_and_jitter(attention, param_dtype):
    run_ranks(replicas_stay_equal, 2, args=[attention, param_dtype])


def dropout_masks(attention, hooked=False):
    mesh, device = seeded_mesh(tp=2)
    model = tpembed.parallelize(tiny_model(attention_dropout=0.5), mesh, attention=attention)
    model.set_attn_implementation("eager")
    masks, dropout = [], torch.nn.functional.dropout
    if hooked:
        model.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    # Not by a hook, which would make attention gather its heads.
    with mock.patch("torch.nn.functional.dropout", lambda *a, **k: masks.append(dropout(*a, **k)) or masks[-1]):
        model(**batch(device))
    return tuple((masks[0] == 0).flatten().tolist())


@pytest.mark.ranks
def test_dropout_differs_across_shards_and_replicas_only():
    assert len(set(run_ranks(dropout_masks, 4, args=[True]))) == 4
    for args in ([False], [True, True]):
        first, peer, other_replica, _ = run_ranks(dropout_masks, 4, args=args)
        assert first == peer != other_replica


def classifier_loss():
    mesh, device = seeded_mesh()
    ids = batch(device)["input_ids"]
    model = tpembed.parallelize(transformers.AutoModelForTokenClassification.from_config(tiny_config()), mesh)
    torch.manual_seed(dist.get_rank())
    return model(ids, labels=ids % 2).loss.item()


@pytest.mark.ranks
def test_other_dropout_matches_across_tp():
    assert len(set(run_ranks(classifier_loss, 2))) == 1


def fused_steps_match(family):
    mesh, device = seeded_mesh()
    dense = tiny_model(family).to(device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    assert_trains_alike(model, dense, mesh, fused=True)


# GPT-2 computes with transposed weights. Where the ranks do not divide Qwen2's heads, a bias travels with its weight.
@pytest.mark.ranks
@pytest.mark.parametrize(("family", "ranks"), [("gpt2", 2), ("qwen2", 3)])
def test_a_fused_optimizer_gets_gradients_in_the_order_of_their_weights(family, ranks):
    run_ranks(fused_steps_match, ranks, args=[family])

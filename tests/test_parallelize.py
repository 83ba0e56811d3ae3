"""Whole Hugging Face models against unmodified single-process transformers."""

import contextlib
import copy
import inspect
import logging
import unittest

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import tpembed
from support import (
    assert_equal_across_ranks,
    assert_same_gradients,
    from_every_rank,
    relative_error,
    seeded_mesh,
    whole,
)
from tpembed.testing import run_ranks

transformers = pytest.importorskip("transformers")
close = torch.testing.assert_close
VOCAB = 101


def tiny_config(family="llama", **changes):
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
    return transformers.AutoConfig.for_model(family, **{**sizes, **heads, **tokens, **changes})


def tiny_model(family="llama", **changes):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    # Zero biases and all-ones norms would hide faults.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def batch(device, rows=4):
    ids = torch.randint(VOCAB, (rows, 12), device=device)
    ids[0, 5] = 3
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape, device=device) < 0.3, -100)}


def is_sharded(model):
    return isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor)


def one_step_matches(family, changes):
    mesh, device = seeded_mesh()
    dense = tiny_model(family, **changes)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    dense.to(device)
    assert list(model.state_dict()) == list(dense.state_dict())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == dense.config.tie_word_embeddings
    inputs = batch(device)
    ours, theirs = model(**inputs), dense(**inputs)
    assert ours.logits is None
    close(ours.loss, theirs.loss)
    torch.autograd.backward([ours.loss, theirs.loss])
    assert_same_gradients(model, dense)
    close(model(inputs["input_ids"]).logits, theirs.logits)
    return is_sharded(model)


@pytest.mark.parametrize(
    ("ranks", "family", "changes", "shards_attention"),
    [
        (1, "llama", {}, False),
        (2, "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}, True),
        (3, "llama", {"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}, False),
        (4, "llama", {}, False),
        (4, "llama", {"num_key_value_heads": 4}, True),
        (2, "mistral", {}, True),
        (2, "olmo2", {}, False),
        (2, "qwen2", {}, True),
        (2, "qwen3", {}, True),
        (2, "smollm3", {}, True),
    ],
    ids=str,
)
def test_loss_gradients_and_logits(ranks, family, changes, shards_attention):
    assert run_ranks(one_step_matches, ranks, args=[family, changes]) == [shards_attention] * ranks


def training_matches(dp_shard, changes):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    dense = tiny_model("qwen3", **changes)
    model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh), mesh)
    dense.to(device)
    # With the default eps, Adam would hide a wrong gradient scale.
    adam = {"lr": 1e-2, "eps": 1e-3, "foreach": True}
    optimizers = torch.optim.AdamW(tpembed.param_groups(model), **adam), torch.optim.AdamW(dense.parameters(), **adam)
    replica, replicas = tpembed.data_rank(mesh)
    for _ in range(10):
        inputs = batch(device)
        ids, labels = (inputs[key].chunk(replicas)[replica].split(1) for key in ("input_ids", "labels"))
        divisor, total = tpembed.token_divisor(labels, mesh), 0
        for micro in range(2):
            with tpembed.no_sync(model) if micro == 0 else contextlib.nullcontext():
                loss = model(input_ids=ids[micro], labels=labels[micro], num_items_in_batch=divisor).loss
                loss.backward()
            total += loss.detach()
        expected = dense(**inputs).loss
        expected.backward()
        close(torch.stack(from_every_rank(total)).mean(), expected, rtol=1e-4, atol=0)
        assert_same_gradients(model, dense, rtol=1e-4, atol=1e-5)
        close(tpembed.clip_grad_norm_(model.parameters(), 0.5), nn.utils.clip_grad_norm_(dense.parameters(), 0.5))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close(tpembed.full_state_dict(model), dense.cpu().state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dp_shard", [1, 2])
@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": False, "num_key_value_heads": 1}], ids=str)
def test_ten_steps_at_dp2_tp2(dp_shard, changes):
    run_ranks(training_matches, 4, args=[dp_shard, changes])


def mixed_precision(tp):
    mesh, device = seeded_mesh(tp=tp)
    exact = tiny_model()
    model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(exact), mesh), mesh, param_dtype=torch.bfloat16)
    dense = copy.deepcopy(exact).to(device, torch.bfloat16)
    inputs = batch(device)
    for each in (model, dense, exact.to(device, torch.float64)):
        each(**inputs).loss.backward()
    with torch.no_grad():
        assert model(inputs["input_ids"]).logits.dtype == torch.bfloat16
    for ours, theirs, truth in zip(model.parameters(), dense.parameters(), exact.parameters(), strict=True):
        assert ours.dtype == ours.grad.dtype == torch.float32
        assert relative_error(ours.grad, truth.grad) <= 2 * relative_error(theirs.grad, truth.grad)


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


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("param_dtype", [None, torch.bfloat16], ids=str)
def test_replicated_weights_stay_equal_despite_seeds_dropout_and_jitter(attention, param_dtype):
    run_ranks(replicas_stay_equal, 2, args=[attention, param_dtype])


def dropout_masks(attention):
    mesh, device = seeded_mesh(tp=2)
    model = tpembed.parallelize(tiny_model(attention_dropout=0.5), mesh, attention=attention)
    model.set_attn_implementation("eager")
    masks = []
    model.model.layers[0].self_attn.register_forward_hook(lambda _, __, output: masks.append(output[1] == 0))
    model(**batch(device))
    return tuple(masks[0].flatten().tolist())


def test_dropout_differs_across_shards_and_replicas_only():
    assert len(set(run_ranks(dropout_masks, 4, args=[True]))) == 4
    first, peer, other_replica, _ = run_ranks(dropout_masks, 4, args=[False])
    assert first == peer != other_replica


def generates():
    mesh, device = seeded_mesh()
    dense = tiny_model().eval()
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    prompt = {"input_ids": torch.randint(4, VOCAB, (2, 5), device=device), "max_new_tokens": 8}
    assert torch.equal(model.generate(**prompt), dense.to(device).generate(**prompt))
    torch.manual_seed(0)
    expected = dense.generate(**prompt, do_sample=True)
    torch.manual_seed(dist.get_rank())
    assert torch.equal(model.generate(**prompt, do_sample=True), expected)


@pytest.mark.parametrize("ranks", [2, 3])
def test_generate(ranks):
    run_ranks(generates, ranks)


def built_on_meta():
    mesh, device = seeded_mesh()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(mlp_bias=True))
    tpembed.parallelize(model, mesh).to_empty(device=device)
    model.init_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    dense = transformers.AutoModelForCausalLM.from_config(model.config).to(device)
    state = tpembed.full_state_dict(model)
    dense.load_state_dict(state)
    assert state["lm_head.weight"][3].count_nonzero() == 0
    for name in ("lm_head", "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"):
        weight = state[f"{name}.weight"]
        assert weight.std() == pytest.approx(0.02, rel=0.1) and len(weight.unique(dim=0)) == len(weight)
    inputs = batch(device)
    torch.autograd.backward([model(**inputs).loss, dense(**inputs).loss])
    assert_same_gradients(model, dense)


def test_built_on_the_meta_device():
    run_ranks(built_on_meta, 2)


def logged():
    mesh, _ = seeded_mesh()
    logger = logging.getLogger("tpembed")
    with unittest.TestCase().assertLogs(logger) as logs:
        logger.warning("start")
        tpembed.parallelize(tiny_model(), mesh)
    return [record.getMessage() for record in logs.records[1:]]


def test_one_line_says_that_attention_stays_replicated():
    line = "tpembed: attention stays replicated, because 3 ranks do not divide its 4 query heads and 2 key-value heads"
    assert run_ranks(logged, 3) == [[line], [], []]


@pytest.mark.parametrize(
    ("logits", "expected"), [("auto", [False, True]), ("always", [True] * 2), ("never", [False] * 2)]
)
def test_when_logits_are_returned(logits, expected):
    dense, inputs = tiny_model(), batch("cpu")
    model = tpembed.parallelize(copy.deepcopy(dense), logits=logits)
    outputs = [model.train(training)(**inputs) for training in (True, False)]
    assert [output.logits is not None for output in outputs] == expected
    for output in outputs:
        close(output.loss, dense(**inputs).loss)
    assert model(inputs["input_ids"], labels=torch.full((4, 12), -100)).loss == 0


def test_arguments_of_the_stock_forward():
    dense, inputs = tiny_model(), batch("cpu")
    model = tpembed.parallelize(copy.deepcopy(dense), recompute=True)
    model.gradient_checkpointing_enable()
    assert inspect.signature(model.forward) == inspect.signature(dense.forward)
    mask = torch.ones(4, 12, dtype=torch.long)
    mask[1, :3] = 0
    for extra in (
        {"attention_mask": mask, "num_items_in_batch": 7},
        {"shift_labels": inputs["labels"].flip(1)},
        {"input_ids": None, "inputs_embeds": torch.randn(4, 12, 32), "return_dict": False},
        {"labels": inputs["labels"][:, -5:], "logits_to_keep": 5},
    ):
        losses = model(**{**inputs, **extra})[0], dense(**{**inputs, **extra})[0]
        close(*losses)
        torch.autograd.backward(losses)
    assert_same_gradients(model, dense)
    close(
        model(**inputs, output_hidden_states=True).hidden_states,
        dense(**inputs, output_hidden_states=True).hidden_states,
    )
    model.loss_function = lambda logits, **_: logits.mean()
    close(model(**inputs).loss, dense(**inputs).logits.mean())


def test_changes_only_this_model():
    first, second, inputs = tiny_model(), tiny_model(), batch("cpu")
    loss, attributes = first(**inputs).loss, dict(vars(type(first)))
    duplicate = copy.deepcopy(tpembed.parallelize(first))
    assert type(first) is type(second) and dict(vars(type(first))) == attributes
    assert second(**inputs).logits is not None
    first.init_weights()
    duplicate(**inputs).loss.backward()
    assert all(parameter.grad is None for parameter in first.parameters())
    close(first(**inputs).loss, loss)
    with pytest.raises(ValueError, match="already parallelized"):
        tpembed.parallelize(first)
    with pytest.raises(NotImplementedError, match=r"before tpembed\.parallelize"):
        first.resize_token_embeddings(200)


def test_a_model_without_a_language_head():
    dense = transformers.AutoModelForSequenceClassification.from_config(tiny_config())
    ids = batch("cpu")["input_ids"]
    close(tpembed.parallelize(copy.deepcopy(dense))(ids).logits, dense(ids).logits)


def hooked_last_layer():
    model = tiny_model()
    model.model.layers[-1].mlp.register_forward_hook(lambda *_: None)
    return model


def shared_mlp():
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny_model("granite"), "not GraniteForCausalLM"),
        (lambda: nn.Linear(2, 2), "not Linear"),
        (lambda: tiny_model(hidden_act="relu"), "MLP of layer 0"),
        (hooked_last_layer, "MLP of layer 1 has hooks"),
        (shared_mlp, "up_proj"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(build, message):
    model = build()
    before = list(model.modules())
    with pytest.raises(NotImplementedError, match=message):
        tpembed.parallelize(model)
    assert list(model.modules()) == before and "forward" not in vars(model)

"""Whole Hugging Face models against unmodified single-process transformers."""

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
    seeded_mesh,
)
from support.tiny_models import VOCAB, batch, tiny_config, tiny_model, transformers
from support.training_oracle import gradients
from tpembed.testing import run_ranks

close = torch.testing.assert_close


def is_sharded(model):
    return isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor)


def one_step_matches(family, changes):
    mesh, device = seeded_mesh()
    dense = tiny_model(family, **changes)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    dense.to(device)
    assert list(model.state_dict()) == list(dense.state_dict())
    model.load_state_dict(dense.state_dict())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == dense.config.tie_word_embeddings
    inputs = batch(device)
    ours, theirs = model(**inputs), dense(**inputs)
    assert ours.logits is None
    close(ours.loss, theirs.loss)
    torch.autograd.backward([ours.loss, theirs.loss])
    assert_same_gradients(model, dense)
    close(model(inputs["input_ids"]).logits, theirs.logits)
    return is_sharded(model)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "family", "changes", "shards_attention"),
    [
        (1, "llama", {}, False),
        (2, "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}, True),
        (3, "llama", {"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}, True),
        (4, "llama", {}, True),
        (4, "llama", {"num_key_value_heads": 4}, True),
        (2, "mistral", {}, True),
        (2, "olmo2", {}, True),
        (2, "qwen2", {}, True),
        (2, "qwen3", {}, True),
        (2, "smollm3", {}, True),
    ],
    ids=str,
)
def test_loss_gradients_and_logits(ranks, family, changes, shards_attention):
    assert run_ranks(one_step_matches, ranks, args=[family, changes]) == [shards_attention] * ranks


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
    patched = tiny_model()
    patched.generate = lambda: torch.rand(4, device=device)
    tpembed.parallelize(patched, mesh)
    torch.manual_seed(dist.get_rank())
    assert_equal_across_ranks(patched.generate())


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [2, 3])
def test_generate(ranks):
    run_ranks(generates, ranks)


def built_on_meta():
    mesh, device = seeded_mesh()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(mlp_bias=True))
    tpembed.parallelize(model, mesh).to_empty(device=device)
    torch.manual_seed(dist.get_rank())
    model.init_weights()
    torch.manual_seed(0)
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


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [2, 3])
def test_built_on_the_meta_device_with_different_seeds(ranks):
    run_ranks(built_on_meta, ranks)


def logged():
    mesh, _ = seeded_mesh()
    logger = logging.getLogger("tpembed")
    with unittest.TestCase().assertLogs(logger) as logs:
        logger.warning("start")
        model = tiny_model()
        model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda *_: None)
        tpembed.parallelize(model, mesh)
    return [record.getMessage() for record in logs.records[1:]]


@pytest.mark.ranks
def test_one_line_says_that_attention_stays_replicated():
    line = (
        "tpembed: attention stays replicated, because k_proj has hooks or a patched forward, "
        "which the fused layer would skip; add them after converting it"
    )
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


def takes_the_stock_arguments(family, mesh=None, device="cpu"):
    dense, inputs = tiny_model(family).to(device), batch(device)
    model = copy.deepcopy(dense)
    model.gradient_checkpointing_enable()
    tpembed.parallelize(model, mesh, recompute=family not in ("gpt2", "opt"))
    assert inspect.signature(model.forward) == inspect.signature(dense.forward)
    mask = torch.ones(4, 12, dtype=torch.long, device=device)
    mask[1, :3] = 0
    embeds = torch.randn(4, 12, dense.get_input_embeddings().embedding_dim, device=device)
    for extra in (
        {"attention_mask": mask, "num_items_in_batch": 7},
        {"shift_labels": inputs["labels"].flip(1)},
        {"input_ids": None, "inputs_embeds": embeds, "return_dict": False},
        {"labels": inputs["labels"][:, -5:], "logits_to_keep": 5},
    ):
        losses = model(**{**inputs, **extra})[0], dense(**{**inputs, **extra})[0]
        close(*losses)
        torch.autograd.backward(losses)
    close(gradients(model), gradients(dense), rtol=1e-4, atol=1e-5)
    close(
        model(**inputs, output_hidden_states=True).hidden_states,
        dense(**inputs, output_hidden_states=True).hidden_states,
    )
    model.loss_function = lambda logits, *_, **__: logits.mean()
    close(model(**inputs).loss, dense(**inputs).logits.mean())


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "phi3", "gpt2", "opt"])
def test_arguments_of_the_stock_forward(family):
    takes_the_stock_arguments(family)


def takes_them_when_sharded():
    takes_the_stock_arguments("gemma2", *seeded_mesh())


@pytest.mark.ranks
def test_arguments_of_the_stock_forward_on_two_ranks():
    run_ranks(takes_them_when_sharded, 2)


def test_a_hook_on_the_head_sees_logits():
    def tripled(module, args, logits):
        return 3 * logits.square()

    # Where a hook is defined says nothing of what it does.
    tripled.__module__ = "torch.distributed.fsdp"
    dense, inputs = tiny_model(), batch("cpu")
    model = tpembed.parallelize(copy.deepcopy(dense))
    for each in (model, dense):
        each.lm_head.register_forward_hook(tripled)
    close(model(**inputs).loss, dense(**inputs).loss)


def test_sequence_parallelism_is_refused_where_no_call_could_have_it():
    with pytest.raises(NotImplementedError, match="sharded attention, but this model's own code runs its layers"):
        tpembed.parallelize(tiny_model("gpt2"), sequence_parallel=True)
    with pytest.raises(NotImplementedError, match="but fuse_layers=False"):
        tpembed.parallelize(tiny_model(), sequence_parallel=True, fuse_layers=False)
    with pytest.raises(TypeError, match="must be True, False or None, not 'auto'"):
        tpembed.parallelize(tiny_model(), sequence_parallel="auto")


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
    assert isinstance(first.resize_token_embeddings(200), tpembed.VocabParallelEmbedding)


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
        (lambda: transformers.BartModel(tiny_config("bart", d_model=16)), "not BartModel; name its parts"),
        (lambda: tiny_model("bert", is_decoder=True), "neither the embedding nor the head of BertLMHeadModel"),
        (lambda: tiny_model("phi3", hidden_act="relu"), r"layers\.0\.mlp"),
        (lambda: nn.Linear(2, 2), "not Linear"),
        (lambda: tiny_model(hidden_act="relu"), r"layers\.0\.mlp"),
        (lambda: tiny_model("opt", layerdrop=0.1), "layerdrop"),
        (hooked_last_layer, r"layers\.1\.mlp has hooks"),
        (shared_mlp, "up_proj"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(build, message):
    model = build()
    before = list(model.modules())
    with pytest.raises(NotImplementedError, match=message):
        tpembed.parallelize(model)
    assert list(model.modules()) == before and "forward" not in vars(model)

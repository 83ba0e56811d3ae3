"""What people do to any module, done to a parallelized model, with and without a mesh."""

import copy
import inspect
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import tpembed
from support import assert_equal_across_ranks, seeded_mesh, whole
from support.tiny_models import VOCAB, batch, tiny_model
from support.training_oracle import gradients
from tpembed.testing import run_ranks

close = torch.testing.assert_close
either_way = pytest.mark.parametrize("sharded", [False, True], ids=["no_mesh", "two_ranks"])


def run(check, sharded, *args):
    if sharded:
        run_ranks(on_a_mesh, 2, args=[check, *args])
    else:
        check(None, *args)


def on_a_mesh(check, *args):
    check(seeded_mesh()[0], *args)


def new_model(family="qwen3", **changes):
    layers = {"num_hidden_layers": 1} | ({"layer_types": ["full_attention"]} if family == "gemma3_text" else {})
    return tiny_model(family, attention_bias=True, use_cache=False, **layers, **changes)


def pair(mesh, family="qwen3", **changes):
    dense = new_model(family, **changes)
    return tpembed.parallelize(copy.deepcopy(dense), mesh), dense.to("cpu" if mesh is None else mesh.device_type)


def is_tied(model):
    return model.lm_head.weight is model.get_input_embeddings().weight


def assert_same_step(model, dense):
    inputs = batch(dense.device)
    ours, theirs = model(**inputs), dense(**inputs)
    assert ours.logits is None and is_tied(model) == is_tied(dense)
    close(ours.loss, theirs.loss)
    torch.autograd.backward([ours.loss, theirs.loss])
    close(list(gradients(model).values()), list(map(gradients(dense).get, plain_names(model))), rtol=1e-4, atol=1e-5)
    for each in (model, dense):
        each.zero_grad()


def plain_names(model):
    return [name.replace("._checkpoint_wrapped_module", "") for name, _ in model.named_parameters()]


def copies_stand_alone(mesh, family):
    dense = new_model(family)
    model = copy.deepcopy(dense)
    # As transformers sets a model's custom generation code.
    model.generate = model.generate
    model.gradient_checkpointing_enable({"use_reentrant": True})
    tpembed.parallelize(model, mesh)
    assert_same_step(model, dense.to(model.device))
    duplicate = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    assert_same_step(duplicate, dense)
    assert all(parameter.grad is None for parameter in model.parameters())
    prompt = {"input_ids": batch(model.device)["input_ids"][1:2], "max_new_tokens": 2}
    assert torch.equal(duplicate.eval().generate(**prompt), dense.eval().generate(**prompt))


@pytest.mark.ranks
@either_way
@pytest.mark.parametrize("family", ["gemma3_text", "phi3"])
def test_a_copy_uses_its_own_weights(sharded, family):
    run(copies_stand_alone, sharded, family)


def copies_with_gradients(mesh):
    model, dense = pair(mesh)
    model(**batch(dense.device)).loss.backward()
    duplicate = copy.deepcopy(model)
    duplicate.zero_grad()
    assert_same_step(duplicate, dense)


@pytest.mark.ranks
def test_a_copy_between_backward_and_zero_grad():
    run(copies_with_gradients, True)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "gpt2"])
def test_pickles_without_a_mesh(family):
    model, dense = pair(None, family)
    model = reloaded(reloaded(model))
    assert_same_step(model, dense)
    assert inspect.signature(model.forward) == inspect.signature(dense.forward)
    assert model.resize_token_embeddings(200).num_embeddings == model.lm_head.vocab_size == 200


def casts(mesh):
    model, dense = pair(mesh)
    assert_same_step(model, dense)
    for each in (model, dense):
        assert each.bfloat16()(**batch(dense.device)).loss.isfinite()
        each.to(torch.float32)
    assert_same_step(model, dense)


@pytest.mark.ranks
@either_way
def test_casts_keep_ties_and_summed_gradients(sharded):
    run(casts, sharded)


def gradients_stay_equal(mesh):
    def jitter(module, args, output):
        # What a nondeterministic backward kernel does.
        output.register_hook(lambda grad: grad * (1 + 0.01 * torch.randn_like(grad)))

    model, dense = pair(mesh)
    inputs = batch(dense.device)
    torch.manual_seed(dist.get_rank())
    model.model.norm.register_forward_hook(jitter)
    for change in (copy.deepcopy, nn.Module.double, lambda model: model.to(model.device)):
        model = change(model)
        model(**inputs).loss.backward()
        for parameter in model.parameters():
            assert_equal_across_ranks(whole(parameter.grad))
        model.zero_grad()


@pytest.mark.ranks
def test_copies_and_casts_keep_replicated_gradients_equal():
    run(gradients_stay_equal, True)


def infers_then_trains(mesh):
    model, dense = pair(mesh)
    if mesh is not None:
        tpembed.data_parallel(model, mesh)
    inputs = batch(dense.device)
    with torch.inference_mode():
        close(model(inputs["input_ids"]).logits, dense(inputs["input_ids"]).logits)
        close(model(**inputs).loss, dense(**inputs).loss)
    assert_same_step(model, dense)


@pytest.mark.ranks
@either_way
def test_trains_after_inference_mode(sharded):
    run(infers_then_trains, sharded)


def infers_then_trains_with_replicas():
    infers_then_trains(seeded_mesh(tp=1, dp_shard=2)[0])


@pytest.mark.ranks
def test_trains_after_inference_mode_under_fsdp():
    run_ranks(infers_then_trains_with_replicas, 2)


def recomputes(mesh):
    model, dense = pair(mesh)
    apply_activation_checkpointing(
        model, check_fn=lambda each: type(each).__name__.endswith(("Attention", "MLP", "Head"))
    )
    assert_same_step(model, dense)


@pytest.mark.ranks
@either_way
def test_pytorchs_checkpoint_wrappers(sharded):
    run(recomputes, sharded)


def assigns(mesh, family):
    with torch.device("meta"):
        model = tpembed.parallelize(new_model(family), mesh)
    dense = new_model(family).to("cpu" if mesh is None else mesh.device_type)
    model.load_state_dict(copy.deepcopy(dense.state_dict()), assign=True)
    # No state holds the rotary frequencies.
    model.model.rotary_emb = dense.model.rotary_emb
    assert_same_step(model, dense)
    state = {**copy.deepcopy(dense.state_dict()), "lm_head.weight": torch.randn_like(dense.lm_head.weight)}
    for each in (model, dense):
        each.load_state_dict(copy.deepcopy(state), assign=True)
    assert_same_step(model, dense)


@pytest.mark.ranks
@either_way
@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_assigning_a_dense_state_keeps_the_tie(sharded, family):
    run(assigns, sharded, family)


def ties_and_replaces(mesh):
    model, dense = pair(mesh, tie_word_embeddings=False)
    embedding, head = nn.Embedding(VOCAB, 32, device=dense.device), nn.Linear(32, VOCAB, False, device=dense.device)
    for side, plain, kind in (
        ("input", embedding, tpembed.VocabParallelEmbedding),
        ("output", head, tpembed.VocabParallelLMHead),
    ):
        replace = getattr(model, f"set_{side}_embeddings")
        if mesh is not None:
            with pytest.raises(NotImplementedError, match=rf"set_{side}_embeddings before tpembed\.parallelize"):
                replace(plain)
        replace(kind.from_module(plain, mesh=mesh))
        getattr(dense, f"set_{side}_embeddings")(plain)
    assert_same_step(model, dense)
    for each in (model, dense):
        each.config.tie_word_embeddings = True
        each.tie_weights()
    assert is_tied(model)
    assert_same_step(model, dense)


@pytest.mark.ranks
@either_way
def test_replacing_and_tying_the_embeddings(sharded):
    run(ties_and_replaces, sharded)


def gains_a_layer(mesh):
    model, dense = pair(mesh)
    inputs = batch(dense.device)
    torch.manual_seed(dist.get_rank())
    added = nn.Linear(32, 32, device=dense.device)
    model.model.norm = nn.Sequential(added, nn.Dropout(0.5))
    with pytest.raises(ValueError, match=r"model\.norm\.0\.weight is replicated, but differs"):
        model(**inputs)
    for parameter in added.parameters():
        nn.init.ones_(parameter)
    loss = model(**inputs).loss
    assert_equal_across_ranks(loss)
    # As a kernel that is not deterministic would.
    added.weight.register_hook(lambda grad: grad + dist.get_rank())
    loss.backward()
    assert_equal_across_ranks(added.weight.grad)


@pytest.mark.ranks
def test_a_layer_added_before_the_first_call_is_checked_and_kept_equal():
    run(gains_a_layer, True)


def says_what_it_is(mesh):
    model, _ = pair(mesh)
    place = f"tp_rank={dist.get_rank()}, tp_size=2"
    lines = [line for line in repr(model).splitlines() if place in line]
    assert (
        len(lines) == 10
        and f"(o_proj): RowParallelLinear(in_features=32, out_features=32, bias=True, {place})" in lines[4]
    )
    for part in (model, model.model, nn.Sequential(model)):
        with pytest.raises(ValueError, match="already parallelized"):
            tpembed.parallelize(part, mesh)
    with pytest.raises(NotImplementedError, match="save_pretrained cannot write a sharded model"):
        model.save_pretrained(None, state_dict=model.state_dict())


@pytest.mark.ranks
def test_shows_its_shards_and_refuses_to_be_taken_for_whole():
    run(says_what_it_is, True)

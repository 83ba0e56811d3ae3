"""The families that differ from Llama, against unmodified single-process transformers."""

import copy

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import tpembed
from support import assert_equal_across_ranks, seeded_mesh, whole
from support.checkpoints import SPLIT_PHI3
from support.tiny_models import batch, tiny_config, tiny_model, transformers
from support.training_oracle import assert_trains_alike, gradients
from tpembed._cli import main
from tpembed.testing import run_ranks

close = torch.testing.assert_close
FAMILIES = ["gemma2", "gemma3_text", "granite", "phi3", "gpt2", "opt", "llama", "mistral", "qwen2", "qwen3"]
load = transformers.AutoModelForCausalLM.from_pretrained


def loads_trains_and_exports(folder, dp_shard):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    dense, model = load(folder / "in").to(device), tpembed.from_pretrained(folder / "in", mesh)
    prompt = {"input_ids": batch(device)["input_ids"][:1, :4], "max_new_tokens": 3}
    assert torch.equal(model.generate(**prompt), dense.generate(**prompt))
    close(model(prompt["input_ids"]).logits, dense(prompt["input_ids"]).logits)
    sharded = {name.split(".")[-2] for name, weight in model.named_parameters() if isinstance(weight, DTensor)}
    assert_trains_alike(tpembed.data_parallel(model.train(), mesh), dense.train(), mesh, steps=2)
    tpembed.checkpoint.export_hf(folder / "out", model)
    close(load(folder / "out").state_dict(), tpembed.full_state_dict(model), rtol=0, atol=0)
    return sorted(sharded)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("dp_shard", "family"),
    [
        *((1, family) for family in FAMILIES),
        *(
            pytest.param(2, family, marks=() if family in ("qwen3", "phi3") else pytest.mark.slow)
            for family in FAMILIES
        ),
    ],
)
def test_loads_trains_and_exports(dp_shard, family, tmp_path):
    tied = (dp_shard + FAMILIES.index(family)) % 2 == 0
    tiny_model(family, tie_word_embeddings=tied).save_pretrained(tmp_path / "in")
    expected = ["wte" if family == "gpt2" else "embed_tokens"] + ["lm_head"] * (not tied)
    if family == "gpt2":
        expected += ["c_attn", "c_fc", "c_proj"]
    elif family == "opt":
        expected += ["fc1", "fc2", "q_proj", "k_proj", "v_proj", "out_proj"]
    elif family == "phi3":
        expected += ["gate_up_proj", "down_proj", "qkv_proj", "o_proj"]
    else:
        expected += [f"{x}_proj" for x in ("gate", "up", "down", *"qkvo")]
    assert run_ranks(loads_trains_and_exports, 2 * dp_shard, args=[tmp_path, dp_shard])[0] == sorted(expected)


def with_frozen_parameters(family):
    mesh, device = seeded_mesh()
    dense = tiny_model(family)
    for name, parameter in dense.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("embed", "0.mlp.gate", "1.mlp.down", "q_", "wte")))
    model = copy.deepcopy(dense)
    model.gradient_checkpointing_enable()
    assert_trains_alike(tpembed.parallelize(model, mesh), dense.to(device), mesh, steps=2)


@pytest.mark.ranks
@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "gpt2"])
def test_frozen_parameters_under_gradient_checkpointing(family):
    run_ranks(with_frozen_parameters, 2, args=[family])


def dropout_is_shared_and_replayed(family, rates):
    mesh, device = seeded_mesh()
    model, inputs = tpembed.parallelize(tiny_model(family, **rates), mesh), batch(device)
    results = []
    for _ in range(2):
        torch.manual_seed(dist.get_rank())
        output = model(**inputs, output_hidden_states=True, use_cache=False)
        assert_equal_across_ranks(output.hidden_states[-1])
        output.loss.backward()
        results.append(gradients(model))
        model.zero_grad()
        model.gradient_checkpointing_enable()
    close(*results)
    assert output.loss != model(**inputs).loss


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "rates"),
    [
        ("gpt2", {"attn_pdrop": 0.3}),
        ("opt", {"dropout": 0.3}),
        ("phi3", {"resid_pdrop": 0.3}),
        ("granite", {"attention_dropout": 0.3}),
    ],
    ids=str,
)
def test_dropout_matches_across_tp_despite_seeds(family, rates):
    run_ranks(dropout_is_shared_and_replayed, 2, args=[family, rates])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gemmas_scale_is_rounded_as_gemma_rounds_it(dtype):
    dense, ids = tiny_model("gemma3_text"), batch("cpu")["input_ids"]
    model = tpembed.parallelize(copy.deepcopy(dense))
    assert torch.equal(model.to(dtype).model.embed_tokens(ids), dense.to(dtype).model.embed_tokens(ids))


@pytest.mark.parametrize("family", ["gemma2", "phi3", "opt"])
def test_built_on_the_meta_device(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(family))
    tpembed.parallelize(model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    model.init_weights()
    dense, inputs = transformers.AutoModelForCausalLM.from_config(model.config), batch("cpu")
    dense.load_state_dict(tpembed.full_state_dict(model))
    close(model(**inputs).loss, dense(**inputs).loss)


def test_init_weights_restores_gemmas_scale():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config("gemma3_text"))
    model.to_empty(device="cpu").model.embed_tokens.embed_scale.zero_()
    tpembed.parallelize(model).init_weights()
    assert model.model.embed_tokens.scale == pytest.approx(32**0.5)


def phi3_round_trips(folder):
    mesh, _ = seeded_mesh()
    dense, model = tiny_model("phi3"), tpembed.parallelize(tiny_model("phi3"), mesh)
    model.load_state_dict(dense.state_dict())
    assert list(tpembed.full_state_dict(model)) == list(dense.state_dict())
    tpembed.checkpoint.save(folder, model)
    alone = tpembed.parallelize(tiny_model("phi3"), mesh)
    tpembed.checkpoint.load(folder, alone)
    close(tpembed.full_state_dict(alone), dense.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks
def test_phi3s_joined_matrix_is_saved_and_loaded(tmp_path):
    run_ranks(phi3_round_trips, 3, args=[tmp_path / "checkpoint"])
    dense = tiny_model("phi3")
    tpembed.parallelize(copy.deepcopy(dense)).save_pretrained(tmp_path / "plain")
    close(load(tmp_path / "plain").state_dict(), dense.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"gate_up_proj\.weight has shape \(100, 32\) in the checkpoint"):
        tpembed.from_pretrained(tmp_path / "plain", config=tiny_config("phi3", intermediate_size=40))


def picks_the_joined_matrix_by_name(family, features):
    mesh, device = seeded_mesh()
    dense, inputs = tiny_model(family, intermediate_size=features, pad_token_id=0).to(device), batch(device)
    model = copy.deepcopy(dense)
    optimizers = [torch.optim.Adafactor(each.parameters(), lr=0.1) for each in (model, dense)]
    tpembed.parallelize(model, mesh)
    for each, optimizer in zip((model, dense), optimizers, strict=True):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_(name.endswith("gate_up_proj.weight"))
        each.train()(**inputs).loss.backward()
        optimizer.step()
    close(gradients(model), gradients(dense), rtol=1e-3, atol=1e-6)
    by_hand = {key: whole(value) for key, value in model.state_dict().items()}
    close(by_hand, dense.state_dict(), rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        # Few tokens are gathered, and many make the ranks exchange weights.
        for ids in (inputs["input_ids"][:1, :2], inputs["input_ids"]):
            close(model.eval()(ids).logits, dense.eval()(ids).logits, rtol=1e-3, atol=1e-4)
            assert model.model.layers[0].mlp.gate_up_proj._gathered == (ids.numel() == 2)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "family", "features"),
    [
        (2, "glm4", 48),
        pytest.param(3, "phi3", 50, marks=pytest.mark.slow),
        pytest.param(4, "phi3", 3, marks=pytest.mark.slow),
    ],
)
def test_a_joined_gate_and_up_keeps_its_name(ranks, family, features):
    run_ranks(picks_the_joined_matrix_by_name, ranks, args=[family, features])


def copies_a_joined_mlp(sequence_parallel, recompute):
    mesh, device = seeded_mesh()
    dense = tiny_model("phi3").model.layers[0].mlp
    dense.gate_up_proj = torch.nn.Linear(32, 100).train(dense.training)
    x = torch.randn(2, 6, 32, device=device)
    mlp = tpembed.SwiGLUMLP.from_module(dense, mesh=mesh, sequence_parallel=sequence_parallel, recompute=recompute)
    own = (lambda each: each.chunk(mesh["tp"].size(), 1)[dist.get_rank()]) if sequence_parallel else torch.clone
    found, expected = mlp(own(x)), dense.to(device)(x)
    close(found, own(expected))
    torch.autograd.backward([found.square().sum(), expected.square().sum()])
    close(gradients(mlp), gradients(dense), rtol=1e-4, atol=1e-5)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "sequence_parallel", "recompute"),
    [(2, True, False), pytest.param(3, False, True, marks=pytest.mark.slow)],
)
def test_a_joined_gate_and_up_may_have_a_bias(ranks, sequence_parallel, recompute):
    run_ranks(copies_a_joined_mlp, ranks, args=[sequence_parallel, recompute])


def resumes_the_halves(folder, tp):
    mesh, device = seeded_mesh(tp)
    model = tpembed.from_pretrained(folder, mesh).train()
    exported = tpembed.full_state_dict(model)
    model.apply(lambda module: isinstance(module, torch.nn.Linear) and module.reset_parameters())
    if tp < dist.get_world_size():
        tpembed.data_parallel(model, mesh)
    optimizer = torch.optim.AdamW(tpembed.param_groups(model))
    extra = tpembed.checkpoint.load(SPLIT_PHI3, model, optimizer)
    close(tpembed.full_state_dict(model), exported, rtol=0, atol=0)
    close(exported, extra["saved"])
    model(ids := extra["ids"].to(device), labels=ids).loss.backward()
    optimizer.step()
    close(tpembed.full_state_dict(model), extra["next"], rtol=1e-4, atol=1e-4)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "tp"), [(2, 2), pytest.param(2, 1, marks=pytest.mark.slow), pytest.param(3, 3, marks=pytest.mark.slow)]
)
def test_release_0_1s_halves_of_that_matrix_export_and_resume(tmp_path, ranks, tp):
    assert main(["export", str(SPLIT_PHI3), str(tmp_path)]) == 0
    run_ranks(resumes_the_halves, ranks, args=[tmp_path, tp])


def test_gpt2s_original_files(tmp_path):
    dense = tiny_model("gpt2")
    dense.config.save_pretrained(tmp_path)
    state = {**dense.transformer.state_dict(), "h.0.attn.bias": torch.ones(1, 1, 32, 32)}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    close(tpembed.full_state_dict(tpembed.from_pretrained(tmp_path)), dense.state_dict(), rtol=0, atol=0)


def test_the_layers_embedding_and_head_compile_whole():
    dense, inputs = tiny_model("gemma3_text", num_hidden_layers=1, layer_types=["full_attention"]), batch("cpu")
    model = tpembed.parallelize(copy.deepcopy(dense))
    for module in (model.model.embed_tokens, *model.model.layers):
        module.compile(fullgraph=True, backend="aot_eager")
    model.lm_head = torch.compile(model.lm_head, fullgraph=True, backend="aot_eager")
    close(model(**inputs, use_cache=False).loss, dense(**inputs).loss)


def summary_of_phi3():
    mesh, _ = seeded_mesh()
    model = tpembed.parallelize(tiny_model("phi3"), mesh, attention=False)
    model.lm_head.requires_grad_(False)
    return tpembed.summary(model)


@pytest.mark.ranks
def test_summary():
    assert run_ranks(summary_of_phi3, 2)[0].splitlines() == [
        "Sharded over 2 TP ranks (50.1 KiB): embed_tokens, mlp.gate_up_proj, mlp.down_proj",
        "Not sharded over TP (24.6 KiB): self_attn.o_proj, self_attn.qkv_proj, input_layernorm, "
        "post_attention_layernorm, norm",
        "  attention stays replicated, because attention=False",
        "Decoder layers: fused",
        "Sequence parallelism: off",
        "Weights on this rank: 49.8 KiB of 74.8 KiB, 43.4 KiB of them trainable",
    ]

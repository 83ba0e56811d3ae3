"""The fused way through a decoder, against unmodified transformers."""

import copy
import pickle
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpembed
from support import relative_error, seeded_mesh
from support.fused_variants import CHANGES, LENGTH, VARIANTS, batches, close, pair, results
from support.tiny_models import VOCAB, tiny_model
from support.training_oracle import gradients
from tpembed.models._decoder import _attention
from tpembed.models.families import FAMILIES
from tpembed.ops.matmul import _fp8_casts
from tpembed.testing import run_ranks


class SeenMasks(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.masks = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is nn.functional.scaled_dot_product_attention:
            self.masks.append((kwargs or {}).get("attn_mask", (*args, None)[3]))
        return func(*args, **kwargs or {})


@contextmanager
def watching():
    """Yields the numbers of tokens that each fused attention got."""
    with mock.patch.object(_attention, "heads_of", wraps=_attention.heads_of) as heads:
        yield (tokens := [])
    tokens += [call.args[1].shape[:2].numel() for call in heads.call_args_list]


def assert_equals_dense(variant, device, mesh=None, names=None):
    model, dense = pair(variant, device, mesh)
    unfused = tpembed.parallelize(copy.deepcopy(dense), mesh, fuse_layers=False)
    assert "Decoder layers: fused" in tpembed.summary(model) and "fuse_layers=False" in tpembed.summary(unfused)
    for name, (inputs, expected) in batches(device).items():
        if names is None or name in names:
            exact = results(dense, inputs)
            with watching() as tokens:
                for each in (model, unfused):
                    close(results(each, inputs), exact, msg=lambda text, name=name: f"{variant}, {name}: {text}")
            assert tokens == [120 if variant == "gemma2" or "num_experts" in VARIANTS[variant][1] else expected] * 2, (
                name
            )


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_equals_dense(variant, device, backend):
    if (backend, device) != ("triton", "cpu"):
        assert_equals_dense(variant, device)
    elif variant in ("granite", "olmo2", "gemma3", "phi3"):
        # The interpreter is slow, and these have every form of the kernels between them.
        model, dense = pair(variant, changes={"intermediate_size": 8, "vocab_size": 8})
        inputs = dict.fromkeys(("input_ids", "labels"), torch.randint(8, (1, 8)))
        close(results(model, inputs), results(dense, inputs))
    else:
        pytest.skip("runs on a GPU")


def on_ranks(variants):
    mesh, device = seeded_mesh()
    for variant in variants:
        assert_equals_dense(variant, device, mesh, ["packed", "right"])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "variants"),
    [
        pytest.param(
            2, [each for each in VARIANTS if each not in ("gemma", "ministral", "granitemoe")], marks=pytest.mark.slow
        ),
        (4, ["qwen3", "olmo2"]),
    ],
    ids=["2", "4"],
)
def test_every_family_equals_dense_on_ranks(ranks, variants):
    run_ranks(on_ranks, ranks, args=[variants])


def test_packed_and_padded_rows_get_no_mask():
    model, _ = pair("llama")
    with SeenMasks() as seen:
        for name in ("plain", "packed", "right", "a little on the right", "left"):
            model(**batches("cpu")[name][0])
    assert len(seen.masks) > 10 and all(mask is None for mask in seen.masks)


def test_a_gap_counts_towards_the_window():
    inputs, _ = batches("cpu")["right"]
    inputs["attention_mask"][0, 3:6], inputs["labels"][0, 3:7] = 0, -100
    for variant in ("mistral", "llama"):
        close(*(results(each, inputs) for each in pair(variant)))


@pytest.mark.parametrize("learned_rope", [False, True])
def test_a_padded_batchs_cache_can_be_continued(learned_rope):
    inputs, _ = batches("cpu")["right"]
    mask, found = nn.functional.pad(inputs["attention_mask"], (0, 2), value=1), []
    for model in pair("qwen3"):
        model.model.rotary_emb.inv_freq.requires_grad_(learned_rope)
        cache = model(**inputs).past_key_values
        loss = model(inputs["input_ids"][:, :2], mask, past_key_values=cache).logits.square().mean()
        loss.backward()
        found.append((loss, gradients(model)))
    close(*found)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("variant", ["llama", "qwen3", "gemma3", "olmo2"])
def test_the_error_is_at_most_twice_dense_pytorchs(variant, autocast, where):
    _, dense = pair(variant, where)
    dense.bfloat16().float()
    narrow = copy.deepcopy(dense) if autocast else copy.deepcopy(dense).bfloat16()
    models = tpembed.parallelize(copy.deepcopy(narrow)), narrow
    for name in ("plain", "packed", "right"):
        inputs, errors = batches(where)[name][0], []
        exact = torch.cat([each.flatten() for each in results(dense, inputs)[1].values()])
        for model in models:
            model.zero_grad()
            with torch.autocast(where, torch.bfloat16, enabled=autocast):
                loss = model(**inputs).loss
            loss.backward()
            errors.append(relative_error(torch.cat([each.flatten() for each in gradients(model).values()]), exact))
        assert errors[0] <= 2 * errors[1], name


def assert_changes_take_effect(mesh=None, device="cpu"):
    inputs, _ = batches(device)["right"]
    inputs["attention_mask"][1, 0] = 1
    for number, change in enumerate(CHANGES):
        found = []
        for model in pair("qwen3", device, mesh, {"num_attention_heads": 4}):
            with ExitStack() as stack:
                change(model, seen := [], stack.enter_context)
                loss = model(**inputs, use_cache=False).loss + sum(seen)
                loss.backward()
            found.append((loss, gradients(model)))
        close(*found, msg=lambda text, number=number: f"change {number}: {text}")


def test_what_could_tell_gets_the_dense_result():
    assert_changes_take_effect()


def changes_on_ranks():
    assert_changes_take_effect(*seeded_mesh())


@pytest.mark.ranks
@pytest.mark.slow
def test_what_could_tell_gets_the_dense_result_on_ranks():
    run_ranks(changes_on_ranks, 2)


def hooked_on_one_rank():
    mesh, device = seeded_mesh()
    model, dense = pair("qwen3", device, mesh)
    inputs, seen = batches(device)["right"][0], []
    exact = results(dense, inputs)
    for _ in range(5):
        model(**inputs)
    for path in ("model", "model.layers.0", "model.layers.1.input_layernorm", "model.layers.1.self_attn"):
        with ExitStack() as stack:
            if dist.get_rank() == 0:
                stack.enter_context(model.get_submodule(path).register_forward_hook(lambda *a: seen.append(a[2][0])))
            close(results(model, inputs), exact)
    assert [each.shape[-2] for each in seen] == [LENGTH] * 4 * (dist.get_rank() == 0)
    close(results(model, inputs | {"output_hidden_states": dist.get_rank() == 0}), exact)
    model, dense = pair("qwen3", device, mesh)
    if dist.get_rank() == 0:
        model.lm_head.register_forward_hook(lambda *a: seen.append(a[2]))
    close(results(model, inputs), results(dense, inputs))
    assert dist.get_rank() or seen[-1].shape == (3, LENGTH, VOCAB)


@pytest.mark.ranks
def test_one_rank_may_log_a_layer_at_any_step():
    run_ranks(hooked_on_one_rank, 2)


def test_a_hook_that_turns_up_during_the_call_gets_the_mask():
    inputs, found = batches("cpu")["packed"][0], []
    for model in pair("mistral"):
        late = partial(model.model.layers[1].self_attn.o_proj.register_forward_hook, lambda *a: 2 * a[2])
        model.model.embed_tokens.register_forward_hook(lambda *_, late=late: late() and None)
        found.append(results(model, inputs))
    close(*found)
    model, _ = pair("mistral")
    late = partial(model.model.layers[1].self_attn.o_proj.register_forward_hook, lambda *_: None)
    model.model.embed_tokens.register_forward_hook(lambda *_: late() and None)
    with pytest.raises(NotImplementedError, match="its cache would be wrong"):
        model(**batches("cpu")["right"][0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hooked", [(True, False), (False, True, False)], ids=str)
def test_a_checkpoint_repeats_its_own_pass_though_hooks_come_and_go(hooked, reentrant):
    inputs, found = batches("cpu")["plain"][0], []
    for model in pair("llama"):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        losses = []
        for is_hooked in hooked:
            with ExitStack() as stack:
                for name in ("mlp.up_proj", "self_attn.o_proj") * is_hooked:
                    stack.enter_context(
                        model.model.layers[1].get_submodule(name).register_forward_hook(lambda *_: None)
                    )
                losses.append(model(**inputs, use_cache=False).loss)
        sum(losses).backward()
        found.append(gradients(model))
    close(*found)


@pytest.mark.parametrize("is_late", [False, True])
def test_lora_and_a_copied_layer_stay_fused(is_late):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    inputs, found = batches("cpu")["right"][0] | {"use_cache": False}, []
    base = tiny_model("llama")
    for convert in (tpembed.parallelize, lambda model: model):
        model = copy.deepcopy(base)
        if is_late:
            model = convert(model)
            model.model.layers[1] = copy.deepcopy(model.model.layers[1])
        torch.manual_seed(0)
        model = peft.get_peft_model(model, copy.deepcopy(config))
        model = model if is_late else convert(model)
        with watching() as tokens:
            found.append(results(model, inputs))
        assert tokens == [64, 64] * (convert is tpembed.parallelize)
    close(*found)


def test_dropout_draws_as_in_the_model():
    inputs, found = batches("cpu")["plain"][0], []
    for model in pair("phi3", changes={"attention_dropout": 0.3, "resid_pdrop": 0.2}):
        torch.manual_seed(1)
        found.append(results(model, inputs))
    close(*found)


def test_summary_says_why():
    model, _ = pair("llama")
    assert "Decoder layers: fused" in tpembed.summary(model).splitlines()
    with model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: None):
        assert "in layer 1, input_layernorm has a hook" in tpembed.summary(model)
    model.set_attn_implementation("eager")
    assert "attn_implementation is 'eager'" in tpembed.summary(model)


def test_a_family_whose_code_differs_from_its_plan_is_not_fused(monkeypatch):
    monkeypatch.setattr("tpembed.models._decoder._families", {})
    monkeypatch.setitem(FAMILIES, "granite", replace(FAMILIES["granite"], layer=FAMILIES["llama"].layer))
    models, inputs = pair("granite"), batches("cpu")["plain"][0]
    assert "not fused, because GraniteModel computes something else" in tpembed.summary(models[0])
    close(*(results(each, inputs) for each in models))


def test_a_copy_is_fused():
    (model, dense), inputs = pair("qwen3"), batches("cpu")["right"][0]
    stored = pickle.dumps(model)
    assert b"tpembed.models" not in stored
    for other in (copy.deepcopy(model), pickle.loads(stored)):
        with watching() as tokens:
            close(results(other, inputs), results(dense, inputs))
        assert tokens == [64, 64]


@pytest.mark.slow
def test_compiled_layers_stay_fused(device, backend):
    model, dense = pair("qwen3", device)
    torch.compiler.reset()
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in model.model.layers:
        layer.compile(backend=compiler, fullgraph=True)
    inputs = batches(device)["packed"][0]
    close(results(model, inputs), results(dense, inputs))
    fused = ["stack_weights", *["rms_norm_forward", "rotary_forward"] * (backend == "triton")]
    assert graphs and all(name in graph for graph in graphs for name in fused)
    padded = batches(device)["right"][0] | {"use_cache": False}
    results(model, padded)
    padded["attention_mask"][1] = 1
    with torch.compiler.set_stance("fail_on_recompile"):
        close(results(model, padded), results(dense, padded))
    torch.compiler.reset()


def test_fp8_covers_attentions_projections():
    model, dense = pair("llama", changes={"head_dim": 16}, fp8=True)
    inputs = batches("cpu")["plain"][0]
    with mock.patch.object(_fp8_casts, "forward_matmul", wraps=_fp8_casts.forward_matmul) as matmuls:
        (loss, found), (exact_loss, exact) = results(model, inputs), results(dense, inputs)
    assert matmuls.call_count == 2 * 4 and relative_error(loss, exact_loss) < 0.01
    assert all(relative_error(found[name], exact[name]) < 0.3 for name in exact if "k_proj.bias" not in name)

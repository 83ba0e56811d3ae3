"""Every type of model that the docs list, against unmodified transformers in one process.

To write the docs' table again, run `PYTHONPATH=tests python tests/models/test_all_types.py`.
"""

import copy
import re
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

import tpembed
from support import assert_equal_across_ranks, seeded_mesh
from support.all_types import NAMED, TABLE, WITH_IMAGES, listed_types, tiny_model_of
from support.tiny_models import batch, transformers
from support.training_oracle import assert_trains_alike, gradients
from tpembed.nn import _head
from tpembed.testing import run_ranks

close = partial(torch.testing.assert_close, rtol=5e-4, atol=1e-4)
# Between them, these have every way of sharding that is found by trial.
QUICK = ["deepseek_v3", "gpt_oss", "qwen3_next", "llama4", "gemma4", "olmoe", "gpt_neox", "gpt_bigcode", "apertus"]
QUICK += ["starcoder2", "granitemoeshared", "cohere2", "biogpt", "bart"]


def compare(model_type):
    """Returns the type's cells in the docs' table."""
    mesh, device = seeded_mesh()
    dense, inputs = tiny_model_of(model_type).to(device).train(), batch(device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    with mock.patch.object(_head, "sharded_cross_entropy", wraps=_head.sharded_cross_entropy) as fused_loss:
        losses = [each(**inputs).loss for each in (model, dense)]
    sum(losses).backward()
    close((losses[0], gradients(model)), (losses[1], gradients(dense)))
    options = {"max_new_tokens": 2, "do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    if model_type != "rwkv":  # Its own `generate` fails.
        close(
            *(each.eval().generate(input_ids=inputs["input_ids"][:1, :4], **options).scores for each in (model, dense))
        )
    return cells(model, fused_loss.called)


def cells(model, has_fused_loss):
    plan = model._tpembed_state.plan
    blocks = [block.is_attention for block in plan.blocks.values()]
    sharded = {
        "embedding": plan.embedding,
        "head": plan.head,
        "attention": plan.attentions or any(blocks),
        "MLPs": plan.mlps or not all(blocks),
        "experts": plan.experts,
    }
    has_fused_layers = "Decoder layers: fused" in tpembed.summary(model)
    fused = {"loss": has_fused_loss, "gated MLPs": plan.mlps, "experts": plan.experts, "layers": has_fused_layers}
    # With no reason: whatever has no cut across its features, such as a norm, and the towers for images and sound.
    left = [f"`{name}`" for name in plan.replicated if " " not in name]
    return [", ".join(names) or "–" for names in (filter(sharded.get, sharded), filter(fused.get, fused), left)]  # noqa: RUF001


@pytest.mark.ranks
@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in listed_types()]
)
def test_equals_dense_as_the_docs_say(model_type):
    found = run_ranks(compare, 2, args=[model_type])[0]
    if f"transformers {transformers.__version__.rpartition('.')[0]}" in TABLE.read_text():
        assert found == listed_types()[model_type]


def with_images(model, inputs):
    """The inputs with an image in the first row."""
    config, ids = model.config, inputs["input_ids"]
    vision, token = config.vision_config, config.image_token_id
    if hasattr(vision, "spatial_merge_size"):
        width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        image, count = {"pixel_values": torch.randn(4, width), "image_grid_thw": torch.tensor([[1, 2, 2]])}, 1
    else:
        image = {"pixel_values": torch.randn(1, 3, vision.image_size, vision.image_size)}
        image |= {"image_sizes": torch.tensor([[vision.image_size] * 2])} if config.model_type == "mistral3" else {}
        tensors = {name: each.to(ids.device) for name, each in image.items()}
        count = 1 if config.model_type == "llama4" else model.get_image_features(**tensors).pooler_output[0].shape[-2]
    ids = ids.masked_fill(ids == token, 0)
    ids[0, 1 : 1 + count] = token
    if "image_grid_thw" in image:
        image["mm_token_type_ids"] = (ids == token).int()
    return inputs | {"input_ids": ids} | {name: each.to(ids.device) for name, each in image.items()}


def trains_on_images(model_type):
    mesh, device = seeded_mesh()
    dense = tiny_model_of(model_type).to(device).train()
    model, inputs = tpembed.parallelize(copy.deepcopy(dense), mesh), with_images(dense, batch(device))
    losses = [each(**inputs).loss for each in (model, dense)]
    sum(losses).backward()
    close((losses[0], gradients(model)), (losses[1], gradients(dense)))
    assert any(re.search("visual|vision", name) for name in gradients(model))


@pytest.mark.ranks
@pytest.mark.parametrize("model_type", ["gemma3", "mistral3", "qwen3_vl", "qwen2_5_vl", "llama4"])
def test_training_with_images_equals_dense(model_type):
    run_ranks(trains_on_images, 2, args=[model_type])


def trains_and_saves(model_type, folder):
    mesh, device = seeded_mesh(tp=2, dp_shard=2)
    # Each step amplifies fp32's rounding in these, through unscaled attention scores and through linear attention.
    dtype = torch.float64 if model_type in ("gemma4", "qwen3_next") else None
    dense = tiny_model_of(model_type).to(device, dtype).train()
    if model_type == "qwen3_next":
        # The default has no fp64.
        dense.set_experts_implementation("eager")
    model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh), mesh)
    assert_trains_alike(model, dense, mesh, atol=1e-4)
    tpembed.checkpoint.save(folder, model.float())
    return tpembed.full_state_dict(model)


def resumes(model_type, folder, state):
    mesh, device = seeded_mesh()
    dense, inputs = tiny_model_of(model_type).to(device).train(), batch(device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    tpembed.checkpoint.load(folder, model)
    dense.load_state_dict(state)
    losses = [each(**inputs).loss for each in (model, dense)]
    sum(losses).backward()
    close((losses[0], gradients(model)), (losses[1], gradients(dense)))


@pytest.mark.ranks
@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=() if each in ("deepseek_v3", "gpt_oss") else pytest.mark.slow) for each in NAMED],
)
def test_trains_with_replicas_and_resumes_on_three_ranks(model_type, tmp_path):
    state = run_ranks(trains_and_saves, 4, args=[model_type, tmp_path / "checkpoint"])[0]
    run_ranks(resumes, 3, args=[model_type, tmp_path / "checkpoint", state])


def resizes_both_tables():
    mesh, device = seeded_mesh()
    dense, inputs = tiny_model_of("gemma4_text").to(device), batch(device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    for each in (model, dense):
        torch.manual_seed(1)
        each.resize_token_embeddings(110, mean_resizing=False)
    assert isinstance(model.model.embed_tokens_per_layer.weight, DTensor)
    model.load_state_dict(dense.state_dict())
    close(model(inputs["input_ids"] + 9).logits, dense(inputs["input_ids"] + 9).logits)


@pytest.mark.ranks
def test_gemma_4s_table_for_its_layers_is_sharded_and_resized():
    run_ranks(resizes_both_tables, 2)


def keeps_peers_together(model_type, rates):
    mesh, device = seeded_mesh()
    model, inputs, found = tpembed.parallelize(tiny_model_of(model_type, **rates).train(), mesh), batch(device), []
    for _ in range(2):
        torch.manual_seed(torch.distributed.get_rank())
        output = model(**inputs, output_hidden_states=True, use_cache=False)
        assert_equal_across_ranks(output.hidden_states[-1])
        output.loss.backward()
        for each in model.parameters():
            if not isinstance(each, DTensor):
                assert_equal_across_ranks(each.grad)
        found.append(gradients(model))
        model.zero_grad()
        model.gradient_checkpointing_enable()
    close(*found)
    assert output.loss != model(**inputs).loss


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("model_type", "rates"),
    [
        ("gpt2", {"attn_pdrop": 0.3, "resid_pdrop": 0.3}),
        ("starcoder2", {"attention_dropout": 0.3, "residual_dropout": 0.3}),
        ("biogpt", {"activation_dropout": 0.3, "hidden_dropout_prob": 0.3}),
        ("mixtral", {"router_jitter_noise": 0.3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_random_draws_keep_uneven_peers_together(model_type, rates):
    run_ranks(keeps_peers_together, 3, args=[model_type, rates])


def habits_equal_dense(model_type):
    mesh, device = seeded_mesh()
    dense, inputs = tiny_model_of(model_type).to(device).train(), batch(device)
    dense.set_attn_implementation("eager")
    model, found = tpembed.parallelize(copy.deepcopy(dense), mesh), []
    if first := {"output_attentions": True} if model_type == "deepseek_v3" else {}:
        cache = model(inputs["input_ids"], use_cache=True).past_key_values
        with pytest.raises(NotImplementedError, match="cannot train through a cache"):
            model(inputs["input_ids"], past_key_values=cache, **first)
    for each in (model, dense):
        linears = [module for name, module in each.named_modules() if re.search(r"\.0\..*(proj|fc\d?)$", name)]
        seen = list(each(inputs["input_ids"], output_attentions=True).attentions)
        cache = each(inputs["input_ids"][:, :4], use_cache=True, **first).past_key_values
        seen.append(each(inputs["input_ids"][:, 4:5], past_key_values=cache).logits)
        for linear in linears:
            linear.register_forward_hook(lambda _, args, out, seen=seen: seen.append(out))
        seen.append(each(inputs["input_ids"][:, 5:], past_key_values=cache).logits)
        (each(**inputs).loss + sum(part.square().mean() for part in seen)).backward()
        found.append((seen, gradients(each)))
    close(*found)


@pytest.mark.ranks
@pytest.mark.parametrize("model_type", ["gpt2", "opt", "gptj", "deepseek_v3", "gpt_oss"])
def test_hooks_maps_and_caches_see_all_units(model_type):
    run_ranks(habits_equal_dense, 2, args=[model_type])


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mixtral", {"output_router_logits": True}),
        ("gemma4_text", {"final_logit_softcapping": 1.5}),
        ("bamba", {"z_loss_coefficient": 0.1}),
    ],
    ids=["router loss", "softcap", "other use of the logits"],
)
def test_the_models_own_loss_is_kept(model_type, changes):
    dense, inputs = tiny_model_of(model_type, **changes).train(), batch("cpu") | {"num_items_in_batch": 7}
    model = tpembed.parallelize(copy.deepcopy(dense))
    ours, theirs = model(**inputs), dense(**inputs)
    (ours.loss + theirs.loss).backward()
    close((ours.loss, gradients(model)), (theirs.loss, gradients(dense)))
    assert ours.logits is None and len(ours.to_tuple()) == len(theirs.to_tuple())
    with pytest.raises(RuntimeError, match="without logits"):
        ours[list(theirs).index("logits")]
    with torch.no_grad():
        ours, theirs = model.eval()(**inputs), dense.eval()(**inputs)
    close((ours.loss, ours.logits), (theirs.loss, theirs.logits))


def test_a_subclass_keeps_its_forward():
    class Tempered(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels=labels).logits / 2

    dense, inputs = Tempered(tiny_model_of("llama").config).train(), batch("cpu")
    with pytest.raises(ValueError, match='logits="never" has no effect'):
        tpembed.parallelize(dense, logits="never")
    model = tpembed.parallelize(copy.deepcopy(dense))
    close(model(**inputs), dense(**inputs))
    assert "The loss is not fused" in tpembed.summary(model)


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_moe"])
def test_experts_are_initialised_from_the_meta_device(model_type):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_model_of(model_type).config)
    tpembed.parallelize(model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    model.init_weights()
    experts = model.model.layers[0].mlp.experts
    assert model(**batch("cpu")).loss.isfinite() and 0.015 < experts.down_proj.std() < 0.025


def row(model_type):
    try:
        tiny_model_of(model_type).train()(**batch("cpu"))
    except Exception:
        return ""
    try:
        return f"| `{model_type}` | {' | '.join(compare(model_type))} |\n"
    except NotImplementedError:
        return ""


if __name__ == "__main__":
    from models import test_all_types as here

    names = sorted({*transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_IMAGES})
    rows = [run_ranks(here.row, 2, args=[name])[0] for name in names]
    TABLE.write_text(TABLE.read_text().partition("| `")[0] + "".join(rows))

"""Adapters on the sharded embedding and head, against unmodified PEFT in a single process."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpembed
from support import relative_error, seeded_mesh
from support.tiny_models import VOCAB, batch, tiny_model
from support.training_oracle import assert_trains_alike, gradients
from tpembed.distributed._collectives import GatherColumns
from tpembed.testing import run_ranks

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

close = torch.testing.assert_close
BOTH = ["embed_tokens", "lm_head"]
# Token 3 is the padding, whose row gets no gradient from the embedding.
SOME_TOKENS = [3, *range(40, 100, 2)]
# The family, whether its weights are tied, and the adapter.
CASES = {
    "lora": ("gemma2", True, {"target_modules": ["q_proj", *BOTH]}),
    "lora with a bias": ("granite", False, {"target_modules": ["lm_head"], "lora_bias": True}),
    "copies": ("gemma2", True, {"modules_to_save": BOTH}),
    "tied copies": ("llama", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied rows": ("gemma2", True, {"trainable_token_indices": SOME_TOKENS}),
    "rows on one rank": ("llama", False, {"trainable_token_indices": {"embed_tokens": [5, 6], "lm_head": [VOCAB - 1]}}),
}


def models(case, adapter_first, mesh):
    """The sharded model, the plain one with the same weights, and their base."""
    family, tied, changes = CASES[case]
    base = tiny_model(family, tie_word_embeddings=tied, num_hidden_layers=1)

    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj"], **changes}))

    dense = adapted(copy.deepcopy(base))
    with torch.no_grad():
        for parameter in dense.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    if adapter_first:
        model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    else:
        model = adapted(tpembed.parallelize(copy.deepcopy(base), mesh))
        peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(dense))
    return model, dense.to("cpu" if mesh is None else mesh.device_type), base


def trains_saves_and_merges(folder, case, adapter_first, dp_shard):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    model, dense, base = models(case, adapter_first, mesh)
    with mock.patch.object(GatherColumns, "apply", side_effect=AssertionError("the logits were gathered")):
        assert_trains_alike(tpembed.data_parallel(model, mesh), dense, mesh, steps=2)
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    inputs, loose = batch(device), {"rtol": 1e-4, "atol": 1e-4}
    loaded = peft.PeftModel.from_pretrained(base.to(device), folder)
    with torch.no_grad():
        expected, found = dense.eval()(**inputs), model.eval()(**inputs)
        close((found.loss, found.logits), (expected.loss, expected.logits), **loose)
        close(loaded(**inputs).logits, expected.logits, **loose)
        with model.disable_adapter(), dense.disable_adapter():
            close(model(**inputs).loss, dense(**inputs).loss)
        if dp_shard == 1 and "bias" not in case:
            ids, merged = inputs["input_ids"], model.merge_and_unload()
            expected = dense.merge_and_unload()(ids).logits
            close(merged(ids).logits, expected, **loose)
            tpembed.checkpoint.export_hf(folder / "merged", merged)
            close(type(base).from_pretrained(folder / "merged").to(device)(ids).logits, expected, **loose)


@pytest.mark.ranks
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("adapter_first", "dp_shard"),
    [(False, 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((True, 1), (False, 2)))],
)
def test_trains_without_full_logits_and_saves_as_peft_does(case, adapter_first, dp_shard, tmp_path):
    run_ranks(trains_saves_and_merges, 2 * dp_shard, args=[tmp_path, case, adapter_first, dp_shard])


def edits_the_copies(case, adapter_first):
    mesh, device = seeded_mesh()
    model, dense, _ = models(case, adapter_first, mesh)
    inputs, norms = batch(device), []
    for each in (model, dense):
        for weight in (each.get_input_embeddings().weight, each.get_output_embeddings().weight):
            weight.data[-3:] = weight.data[:-3].mean(0)
        each(**inputs).loss.backward()
        weight.grad[:5] = 0
        norms.append(weight.grad.norm().item())
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        torch.nn.utils.clip_grad_norm_(trained, 0.5)
        torch.optim.AdamW(trained, eps=1e-3, fused=True).step()
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    close(tpembed.full_state_dict(model), dense.state_dict(), check_device=False)


@pytest.mark.ranks
@pytest.mark.parametrize(("case", "adapter_first"), [("copies", True), ("tied copies", True), ("copies", False)])
def test_copies_of_the_vocabulary_act_like_whole_weights(case, adapter_first):
    run_ranks(edits_the_copies, 2, args=[case, adapter_first])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("adapter_first", [True, False])
def test_without_a_mesh_and_after_pickling(case, adapter_first):
    model, dense, _ = models(case, adapter_first, None)
    stored = pickle.dumps(model)
    assert b"tpembed.integrations" not in stored
    model, inputs = pickle.loads(stored), batch("cpu")
    torch.autograd.backward([model(**inputs).loss, dense(**inputs).loss])
    close(gradients(model), gradients(dense))


def mixed_precision_and_generation(case):
    mesh, device = seeded_mesh()
    model, dense, _ = models(case, False, mesh)
    inputs = batch(device)
    prompt = {"input_ids": inputs["input_ids"][:1, :4], "max_new_tokens": 3}
    assert torch.equal(model.eval().generate(**prompt), dense.eval().generate(**prompt))
    dense.train()(**inputs).loss.backward()
    with torch.autocast(device, torch.bfloat16):
        loss = model.train()(**inputs).loss
    loss.backward()
    found = [gradients(model)]
    model.zero_grad()
    tpembed.data_parallel(model, mesh, param_dtype=torch.bfloat16)(**inputs).loss.backward()
    for each in (*found, gradients(model)):
        assert all(relative_error(each[name], exact) < 0.1 for name, exact in gradients(dense).items())


@pytest.mark.ranks
@pytest.mark.parametrize("case", ["lora", "copies", "tied rows"])
def test_mixed_precision_and_generation(case):
    run_ranks(mixed_precision_and_generation, 2, args=[case])


def new_tokens(folder):
    mesh, device = seeded_mesh()
    tiny_model().save_pretrained(folder / f"base{dist.get_rank()}")
    dist.barrier()
    model = tpembed.from_pretrained(folder / "base0", mesh)
    model.resize_token_embeddings(VOCAB + 2)
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[VOCAB, VOCAB + 1])
    model, ids = peft.get_peft_model(model, config).train(), torch.arange(VOCAB - 6, VOCAB + 2, device=device)[None]
    optimizer, losses = torch.optim.SGD(tpembed.param_groups(model), lr=0.1), []
    seen = []
    for step in range(2):
        if step and dist.get_rank() == 1:
            # One rank's hook makes both compute the logits.
            model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.shape[-1]))
        losses.append(model(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0] and seen == [VOCAB + 2] * dist.get_rank()
    model.save_pretrained(folder / "adapter", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    base = type(model.get_base_model()).from_pretrained(folder / "base0")
    base.resize_token_embeddings(VOCAB + 2)
    loaded = peft.PeftModel.from_pretrained(base, folder / "adapter").to(device)
    close(loaded(ids).logits, model.eval()(ids).logits)


@pytest.mark.ranks
def test_new_tokens_train_and_plain_peft_loads_them(tmp_path):
    run_ranks(new_tokens, 2, args=[tmp_path])

"""Hugging Face folders in and out, against unmodified transformers."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

import tpembed
from support import assert_same_gradients
from support.checkpoints import assert_identical, files_in, state_of
from support.tiny_models import VOCAB, tiny_model, transformers
from tpembed import checkpoint
from tpembed.testing import run_ranks

IDS = torch.arange(24).view(2, 12) * 7 % VOCAB
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def stock(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def in_and_out(source, target, tp, dp_shard, max_file_bytes):
    mesh = tpembed.init_mesh(tp, dp_shard=dp_shard)
    model, dense = tpembed.from_pretrained(source, mesh), stock(source)
    assert not model.training and model.generation_config.top_k == 7
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == dense.config.tie_word_embeddings
    model.init_weights()
    assert_identical(state_of(model), dict(dense.state_dict()))
    tpembed.data_parallel(model, mesh)
    ids = IDS.to(mesh.device_type)
    ours, theirs = model(input_ids=ids, labels=ids), dense.to(ids.device)(input_ids=ids, labels=ids)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-5)
    torch.autograd.backward([ours.loss, theirs.loss])
    assert_same_gradients(model, dense, rtol=1e-4, atol=1e-5)
    checkpoint.export_hf(target, model, max_file_bytes=max_file_bytes)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "tp", "dp_shard", "family", "changes", "file_bytes"),
    [
        (2, 2, 1, "llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}, 10**9),
        (3, 3, 1, "qwen2", {"tie_word_embeddings": False}, 20_000),
        (4, 2, 2, "qwen3", {}, 20_000),
    ],
    ids=["llama", "qwen2", "qwen3"],
)
def test_in_and_out(tmp_path, ranks, tp, dp_shard, family, changes, file_bytes):
    dense = tiny_model(family, **changes).eval()
    dense.generation_config.update(do_sample=True, top_k=7)
    dense.save_pretrained(tmp_path / "in", max_shard_size=file_bytes)
    run_ranks(in_and_out, ranks, args=[tmp_path / "in", tmp_path / "out", tp, dp_shard, file_bytes])
    exported = stock(tmp_path / "out")
    assert_identical(exported(IDS).logits, dense(IDS).logits)
    assert exported.generation_config.top_k == 7 and exported.config.architectures == [type(dense).__name__]
    files = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert (len(files) > 1) == (file_bytes < 10**9) and sum(map(len, files)) == len(list(dense.parameters()))
    assert all(path.is_file() for path in (tmp_path / "out").iterdir())


def one_step(folder, source, target, attention=True):
    mesh = tpembed.init_mesh()
    model = tpembed.from_pretrained(folder, mesh, attention=attention).train()
    optimizer = torch.optim.AdamW(tpembed.param_groups(model, no_decay=lambda name, p: p.ndim == 1), fused=True)
    if source:
        checkpoint.load(source, model, optimizer)
    loaded = state_of(model, optimizer)
    model(input_ids=IDS.to(mesh.device_type), labels=IDS.to(mesh.device_type)).loss.backward()
    optimizer.step()
    checkpoint.save(target, model, optimizer)
    return isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor), loaded, state_of(model, optimizer)


@pytest.mark.ranks
def test_resuming_where_attention_is_sharded_otherwise(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    sharded, _, saved = run_ranks(one_step, 2, args=[tmp_path, None, tmp_path / "2"])[0]
    still_sharded, loaded, saved_again = run_ranks(one_step, 3, args=[tmp_path, tmp_path / "2", tmp_path / "3", False])[
        0
    ]
    assert sharded and not still_sharded
    assert_identical(loaded, saved)
    assert_identical(run_ranks(one_step, 2, args=[tmp_path, tmp_path / "3", tmp_path / "2"])[0][1], saved_again)


def test_dtypes(tmp_path):
    dense = tiny_model()
    checkpoint.export_hf(tmp_path, dense, dtype=torch.bfloat16)
    rounded = {key: value.bfloat16() for key, value in dense.state_dict().items()}
    assert_identical(dict(stock(tmp_path).state_dict()), rounded)
    kept = tpembed.from_pretrained(tmp_path)
    assert_identical(state_of(kept), rounded)
    assert_identical(kept.model.rotary_emb.inv_freq, dense.model.rotary_emb.inv_freq)
    widened = tpembed.from_pretrained(tmp_path, dtype=torch.float32, recompute=True)
    assert_identical(state_of(widened), {key: value.float() for key, value in rounded.items()})
    assert widened.model.layers[0].mlp.recompute and dense.dtype == torch.float32
    with pytest.raises(ValueError, match="floating-point"):
        checkpoint.export_hf(tmp_path, dense, dtype=torch.int8)


def test_exporting_again_replaces_only_the_export(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    for file_bytes in (10**9, 20_000, 30_000, 10**9):
        dense = tiny_model()
        checkpoint.export_hf(tmp_path, dense, max_file_bytes=file_bytes)
        assert_identical(stock(tmp_path).state_dict(), dense.state_dict())
    assert set(files_in(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}


@pytest.mark.parametrize("file_bytes", [10**9, 20_000])
def test_export_refuses_to_replace_another_writers_model(tmp_path, file_bytes):
    tiny_model().save_pretrained(tmp_path, max_shard_size=file_bytes)
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="not written by tpembed"):
        checkpoint.export_hf(tmp_path, tiny_model())
    with pytest.raises(TypeError, match="needs a transformers model, not a Linear"):
        checkpoint.export_hf(tmp_path / "new", torch.nn.Linear(2, 2))
    assert files_in(tmp_path) == before


def test_a_base_model_and_a_tie_that_is_stored_twice(tmp_path):
    dense = tiny_model()
    dense.model.save_pretrained(tmp_path)
    assert_identical(state_of(tpembed.from_pretrained(tmp_path)), dict(dense.state_dict()))
    save_file({key: value.clone() for key, value in dense.state_dict().items()}, tmp_path / "model.safetensors")
    assert_identical(state_of(tpembed.from_pretrained(tmp_path)), dict(dense.state_dict()))


def refused(folder, error, message):
    with pytest.raises(error, match=message):
        tpembed.from_pretrained(folder, tpembed.init_mesh())
    return dist.get_rank()


@pytest.mark.ranks
def test_every_rank_names_what_is_wrong_with_a_folder(tmp_path):
    def check(error, message, folder=tmp_path):
        assert run_ranks(refused, 2, args=[folder, error, message]) == [0, 1]

    tiny_model().save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    good = {key: value.clone() for key, value in load_file(path).items()}
    head = good["model.embed_tokens.weight"].clone()
    for tensors, message in [
        ({key: value for key, value in good.items() if key != "model.norm.weight"}, "it lacks model.norm.weight"),
        ({**good, "score.weight": head}, "it also has score.weight"),
        ({**good, "model.norm.weight": torch.ones(3)}, r"model.norm.weight has shape \(3,\)"),
        ({**good, "lm_head.weight": head[1:]}, r"lm_head.weight has shape \(100, 32\)"),
    ]:
        save_file(tensors, path)
        check(ValueError, message)
    path.write_bytes(path.read_bytes()[:-1])
    check(ValueError, "model.safetensors is damaged")
    path.unlink()
    check(FileNotFoundError, "neither model.safetensors nor")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"model.norm.weight": "gone.safetensors"}}))
    check(FileNotFoundError, "gone.safetensors")
    index.write_text(json.dumps({"weight_map": {"model.norm.weight": "../other.safetensors"}}))
    check(ValueError, "not a file of its folder")
    check(FileNotFoundError, "neither a folder nor", tmp_path / "absent")


def saves_pretrained(folder):
    model = tpembed.parallelize(tiny_model(), tpembed.init_mesh())
    for options in ({"variant": "fp16"}, {"state_dict": model.state_dict()}):
        with pytest.raises(NotImplementedError, match=r"save_pretrained .*export_hf"):
            model.save_pretrained(folder, **options)
    model.save_pretrained(folder, is_main_process=torch.distributed.get_rank() == 0, max_shard_size="20KB")
    return tpembed.full_state_dict(model)


@pytest.mark.ranks
def test_save_pretrained_with_and_without_a_mesh(tmp_path):
    state = run_ranks(saves_pretrained, 2, args=[tmp_path / "sharded"])[0]
    assert_identical(dict(stock(tmp_path / "sharded").state_dict()), state)
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 1
    model = tpembed.parallelize(tiny_model())
    model.save_pretrained(tmp_path)
    assert_identical(dict(stock(tmp_path).state_dict()), state_of(model))


def test_the_same_shapes_in_other_heads_are_refused(tmp_path):
    checkpoint.save(tmp_path, tiny_model())
    with pytest.raises(ValueError, match="num_attention_heads is 4, and the model's is 2"):
        checkpoint.load(tmp_path, tiny_model(num_attention_heads=2, num_key_value_heads=1, head_dim=16))


def test_an_export_never_leaves_transformers_to_draw_weights(tmp_path):
    model = tiny_model().eval()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    checkpoint.export_hf(tmp_path / "shared", model)
    assert torch.equal(stock(tmp_path / "shared")(IDS).logits, model(IDS).logits)
    model.model.embed_tokens = tpembed.QuantizedEmbedding.from_float(model.lm_head.weight)
    with pytest.raises(ValueError, match=r"cannot load model\.embed_tokens\.torch8_table"):
        checkpoint.export_hf(tmp_path / "quantized", model)

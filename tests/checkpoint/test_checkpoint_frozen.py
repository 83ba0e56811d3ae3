"""Checkpoints that leave out frozen weights."""

import json
import struct

import pytest
import torch
from safetensors.torch import load_file

import tpembed
from support import seeded_mesh
from support.checkpoints import ADAM, VOCAB, TinyLM, assert_identical, state_of, train
from tpembed import checkpoint
from tpembed._cli import main
from tpembed.testing import run_ranks

IDS = torch.arange(VOCAB)


def manifest_and_index(folder):
    manifest = json.loads((folder / "tpembed-checkpoint.json").read_text())
    return manifest, json.loads((folder / manifest["index"]).read_text())


def stored_weights(folder):
    return {name.removeprefix("model/") for file in folder.glob("*-model-*") for name in load_file(file)}


def build(mesh, seed=0):
    """Only the norm and the up projection train, and only they depend on `seed`."""
    torch.manual_seed(0)
    model = TinyLM(mesh).requires_grad_(False)
    with torch.no_grad():
        for parameter in (*model.norm.parameters(), *model.mlp.up_proj.parameters()):
            parameter.requires_grad_().add_(seed)
    if mesh is not None:
        tpembed.data_parallel(model, mesh)
    return model, torch.optim.AdamW(model.parameters(), **ADAM)


def saves(folder, tp, dp_shard):
    model, optimizer = build(seeded_mesh(tp=tp, dp_shard=dp_shard)[0])
    train(model, optimizer, 2, IDS)
    checkpoint.save(folder, model, optimizer, trainable_only=True, background=True)
    checkpoint.wait()
    return state_of(model, optimizer)


def resumes(folder, sharded):
    # A GPU draws other initial weights than the CPU.
    mesh = seeded_mesh()[0] if sharded else None
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, optimizer = build(mesh, seed=1)
    before = state_of(model)
    for path, change in (
        ("mlp.down_proj", lambda weight: weight[-1, -1].copy_(weight[-1, -1].nextafter(weight[-1, -1] + 1))),
        ("embedding", lambda weight: weight.copy_(weight.flip(0))),
    ):
        with torch.no_grad(), tpembed.whole_weights(layer := model.get_submodule(path)):
            change(layer.weight)
        changed = state_of(model)
        with pytest.raises(ValueError, match=rf"other base weights than that run had: {path}\.weight differs"):
            checkpoint.load(folder, model, optimizer)
        assert_identical(state_of(model), changed)
        model.load_state_dict(before)
    checkpoint.load(folder, model, optimizer)
    return state_of(model, optimizer)


@pytest.mark.ranks
@pytest.mark.parametrize(("dp_shard", "resuming"), [(1, 3), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_resumes_at_any_size_but_not_on_other_base_weights(dp_shard, resuming, tmp_path):
    saved = run_ranks(saves, 2 * dp_shard, args=[tmp_path, 2, dp_shard])[0]
    assert stored_weights(tmp_path) == {"calls", "norm.weight", "norm.bias", "mlp.up_proj.weight", "mlp.up_proj.bias"}
    for state in (resumes(tmp_path, sharded=False), *run_ranks(resumes, resuming, args=[tmp_path, True])):
        assert_identical(state, saved)


def documented_checksum(matrix):
    def multiplier(dim, index):
        z = (index + ((dim + 1) << 48)) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31 | 1

    terms = [
        struct.unpack("i", struct.pack("f", value))[0] * multiplier(0, i) * multiplier(1, j)
        for i, row in enumerate(matrix.tolist())
        for j, value in enumerate(row)
    ]
    return f"{sum(terms) % 2**64:016x}"


def test_only_a_checkpoint_that_leaves_something_out_has_version_2(tmp_path, monkeypatch):
    monkeypatch.setattr("tpembed.checkpoint._storage._files._BLOCK_BYTES", 64)
    model = torch.nn.Linear(3, 5).bfloat16()
    checkpoint.save(tmp_path, model, trainable_only=True)
    assert manifest_and_index(tmp_path)[0]["version"] == 1
    model.weight.requires_grad_(False)
    checkpoint.save(tmp_path, model)
    assert manifest_and_index(tmp_path)[0]["version"] == 1
    checkpoint.save(tmp_path, model, trainable_only=True)
    manifest, index = manifest_and_index(tmp_path)
    assert manifest["version"] == 2
    assert index["tensors"]["model/weight"]["checksum"] == documented_checksum(model.weight)
    checkpoint.load(tmp_path, model.float())
    with pytest.raises(ValueError, match=r"weight had shape \(5, 3\) at the save"):
        checkpoint.load(tmp_path, torch.nn.Linear(4, 5))


def test_a_weight_that_was_trained_and_then_frozen_is_saved(tmp_path):
    model, optimizer = build(None)
    train(model, optimizer)
    checkpoint.save(tmp_path, model.requires_grad_(False), optimizer, trainable_only=True)
    assert "mlp.up_proj.weight" in stored_weights(tmp_path)


def test_the_command_line_describes_it_and_exports_no_partial_model(tmp_path, capsys):
    from support.tiny_models import tiny_model

    model = tiny_model()
    model.model.layers[0].requires_grad_(False)
    checkpoint.save(tmp_path / "run", model, trainable_only=True)
    assert main(["inspect", str(tmp_path / "run")]) == 0 and "version 2" in capsys.readouterr().out
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 1
    assert "trainable_only=True, so it lacks model.layers.0" in capsys.readouterr().err
    assert not list((tmp_path / "out").glob("*.safetensors"))


@pytest.mark.parametrize("change", ["nothing", "resized", "pissa"])
def test_what_loading_the_base_model_would_not_bring_back_is_saved(change, tmp_path):
    peft = pytest.importorskip("peft")
    from support.tiny_models import tiny_model, transformers

    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "base")

    def adapted(seed):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        if change == "resized":
            model.resize_token_embeddings(110)
        method = "pissa_niter_1" if change == "pissa" else False
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=method))
        model.add_adapter("frozen", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        return tpembed.parallelize(model)

    first, second = adapted(0), adapted(1)
    checkpoint.save(tmp_path / "run", first, trainable_only=True)
    checkpoint.load(tmp_path / "run", second)
    assert_identical(second.state_dict(), first.state_dict())
    others = {name.split(".")[-2] for name in stored_weights(tmp_path / "run") if "lora_" not in name}
    assert others == {"nothing": set(), "resized": {"embed_tokens"}, "pissa": {"base_layer"}}[change]

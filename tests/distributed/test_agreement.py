"""Ranks that were given different shapes or settings all raise while the model is set up, and can then go on."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpembed
from support import DenseMLP, seeded_mesh
from support.tiny_models import batch, tiny_config, tiny_model
from tpembed import SwiGLUMLP, VocabParallelEmbedding, VocabParallelLMHead
from tpembed.testing import run_ranks


def last(odd, usual=None):
    """`odd` on the last rank."""
    return odd if dist.get_rank() == dist.get_world_size() - 1 else usual


def refused(message, error=ValueError):
    return pytest.raises(error, match=message)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def layers():
    mesh, _ = seeded_mesh()
    with refused("^the ranks disagree on the embedding: embedding_dim is 4 on ranks 0 and 1, but 5 on rank 2$"):
        VocabParallelEmbedding(7, last(5, 4), mesh=mesh)
    with refused("is 7 on rank 0, but 8 on rank 1 and 9 on rank 2"), torch.device("meta"):
        VocabParallelEmbedding(7 + dist.get_rank(), 4, mesh=mesh.get_group("tp"))
    with refused("what comes next: it is the MLP on ranks 0 and 1, but the head on rank 2"):
        last(VocabParallelLMHead, SwiGLUMLP)(4, 4, mesh=mesh)
    with refused("sequence_parallel is False on ranks 0 and 1, but True"):
        SwiGLUMLP(4, 4, sequence_parallel=last(True, False), mesh=mesh)
    with refused("dtype is torch.float32 .* torch.float64"), default_dtype(last(torch.float64, torch.float32)):
        SwiGLUMLP(4, 4, mesh=mesh)
    with refused("device is .* but meta on rank 2"):
        SwiGLUMLP(4, 4, bias=True, device=last("meta"), mesh=mesh)
    for source, message in [
        (nn.Embedding(7, 4, dtype=last(torch.bfloat16, torch.float16)), "torch.float16.*torch.bfloat16.* on rank 2"),
        (nn.Embedding(7, 4).requires_grad_(last(False, True)), "(requires_grad|frozen).* on rank 2"),
        (nn.Embedding(7, 4, device=last("meta")), "meta.* on rank 2"),
    ]:
        with refused(message):
            VocabParallelEmbedding.from_module(source, mesh=mesh)
    with refused(r"sum_gradients_over_tp: bias is torch.float32 \[4\] on ranks 0 and 1, but absent on rank 2"):
        tpembed.sum_gradients_over_tp(nn.LayerNorm(4, bias=last(False, True)), mesh)

    # The same thing, said in other ways.
    VocabParallelEmbedding(7, 4, scale=last(np.float32(2), 2), dedupe=last(0, False), mesh=mesh)
    VocabParallelLMHead(4, 7, logit_scale=last(1, 1.0), dtype=last(torch.float32), mesh=mesh)
    source = DenseMLP(4, 5, dtype=last(torch.float64))
    return tpembed.full_state_dict(SwiGLUMLP.from_module(source, dtype=torch.float16, mesh=mesh))


@pytest.mark.ranks
def test_layers():
    first, *others = run_ranks(layers, 3)
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


def hook_an_mlp(model):
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)


def hook_attention(model):
    model.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *_: None)


def untie(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())


def whole_models():
    mesh, device = seeded_mesh(tp=2)
    dense = tiny_model()
    for change, options, error, message in [
        (None, {"logits": "never"}, ValueError, "parallelize: logits is auto on ranks 0, 1 and 2, but never on rank 3"),
        (None, {"attention": False}, ValueError, "attention is True"),
        (None, {"logits": "sometimes"}, ValueError, "logits must be"),
        (None, {"mlps": "model.layers.*.mlp"}, ValueError, "embedding is model.embed_tokens .* None on rank 3"),
        (lambda model: setattr(model.config, "rms_norm_eps", 0.5), {}, ValueError, "config.rms_norm_eps .* 0.5 on"),
        (lambda model: setattr(model.generation_config, "max_new_tokens", 3), {}, ValueError, "max_new_tokens"),
        (lambda model: model.model.norm.half(), {}, ValueError, "model.norm.weight is torch.float32 .* torch.float16"),
        (lambda model: model.model.norm.requires_grad_(False), {}, ValueError, "model.norm.weight .* but frozen"),
        (lambda model: model.model.norm.to("meta"), {}, ValueError, "on the meta device on rank 3"),
        (lambda model: model.model.layers.pop(1), {}, ValueError, r"layers\.1\..* absent on rank 3"),
        (untie, {}, ValueError, "lm_head.weight is tied to model.embed_tokens.weight on ranks 0, 1 and 2"),
        (hook_attention, {}, ValueError, "attention modules to shard is 2 .* 0 on rank 3"),
        (hook_an_mlp, {}, NotImplementedError, r"layers\.1\.mlp has hooks"),
    ]:
        model = copy.deepcopy(dense)
        if last(change):
            change(model)
        before = [*model.modules(), *model.parameters()]
        with refused(message, error):
            tpembed.parallelize(model, mesh, **last(options, {}))
        assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, before))
        assert "forward" not in vars(model)
    with refused("TPEMBED_DEBUG is False .* True on rank 3"), patch.dict("os.environ", TPEMBED_DEBUG=last("1", "0")):
        tpembed.parallelize(copy.deepcopy(dense), mesh)
    # Replicas may differ if each is given only its own TP ranks.
    tpembed.parallelize(tiny_model(num_hidden_layers=1 + tpembed.data_rank(mesh)[0]), mesh["tp"])

    model, inputs = copy.deepcopy(dense), batch(device)
    model.config.name_or_path = f"/disk{dist.get_rank()}/model"
    tpembed.parallelize(model, mesh)
    with refused("data_parallel: param_dtype is None on ranks 0, 1 and 2, but torch.bfloat16 on rank 3"):
        tpembed.data_parallel(model, mesh, param_dtype=last(torch.bfloat16))
    with refused(r"the module 0 is Dropout\(p=0.1, .* but Dropout\(p=0.2, .* on rank 3"):
        tpembed.data_parallel(nn.Sequential(nn.Dropout(last(0.2, 0.1))), mesh)
    # Each replica agrees with itself.
    with refused(r"weight is torch.float32 \[4, 2\] .* on ranks 0 and 1, but .* \[5, 2\] .* on ranks 2 and 3"):
        tpembed.data_parallel(VocabParallelEmbedding(4 + tpembed.data_rank(mesh)[0], 2, mesh=mesh), mesh)
    torch.testing.assert_close(tpembed.data_parallel(model, mesh)(**inputs).loss, dense.to(device)(**inputs).loss)


@pytest.mark.ranks
def test_whole_models_across_peers_and_replicas():
    run_ranks(whole_models, 4)


def adapters():
    import peft

    mesh, _ = seeded_mesh()
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj"]
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(lora_alpha=last(4, 8), target_modules=targets))
    with refused("peft_config.default.lora_alpha is 8 on rank 0, but 4 on rank 1"):
        tpembed.parallelize(model, mesh)


@pytest.mark.ranks
def test_adapters():
    pytest.importorskip("peft")
    run_ranks(adapters, 2)


def pretrained(folder):
    mesh, _ = seeded_mesh(tp=2)
    for odd, error, message in [
        ({"name_or_path": folder / "tuned"}, ValueError, r"the stored model\.layers\.1\.mlp\.up_proj\.weight is"),
        ({"name_or_path": folder}, FileNotFoundError, "neither model.safetensors nor"),
        ({"dtype": torch.float16}, ValueError, "dtype is torch.float32 on ranks 0, 1 and 2, but torch.float16"),
        ({"config": tiny_config(rms_norm_eps=0.5)}, ValueError, "config."),
        ({"recompute": True}, ValueError, "recompute is False"),
        ({"recompote": True}, TypeError, "recompote"),
    ]:
        with refused(message, error):
            tpembed.from_pretrained(**{"name_or_path": folder / "base", "mesh": mesh, **last(odd, {})})
    model = tpembed.from_pretrained(folder / last("copy", "base"), mesh, dtype=last(torch.float32))
    return tpembed.full_state_dict(model)


@pytest.mark.ranks
def test_from_pretrained_tells_checkpoints_apart_by_their_contents(tmp_path):
    model = tiny_model()
    expected = copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "copy", max_shard_size="20KB")
    model.model.layers[1].mlp.up_proj.weight.data += 1e-3
    model.save_pretrained(tmp_path / "tuned")
    for state in run_ranks(pretrained, 4, args=[tmp_path]):
        torch.testing.assert_close(state, dict(expected), rtol=0, atol=0)

"""Models that tpembed does not know, which name their parts."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import tpembed
from support import assert_equal_across_ranks, seeded_mesh
from support.tiny_models import VOCAB, batch, randomised, tiny_model
from support.training_oracle import assert_trains_alike
from tpembed.testing import run_ranks

PARTS = {"embedding": "tokens", "mlps": "blocks.*.ffn", "head": "out", "projections": ("w1", "w3", "w2")}


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(8, 13), nn.Linear(13, 8), nn.Linear(8, 13)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.ffn = nn.LayerNorm(8), FeedForward()

    def forward(self, x):
        return x + self.ffn(self.norm(x))


class Own(nn.Module):
    def __init__(self, tied=True, dropout=0.0):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, 8)
        self.blocks = nn.Sequential(Block(), Block())
        self.out = nn.Linear(8, VOCAB)
        self.register_buffer("offset", torch.randn(8))
        self.dropout = dropout
        if tied:
            self.out.weight = self.tokens.weight

    def forward(self, input_ids, labels, num_items_in_batch=None):
        x = self.blocks(F.dropout(self.tokens(input_ids) + self.offset, self.dropout))[:, :-1]
        labels = labels[:, 1:]
        if isinstance(self.out, tpembed.VocabParallelLMHead):
            total = self.out(x, labels, reduction="sum")
        else:
            total = F.cross_entropy(self.out(x).transpose(1, 2), labels, reduction="sum")
        return SimpleNamespace(loss=total / (num_items_in_batch or (labels != -100).sum()), hidden=x)

    @torch.no_grad()
    def generate(self, ids):
        return self.out(self.blocks(self.tokens(ids))[:, -1]).softmax(-1).multinomial(8, replacement=True)


def trains(dp_shard, tied):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    dense = randomised(Own(tied))
    model = tpembed.parallelize(copy.deepcopy(dense), mesh, **PARTS)
    assert list(model.state_dict()) == list(dense.state_dict())
    assert all(isinstance(p, DTensor) != ("norm" in name or "w2.bias" in name) for name, p in model.named_parameters())
    assert_trains_alike(tpembed.data_parallel(model, mesh), dense.to(device), mesh)


@pytest.mark.ranks
@pytest.mark.parametrize(("dp_shard", "tied"), [(1, True), (2, False)])
def test_trains_as_unsharded(dp_shard, tied):
    run_ranks(trains, 2 * dp_shard, args=[dp_shard, tied])


def with_different_seeds():
    mesh, device = seeded_mesh()
    inputs = batch(device)
    torch.manual_seed(dist.get_rank())
    model = tpembed.parallelize(randomised(Own(dropout=0.5)), mesh, **PARTS)
    assert_equal_across_ranks(model(**inputs).hidden)
    assert_equal_across_ranks(model.generate(inputs["input_ids"]))
    wrapper = nn.ModuleDict({"lm": tiny_model()})
    tpembed.parallelize(wrapper, mesh, mlps="lm.model.layers.*.mlp")
    torch.manual_seed(dist.get_rank())
    assert_equal_across_ranks(wrapper.lm.generate(inputs["input_ids"][1:], max_new_tokens=2, do_sample=True))
    with pytest.raises(NotImplementedError, match="save_pretrained cannot write a sharded model"):
        wrapper.lm.save_pretrained(None)


@pytest.mark.ranks
def test_weights_buffers_dropout_and_samples_match_across_tp():
    run_ranks(with_different_seeds, 2)


def unknown_family():
    mesh, device = seeded_mesh()
    dense = tiny_model("cohere")
    parts = {"embedding": "model.embed_tokens", "mlps": ["model.layers.*.mlp"], "head": "lm_head"}
    assert_trains_alike(tpembed.parallelize(copy.deepcopy(dense), mesh, **parts), dense.to(device), mesh, steps=2)


@pytest.mark.ranks
def test_another_transformers_model_keeps_its_own_forward():
    run_ranks(unknown_family, 2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mlps": "blocks.*.mlp"}, ValueError, r"mlps='blocks\.\*\.mlp' names no submodule of Own"),
        ({"head": "blocks.*.ffn.w1"}, ValueError, "must name one module"),
        ({"head": nn.Identity()}, TypeError, "head takes a module's name"),
        ({"embedding": "blocks.0.norm"}, NotImplementedError, r"blocks\.0\.norm is a LayerNorm"),
        ({"head": None}, NotImplementedError, r"tokens\.weight, out\.weight share weights"),
        ({"head": "blocks.0.ffn.w1"}, ValueError, r"blocks\.0\.ffn\.w1 is named twice, or lies within"),
        ({"projections": ("w3", "w1", "w2")}, NotImplementedError, r"does not compute w2\(activation\(w3"),
        ({"projections": ("w1", "w2")}, ValueError, "three names"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(changes, error, message):
    model = Own()
    before = list(model.modules())
    with pytest.raises(error, match=message):
        tpembed.parallelize(model, **{**PARTS, **changes})
    assert list(model.modules()) == before

"""Attention, two-matrix MLPs and single linear layers that a user names in a model of their own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import tpembed
from support import seeded_mesh
from support.training_oracle import gradients
from tpembed.testing import run_ranks

WIDTH, HEADS, VOCAB = 24, 4, 31
VOCABULARY = {"embedding": "wte", "head": "lm_head"}
NAMES = {
    "blocks": {"attention": "h.*.attn", "mlps": "h.*.mlp", **VOCABULARY},
    "linears": {"columns": ["h.*.attn.c_attn", "h.*.mlp.c_fc"], "rows": "h.*.*.c_proj"},
}


class Attention(nn.Module):
    """With one matrix for queries, keys and values, and its sizes as attributes, as is usual in small GPTs."""

    def __init__(self):
        super().__init__()
        self.n_head, self.n_embd = HEADS, WIDTH
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def heads(self, x):
        parts = self.c_attn(x).split(self.n_embd, dim=2)
        return F.scaled_dot_product_attention(
            *(each.unflatten(2, (self.n_head, -1)).transpose(1, 2) for each in parts), is_causal=True
        )

    def forward(self, x):
        return self.c_proj(self.heads(x).transpose(1, 2).flatten(2))


class SizedByItsInput(Attention):
    """nanoGPT's attention takes the heads' total width from its input, which no attribute can change."""

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.c_attn(x).split(self.n_embd, dim=2)
        heads = (each.view(batch, length, self.n_head, width // self.n_head).transpose(1, 2) for each in parts)
        y = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.c_proj(y.transpose(1, 2).contiguous().view(batch, length, width))


class MixesItsHeads(Attention):
    def heads(self, x):
        heads = super().heads(x)
        return heads - heads.mean(1, keepdim=True)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc, self.gelu, self.c_proj = nn.Linear(WIDTH, 50), nn.GELU(), nn.Linear(50, WIDTH)

    def forward(self, x):
        return self.c_proj(self.gelu(self.c_fc(x)))


class GPT(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.wte, self.lm_head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.lm_head.weight = self.wte.weight
        self.h = nn.ModuleList(
            nn.ModuleDict({"ln": nn.LayerNorm(WIDTH), "attn": attention(), "mlp": MLP()}) for _ in range(2)
        )

    def forward(self, ids):
        x = self.wte(ids)
        for layer in self.h:
            x = x + layer.attn(layer.ln(x))
            x = x + layer.mlp(x)
        return self.lm_head(x)


def equals_dense(attention, names):
    mesh, device = seeded_mesh()
    dense, ids = GPT(attention).to(device), torch.randint(VOCAB, (2, 7), device=device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh, **NAMES[names])
    logits = [each(ids) for each in (model, dense)]
    sum(F.cross_entropy(each.flatten(0, 1), ids.roll(1).flatten()) for each in logits).backward()
    torch.testing.assert_close((logits[0], gradients(model)), (logits[1], gradients(dense)), rtol=1e-4, atol=1e-4)
    assert all(isinstance(each.weight, DTensor) for each in model.h.modules() if isinstance(each, nn.Linear))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("attention", "names", "ranks"),
    [(Attention, "blocks", 2), (SizedByItsInput, "blocks", 3), (MixesItsHeads, "linears", 2)],
)
def test_named_parts_equal_dense(attention, names, ranks):
    run_ranks(equals_dense, ranks, args=[attention, names])


def test_a_block_that_mixes_its_units_is_refused_untouched():
    model = GPT(MixesItsHeads)
    with pytest.raises(NotImplementedError, match=r"h\.0\.attn, a MixesItsHeads, cannot be split.*columns="):
        tpembed.parallelize(model, **NAMES["blocks"])
    assert type(model.wte) is nn.Embedding and type(model.h[0].mlp) is MLP


@pytest.mark.parametrize("option", [{"logits": "never"}, {"fp8": True}, {"recompute": True}])
def test_an_option_that_cannot_take_effect_is_an_error(option):
    with pytest.raises(ValueError, match="has no effect"):
        tpembed.parallelize(GPT(Attention), **NAMES["blocks"], **option)

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import tpembed
from support import own_part, seeded_mesh, whole
from support.attention_oracle import dense_attention, dense_heads
from tpembed.testing import run_ranks

LENGTHS = [5, 7, 12]


def dense_block(weights, x, cos_sin, heads):
    def project(name, x):
        return F.linear(x, weights[f"attention.{name}_proj.weight"], weights[f"attention.{name}_proj.bias"])

    x = F.rms_norm(x, (16,), weights["norm.weight"], 1e-6)
    norms = [weights[f"attention.{name}_norm.weight"] for name in "qk"]
    parts = dense_heads(torch.cat([project(name, x) for name in "qkv"], -1), *heads, tuple(cos_sin), norms)
    return project("o", dense_attention(*parts, LENGTHS, window=6).flatten(2))


def assert_matches_dense(device, mesh, heads, sequence_parallel=False, hooked=False):
    shared = {"sequence_parallel": sequence_parallel, "mesh": mesh, "device": device}
    attention = tpembed.SelfAttention(16, *heads, head_dim=8, bias=True, qk_norm=True, window=6, **shared)
    block = torch.nn.ModuleDict({"norm": tpembed.RMSNorm(16, **shared), "attention": attention})
    weights = {name: torch.randn(each.shape, device=device) / 2 for name, each in block.named_parameters()}
    block.load_state_dict(weights)
    weights = {name: each.double().requires_grad_() for name, each in weights.items()}
    x, cos_sin, seen = torch.randn(2, 12, 16, device=device), torch.randn(2, 12, 8, device=device), []
    if hooked:
        attention.k_norm.register_forward_hook(lambda *args: seen.append(args[2].shape))

    wide, own = x.double().requires_grad_(), own_part(x, sequence_parallel).requires_grad_()
    exact = dense_block(weights, wide, cos_sin.double(), heads)
    out = attention(block.norm(own), tuple(cos_sin), tpembed.PackedSequences(LENGTHS, device))
    for each in (out, exact):
        each.sin().sum().backward()
    torch.testing.assert_close(
        (out, own.grad, {name: whole(each.grad) for name, each in block.named_parameters()}),
        (*(own_part(each, sequence_parallel) for each in (exact, wide.grad)), {n: w.grad for n, w in weights.items()}),
        check_dtype=False,
        rtol=1e-3,
        atol=1e-3,
    )
    assert seen == [(2, 12, heads[1], 8)] * hooked


@pytest.mark.parametrize("hooked", [False, True])
def test_matches_dense(device, hooked):
    assert_matches_dense(device, None, (4, 2), hooked=hooked)


def on_ranks():
    mesh, device = seeded_mesh()
    for heads in ((4, 4), (6, 3), (3, 1), (1, 1)):
        for sequence_parallel, hooked in ((False, False), (True, False), (False, True), (True, True)):
            assert_matches_dense(device, mesh, heads, sequence_parallel, hooked)


@pytest.mark.ranks
def test_matches_dense_on_ranks():
    run_ranks(on_ranks, 2)


def test_copies_and_pickles():
    attention, x = tpembed.SelfAttention(16, 4, qk_norm=True, dropout=0.5).eval(), torch.randn(1, 3, 16)
    for other in (copy.deepcopy(attention), pickle.loads(pickle.dumps(attention))):
        assert torch.equal(other(x), attention(x)) and not torch.equal(other.train()(x), attention(x))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="must divide num_heads"):
        tpembed.SelfAttention(16, 4, 3)
    with pytest.raises(ValueError, match=r"must be \[batch, length, hidden_size\]"):
        tpembed.SelfAttention(16, 4)(torch.ones(3, 16))

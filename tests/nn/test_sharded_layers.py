"""Each layer on 1 to 4 ranks against dense PyTorch in fp64: on NCCL where there is a GPU, and on gloo if not."""

import copy
import itertools
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import tpembed
from support import (
    DenseMLP,
    assert_equal_across_ranks,
    assert_rounds_to,
    assert_same_gradients,
    dense_logits,
    dense_loss,
    own_part,
    relative_error,
    seeded_mesh,
    whole,
)
from tpembed import SwiGLUMLP, VocabParallelEmbedding, VocabParallelLMHead
from tpembed.ops.loss import _sweep, _token_count
from tpembed.testing import run_ranks

every_size = pytest.mark.parametrize("ranks", [1, 2, 3, 4])
either_way = pytest.mark.parametrize("sequence_parallel", [False, True])
close = torch.testing.assert_close


def embedding_matches_dense(sequence_parallel):
    mesh, device = seeded_mesh()
    # 5 rows leave the last of 4 ranks with none.
    savings = {"dedupe": True, "fuse_grad_accumulation": True}
    for (rows, padding_idx), options in itertools.product(
        [(7, None), (5, None), (8, 1), (8, 6), (8, -1)], [{}, savings]
    ):
        dense = nn.Embedding(rows, 6, padding_idx, device=device, dtype=torch.float64)
        module = VocabParallelEmbedding.from_module(dense, mesh=mesh, sequence_parallel=sequence_parallel, **options)
        assert isinstance(module.weight, DTensor)
        ids = torch.randperm(24, device=device).view(2, 12) % rows
        upstream = torch.randn(2, 12, 6, device=device, dtype=torch.float64)
        for batch in (ids, ids.flip(0)):
            out = module(batch)
            assert torch.equal(out, own_part(dense(batch), sequence_parallel))
            out.mul_(2).backward(own_part(upstream, sequence_parallel))
            dense(batch).mul_(2).backward(upstream)
        assert_same_gradients(module, dense)
        assert module(ids[:, :0]).shape == (2, 0, 6)


def mlp_matches_dense(sequence_parallel):
    mesh, device = seeded_mesh()
    for intermediate, bias, recompute in [(7, True, False), (5, True, True), (48, False, False)]:
        dense = DenseMLP(6, intermediate, bias, device=device, dtype=torch.float64)
        module = SwiGLUMLP.from_module(dense, mesh=mesh, sequence_parallel=sequence_parallel, recompute=recompute)
        x, upstream = torch.randn(2, 2, 12, 6, device=device, dtype=torch.float64)
        ours, theirs = own_part(x, sequence_parallel).clone().requires_grad_(), x.clone().requires_grad_()
        own_upstream = own_part(upstream, sequence_parallel).clone()
        out = module(ours)
        close(out, own_part(dense(theirs), sequence_parallel))
        out.mul_(2).backward(own_upstream)
        dense(theirs).mul_(2).backward(upstream)
        close(ours.grad, own_part(theirs.grad, sequence_parallel))
        assert torch.equal(own_upstream, own_part(upstream, sequence_parallel))
        assert_same_gradients(module, dense)


def head_matches_dense(sequence_parallel):
    mesh, device = seeded_mesh()
    cases = [
        (7, {}, {}),
        (5, {"softcap": 2.0, "logit_scale": 3.0}, {"label_smoothing": 0.1, "z_loss": 0.1}),
        (300, {"logit_scale": 0.5}, {"reduction": "none"}),
        (5, {}, {"reduction": "sum", "ignore_index": 2}),
        (5, {"softcap": 2.0}, None),
    ]
    for vocab, transform, options in cases:
        dense = nn.Linear(6, vocab, device=device, dtype=torch.float64)
        head = VocabParallelLMHead.from_module(dense, mesh=mesh, sequence_parallel=sequence_parallel, **transform)
        x = torch.randn(2, 12, 6, device=device, dtype=torch.float64)
        labels = torch.randint(vocab, (2, 12), device=device)
        ours, theirs = own_part(x, sequence_parallel).clone().requires_grad_(), x.clone().requires_grad_()
        if options is None:
            out, expected = head(ours), dense_logits(theirs, dense.weight, dense.bias, **transform)
            columns = (*expected.chunk(mesh.size(), -1), expected[..., :0])[dist.get_rank()]
            close(head(ours, gather=False), columns)
        else:
            labels[0, :5] = options.get("ignore_index", -100)
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(_sweep.SCRATCH_BYTES, device, 6000)
                out = head(ours, labels, **options)
            expected = dense_loss(theirs, dense.weight, labels, bias=dense.bias, **transform, **options)
        close(out, expected)
        assert_equal_across_ranks(out)
        upstream = torch.randn_like(expected)
        out.backward(upstream)
        expected.backward(upstream)
        close(ours.grad, own_part(theirs.grad, sequence_parallel))
        assert_same_gradients(head, dense)


@pytest.mark.ranks
@every_size
@either_way
@pytest.mark.parametrize("check", [embedding_matches_dense, mlp_matches_dense, head_matches_dense])
def test_matches_dense(check, ranks, sequence_parallel):
    run_ranks(check, ranks, args=[sequence_parallel])


def extreme_logits_on_another_shard():
    mesh, device = seeded_mesh()
    for vocab in (5, 1001):
        dense = nn.Linear(16, vocab, bias=False, device=device, dtype=torch.bfloat16)
        x = torch.randn(6, 16, device=device).bfloat16()
        x[:, 0] = torch.tensor([1, 1, -1, -1, 0.25, 0])
        with torch.no_grad():
            dense.weight[:, 0] = 0
            dense.weight[-1, 0] = 200
        labels = torch.tensor([0, vocab - 1, 0, vocab - 1, 1, -100], device=device)
        head = VocabParallelLMHead.from_module(dense, mesh=mesh)
        ours, theirs = x.clone().requires_grad_(), x.double().requires_grad_()
        loss, exact = head(ours, labels), dense_loss(theirs, dense.double().weight, labels)
        torch.autograd.backward([loss, exact])
        close(loss.double(), exact, rtol=1e-2, atol=0)
        assert_rounds_to(ours.grad, theirs.grad)
        assert_rounds_to(head.weight.grad, dense.weight.grad)


def extreme_logits_with_ignored_tokens_left_out():
    with patch.dict(_token_count.LEAST_SAVING, cpu=1, cuda=1):
        extreme_logits_on_another_shard()


@pytest.mark.ranks
@every_size
def test_extreme_logits_on_another_shard(ranks):
    run_ranks(extreme_logits_on_another_shard, ranks)
    run_ranks(extreme_logits_with_ignored_tokens_left_out, ranks)


def smoothed_loss_of_known_logits():
    mesh, device = seeded_mesh()
    head = VocabParallelLMHead(1, 8, mesh=mesh)
    head.load_state_dict({"weight": torch.arange(8.0)[:, None]})
    return head(torch.ones(1, device=device), torch.tensor(0, device=device), label_smoothing=0.1).item()


@pytest.mark.ranks
def test_smoothing_uses_the_whole_vocabulary():
    assert run_ranks(smoothed_loss_of_known_logits, 2) == [pytest.approx(7.1083, abs=1e-4)] * 2


class Tied(nn.Module):
    def __init__(self, sequence_parallel=False, **options):
        super().__init__()
        self.embedding = VocabParallelEmbedding(301, 32, 3, sequence_parallel=sequence_parallel, **options)
        self.norm = nn.LayerNorm(32, device=self.embedding.weight.device)
        self.mlp = SwiGLUMLP(32, 50, bias=True, sequence_parallel=sequence_parallel, **options)
        self.head = VocabParallelLMHead(32, 301, sequence_parallel=sequence_parallel, **options)
        self.head.weight = self.embedding.weight

    def forward(self, ids, labels):
        x = self.embedding(ids)
        return self.head(0.1 * (x + self.mlp(self.norm(x))), labels)


class DenseTied(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.embedding, self.norm, self.mlp = nn.Embedding(301, 32, 3), nn.LayerNorm(32), DenseMLP(32, 50, True)
        self.head = nn.Linear(32, 301, bias=False)
        self.head.weight = self.embedding.weight
        self.load_state_dict(tpembed.full_state_dict(model))
        self.to(model.norm.weight.device)

    def forward(self, ids, labels):
        x = self.embedding(ids)
        return dense_loss(0.1 * (x + self.mlp(self.norm(x))), self.head.weight, labels)


def tied_model_from_meta(sequence_parallel):
    mesh, device = seeded_mesh()
    model = Tied(sequence_parallel, mesh=mesh, device="meta")
    if sequence_parallel:
        tpembed.sum_gradients_over_tp(model, mesh)
        tpembed.sum_gradients_over_tp(model.norm, mesh)
    model.to_empty(device=device)
    for layer in (model.head, model.embedding, model.norm, model.mlp):
        layer.reset_parameters()
    model = copy.deepcopy(model)
    assert model.head.weight is model.embedding.weight
    dense = DenseTied(model)
    for ids, labels in torch.randint(301, (2, 2, 3, 12), device=device):
        model(ids, labels).backward()
        dense(ids, labels).backward()
    assert_same_gradients(model, dense)


@pytest.mark.ranks
@every_size
@either_way
def test_tied_model_from_meta(ranks, sequence_parallel):
    run_ranks(tied_model_from_meta, ranks, args=[sequence_parallel])


def autocast_is_as_accurate_as_dense():
    mesh, device = seeded_mesh()
    model = Tied(mesh=mesh)
    dense, exact = DenseTied(model), DenseTied(model).double()
    ids, labels = torch.randint(301, (2, 8, 24), device=device)
    with torch.autocast(device, torch.bfloat16):
        losses = model(ids, labels), dense(ids, labels), exact(ids, labels)
    torch.autograd.backward(losses)
    close(losses[0], losses[1], rtol=2e-3, atol=0)
    for ours, theirs, truth in zip(model.parameters(), dense.parameters(), exact.parameters(), strict=True):
        assert ours.grad.dtype == torch.float32
        assert relative_error(ours.grad, truth.grad) <= 2 * relative_error(theirs.grad, truth.grad)


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_autocast(ranks):
    run_ranks(autocast_is_as_accurate_as_dense, ranks)


def compiled_matches_dense(sequence_parallel):
    mesh, device = seeded_mesh()
    model = Tied(sequence_parallel, mesh=mesh)
    if sequence_parallel:
        tpembed.sum_gradients_over_tp(model.norm, mesh)
    dense = DenseTied(model)
    torch.compiler.reset()

    @torch.compile(fullgraph=True)
    def both_uses_of_the_head(ids, labels):
        return model(ids, labels) + model.head(model.embedding(ids)).sin().mean()

    for length in (12, 22, 128, 6):
        ids, labels = (torch.randint(301, (3, length), device=device) for _ in range(2))
        labels[:, ::4] = -100
        torch._dynamo.maybe_mark_dynamic(ids, 1)
        torch._dynamo.maybe_mark_dynamic(labels, 1)
        with torch.compiler.set_stance("default" if length == 12 else "fail_on_recompile"):
            ours = both_uses_of_the_head(ids, labels)
        losses = ours, dense(ids, labels) + dense.head(dense.embedding(ids)).sin().mean()
        close(*losses)
        torch.autograd.backward(losses)
        assert_same_gradients(model, dense)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "sequence_parallel"),
    [pytest.param(1, False, marks=pytest.mark.slow), pytest.param(2, False, marks=pytest.mark.slow), (2, True)],
)
def test_compiles_once_for_all_lengths_without_a_graph_break(ranks, sequence_parallel):
    run_ranks(compiled_matches_dense, ranks, args=[sequence_parallel])


def initial_weights(sharded):
    mesh, device = seeded_mesh()
    options = {"mesh": mesh} if sharded else {"device": device}
    # Large enough for several blocks of random numbers, which the shards cut across.
    layers = nn.Sequential(
        VocabParallelEmbedding(1001, 700, 600, **options),
        SwiGLUMLP(700, 1001, bias=True, **options),
        VocabParallelLMHead(700, 5, bias=True, **options),
    )
    return {**tpembed.full_state_dict(layers), "next draw": torch.rand(1)}


@pytest.mark.ranks
@every_size
def test_one_seed_gives_the_same_weights_at_every_size(ranks):
    (expected,) = run_ranks(initial_weights, 1, args=[False])
    for state in run_ranks(initial_weights, ranks, args=[True]):
        close(state, expected, rtol=0, atol=0)
    table = expected["0.weight"]
    assert table[600].count_nonzero() == 0 and len(table.unique(dim=0)) == len(table)
    assert table.std() == pytest.approx(1, rel=0.01)
    assert expected["1.down_proj.weight"].std() == pytest.approx(nn.Linear(1001, 700).weight.std().item(), rel=0.01)


def first_ranks_weights_win():
    mesh, device = seeded_mesh()
    expected = DenseMLP(4, 7, True).state_dict()
    torch.manual_seed(dist.get_rank())
    module = SwiGLUMLP.from_module(DenseMLP(4, 7, True), mesh=mesh.get_group("tp"))
    close(tpembed.full_state_dict(module), expected, rtol=0, atol=0)
    assert whole(module.gate_proj.weight).device.type == device
    assert_equal_across_ranks(SwiGLUMLP(4, 7, bias=True, mesh=mesh).down_proj.bias)


@pytest.mark.ranks
def test_ranks_with_different_seeds_get_one_model():
    run_ranks(first_ranks_weights_win, 2)


def sources_that_differ():
    mesh, device = seeded_mesh()
    second = dist.get_rank() == 1
    for kind, source, difference in [
        (VocabParallelEmbedding, nn.Embedding(4, 2).to(torch.bfloat16 if second else torch.float16), "bfloat16"),
        (VocabParallelEmbedding, nn.Embedding(4, 2, device="meta" if second else device), "meta"),
        (VocabParallelLMHead, nn.Linear(2, 4, bias=second), "bias"),
        (SwiGLUMLP, DenseMLP(2, 4).requires_grad_(second), "requires_grad"),
    ]:
        with pytest.raises(ValueError, match=f"(?s)the ranks disagree.*{difference}"):
            kind.from_module(source, mesh=mesh)


@pytest.mark.ranks
def test_sources_that_differ_are_refused_on_every_rank():
    run_ranks(sources_that_differ, 2)


def bad_input_raises():
    mesh = tpembed.init_mesh(device_type="cpu")
    for bad in (7, -1):
        with pytest.raises(IndexError, match=rf"id {bad} is outside \[0, 7\)"):
            VocabParallelEmbedding(7, 2, mesh=mesh)(torch.tensor([0, bad]))
        with pytest.raises(IndexError, match=rf"label {bad} is outside \[0, 7\)"):
            VocabParallelLMHead(2, 7, mesh=mesh)(torch.ones(1, 2), torch.tensor([bad]))
        options = {"mesh": mesh, "dedupe": True, "fuse_grad_accumulation": True, "sequence_parallel": True}
        with pytest.raises(IndexError, match=f"id {bad} is outside"):
            VocabParallelEmbedding(7, 2, **options)(torch.tensor([0] * 11 + [bad]))
        head = VocabParallelLMHead(2, 7, mesh=mesh, sequence_parallel=True)
        with pytest.raises(IndexError, match=f"label {bad} is outside"), torch.no_grad():
            head(own_part(torch.ones(12, 2)), torch.tensor([-100] * 11 + [bad]), reduction="none")
    if mesh.size() == 1:
        return
    options = {"mesh": mesh, "sequence_parallel": True}
    part = torch.ones(7, 2).tensor_split(mesh.size())[dist.get_rank()]
    for call in (
        lambda: VocabParallelEmbedding(7, 2, **options)(torch.arange(7)),
        lambda: SwiGLUMLP(2, 4, **options)(part),
        lambda: VocabParallelLMHead(2, 7, **options)(part),
        lambda: VocabParallelLMHead(2, 7, **options)(part, torch.arange(7)),
    ):
        with pytest.raises(ValueError, match=f"the {mesh.size()} ranks divide.*not 7"):
            call()
    head = VocabParallelLMHead(2, 7, mesh=mesh)
    head.weight = nn.Embedding(7, 2).weight
    with pytest.raises(ValueError, match="same mesh"):
        head(torch.ones(2))


@pytest.mark.ranks
@every_size
def test_bad_input_raises_on_every_rank(ranks):
    run_ranks(bad_input_raises, ranks)

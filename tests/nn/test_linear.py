"""The column-parallel and row-parallel layers, against dense PyTorch in fp64."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpembed
from support import assert_equal_across_ranks, assert_same_gradients, own_part, relative_error, seeded_mesh, whole
from tpembed import ColumnParallelLinear, RowParallelLinear
from tpembed.testing import run_ranks

close = torch.testing.assert_close


def two_matrix_mlp(dense, **options):
    first, activation, second = dense
    return nn.Sequential(
        ColumnParallelLinear.from_module(first, **options), activation, RowParallelLinear.from_module(second, **options)
    )


def a_pair_matches_dense(sequence_parallel):
    mesh, device = seeded_mesh()
    # A width of 2 leaves a third rank with none.
    for width, bias, frozen in itertools.product((2, 7, 12), (False, True), (False, True)):
        dense = nn.Sequential(nn.Linear(5, width, bias), nn.GELU(), nn.Linear(width, 4, bias)).to(device, torch.float64)
        dense[0].weight.requires_grad = dense[2].weight.requires_grad = not frozen
        model = two_matrix_mlp(dense, mesh=mesh, sequence_parallel=sequence_parallel)
        x, upstream = (torch.randn(2, 6, size, device=device, dtype=torch.float64) for size in (5, 4))
        ours, theirs = own_part(x, sequence_parallel).clone().requires_grad_(), x.requires_grad_()
        out = model(ours)
        close(out, own_part(dense(theirs), sequence_parallel))
        out.mul_(2).backward(own_part(upstream, sequence_parallel))
        dense(theirs).mul(2).backward(upstream)
        close(ours.grad, own_part(theirs.grad, sequence_parallel))
        assert_same_gradients(model, dense)
        with tpembed.check_ranks(model, mesh):
            close(model(ours), out / 2)


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "sequence_parallel"), [(1, False), (2, False), (3, False), (3, True)])
def test_a_column_and_a_row_layer_match_dense(ranks, sequence_parallel):
    run_ranks(a_pair_matches_dense, ranks, args=[sequence_parallel])


def in_fp8():
    mesh, device = seeded_mesh()
    dense = nn.Sequential(nn.Linear(40, 75), nn.GELU(), nn.Linear(75, 50)).to(device)
    model, x = two_matrix_mlp(dense, mesh=mesh, fp8=True), torch.randn(3, 23, 40, device=device)
    results = []
    for each, values in ((model, x.clone()), (copy.deepcopy(dense).double(), x.double())):
        out = each(values.requires_grad_())
        out.sin().sum().backward()
        results.append([out, values.grad, *(parameter.grad for parameter in each.parameters())])
    errors = list(map(relative_error, *results))
    assert errors[0] > 0.01, "these are not fp8's roundings"
    assert max(errors) < 0.15


@pytest.mark.ranks
def test_fp8():
    run_ranks(in_fp8, 2)


def built_directly(sharded):
    mesh, device = seeded_mesh()
    options = {"mesh": mesh} if sharded else {"device": device}
    model = nn.Sequential(ColumnParallelLinear(6, 9, **options), RowParallelLinear(9, 6, **options))
    state = tpembed.full_state_dict(model)
    if sharded:
        model(x := torch.ones(2, 6, device=device)).mul(1 + dist.get_rank()).sum().backward()
        assert_equal_across_ranks(model[1].bias.grad)
        with pytest.raises(ValueError, match=r"last dimension must be [45], but its shape is \(2, 6\)"):
            model[1](x)
        with pytest.raises(ValueError, match="disagree on the column-parallel layer: gather_output"):
            ColumnParallelLinear(6, 9, gather_output=dist.get_rank() == 0, mesh=mesh)
        model.apply(lambda module: isinstance(module, nn.Linear) and nn.init.normal_(module.weight))
        assert len(whole(model[0].weight).unique(dim=0)) == 9
    return state


@pytest.mark.ranks
def test_built_directly_with_the_weights_of_one_device():
    close(run_ranks(built_directly, 2, args=[True])[0], run_ranks(built_directly, 1, args=[False])[0], rtol=0, atol=0)


def test_compiles_without_gradients():
    dense, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).requires_grad_(False), torch.randn(4, 3)
    close(torch.compile(two_matrix_mlp(dense), fullgraph=True, backend="aot_eager")(x), dense(x))


def test_the_layers_are_pytorchs_kinds():
    mlp, table = tpembed.SwiGLUMLP(2, 3), torch.randn(5, 2)
    assert all(isinstance(each, nn.Linear) for each in (*mlp.children(), tpembed.VocabParallelLMHead(2, 3)))
    embedding = tpembed.VocabParallelEmbedding.from_pretrained(table, padding_idx=1)
    assert isinstance(embedding, nn.Embedding) and not embedding.weight.requires_grad
    assert torch.equal(embedding(torch.arange(5)), table)


def test_the_second_derivative_on_one_rank_is_denses():
    dense = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    model, x = two_matrix_mlp(dense), torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    for each in (model, dense):
        (slope,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_gradients(model, dense)

import copy
import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpembed
from support import DenseMLP, assert_same_gradients, own_part, seeded_mesh, whole
from tpembed.testing import run_ranks


def clipped(norm_type):
    mesh, device = seeded_mesh()
    # On 3 ranks, one shard is empty.
    sharded = tpembed.VocabParallelEmbedding(2, 1, mesh=mesh)
    replicated, unused = (nn.Parameter(torch.zeros(1, device=device)) for _ in range(2))
    outputs = torch.cat((sharded(torch.arange(2, device=device))[:, 0], replicated))
    outputs.backward(torch.tensor([3.0, 4.0, 12.0], device=device))
    norm = tpembed.clip_grad_norm_([sharded.weight, replicated, unused], 1.0, norm_type)
    assert type(norm) is torch.Tensor
    return norm.item(), [*whole(sharded.weight.grad).flatten().tolist(), replicated.grad.item()]


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(("norm_type", "expected"), [(2, 13), (1, 19), (math.inf, 12)])
def test_clipping_counts_each_gradient_once(ranks, norm_type, expected):
    for norm, gradients in run_ranks(clipped, ranks, args=[norm_type]):
        assert norm == pytest.approx(expected)
        assert gradients == pytest.approx([3 / expected, 4 / expected, 12 / expected])


def test_clipping_small_missing_and_nonfinite_gradients():
    parameter = nn.Parameter(torch.zeros(2))
    assert tpembed.clip_grad_norm_(parameter, 1.0) == 0
    parameter.grad = torch.tensor([3.0, 4.0])
    assert tpembed.clip_grad_norm_(parameter, 10.0) == 5 and parameter.grad.tolist() == [3, 4]
    parameter.grad[0] = math.inf
    with pytest.raises(RuntimeError, match="norm is inf"):
        tpembed.clip_grad_norm_(parameter, 1.0, error_if_nonfinite=True)


def test_param_groups_keep_their_count_without_a_mesh():
    model = tpembed.SwiGLUMLP(2, 3, bias=True)
    model.up_proj.requires_grad_(False)
    assert [len(group["params"]) for group in tpembed.param_groups(model)] == [4, 0]
    groups = tpembed.param_groups(model, no_decay=lambda name, _: name.endswith("bias"), lr=0.5)
    summary = [(len(g["params"]), g["lr"], g["weight_decay"]) for g in torch.optim.AdamW(groups).param_groups]
    assert summary == [(2, 0.5, 0.01), (0, 0.5, 0.01), (2, 0.5, 0), (0, 0.5, 0)]


def gathered_state(options):
    mesh, _ = seeded_mesh(**options)
    dense = DenseMLP(3, 7, True)
    torch.manual_seed(dist.get_rank())
    model = tpembed.data_parallel(tpembed.SwiGLUMLP.from_module(DenseMLP(3, 7, True), mesh=mesh), mesh)
    state = tpembed.full_state_dict(model)
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
    torch.testing.assert_close(state, dense.state_dict(), rtol=0, atol=0)
    assert [len(group["params"]) for group in tpembed.param_groups(model)] == [1, 5]
    doubled = {key: 2 * value for key, value in state.items()}
    model.load_state_dict(doubled)
    torch.testing.assert_close(tpembed.full_state_dict(model), doubled, rtol=0, atol=0)
    table = tpembed.VocabParallelEmbedding(1, 2, mesh=mesh)
    if tpembed.data_rank(mesh)[1] > 1:
        with pytest.raises(ValueError, match="empty shard, and weight leaves one"):
            tpembed.data_parallel(table, mesh, param_dtype=torch.bfloat16)
    else:
        rows = tpembed.data_parallel(table, mesh, param_dtype=torch.bfloat16)(
            torch.tensor([0], device=table.weight.device)
        )
        assert torch.equal(rows, tpembed.full_state_dict(table)["weight"].to(rows.device, torch.bfloat16))
    return len(tpembed.full_state_dict(model, rank0_only=True))


@pytest.mark.ranks
@pytest.mark.parametrize("options", [{"tp": 4}, {"tp": 2}, {"tp": 2, "dp_shard": 2}], ids=str)
def test_replicas_start_equal_and_gather_whole(options):
    assert run_ranks(gathered_state, 4, args=[options]) == [6, 0, 0, 0]


def tables_of_replicas():
    mesh, device = seeded_mesh(tp=2)
    torch.manual_seed(dist.get_rank())
    rows = torch.randint(-30000, 30000, (4, 2), dtype=torch.int16)
    model = nn.Sequential(
        tpembed.QuantizedEmbedding.from_float(torch.randn(4, 4), mesh=mesh),
        tpembed.KeyedEmbedding.from_rows(torch.randperm(99)[:4], rows, mesh=mesh),
        nn.BatchNorm1d(2, device=device),
    )
    with pytest.raises(ValueError, match="a ModuleList has none"):
        tpembed.data_parallel(nn.ModuleList(model), mesh)
    assert type(model[2]) is nn.BatchNorm1d
    model[2].running_mean.fill_(tpembed.data_rank(mesh)[0])
    before = tpembed.full_state_dict(model)
    return before, tpembed.full_state_dict(tpembed.data_parallel(model, mesh))


@pytest.mark.ranks
def test_replicas_start_from_the_first_ones_buffers_too():
    states = run_ranks(tables_of_replicas, 4)
    for _, after in states:
        torch.testing.assert_close(after, states[0][0], rtol=0, atol=0)


def pickling():
    mesh, _ = seeded_mesh()
    with pytest.raises(TypeError, match=r"on a mesh cannot be pickled.*checkpoint\.save.*full_state_dict"):
        torch.save(tpembed.SwiGLUMLP(2, 3, mesh=mesh), io.BytesIO())
    assert "sequence_parallel=True" in repr(pickle.loads(pickle.dumps(tpembed.SwiGLUMLP(2, 3, sequence_parallel=True))))


@pytest.mark.ranks
def test_pickling_a_module_on_a_mesh_says_what_to_do_instead():
    run_ranks(pickling, 2)


def divisors():
    mesh, _ = seeded_mesh(tp=2)
    labels = torch.tensor([[[5, 5, -100, -100]], [[5, 5, 5, 5]]])[tpembed.data_rank(mesh)[0]]
    nothing = torch.full_like(labels, -100)
    cases = [(labels, True), ([labels, nothing, labels], True), (labels, False), (nothing, True)]
    return [tpembed.token_divisor(case, mesh, shift=shift).item() for case, shift in cases]


@pytest.mark.ranks
def test_token_divisor_counts_each_replica_once():
    assert run_ranks(divisors, 4) == [[2, 4, 3, 0.5]] * 4


def unsharded_layers_see_part_of_the_tokens():
    mesh, device = seeded_mesh()
    dense, x = DenseMLP(4, 6, True, device=device), torch.randn(6, 4, device=device)
    module = copy.deepcopy(tpembed.sum_gradients_over_tp(tpembed.SwiGLUMLP.from_module(dense), mesh))
    module(own_part(x)).square().sum().backward()
    dense(x).square().sum().backward()
    assert_same_gradients(module, dense)


@pytest.mark.ranks
def test_our_layers_without_a_mesh_are_summed_like_any_other():
    run_ranks(unsharded_layers_see_part_of_the_tokens, 2)


def replicas_with_other_keys():
    mesh, device = seeded_mesh(1)
    first_keys, rows = torch.tensor([5, 9], device=device), torch.randn(2, 4, device=device)
    table = tpembed.KeyedEmbedding.from_rows(first_keys + 100 * dist.get_rank(), rows + dist.get_rank())
    assert torch.equal(tpembed.data_parallel(nn.Sequential(table), mesh)(first_keys), rows)


@pytest.mark.ranks
def test_replicas_find_the_first_ones_keys():
    run_ranks(replicas_with_other_keys, 2)

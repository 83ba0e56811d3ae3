"""The experts on several ranks against dense PyTorch: on NCCL where there is a GPU, and on gloo if not."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpembed
from support import assert_equal_across_ranks, own_part, relative_error, seeded_mesh, whole
from support.dense_experts import DenseExperts, MixtureModel, results, routing
from tpembed import SwiGLUExperts
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
close = torch.testing.assert_close


def matches_dense():
    mesh, device = seeded_mesh()
    factory = {"device": device, "dtype": torch.float64}
    # Some of these leave a rank with no expert.
    for experts, form, split in [
        (1, "mixtral", False),
        (5, "gpt_oss", False),
        (3, "nemotron_h", True),
        (8, "gpt_oss", True),
    ]:
        dense = DenseExperts(experts, 6, 7, form, **factory)
        module = SwiGLUExperts.from_module(dense, mesh=mesh, sequence_parallel=split, recompute=experts == 8)
        x, upstream = torch.randn(2, 2, 12, 6, **factory)
        inputs = x, *routing((2, 12), experts, min(experts, 2), **factory), upstream
        actual, exact = results(module, *(own_part(each, split) for each in inputs)), results(dense, *inputs)
        close(actual[:3], [own_part(each, split) for each in exact[:3]])
        close([whole(each) for each in actual[3:]], exact[3:])

    torch.manual_seed(1)
    sharded = SwiGLUExperts(3, 6, 7, bias=True, mesh=mesh)
    torch.manual_seed(1)
    close(tpembed.full_state_dict(sharded), SwiGLUExperts(3, 6, 7, bias=True, device=device).cpu().state_dict())
    x, chosen = torch.randn(4, 6, device=device), routing((4,), 3, 2, device=device)
    with pytest.raises(ValueError, match="got different batches"):
        sharded(x, (chosen[0] + dist.get_rank()) % 3, chosen[1])


@pytest.mark.parametrize("ranks", [2, 4])
def test_matches_dense(ranks):
    run_ranks(matches_dense, ranks)


def one_all_reduce_each_way():
    mesh, device = seeded_mesh()
    dense = DenseExperts(4, 16, 8, device=device, dtype=torch.bfloat16)
    module, alone = SwiGLUExperts.from_module(dense, mesh=mesh), SwiGLUExperts.from_module(dense)
    x, upstream = torch.randn(2, 9, 16, device=device, dtype=torch.bfloat16)
    inputs = x, *routing((9,), 4, 2, device=device), upstream
    for _ in range(4):
        # The first calls compare the ranks' inputs.
        results(module, *inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        actual = results(module, *inputs)
    assert [each.name for each in profiler.events() if each.name.startswith("c10d::")] == ["c10d::allreduce_"] * 2
    expected = results(alone, *inputs)
    # The routing weights' fp32 gradient loses no bit beside the input's bf16 one.
    assert actual[2].dtype == torch.float32 and torch.equal(actual[2], expected[2])
    assert relative_error(actual[1], expected[1]) < 1e-2
    for each in actual[:3]:
        assert_equal_across_ranks(each)
    for wanted in (0, 2):
        leaves = [each.clone().requires_grad_(index == wanted) for index, each in enumerate(inputs[:3])]
        module(*leaves).backward(upstream)
        close(leaves[wanted].grad, actual[1 + wanted // 2])


def test_one_all_reduce_each_way_gives_the_router_its_whole_gradient():
    run_ranks(one_all_reduce_each_way, 2)


def sharded_copy(dense, mesh):
    model = copy.deepcopy(dense)
    for layer in model.layers:
        layer.experts = SwiGLUExperts.from_module(layer.experts, mesh=mesh)
    return model


def adam(model):
    # With the default eps, Adam would hide a wrong gradient scale.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)


def dense_step(dense, optimizer, x):
    dense(x).backward()
    norm = nn.utils.clip_grad_norm_(dense.parameters(), 0.1)
    assert norm > 0.1
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)


def trains_and_reshards(folder):
    _, device = seeded_mesh()
    dense = MixtureModel(7, device=device, dtype=torch.float64)
    start, dense_optimizer = copy.deepcopy(dense), adam(dense)
    for index, shape in enumerate([{"tp": 2, "dp_shard": 2}, {"tp": 4}, {"tp": 2}]):
        mesh = tpembed.init_mesh(**shape)
        model = tpembed.data_parallel(sharded_copy(start, mesh), mesh, reduce_dtype=None)
        optimizer, (replica, replicas) = adam(model), tpembed.data_rank(mesh)
        if index:
            tpembed.checkpoint.load(folder, model, optimizer)
        for step in range(2):
            torch.manual_seed(10 * index + step)
            x = torch.randn(8, 6, device=device, dtype=torch.float64)
            model(x.chunk(replicas)[replica]).backward()
            norm = tpembed.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            assert float(norm) == pytest.approx(dense_step(dense, dense_optimizer, x))
        close(tpembed.full_state_dict(model), tpembed.full_state_dict(dense))
        tpembed.checkpoint.save(folder, model, optimizer)


def test_trains_with_replicas_and_resumes_at_another_size(tmp_path):
    run_ranks(trains_and_reshards, 4, args=(tmp_path / "run",))


def mixed_precision(tp):
    mesh, device = seeded_mesh(tp)
    dense = MixtureModel(2, device=device)
    model = tpembed.data_parallel(sharded_copy(dense, mesh), mesh, param_dtype=torch.bfloat16)
    x = torch.randn(64, 6, device=device) / 8
    model(x).backward()
    dense(x).backward()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        assert ours.grad.dtype == torch.float32 and 1e-5 < relative_error(ours.grad, theirs.grad) < 0.2


@pytest.mark.parametrize("tp", [1, 2])
def test_mixed_precision(tp):
    run_ranks(mixed_precision, 2, args=(tp,))


def trains_under_deepspeed():
    from support.deepspeed_runs import initialize, zero_config

    mesh, device = seeded_mesh(2)
    dense = MixtureModel(device=device)
    config = zero_config(gradient_accumulation_steps=1, gradient_clipping=0.1)
    engine = initialize(model=sharded_copy(dense, mesh), mesh=mesh, config=config)[0]
    optimizer, (replica, replicas) = adam(dense), tpembed.data_rank(mesh)
    optimizer.param_groups[0]["weight_decay"] = config["optimizer"]["params"]["weight_decay"]
    for step in range(2):
        torch.manual_seed(step)
        x = torch.randn(8, 6, device=device)
        engine.backward(engine(x.chunk(replicas)[replica]))
        engine.step()
        assert float(engine.get_global_grad_norm()) == pytest.approx(dense_step(dense, optimizer, x), rel=1e-4)
    close(tpembed.full_state_dict(engine.module), tpembed.full_state_dict(dense), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_trains_under_deepspeed():
    pytest.importorskip("deepspeed")
    run_ranks(trains_under_deepspeed, 4)

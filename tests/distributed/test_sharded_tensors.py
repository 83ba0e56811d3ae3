"""Everyday code that treats a sharded weight as a whole one gets what it would get on one device."""

import copy
import io
import time
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.utils import parametrize

import tpembed
from support import DenseMLP, assert_equal_across_ranks, assert_same_gradients, seeded_mesh, whole
from tpembed.distributed.tensor._dispatch import WholeTensors
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
close = torch.testing.assert_close
# TP, dp_shard. 13 rows and 7 columns divide neither.
LAYOUTS = [(2, 1), (3, 1), (2, 2)]

# Each runs under `no_grad`, with a weight `w`, and a plain tensor `x` of its shape.
EDITS = [
    "w[-3:] = w[:-3].mean(0)",
    "w.data[5] = w.data[6]",
    "w.grad[:9].zero_()",
    "w[1].zero_()",
    "w[2, 3] = 7",
    "w[:, 2:5] *= 3",
    "w[:, 1] = x[:, 0]",
    "w[:] = x",
    "w[...] = 2",
    "w[::2] += 1",
    "w[[1, 12]] = 0",
    "w[torch.tensor([0, 7])] += x[:2]",
    "w[x > 0] = 1",
    "w[w < 0] = 0",
    "w.T[3].zero_()",
    "w.t()[:, 9] = 4",
    "w.view(-1)[20:70] = 5",
    "w.flatten().mul_(2)",
    "w.detach()[3:][1:][2].add_(1)",
    "w.narrow(0, 5, 4).copy_(x[:4])",
    "torch.select(w, 0, 11).neg_()",
    "w.chunk(3)[1].fill_(1)",
    "w.diagonal().fill_(9)",
    "w.fill_diagonal_(3)",
    "w.index_fill_(0, torch.tensor([2, 8]), 1.5)",
    "w.index_copy_(0, torch.tensor([12, 0]), x[:2])",
    "w.index_add_(1, torch.tensor([6, 6]), x[:, :2])",
    "w.scatter_(0, torch.tensor([[10, 3]]), 8.0)",
    "w.masked_fill_(x > 0, 0)",
    "w.triu_()",
    "w.copy_(x)",
    "w.data.copy_(x[0])",
    "w.mul_(x[:, :1])",
    "w.div_(w.norm(dim=1, keepdim=True))",
    "w.sub_(w.mean())",
    "w.clamp_(-0.1, 0.1)",
    "w.renorm_(2, 0, 0.1)",
    "w.addmm_(x, x[:7])",
    "torch.add(x, 1, out=w)",
    "torch.cumsum(w, 0, out=w)",
    "w.data -= 0.1 * w.grad.data",
    "w.data = x.clone()",
    "w.data = w.data - w.grad",
    "before = w.data; w.data = x.clone(); w.data = before",
    "w.grad = x.clone()",
    "w.grad.data.mul_(x)",
    "w.grad.data = x.clone()",
    "row = w[4]; w.mul_(2); row.add_(1)",
    "[row.mul_(n) for n, row in enumerate(w)]",
    "torch._foreach_zero_([w[:2], w[9:]])",
    "rows = w[5:10]; w.mul_(2); w[:5] = rows",
    "rows = w.data[5:10]; w.mul_(2); w[:5] = rows",
    "nn.init.eye_(w)",
    "nn.init.constant_(w[3], 2)",
    "nn.utils.vector_to_parameters(x.flatten(), [w])",
    "torch._foreach_lerp_([w, x], [x.clone(), w.clone()], 0.25)",
    "torch._foreach_addcmul_([x, w], [x.clone(), w.grad], [x.clone(), w.grad], [2, 3])",
    "torch._foreach_mul_([w, w.grad], w.norm())",
    "torch._foreach_add_([w], [x[0]], alpha=2)",
    "torch._foreach_add_([w], torch._foreach_abs([w.grad]))",
    "rows = w[5:10]; torch._foreach_neg_([w]); w[:5] = rows",
    "nn.utils.clip_grad_norm_([w], 0.1, foreach=True)",
    "nn.utils.clip_grad_value_([w], 0.1)",
    "with torch.inference_mode(): w[3] = 1; w.reshape(-1)[-1] = w.sum().item()",
]
READS = [
    "w.grad.norm().item()",
    "float(w.norm(1))",
    "w.grad.norm(float('inf')).item()",
    "(w.grad.float() ** 2).sum().sqrt().item()",
    "f'{w.abs().max():.4f} {w.mean():.4f}'",
    "w.std().item()",
    "w.argmax().item()",
    "bool((w > 0.9).any())",
    "(w != 0).sum().item()",
    "w.isfinite().all().item()",
    "w[12].tolist()",
    "w.sum(0).tolist()",
    "w.grad.norm().cpu().numpy().item()",
    "w.detach().cpu().numpy().tolist()",
    "torch.stack([w.norm(), x.norm()]).norm().item()",
    "torch.cat([w.flatten(), w.grad.flatten()]).norm().item()",
    "torch.equal(w, x), torch.allclose(w, w + 1e-9)",
    "(w - x).abs().sum().item()",
    "F.linear(x, w).tolist()",
    "F.embedding(torch.tensor([12, 1]), w).tolist()",
    "w[[3, 9]].mean(0).tolist()",
    "w.topk(2, dim=0).indices.tolist()",
    "torch.linalg.svdvals(w).tolist()",
    "x.to(w).tolist()",
    "torch.tensor([w.norm(), w.grad.norm()]).tolist()",
    "(w.full_tensor() if hasattr(w, 'full_tensor') else w).tolist()",
    "torch.distributed.all_gather(list(x.view(-1)[: torch.distributed.get_world_size()]), w.norm())",
    "w.grad.norm().full_tensor().item() if hasattr(w, 'full_tensor') else w.grad.norm().item()",
]


def layer_pairs(tp, dp_shard):
    """A dense layer and its sharded copy, split by rows and by columns, after a backward pass."""
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    for kind in (tpembed.ColumnParallelLinear, tpembed.RowParallelLinear):
        dense = nn.Linear(7, 13, bias=False, device=device)
        yield dense, tpembed.data_parallel(kind.from_module(dense, mesh=mesh), mesh), device


def run_lines(tp, dp_shard):
    failures = []
    for dense, layer, device in layer_pairs(tp, dp_shard):
        start, grad, x = torch.randn(3, 13, 7, device=device)
        for line in EDITS + READS:
            outcomes = []
            for module in (dense, layer):
                module.load_state_dict({"weight": start})
                module.weight.grad = grad.clone()
                names = {"w": module.weight, "x": x.clone(), "torch": torch, "nn": nn, "F": F}
                try:
                    with torch.no_grad(), torch.device(device):
                        result = (exec if line in EDITS else eval)(line, names)
                except NotImplementedError as error:
                    # FSDP keeps the memory that a parameter had.
                    assert dp_shard > 1 and "whole_weights" in str(error), line
                    assert "w.data =" in line or "vector_to_parameters" in line
                    break
                outcomes.append((result, whole(module.weight), whole(module.weight.grad), names["x"]))
            else:
                (expected, *tensors), (result, *own) = outcomes
                try:
                    close(own, tensors)
                    assert result == expected or close(result, expected, rtol=1e-5, atol=1e-5) is None
                except (AssertionError, TypeError) as error:
                    failures.append(f"{type(layer).__name__}: {line}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(("tp", "dp_shard"), LAYOUTS)
def test_edits_and_reads_match_dense(tp, dp_shard):
    run_ranks(run_lines, tp * dp_shard, args=(tp, dp_shard))


def steps_without_dispatch():
    mesh, device = seeded_mesh()
    dense = nn.Sequential(nn.LayerNorm(7), *(DenseMLP(7, 13, bias=True) for _ in range(4))).to(device)
    model = nn.Sequential(copy.deepcopy(dense[0]), *(tpembed.SwiGLUMLP.from_module(it, mesh=mesh) for it in dense[1:]))
    x, dispatch = torch.randn(5, 7, device=device), WholeTensors.__torch_dispatch__
    for options in ({"fused": True}, {"foreach": True}):
        optimizers = [torch.optim.AdamW(each.parameters(), **options) for each in (dense, model)]
        for _ in range(2):
            with mock.patch.object(WholeTensors, "__torch_dispatch__", autospec=True, side_effect=dispatch) as calls:
                for each, optimizer in zip((dense, model), optimizers, strict=True):
                    each(x).square().sum().backward()
                    stale = each(x).sum()
                    nn.utils.clip_grad_norm_(each.parameters(), 0.1)
                    optimizer.step(), optimizer.zero_grad(set_to_none=False)
        # Only the norm is left, once the optimizer has its state.
        assert [call.args[1] for call in calls.call_args_list] == [torch.ops.aten._foreach_norm.Scalar]
        close([whole(each) for each in model.parameters()], list(dense.parameters()))
        with pytest.raises(RuntimeError, match="a sharded weight has been modified"):
            stale.backward()


def test_clipping_and_optimizers_dispatch_nothing_for_each_parameter():
    run_ranks(steps_without_dispatch, 2)


def random_fills(tp, dp_shard):
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    weight = tpembed.data_parallel(tpembed.VocabParallelEmbedding(120, 16, mesh=mesh), mesh).weight
    fills = [nn.init.normal_, nn.init.uniform_, nn.init.trunc_normal_, nn.init.xavier_uniform_, nn.init.kaiming_normal_]
    fills += [
        lambda w: w.data.normal_(0, 2, generator=torch.Generator(device).manual_seed(3)),
        lambda w: w.data.exponential_(),
        lambda w: w.data.zero_()[2:].normal_(),
        lambda w: w.data.zero_().add_(torch.randn_like(w)),
        lambda w: w.data.copy_(F.dropout(torch.arange(1.0, 17, device=device) + torch.zeros_like(w))),
    ]
    compiled = (lambda w: w.normal_(), lambda w: w.copy_(torch.randn_like(w)))
    fills += [torch.no_grad()(torch.compile(each, backend="aot_eager")) for each in compiled]
    for fill in fills:
        dense = torch.empty(120, 16, device=device)
        fill(dense), fill(weight)
        assert len(whole(weight).unique(dim=0)) > 110
        close(whole(weight).std(), dense.std(), rtol=0.15, atol=0)
        assert_equal_across_ranks(whole(weight))
    nn.init.orthogonal_(weight)
    close(whole(weight).T @ whole(weight), torch.eye(16, device=device))


@pytest.mark.parametrize(("tp", "dp_shard"), [(2, 1), (2, 2)])
def test_random_fills_differ_between_shards(tp, dp_shard):
    run_ranks(random_fills, tp * dp_shard, args=(tp, dp_shard))


def gradients_through_weights(dp_shard):
    mesh, device = seeded_mesh(2, dp_shard=dp_shard)
    start, batches = torch.randn(13, 7, device=device), torch.randn(dp_shard, 5, 7, device=device)
    penalties = [
        lambda module, x: 0.01 * sum(each.pow(2).sum() for each in module.parameters()),
        lambda module, x: torch.stack([each.norm() for each in module.parameters()]).sum(),
        lambda module, x: module[1].weight.abs().mean() + module[1].weight[3].sum(),
        lambda module, x: ((module[1].weight - start) * start).square().sum(),
        lambda module, x: F.linear(x, module[1].weight).square().mean(),
        lambda module, x: (x @ module[1].weight.T).square().mean(),
        lambda module, x: torch.cat([x, module[1].weight[:2]]).prod(0).sum(),
        lambda module, x: (x @ module[1].weight[[1, 11]].T).square().mean(),
        lambda module, x: F.mse_loss(module[1].weight, module[1].weight.detach().sin()),
        lambda module, x: (x @ F.normalize(module[1].weight).T).square().mean(),
        lambda module, x: module[1].weight.chunk(3)[1].square().sum() + torch.cov(module[1].weight).sum(),
        lambda module, x: torch.cdist(module[1].weight, module[1].weight + 1).max(0).values.mean(),
    ]
    for penalty in penalties:
        dense = nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 13)).to(device)
        sharded = tpembed.ColumnParallelLinear.from_module(dense[1], mesh=mesh, gather_output=True)
        model = tpembed.data_parallel(nn.Sequential(copy.deepcopy(dense[0]), sharded), mesh)
        for module, own in ((dense, batches), (model, batches[tpembed.data_rank(mesh)[0]][None])):
            if dp_shard == 1:
                # Train only the last rows, as for new tokens.
                module[1].weight.register_hook(lambda grad: grad * (torch.arange(13, device=device) > 4)[:, None])
            for x in own:
                loss = module(x).square().mean()
                loss += penalty(module, x)
                assert type(loss) is torch.Tensor
                (loss / len(own)).backward()
        assert_same_gradients(model, dense)


@pytest.mark.parametrize("dp_shard", [1, 2])
def test_gradients_through_weights_and_hooks(dp_shard):
    run_ranks(gradients_through_weights, 2 * dp_shard, args=(dp_shard,))


def derived_parameters():
    mesh, device = seeded_mesh()
    x, dense = torch.randn(5, 7, device=device), nn.Linear(7, 13, device=device)
    head = tpembed.VocabParallelLMHead.from_module(dense, mesh=mesh)
    prompts = [nn.Parameter(each.weight[:3].clone().detach()) for each in (head, dense)]
    for module, prompt in zip((head, dense), prompts, strict=True):
        parametrize.register_parametrization(module, "weight", Normalized())
        module(torch.cat([prompt, x])).square().sum().backward()
    assert_same_gradients(head, dense)
    close(*(whole(each.grad) for each in prompts))

    layer = tpembed.VocabParallelEmbedding(13, 7, mesh=mesh)
    nn.init.zeros_(layer.weight.chunk(3)[1])
    assert whole(layer.weight).any(1).tolist() == [True] * 5 + [False] * 5 + [True] * 3
    with pytest.raises(ValueError, match="call the weight's layer"):
        F.linear(x + dist.get_rank(), layer.weight).sum().backward()
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.detach().cpu().numpy()[3] = 0
    with pytest.raises(NotImplementedError, match="max_norm=1"):
        layer.max_norm = 1
    with pytest.raises(NotImplementedError, match="whole_weights"):
        layer.weight.detach().t_()
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        layer.weight.data = x


class Normalized(nn.Module):
    def forward(self, weight):
        return weight / weight.norm(dim=1, keepdim=True) - weight.mean(0)


def test_parameters_made_from_weights_and_what_is_refused():
    run_ranks(derived_parameters, 2)


def saving_and_reading_alone():
    mesh, _ = seeded_mesh()
    model = nn.Sequential(tpembed.VocabParallelEmbedding(13, 8, mesh=mesh), tpembed.SwiGLUMLP(8, 10, mesh=mesh))
    expected = tpembed.full_state_dict(model)
    torch.save({key: value.cpu() for key, value in model.state_dict().items()}, file := io.BytesIO())
    close(torch.load(io.BytesIO(file.getvalue())), expected, rtol=0, atol=0)
    assert type(copy.copy(model[0].weight)) is type(model[0].weight)
    with pytest.raises(RuntimeError, match=r"no storage of its own.*full_state_dict"):
        safetensors.torch.save(model.state_dict())

    # A rank that is only slow is waited for.
    time.sleep(2.5 * dist.get_rank())
    close(model[0].weight.norm().item(), expected["0.weight"].norm().item())
    start = time.monotonic()
    if dist.get_rank() == 0:
        for alone in (lambda: torch.save(model.state_dict(), io.BytesIO()), lambda: model[0].weight.norm().item()):
            with pytest.raises(TimeoutError, match=r"\[1\] did not take part.*full_state_dict"):
                alone()
    dist.barrier()
    assert time.monotonic() - start < 60
    close(model[0].weight.tolist(), expected["0.weight"].tolist())


def test_saving_gives_the_whole_or_raises_at_once():
    run_ranks(saving_and_reading_alone, 2)


def gathers_any_layout():
    mesh, device = seeded_mesh(2, dp_shard=2)
    layer = tpembed.ColumnParallelLinear(7, 13, bias=False, mesh=mesh, device=device)
    full = torch.randn(13, 7, device=device)
    layer.load_state_dict({"weight": full})
    cases = [(tpembed.data_parallel(layer, mesh).weight, full)]
    for value in (full, full[:1, :1], full > 0, full.bfloat16()):
        for dims in ((0, 0), (0, 1), (1, 0)):
            placements = [Replicate(), *map(Shard, dims)]
            cases.append((distribute_tensor(value, mesh, placements, src_data_rank=None), value))
    with CommDebugMode() as calls:
        for sharded, value in cases:
            assert torch.equal(whole(sharded), value)
    # The functional all-gather is the coalesced one, which is not safe under gloo.
    assert {str(each).partition(".")[0] for each in calls.get_comm_counts()} == {"c10d"}


def test_gathers_any_layout_with_the_plain_all_gather():
    run_ranks(gathers_any_layout, 4)

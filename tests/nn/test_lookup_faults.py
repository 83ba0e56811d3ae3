"""Kinds of fault that other libraries have shipped, looked for in the ragged, quantized and keyed lookups."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import tpembed
from support import assert_equal_across_ranks, assert_rounds_to, seeded_mesh, whole
from support.lookup_cases import CASES, ROWS, TRAINABLE, WIDTH, QuantizedCase, RaggedCase
from support.lookup_oracles import LAYOUTS
from tpembed import KeyedEmbedding, QuantizedEmbedding, RaggedBatch, RaggedEmbedding, VocabParallelLMHead
from tpembed.testing import run_ranks

close = torch.testing.assert_close


def padding_rows_are_global_and_start_as_zeros(mesh, device):
    ids, batch = torch.arange(ROWS, device=device), RaggedBatch.from_lengths([ROWS], device=device)
    for row in (1, 5, -1):
        tables = [nn.Embedding(ROWS, WIDTH, padding_idx=index, device="meta") for index in (row, 2)]
        module = RaggedEmbedding.from_modules(*tables, mesh=mesh).to_empty(device=device)
        module.reset_parameters()
        module(ids, batch).sum().backward()
        for ours, source in zip(module.parameters(), tables, strict=True):
            for values in (ours, ours.grad):
                assert torch.equal(whole(values).any(1), ids != source.padding_idx)


def a_seed_gives_the_unsharded_weights_also_after_to_empty(mesh, device):
    for kind in CASES:
        dense, sharded = kind(device), kind(device, mesh)
        late = sharded.blank("meta").to_empty(device=device)
        late.load_state_dict(sharded.state)
        torch.manual_seed(1)
        expected = tpembed.full_state_dict(dense.blank(device))
        torch.manual_seed(1)
        close(tpembed.full_state_dict(sharded.blank(device)), expected, rtol=0, atol=0)
        torch.manual_seed(1)
        late.reset_parameters()
        close(tpembed.full_state_dict(late), expected, rtol=0, atol=0)


def a_tied_head_shares_the_gradient_and_the_norm_counts_positions_once(mesh, device):
    for kind in TRAINABLE:
        case = kind(device, mesh)
        model = nn.ModuleList([case.blank("meta"), VocabParallelLMHead(WIDTH, ROWS, mesh=mesh, device="meta")])
        model[1].weight = model[0].weight
        model.to_empty(device=device)[0].load_state_dict(case.state)
        assert model[1].weight is model[0].weight
        exact = {name: t.double().requires_grad_() if t.is_floating_point() else t for name, t in case.state.items()}
        model[1](model[0](*case.inputs()), case.ids).backward()
        F.cross_entropy(F.linear(case.dense(exact), exact["weight"]), case.ids).backward()
        norm = torch.nn.utils.clip_grad_norm_([tensor for tensor in exact.values() if tensor.requires_grad], 1.0)
        assert_rounds_to(tpembed.clip_grad_norm_(model.parameters(), 1.0), norm)
        for name, parameter in model[0].named_parameters():
            assert_rounds_to(parameter.grad, exact[name].grad)


def a_whole_table_in_place_of_a_shard_is_refused(mesh, device):
    for kind in CASES:
        case = kind(device, mesh)
        with pytest.raises(ValueError, match=r"split over 3 ranks.* with \(7, \d+\) here"):
            functional_call(case.module(), case.state, case.inputs())


def position_gradients_stay_equal_when_upstream_ones_differ(mesh, device):
    case = RaggedCase(device, mesh)
    module = case.module()
    (module(*case.inputs()).sum() * (1 + dist.get_rank() * 1e-6)).backward()
    assert_equal_across_ranks(module.position_weight.grad)


def sources_that_differ_across_ranks_are_refused(mesh, device):
    last = dist.get_rank() == dist.get_world_size() - 1
    dtype, place = torch.float16 if last else torch.float32, "meta" if last else device
    keys, values = torch.arange(4 + last), torch.ones(4, 4)
    calls = [
        lambda: RaggedEmbedding(4, 4, max_positions=4, device=place, mesh=mesh),
        lambda: RaggedEmbedding.from_modules(nn.Embedding(4, 4, dtype=dtype), mesh=mesh),
        lambda: RaggedEmbedding.from_modules(nn.Embedding(4, 4), dtype=dtype, mesh=mesh),
        lambda: RaggedEmbedding.from_modules(nn.Embedding(4, 4, device=place), mesh=mesh),
        lambda: RaggedEmbedding.from_modules(nn.Embedding(4, 4), nn.Embedding(4, 4, int(last)), mesh=mesh),
        lambda: QuantizedEmbedding.from_float(values.to(dtype), mesh=mesh),
        lambda: QuantizedEmbedding.from_float(values.to(place), mesh=mesh),
        lambda: QuantizedEmbedding.from_packed(torch.zeros(4, 12, device=place).byte(), layout="torch8", mesh=mesh),
        lambda: KeyedEmbedding.from_rows(keys, torch.ones(len(keys), 4), capacity=9, mesh=mesh),
        lambda: KeyedEmbedding.from_rows(keys[:4], values.to(dtype), dtype=torch.float32, mesh=mesh),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="the ranks disagree"):
            call()


def on_mesh(check):
    check(*seeded_mesh())


@pytest.mark.ranks
@pytest.mark.parametrize(
    "check",
    [
        padding_rows_are_global_and_start_as_zeros,
        a_seed_gives_the_unsharded_weights_also_after_to_empty,
        a_tied_head_shares_the_gradient_and_the_norm_counts_positions_once,
        a_whole_table_in_place_of_a_shard_is_refused,
        position_gradients_stay_equal_when_upstream_ones_differ,
        sources_that_differ_across_ranks_are_refused,
    ],
)
def test_on_uneven_shards(check):
    run_ranks(on_mesh, 3, args=[check])


def bad_ids_raise():
    mesh, batch = tpembed.init_mesh(device_type="cpu"), RaggedBatch.from_lengths([1])
    for bad in (torch.tensor([5]), torch.tensor([-1])):
        with pytest.raises(IndexError, match="outside"):
            RaggedEmbedding(5, 4, max_positions=2, mesh=mesh)(bad, batch)
        with pytest.raises(IndexError, match="outside"):
            QuantizedEmbedding(5, 4, mesh=mesh)(bad)
        with pytest.raises((KeyError, IndexError), match=r"not in the table|negative"):
            KeyedEmbedding(5, 4, mesh=mesh)(bad)


@pytest.mark.ranks
def test_a_rank_with_an_empty_shard_refuses_bad_ids_too():
    run_ranks(bad_ids_raise, 4, device_type="cpu")


class Caller(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup, self.gain = lookup, nn.Parameter(torch.ones(1))

    def forward(self, *inputs):
        return self.lookup(*inputs) * self.gain


def trains_under_fsdp():
    mesh, device = seeded_mesh(2, dp_shard=2)
    replica, _ = tpembed.data_rank(mesh)
    for kind in CASES:
        first, second = kind(device, mesh), kind(device, mesh)
        model = tpembed.data_parallel(Caller((second if replica else first).module()).to(device), mesh)
        exact = {name: t.double().requires_grad_() if t.is_floating_point() else t for name, t in first.state.items()}
        out, expected = model(*first.inputs()), first.dense(exact)
        assert_rounds_to(out, expected)
        (out.square().sum() * (1 + replica)).backward()
        for name, parameter in model.lookup.named_parameters():
            (gradient,) = torch.autograd.grad(expected.square().sum() * 1.5, exact[name], retain_graph=True)
            assert_rounds_to(parameter.grad, gradient)
        assert_rounds_to(model.lookup(*first.inputs()), expected)


@pytest.mark.ranks
def test_under_fsdp_replicas_start_alike_and_average_their_gradients():
    run_ranks(trains_under_fsdp, 4)


@pytest.mark.parametrize("kind", CASES)
def test_a_resized_table_is_refused(kind):
    case = kind("cpu")
    name, table = next(iter(case.state.items()))
    with pytest.raises(ValueError, match=r"but it has \(4, "):
        functional_call(case.module(), {name: table[:4]}, case.inputs())


def test_a_table_that_is_not_bytes_is_refused():
    case = QuantizedCase("cpu")
    with pytest.raises(TypeError, match="uint8"):
        functional_call(case.module(), {"torch8_table": case.state["torch8_table"].float()}, case.inputs())


class Scaled(nn.Embedding):
    offset = 2

    def forward(self, positions):
        return super().forward(positions + self.offset) * 4


def test_what_a_source_module_adds_is_never_dropped():
    opt = pytest.importorskip("transformers.models.opt.modeling_opt")
    plain, clipped = nn.Embedding(5, 4), opt.OPTLearnedPositionalEmbedding(5, 4)
    clipped.max_norm = 1.0
    for tables in [(Scaled(5, 4), plain), (plain, Scaled(5, 4)), (plain, clipped)]:
        with pytest.raises(NotImplementedError, match=r"own forward|max_norm"):
            RaggedEmbedding.from_modules(*tables, position_offset=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_autocast_does_not_reach_the_encoder(layout):
    weight = torch.randn(9, 8, device="cuda" if torch.cuda.is_available() else "cpu").half()
    with torch.autocast(weight.device.type, torch.bfloat16):
        table = QuantizedEmbedding.from_float(weight, layout=layout).table
    assert torch.equal(table, QuantizedEmbedding.from_float(weight, layout=layout).table)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_long_sums_are_not_rounded_on_the_way(dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids, factory = torch.zeros(8192, dtype=torch.long, device=device), {"device": device, "dtype": dtype}
    ragged = RaggedEmbedding(2, 2, max_positions=1, **factory)
    ragged(ids, RaggedBatch.from_lengths([8192], device=device)).sum().backward()
    keyed = [KeyedEmbedding(2, 2, missing="insert", sparse=sparse, **factory) for sparse in (False, True)]
    sum(module(ids).sum() for module in keyed).backward()
    for table in (*ragged.parameters(), *(module.weight for module in keyed)):
        assert table.grad.to_dense()[0].tolist() == [8192, 8192]

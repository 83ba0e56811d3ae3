"""The ragged, quantized and keyed lookups on several ranks, and compiled: on NCCL where there is a GPU."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import tpembed
from support import assert_equal_across_ranks, assert_rounds_to, seeded_mesh, whole
from support.lookup_oracles import LAYOUTS, dense_keyed, dense_ragged, dense_unpacked, random_packed
from tpembed import KeyedEmbedding, QuantizedEmbedding, RaggedBatch, RaggedEmbedding
from tpembed.testing import run_ranks

close = torch.testing.assert_close
# 5 rows leave the last of 4 ranks with none.
KEYS = [2**40, 3, 2**62, 0, 77]


def compiled_if(compiling, module):
    return torch.compile(module, fullgraph=True) if compiling else module


def ragged_matches_dense(mesh, device, compiling):
    tables = [nn.Embedding(rows, 6, device=device) for rows in (5, 4)]
    module = RaggedEmbedding.from_modules(*tables, position_offset=1, on_invalid="zeros", mesh=mesh)
    lookup = compiled_if(compiling, module)
    ids, upstream = torch.tensor([4, 0, 9, 2, 3, 4, 1, -1], device=device), torch.randn(8, 6, device=device)
    batch = RaggedBatch.from_lengths([4, 3], [0, 1], pad_to=8, device=device)
    out, expected = lookup(ids, batch), dense_ragged(ids, [4, 3], [0, 1], tables[0].weight, tables[1].weight, 1)
    assert torch.equal(out, expected)
    out.backward(upstream)
    expected.backward(upstream)
    close([whole(parameter.grad) for parameter in module.parameters()], [table.weight.grad for table in tables])
    with torch.no_grad():
        for _ in range(2):
            lookup(ids, batch, out=upstream.fill_(torch.nan))
            assert torch.equal(upstream, expected)
    fresh = RaggedEmbedding(5, 6, max_positions=4, position_offset=1, on_invalid="zeros", mesh=mesh, device=device)
    fresh.load_state_dict(tpembed.full_state_dict(module))
    assert torch.equal(fresh(ids, batch), expected)


def quantized_matches_dense(mesh, device, compiling):
    ids = torch.tensor([[4, 0, 3], [1, 2, 4]], device=device)
    for layout in LAYOUTS[:1] if compiling else LAYOUTS:
        table = random_packed(5, 8, layout, device)
        module = QuantizedEmbedding.from_packed(table, layout=layout, padding_idx=3, mesh=mesh).half()
        assert_rounds_to(
            compiled_if(compiling, module)(ids), dense_unpacked(table, layout)[ids] * (ids != 3)[..., None]
        )
        weight = torch.randn(5, 8, device=device)
        module.load_state_dict(QuantizedEmbedding.from_float(weight, layout=layout).state_dict())
        encoded = tpembed.full_state_dict(QuantizedEmbedding.from_float(weight, layout=layout, mesh=mesh))
        close(tpembed.full_state_dict(module), encoded)


def keyed_matches_dense(mesh, device, compiling):
    queries = torch.tensor([77, 3, 5, 2**62, 0, 2**40, 77], device=device)
    for dtype in (torch.int16, torch.float32):
        values = (9000 * torch.randn(5, 3, device=device)).to(dtype)
        module = KeyedEmbedding.from_rows(torch.tensor(KEYS), values, padding_idx=3, missing="zeros", mesh=mesh)
        values.requires_grad_(dtype.is_floating_point)
        out, expected = compiled_if(compiling, module)(queries), dense_keyed(queries, KEYS, values, padding=3)
        assert torch.equal(out, expected)
        fresh = KeyedEmbedding(5, 3, padding_idx=3, mesh=mesh, device=device, dtype=dtype).eval()
        fresh.load_state_dict(tpembed.full_state_dict(module))
        assert torch.equal(fresh(queries), expected)
    upstream = torch.randn_like(out)
    out.backward(upstream)
    expected.backward(upstream)
    close(whole(module.weight.grad), values.grad)


CHECKS = [ragged_matches_dense, quantized_matches_dense, keyed_matches_dense]


def on_mesh(check, compiling):
    check(*seeded_mesh(), compiling)


@pytest.mark.ranks
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("ranks", "compiling"), [(2, False), (2, True), (4, False)])
def test_sharded(check, ranks, compiling):
    run_ranks(on_mesh, ranks, args=[check, compiling])


@pytest.mark.parametrize("check", CHECKS)
def test_compiled_without_a_mesh(check):
    check(None, "cuda" if torch.cuda.is_available() else "cpu", True)


@pytest.mark.parametrize("options", [{"missing": "insert"}, {"missing": "insert", "sparse": True}], ids=str)
def test_insertion_and_sparse_gradients_compile_with_a_graph_break(options):
    torch.compiler.reset()
    module = KeyedEmbedding(4, 2, **options)
    compiled = torch.compile(module, backend="aot_eager")
    for keys in ([9, 5, 9], [5, 2, 9]):
        compiled(torch.tensor(keys)).sum().backward()
    assert module.weight.grad.to_dense()[:, 0].tolist() == [3, 2, 1, 0]


def errors_reach_every_rank():
    mesh, device = seeded_mesh()
    weight = torch.ones(5, 4)
    weight[4, 0] = torch.nan if dist.get_rank() == 0 else 1
    with pytest.raises(ValueError, match="row 4 is not finite"):
        QuantizedEmbedding.from_float(weight, mesh=mesh)
    if device == "cpu":
        bad, batch = torch.tensor([5]), RaggedBatch.from_lengths([1])
        for call in (
            lambda: RaggedEmbedding(5, 4, mesh=mesh)(bad, batch),
            lambda: QuantizedEmbedding(5, 4, mesh=mesh)(bad),
        ):
            with pytest.raises(IndexError, match="id 5"):
                call()
        with pytest.raises(KeyError, match="key 5"):
            KeyedEmbedding(5, 4, mesh=mesh)(bad)
    torch.manual_seed(dist.get_rank())
    assert_equal_across_ranks(RaggedEmbedding(5, 4, max_positions=3, mesh=mesh).position_weight)


@pytest.mark.ranks
def test_errors_and_replicated_rows_agree_on_every_rank():
    run_ranks(errors_reach_every_rank, 2)


def replicas_insert_alike(tp, dp_shard, given, path):
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    replica, replicas = tpembed.data_rank(mesh)
    dense = KeyedEmbedding(9, 4, missing="insert", device=device)
    module = KeyedEmbedding(9, 4, missing="insert", mesh=mesh if given else None, device=device)
    module.load_state_dict(dense.state_dict())
    model = tpembed.data_parallel(nn.Sequential(module), mesh)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, dense)]
    for step in ([[50, 2**50, 50], [8, 50], [1], [8, 2]], [[50], [6, 8], [50], [50]], [[6], [8], [6], [6]]):
        batches = [torch.tensor(keys, device=device) for keys in step[:replicas]]
        model(batches[replica]).square().sum().backward()
        (dense(torch.cat(batches)).square().sum() / replicas).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert torch.equal(module.row_keys, dense.row_keys)
    close(whole(module.weight), dense.weight)
    for keys, error in (([-3], IndexError), (range(100, 109), RuntimeError)):
        with pytest.raises(error, match=r"negative|capacity is 9"), torch.no_grad():
            module._insert(torch.tensor(keys if replica == 1 else [50], device=device))
    dcp.save(module.state_dict(), checkpoint_id=path)
    return dense.row_keys[: dense.num_keys].cpu(), dense.weight[: dense.num_keys].detach().cpu()


@pytest.mark.ranks
@pytest.mark.parametrize(("tp", "dp_shard", "given"), [(2, 1, True), (1, 2, False)])
def test_replicas_insert_alike_and_reshard(tp, dp_shard, given, tmp_path):
    keys, rows = run_ranks(replicas_insert_alike, 4, args=[tp, dp_shard, given, tmp_path])[0]
    module = KeyedEmbedding(9, 4)
    dcp.load(module.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    close(module(keys), rows)


def insert_beside_other_wrappers():
    mesh, device = seeded_mesh(tp=1)
    keys = torch.tensor([10 + dist.get_rank()], device=device)
    on_a_slice = KeyedEmbedding(3, 2, missing="insert", mesh=mesh["tp"])
    under_ddp = KeyedEmbedding(3, 2, missing="insert", device=device)
    on_a_slice(keys)
    nn.parallel.DistributedDataParallel(under_ddp)(keys).sum().backward()
    assert on_a_slice.row_keys.tolist() == under_ddp.row_keys.tolist() == [10, 11, -1]


@pytest.mark.ranks
def test_replicas_are_found_from_a_mesh_slice_and_from_ddp():
    run_ranks(insert_beside_other_wrappers, 2)


def insertion_under_plain_fsdp():
    mesh, device = seeded_mesh(tp=1, dp_shard=2)
    table = torch.distributed.fsdp.fully_shard(KeyedEmbedding(4, 2, missing="insert"), mesh=mesh["dp_shard"])
    with pytest.raises(NotImplementedError, match="needs mesh="):
        table(torch.tensor([7], device=device))


@pytest.mark.ranks
def test_insertion_is_refused_where_replicas_would_disagree():
    run_ranks(insertion_under_plain_fsdp, 2)

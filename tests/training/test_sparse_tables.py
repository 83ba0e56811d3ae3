"""A sparse keyed table within a model on several ranks, and through checkpoints."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import tpembed
from support import assert_equal_across_ranks, seeded_mesh, whole
from support.keyed_runs import rows_by_key
from tpembed import KeyedEmbedding, KeyedEmbeddingBag
from tpembed.testing import run_ranks

KEYS, WIDTH, BAGS = 11, 4, 12
close = torch.testing.assert_close


class Clicks(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.tables = nn.ModuleList([table])
        self.layers = nn.Sequential(nn.Linear(WIDTH, 6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, keys):
        return self.layers(self.tables[0](keys)).float().square().mean()


def beside_data_parallel(tp, dp_shard, given, batch_per_rank, param_dtype, path):
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    replica, replicas = tpembed.data_rank(mesh)
    oracle = Clicks(nn.EmbeddingBag(KEYS, WIDTH, mode="mean", sparse=True)).to(device)
    options = {"mode": "mean", "sparse": True, "batch_per_rank": batch_per_rank, "mesh": mesh if given else None}
    table = KeyedEmbeddingBag.from_rows(torch.arange(KEYS) << 40, oracle.tables[0].weight, **options)
    model = Clicks(table).to(device)
    model.layers.load_state_dict(oracle.layers.state_dict())
    tpembed.data_parallel(model, mesh, param_dtype=param_dtype)
    optimizers = [
        tpembed.optim.SparseSGD(table.parameters(), lr=0.5),
        torch.optim.SGD(model.layers.parameters(), lr=0.5),
    ]
    oracles_optimizer, scaler = torch.optim.SGD(oracle.parameters(), lr=0.5), tpembed.GradScaler(device)
    tolerances = {"rtol": 0.05, "atol": 0.01} if param_dtype else {}
    with tpembed.check_ranks(model, mesh):
        for _ in range(2):
            first, second = torch.randint(KEYS, (2, BAGS, 3), device=device)
            with tpembed.no_sync(model):
                scaler.scale(model(first.chunk(replicas)[replica] << 40)).backward()
            scaler.scale(model(second.chunk(replicas)[replica] << 40)).backward()
            (oracle(first) + oracle(second)).backward()
            oracle.tables[0].weight.grad = oracle.tables[0].weight.grad.to_dense()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            assert table.weight.grad.is_sparse and table.weight.grad.dtype == torch.float32
            for read in (torch.norm, torch.sum, lambda grad: (2 * grad.detach()).norm(1)):
                close(read(table.weight.grad), read(oracle.tables[0].weight.grad), **tolerances)
            norm = tpembed.clip_grad_norm_(model.parameters(), 0.1)
            close(norm, nn.utils.clip_grad_norm_(oracle.parameters(), 0.1), **tolerances)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            oracles_optimizer.step()
            model.zero_grad()
            oracle.zero_grad()
    tpembed.checkpoint.save(path, model, optimizers, extra=replica)
    model(first << 40).backward()
    optimizers[0].step()
    assert tpembed.checkpoint.load(path, model, optimizers) == replica
    close([whole(each) for each in model.parameters()], list(oracle.parameters()), **tolerances)
    assert_equal_across_ranks(whole(table.weight))


@pytest.mark.ranks
@pytest.mark.parametrize(
    "layout",
    [
        (2, 1, True, False, None),
        (1, 2, False, False, torch.bfloat16),
        (1, 2, True, True, None),
        (2, 2, True, True, torch.bfloat16),
        (4, 1, True, False, torch.bfloat16),
    ],
    ids=str,
)
def test_beside_data_parallel(layout, tmp_path):
    run_ranks(beside_data_parallel, 4, args=[*layout, tmp_path])


def a_table_alone_or_tied():
    mesh, device = seeded_mesh(tp=1)
    table = tpembed.data_parallel(KeyedEmbedding(3, 1, missing="insert", sparse=True, device=device), mesh)
    table(torch.tensor([dist.get_rank(), 9], device=device)).sum().backward()
    assert table.row_keys.tolist() == [0, 9, 1] and table.weight.grad.to_dense().flatten().tolist() == [0.5, 1, 0.5]
    tied = nn.Sequential(KeyedEmbedding(3, 1, sparse=True), nn.Linear(1, 3))
    tied[1].weight = tied[0].weight
    with pytest.raises(ValueError, match="a sparse table that 1 is tied to"):
        tpembed.data_parallel(tied, mesh)


def an_overflow_in_one_shard_skips_the_step_on_all():
    mesh, device = seeded_mesh()
    for kind in (torch.amp.GradScaler, tpembed.GradScaler):
        table = KeyedEmbedding.from_rows(torch.arange(2), torch.zeros(2, 1), sparse=True, mesh=mesh)
        optimizer, scaler = tpembed.optim.SparseSGD(table.parameters()), kind(device, init_scale=4.0)
        rows = table(torch.arange(2, device=device)).flatten()
        scaler.scale(rows[0] + torch.inf * rows[1]).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2 and not whole(table.weight).any()


def a_16_bit_table_gets_the_bits_of_one_device():
    mesh, device = seeded_mesh()
    keys, values, results = torch.arange(9, device=device), torch.randn(9, 8).bfloat16(), []
    for options in ({"device": device}, {"mesh": mesh}, {"mesh": mesh, "batch_per_rank": True}):
        table = KeyedEmbedding.from_rows(keys, values, sparse=True, **options)
        optimizer = tpembed.optim.RowwiseAdagrad(table.parameters())
        for _ in range(2):
            table(keys[1:]).square().sum().backward()
            assert table.weight.grad.dtype == torch.float32
            optimizer.step()
            optimizer.zero_grad()
        results.append(whole(table.weight))
    assert not torch.equal(results[0].cpu(), values) and all(torch.equal(each, results[0]) for each in results)


def a_key_is_removed_from_a_dense_table_under_fsdp():
    mesh, device = seeded_mesh(tp=1, dp_shard=2)
    table = KeyedEmbedding(4, 1, missing="insert", init_std=0.0, device=device)
    model, keys = tpembed.data_parallel(nn.Sequential(table), mesh), torch.arange(4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    for step in range(2):
        model(keys).sum().backward()
        if step:
            assert table.remove(keys[3 * dist.get_rank()]) == 2
        optimizer.step()
        optimizer.zero_grad()
    assert table.row_keys.tolist() == [-1, 1, 2, -1] and whole(table.weight).flatten().tolist() == [0, -2.5, -2.5, 0]


def replicas_that_are_out_of_step_raise():
    mesh, device = seeded_mesh(tp=1)
    table, keys = KeyedEmbedding(4, 1, missing="insert", sparse=True, mesh=mesh), torch.arange(2, device=device)
    loss = table(keys).sum()
    with pytest.raises(RuntimeError, match="must call it together"):
        table(keys) if dist.get_rank() else loss.backward()


def ddp_is_told_what_to_use_instead():
    _, device = seeded_mesh(tp=1)
    table = KeyedEmbedding(4, 1, missing="zeros", sparse=True, device=device)
    with pytest.raises(NotImplementedError, match=r"call tpembed\.data_parallel"):
        nn.parallel.DistributedDataParallel(table)(torch.arange(2, device=device))


def one_ranks_bad_batch_raises_on_all():
    mesh, device = seeded_mesh()
    options = {"sparse": True, "batch_per_rank": True, "mesh": mesh}
    inserting = KeyedEmbeddingBag(3, 2, missing="insert", **options)
    strict = KeyedEmbeddingBag.from_rows(torch.tensor([1]), torch.ones(1, 2), **options)
    for table, bad, message in [
        (inserting, ([-4], [0]), "key -4 is negative"),
        (inserting, ([4.0], [0]), "int32 or int64"),
        (inserting, ([4], [1]), "must start at 0"),
        (inserting, ([4, 5, 6], [0]), "capacity is 3"),
        (strict, ([4], [0]), "key 4 is not in the table"),
    ]:
        with pytest.raises(Exception, match=message):
            table(*(torch.tensor(each, device=device) for each in (bad if dist.get_rank() else ([1], [0]))))
    good = torch.tensor([[1, 2 + dist.get_rank()]], device=device)
    with pytest.raises(ValueError, match="only some have gradients on"), torch.set_grad_enabled(dist.get_rank() == 0):
        inserting(good)
    assert inserting.num_keys == 0
    inserting(good)
    assert rows_by_key(inserting).keys() == {1, 2, 3}


def each_rank_holds_a_share(path):
    mesh, device = seeded_mesh()
    table, other = (
        KeyedEmbedding(1000, 2, missing="insert", sparse=True, batch_per_rank=True, mesh=mesh) for _ in range(2)
    )
    keys = torch.arange(200, device=device) * 2 + dist.get_rank()
    rows = table(keys).detach()
    assert table.row_keys.to_local().shape == (500,) and (table.row_keys.to_local() >= 0).sum() == 200
    assert 150 < table._spread_keys()._directory._index.occupancy().count < 250
    dcp.save(table.state_dict(), checkpoint_id=path)
    dcp.load(other.state_dict(), checkpoint_id=path)
    assert torch.equal(other.eval()(keys), rows) and other.num_keys == 400


@pytest.mark.ranks
@pytest.mark.parametrize(
    "check",
    [
        a_table_alone_or_tied,
        an_overflow_in_one_shard_skips_the_step_on_all,
        a_16_bit_table_gets_the_bits_of_one_device,
        a_key_is_removed_from_a_dense_table_under_fsdp,
        replicas_that_are_out_of_step_raise,
        ddp_is_told_what_to_use_instead,
        one_ranks_bad_batch_raises_on_all,
    ],
)
def test_on_two_ranks(check):
    run_ranks(check, 2)


@pytest.mark.ranks
def test_each_rank_holds_a_share_and_notices_a_load_in_place(tmp_path):
    run_ranks(each_rank_holds_a_share, 2, args=[tmp_path])


def run(path, batch_per_rank, resumes, sharded=True):
    """Six steps on full tables, with a checkpoint after the third. Returns the rows and their state by key."""
    mesh = tpembed.init_mesh(tp=1 if batch_per_rank else None) if sharded else None
    replica, replicas = tpembed.data_rank(mesh)
    options = {"missing": "insert", "sparse": True, "evict": True, "negative_keys": True, "init_std": 0.0}
    options.update(mesh=mesh, batch_per_rank=batch_per_rank, dtype=torch.float64)
    tables = nn.ModuleList([KeyedEmbedding(KEYS, WIDTH, **options) for _ in range(2)])
    kinds = tpembed.optim.SparseAdam, tpembed.optim.RowwiseAdagrad
    optimizers = [kind(table.parameters(), lr=0.1) for kind, table in zip(kinds, tables, strict=True)]
    if resumes:
        assert tpembed.checkpoint.load(path, tables, optimizers) == "half"
    for step in range(3 * resumes, 6):
        if step == 3 and not resumes:
            tpembed.checkpoint.save(path, tables, optimizers, extra="half")
        for table, optimizer in zip(tables, optimizers, strict=True):
            # One new key a call, so that no two rows are equally old.
            for key in range(5 * step, 5 * step + 5):
                batch = torch.tensor([key, -1] * 6, device=table.weight.device).chunk(replicas)[replica]
                (table(batch) - batch[:, None].double().sin()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    results = []
    for table, optimizer in zip(tables, optimizers, strict=True):
        state = [whole(each).cpu() for each in optimizer.state[table.weight].values() if torch.is_tensor(each)]
        tensors = [whole(table.weight).cpu(), whole(table.last_used).cpu(), *state]
        results.append({key: [each[row] for each in tensors] for key, row in rows_by_key(table).items()})
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse")
    return path, run_ranks(run, 2, args=[path, True, False])[0]


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "batch_per_rank"), [(None, False), (2, True), (3, True), (4, False)])
def test_a_run_resumes_at_another_number_of_ranks(saved, ranks, batch_per_rank):
    path, expected = saved
    assert expected[0].keys() == {-1, *range(20, 30)}
    arguments = path, batch_per_rank, True
    for results in run_ranks(run, ranks, args=arguments) if ranks else [run(*arguments, sharded=False)]:
        close(results, expected, **({"rtol": 0, "atol": 0} if ranks == 2 else {}))

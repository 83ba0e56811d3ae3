"""What only a GPU can show about the ragged, quantized and keyed lookups."""

import gc

import pytest
import torch

from support import run_python
from support.lookup_oracles import dense_ragged
from tpembed import KeyedEmbedding, RaggedBatch, RaggedEmbedding, optim
from tpembed.functional import ragged_embedding

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            "RaggedEmbedding(7, 8, max_positions=2).cuda()(bad, RaggedBatch.from_lengths([1], device=0))",
            "id is outside",
        ),
        ("QuantizedEmbedding(7, 8).cuda()(bad)", "id is outside"),
        ("KeyedEmbedding(7, 8).cuda()(bad)", "key is not in the table"),
        ("KeyedEmbedding(7, 8).cuda().eval()(-bad)", "key is negative"),
        ("KeyedEmbeddingBag(7, 8, missing='zeros').cuda()(bad, bad)", "offsets must start at 0"),
    ],
)
def test_a_bad_id_is_a_device_side_assertion(call, message):
    run = run_python("-c", f"import torch; from tpembed import *; bad = torch.tensor([7]).cuda(); {call}.cpu()")
    assert run.returncode != 0 and message in run.stdout + run.stderr


@torch.no_grad()
def test_one_graph_serves_every_batch_with_no_host_synchronisation():
    module = RaggedEmbedding(1024, 1024, max_positions=1024, position_offset=2, device="cuda", dtype=torch.bfloat16)
    ids, batch = torch.full((900,), -1, device="cuda"), RaggedBatch.from_lengths([], pad_to=900, device="cuda")
    module(ids, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = module(ids, batch)
    steps = [([57, 112, 63, 89, 1, 1, 1, 1], [0] * 8), ([1, 619, 213, 1], [877, 0, 372, 45]), ([1], [2000]), ([], [])]
    for step, (lengths, seen) in enumerate(steps):
        counts = torch.tensor([lengths, seen], device="cuda").long() if step % 2 else (lengths, seen)
        torch.cuda.set_sync_debug_mode("error")
        try:
            ids.fill_(-1)[: sum(lengths)].random_(1024)
            batch.update(*counts)
            graph.replay()
            eager = module(ids, RaggedBatch.from_lengths(*counts, pad_to=900, device="cuda"))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(out, dense_ragged(ids, lengths, seen, *module.parameters(), 2)) and torch.equal(eager, out)


def test_more_than_65535_tokens():
    tables, ids = torch.randn(2, 70_000, 24, device="cuda"), torch.randperm(70_000, device="cuda")
    out = ragged_embedding(ids, RaggedBatch.from_lengths([69_999, 1], [0, 5], device="cuda"), *tables)
    assert torch.equal(out, dense_ragged(ids, [69_999, 1], [0, 5], *tables))


def test_a_million_keys_inserted_at_once_are_all_found():
    keys = torch.randperm(1 << 20, device="cuda") << 32
    modules = [KeyedEmbedding(1 << 20, 8, missing="insert", sparse=True, device="cuda") for _ in range(2)]
    for module in modules:
        assert torch.equal(module(keys), module.weight)
    assert torch.equal(modules[0]._slots, modules[1]._slots)

    module, optimizer = modules[0], torch.optim.SGD(modules[0].parameters(), lr=0.1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    module(keys[:1000]).sum().backward()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < module.weight.nbytes // 16
    assert not module.eval()(keys + 1).any()
    assert torch.equal(module.cpu()(keys[:1000].cpu()), module.weight[:1000])


def test_a_skewed_step_is_exact_and_its_scratch_does_not_follow_the_table():
    ranks, upstream = (1e5 ** torch.rand(1 << 20, device="cuda")).long(), torch.randn(1 << 20, 8, device="cuda")
    exact = torch.zeros(10**5 + 1, 8, device="cuda").double().index_add_(0, ranks, upstream.double())
    peaks = []
    for count in (10_000_000, 100_000_000):
        table = KeyedEmbedding.from_rows(torch.arange(count).cuda(), torch.zeros(count, 8, device="cuda"), sparse=True)
        optimizer = optim.SparseSGD(table.parameters(), lr=1)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        table(count - 1 - ranks).backward(upstream)
        optimizer.step()
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
        torch.testing.assert_close(table.weight[-len(exact) :].flip(0).double(), -exact, rtol=1e-4, atol=1e-3)
    assert peaks[1] <= 1.05 * peaks[0]

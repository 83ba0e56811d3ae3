import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from support import assert_rounds_to, results_of
from tpembed import VocabParallelEmbedding
from tpembed.functional import sharded_embedding


def dense_shard(ids, shard, start):
    rows = ids.long() - start
    owned = (rows >= 0) & (rows < len(shard))
    return F.embedding(rows.where(owned, len(shard)), F.pad(shard, (0, 0, 0, 1)))


def assert_matches_dense(ids, shard, start):
    upstream = torch.randn(*ids.shape, shard.shape[1], device=ids.device).to(shard.dtype)
    out, grad = results_of(lambda shard: sharded_embedding(ids, shard, start), shard, upstream=upstream)
    exact_out, exact_grad = results_of(lambda shard: dense_shard(ids, shard, start), shard.double(), upstream=upstream)
    assert out.dtype == grad.dtype == shard.dtype
    assert torch.equal(out.double(), exact_out)
    assert_rounds_to(grad, exact_grad)


def test_runs_longer_than_a_segment(device, dtype):
    counts = torch.tensor([1, 31, 32, 33, 0, 100, 2, 64, 5])
    ids = torch.arange(9).repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    assert_matches_dense(ids.to(device), torch.randn(7, 24, device=device).to(dtype), 1)


@given(
    shape=st.lists(st.integers(0, 4), max_size=3),
    rows=st.integers(0, 6),
    width=st.sampled_from([1, 7, 64, 4100]),
    start=st.integers(0, 5),
    id_dtype=st.sampled_from([torch.int32, torch.int64]),
    stride=st.integers(1, 2),
)
def test_any_shape_and_stride(device, shape, rows, width, start, id_dtype, stride):
    ids = torch.randint(-2, 12, (*shape, 2), device=device, dtype=id_dtype)[..., 0]
    assert_matches_dense(ids, torch.randn(rows, width * stride + 1, device=device)[:, 1::stride], start)


def test_ids_past_32_bits_do_not_wrap(device):
    ids = torch.tensor([1, 2**32 + 1, 2**40 + 1, -(2**32) + 1], device=device)
    for start in (0, 2**40):
        assert_matches_dense(ids, torch.randn(3, 8, device=device), start)


def test_gradient_sums_in_fp32(device):
    # Summed in fp16, this would stop growing at 2048.
    weight = torch.zeros(2, 4, device=device, dtype=torch.float16, requires_grad=True)
    upstream = torch.ones(301, 4, device=device, dtype=torch.float16)
    upstream[0] = 2048
    sharded_embedding(torch.ones(301, dtype=torch.long, device=device), weight).backward(upstream)
    assert weight.grad[:, 0].tolist() == [0, 2348]


@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_module_with_padding_and_scale(device, dtype, padding_idx):
    dense = nn.Embedding(7, 16, padding_idx, device=device, dtype=dtype)
    nn.init.normal_(dense.weight)
    module = VocabParallelEmbedding.from_module(dense, scale=1.7)
    assert type(module.weight) is nn.Parameter and module.weight.data_ptr() != dense.weight.data_ptr()
    ids = torch.arange(14, device=device).view(2, 7) % 7
    upstream = torch.randn(2, 7, 16, device=device).to(dtype)
    out, exact = module(ids), dense.double()(ids) * 1.7
    out.backward(upstream)
    exact.backward(upstream.double())
    assert_rounds_to(out, exact)
    assert_rounds_to(module.weight.grad, dense.weight.grad)


def test_output_may_be_changed_in_place(device):
    module = VocabParallelEmbedding(3, 4, device=device)
    module(torch.tensor([[1]], device=device)).mul_(2).sum().backward()
    assert module.weight.grad[:, 0].tolist() == [0, 2, 0]


def with_masked_gradient(module):
    module.weight.register_hook(torch.tril)
    return module


class Doubling(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: VocabParallelEmbedding(7, 2)(torch.tensor([7])), IndexError, r"id 7 is outside \[0, 7\)"),
        (lambda: VocabParallelEmbedding(7, 2)(torch.ones(1)), TypeError, "int32 or int64"),
        (lambda: VocabParallelEmbedding(7, 2, 7), ValueError, "padding_idx 7"),
        (lambda: VocabParallelEmbedding(7, 2, 1.5), TypeError, "integer"),
        (lambda: VocabParallelEmbedding(7, 2, scale=nn.Parameter(torch.ones(()))), TypeError, "scale must be a number"),
        (lambda: VocabParallelEmbedding(0, 2), ValueError, "num_embeddings"),
        (lambda: VocabParallelEmbedding(7, 2, mesh=2), TypeError, "DeviceMesh"),
        (lambda: sharded_embedding(torch.tensor([0]), torch.ones(3)), ValueError, "matrix"),
        (lambda: sharded_embedding(torch.tensor([0]), torch.ones(3, 1), -1), ValueError, "start_index"),
        (lambda: sharded_embedding(torch.tensor([0]), torch.ones(3, 1, device="meta")), ValueError, "one device"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (nn.Embedding(3, 2, max_norm=1), "max_norm"),
        (nn.Embedding(3, 2, sparse=True), "sparse"),
        (nn.Embedding(3, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (Doubling(3, 2), "Doubling"),
        (with_masked_gradient(nn.Embedding(3, 2)), "gradient hooks"),
        (nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2)), "parametrizations"),
    ],
)
def test_refuses_what_it_cannot_reproduce(module, name):
    with pytest.raises(NotImplementedError, match=name):
        VocabParallelEmbedding.from_module(module)

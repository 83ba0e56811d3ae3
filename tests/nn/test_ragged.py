import copy
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from support import assert_rounds_to, results_of
from support.lookup_oracles import dense_ragged
from tpembed import RaggedBatch, RaggedEmbedding
from tpembed.functional import ragged_embedding
from tpembed.ops.lookup import _ragged, _ragged_repeat


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def buffers(batch):
    return batch.batch_metadata.tolist(), batch.seq_metadata.tolist(), batch.tokens_to_seq.tolist()


def assert_matches_dense(ids, lengths, seen, tables, offset=0, **options):
    batch = RaggedBatch.from_lengths(lengths, seen, pad_to=len(ids), device=ids.device)
    upstream = torch.randn(len(ids), tables[0].shape[1], device=ids.device).to(tables[0].dtype)
    ours = results_of(
        lambda *tables: ragged_embedding(ids, batch, *tables, position_offset=offset, **options),
        *tables,
        upstream=upstream,
    )
    exact = results_of(
        lambda *tables: dense_ragged(ids, lengths, seen, *tables, offset=offset),
        *(table.double() for table in tables),
        upstream=upstream,
    )
    for actual, expected in zip(ours, exact, strict=True):
        assert_rounds_to(actual, expected)
    assert torch.equal(ours[0], exact[0].to(ours[0].dtype))


def test_prefill_and_decode_together(device, dtype):
    lengths, seen = [1, 19, 0, 13, 1], [87, 0, 5, 37, 45]
    ids = torch.tensor([*torch.randint(50, (34,)).tolist(), -1, -1], device=device)
    tables = [torch.randn(rows, 24, device=device).to(dtype) for rows in (50, 48)]
    assert_matches_dense(ids, lengths, seen, tables, offset=2)


@given(
    sequences=st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 3, 9, 2**31 - 1])), max_size=4),
    padding=st.integers(0, 3),
    width=st.sampled_from([1, 7, 384]),
    offset=st.integers(-3, 3),
    with_positions=st.booleans(),
    stride=st.integers(1, 2),
)
def test_any_batch_with_invalid_ids_as_zeros(device, sequences, padding, width, offset, with_positions, stride):
    lengths, seen = [length for length, _ in sequences], [before for _, before in sequences]
    ids = torch.randint(-1, 8, (sum(lengths) + padding, stride), device=device, dtype=torch.int32)[:, 0]
    tables = [torch.randn(rows, width * stride + 1, device=device)[:, 1::stride] for rows in (7, 8)]
    assert_matches_dense(ids, lengths, seen, tables[: 1 + with_positions], offset, on_invalid="zeros")


def test_every_source_gives_deepspeeds_buffers(device):
    expected = [5, 3], [[0, 2, 7, 0], [2, 0, 8, 0], [2, 3, 9, 0]], [0, 0, 2, 2, 2]
    assert buffers(RaggedBatch.from_lengths([2, 0, 3], [7, 8, 9], device=device)) == expected
    assert buffers(RaggedBatch.from_lengths([2, 0, 3], ints([7, 8, 9], device))) == expected
    assert buffers(RaggedBatch.from_cu_seqlens(ints([0, 2, 2, 5], device), [7, 8, 9])) == expected
    padded = RaggedBatch.from_cu_seqlens(ints([0, 1], device), pad_to=3)
    assert padded.tokens_to_seq.device.type == device
    assert buffers(padded) == ([1, 1], [[0, 1, 0, 0], [0] * 4, [0] * 4], [0, -1, -1])


def test_deepspeeds_buffers_are_read_live(device):
    counts, sequences, owners = ints([3, 1], device), ints([[0, 3, 1, 0]], device), ints([0, 0, 0, -1], device)
    batch = RaggedBatch.from_deepspeed(counts, sequences, owners)
    module = RaggedEmbedding(5, 8, max_positions=9, on_invalid="zeros", device=device)
    ids = ints([4, 0, 2, 1], device)
    counts[0], sequences[0, 2] = 2, 4
    expected = dense_ragged(ids, [2], [4], *module.parameters())
    assert torch.equal(module(ids, batch), expected)
    counts[0], owners[2] = 99, 2**30
    assert torch.equal(module(ids, batch), expected)


def test_update_keeps_the_buffers_and_an_earlier_gradient(device):
    module, ids = RaggedEmbedding(5, 4, max_positions=4, device=device), ints([1, 2, 3], device)
    batch = RaggedBatch.from_lengths([2], pad_to=3, device=device)
    address, out = batch.seq_metadata.data_ptr(), module(ids, batch)
    batch.update([1, 1, 1], [3, 3, 2])
    out.sum().backward()
    assert module.position_weight.grad[:, 0].tolist() == [1, 1, 0, 0]
    with pytest.raises(ValueError, match="room for 3 tokens"):
        batch.update([2, 2])
    assert batch.seq_metadata.data_ptr() == address
    assert torch.equal(module(ids, batch), dense_ragged(ids, [1, 1, 1], [3, 3, 2], *module.parameters()))


def test_out_is_overwritten_whole(device):
    module, ids = RaggedEmbedding(5, 8, max_positions=4, device=device), ints([1, 2, -1], device)
    batch = RaggedBatch.from_lengths([2], pad_to=3, device=device)
    expected = dense_ragged(ids, [2], [0], *module.parameters())
    for columns in (8, 8, 9):
        out = torch.full((3, columns), torch.nan, device=device)[:, :8]
        version = out._version
        with torch.no_grad():
            assert module(ids, batch, out=out) is out
        assert torch.equal(out, expected) and out._version > version
    module(ids, batch, out=out.fill_(torch.nan)).sum().backward()
    assert torch.equal(out, expected) and not out.requires_grad
    assert module.weight.grad[:, 0].tolist() == [0, 1, 1, 0, 0]


def test_copies_modules_and_round_trips():
    tokens, positions = nn.Embedding(7, 4), nn.Embedding(6, 4)
    module, fresh = RaggedEmbedding.from_modules(tokens, positions), RaggedEmbedding(7, 4, max_positions=6)
    fresh.load_state_dict(copy.deepcopy(module).state_dict())
    ids = torch.tensor([[3, 6, 0]])
    assert torch.equal(fresh(ids, RaggedBatch.from_lengths([3])), tokens(ids) + positions(torch.arange(3)))
    assert list(RaggedEmbedding.from_modules(tokens).state_dict()) == ["weight"]


def test_copies_opts_offset_positions_and_padding_row():
    opt = pytest.importorskip("transformers.models.opt.modeling_opt")
    tokens, positions = nn.Embedding(7, 4, padding_idx=1), opt.OPTLearnedPositionalEmbedding(5, 4)
    with pytest.raises(ValueError, match="position_offset=2"):
        RaggedEmbedding.from_modules(tokens, positions)
    module, ids = RaggedEmbedding.from_modules(tokens, positions, position_offset=2), torch.tensor([[3, 1, 0]])
    out, expected = module(ids, RaggedBatch.from_lengths([3])), tokens(ids) + positions(torch.ones_like(ids))
    (out.sum() + expected.sum()).backward()
    assert torch.equal(out, expected) and torch.equal(module.weight.grad, tokens.weight.grad)


@pytest.mark.parametrize("max_positions", [None, 6])
@torch.no_grad()
def test_a_repeated_call_launches_as_the_first_did(max_positions, monkeypatch):
    gather = pytest.importorskip("tpembed_kernels.lookup.gather")
    launches, checks, check = [], [], _ragged._check
    compiled = types.SimpleNamespace()
    monkeypatch.setattr("tpembed.ops._dispatch.uses_kernels", lambda tensor: True)
    monkeypatch.setattr("tpembed_kernels.runtime.launcher.Launcher.launch_through_triton", lambda *args: compiled)
    monkeypatch.setattr(
        "tpembed_kernels.runtime.launcher.Launcher._remember",
        lambda self, key, *_: self._compiled.update({key: compiled}),
    )
    monkeypatch.setattr("tpembed_kernels.runtime.launcher.relaunch", lambda *args: launches.append(args))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(_ragged, "_check", lambda *args: (checks.append(1), check(*args)))
    monkeypatch.setattr(_ragged_repeat, "_repeaters", {})
    gather.plan.cache_clear()
    try:
        module = RaggedEmbedding(7, 4096, max_positions=max_positions, position_offset=2)
        module(ints([1]), RaggedBatch.from_lengths([1]))
        ids, batch, out = ints([1, 2, 3]), RaggedBatch.from_lengths([2, 1]), torch.empty(3, 4096)
        module(ids, batch, out)
        _ragged_repeat._repeaters.clear()
        module(ids, batch, out)
        assert len(checks) == 2 and len(launches) == 2 and launches[0] == launches[1]
        for bad in [(ids[:2], batch), (ids.float(), batch), (ids, batch, out[:2]), (ids, batch, out.half())]:
            with pytest.raises((TypeError, ValueError)):
                module(*bad)
        module(ints([0, 1, 2, 3])[1:], batch)
        assert len(launches) == 2, "unaligned ids need other code"
    finally:
        gather.plan.cache_clear()


def lookup(ids, batch=None, **options):
    return ragged_embedding(ints(ids), batch or RaggedBatch.from_lengths([2]), torch.ones(7, 4), **options)


def deepspeed(count, owners):
    return RaggedBatch.from_deepspeed(ints([count, 1]), ints([[0, 2, 0, 0]]), ints(owners))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lookup([0, 7]), IndexError, r"id 7 is outside \[0, 7\)"),
        (lambda: lookup([0, 1, 2]), ValueError, "3 ids, but the batch holds 2"),
        (lambda: lookup([0, 1], [2]), TypeError, "RaggedBatch"),
        (lambda: lookup([0, 1], deepspeed(3, [0, 0])), ValueError, "counts 3 tokens"),
        (lambda: lookup([0, 1], deepspeed(2, [0, 1]), position_weight=torch.ones(3, 4)), IndexError, "sequence 1"),
        (lambda: lookup([0, 1], position_weight=torch.ones(3, 4).half()), TypeError, "one dtype"),
        (lambda: lookup([0, 1], position_weight=torch.ones(3, 5)), ValueError, "rows of 4"),
        (lambda: lookup([0, 1], out=torch.ones(3, 4)), ValueError, "out must have shape"),
        (lambda: lookup([0, 1], on_invalid="skip"), ValueError, "on_invalid"),
        (lambda: RaggedBatch.from_lengths([2, -1]), ValueError, "lengths must not be negative"),
        (lambda: RaggedBatch.from_lengths([2], [-1]), ValueError, "seen_tokens must not be negative"),
        (lambda: RaggedBatch.from_lengths([2], [0, 0]), ValueError, "1 lengths but 2 seen_tokens"),
        (lambda: RaggedBatch.from_lengths([1.5]), TypeError, "int32 or int64"),
        (lambda: RaggedBatch.from_lengths([3], pad_to=2), ValueError, "pad_to"),
        (lambda: RaggedBatch.from_lengths([3]).update([1, 1]), ValueError, "room for 1 sequences"),
        (lambda: RaggedBatch.from_cu_seqlens([1, 2]), ValueError, "start at 0"),
        (lambda: RaggedBatch.from_cu_seqlens([0, 2, 1]), ValueError, "negative length"),
        (lambda: RaggedBatch.from_deepspeed(ints([1, 1]), ints([0] * 4), ints([0])), ValueError, "shapes"),
        (lambda: RaggedBatch.from_deepspeed(torch.ones(2), ints([[0] * 4]), ints([0])), TypeError, "int32"),
        (lambda: RaggedEmbedding.from_modules(nn.Embedding(3, 2), nn.Embedding(3, 2).half()), TypeError, "one dtype"),
        (lambda: RaggedEmbedding(3, 2, max_positions=0), ValueError, "max_positions"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

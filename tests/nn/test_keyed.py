import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tpembed
from support import assert_rounds_to
from support.lookup_oracles import dense_keyed
from tpembed import KeyedEmbedding
from tpembed.ops.lookup.keyed import _index

KEYS = [2**63 - 1, 0, 2**32, 7, 2**32 + 7, 2**62 + 5]


def table(device="cpu", dtype=torch.float32, **options):
    values = (100 * torch.randn(len(KEYS), 8)).to(device, dtype)
    return KeyedEmbedding.from_rows(torch.tensor(KEYS), values, **options), values


def test_rows_and_gradients(device, dtype):
    module, values = table(device, dtype, padding_idx=7, missing="zeros")
    queries = torch.tensor([KEYS, [0, 0, 8, 2**33, 7, 2**32]], device=device).T
    exact_values, upstream = values.double().requires_grad_(), torch.randn(6, 2, 8, device=device).to(dtype)
    out, exact = module(queries), dense_keyed(queries, KEYS, exact_values, padding=7)
    assert torch.equal(out.double(), exact)
    out.backward(upstream)
    exact.backward(upstream.double())
    assert_rounds_to(module.weight.grad, exact_values.grad)


@pytest.mark.parametrize("integers", [torch.int8, torch.int16])
def test_integer_rows_are_looked_up_and_never_cast(device, integers):
    module, values = table(device, integers, missing="zeros")
    queries = torch.tensor([7, 1, 0], device=device, dtype=torch.int32)
    out = module.half().type(torch.float32)(queries)
    assert out.dtype == integers and torch.equal(out, dense_keyed(queries, KEYS, values))


@pytest.mark.parametrize("missing", [None, "error", "zeros", "insert"])
@pytest.mark.parametrize("training", [True, False])
def test_policies_for_an_unknown_key(missing, training):
    module, values = table(missing=missing, capacity=7, padding_idx=3)
    module.train(training)
    assert not module(torch.tensor([3])).any()
    with pytest.raises(IndexError, match="key -1 is negative"):
        module(torch.tensor([9, -1]))
    if missing == "error" or (missing is None and training):
        with pytest.raises(KeyError, match="key 9 is not in the table"):
            module(torch.tensor([7, 9]))
        return
    inserts = missing == "insert" and training
    assert torch.equal(module(torch.tensor([7, 9])), torch.stack([values[3], module.weight[6] * inserts]))
    assert module.num_keys == 6 + inserts and module.weight[6].any()


@given(batches=st.lists(st.lists(st.sampled_from(KEYS) | st.integers(0, 2**63 - 1), max_size=40), max_size=3))
def test_insertion_follows_first_appearance(device, batches):
    order = list(dict.fromkeys(key for batch in batches for key in batch if key != 7))
    module = KeyedEmbedding(max(len(order), 1), 4, padding_idx=7, missing="insert", device=device)
    for batch in batches + batches:
        queries = torch.tensor(batch, device=device, dtype=torch.long)
        assert torch.equal(module(queries), dense_keyed(queries, order, module.weight))
    assert module.row_keys[: module.num_keys].tolist() == order


def test_a_full_table_changes_nothing(device):
    module, _ = table(device, capacity=7, missing="insert")
    with pytest.raises(RuntimeError, match="capacity is 7"):
        module(torch.tensor([11, 12], device=device))
    assert module.row_keys.tolist() == [*KEYS, -1]
    assert torch.equal(module(torch.tensor(12, device=device)), module.weight[6])


@pytest.mark.parametrize("shift", [0, 16, 32, 46])
def test_keys_that_share_bits_spread_evenly(shift):
    keys = torch.arange(1 << 16) << shift | (12345 << 32 if shift == 0 else 12345)
    slots = KeyedEmbedding.from_rows(keys, torch.zeros(len(keys), 1))._slots
    (taken,) = (slots != _index.FREE).nonzero(as_tuple=True)
    detours = (taken - _index.home_slots(keys[slots[taken]], len(slots))) % len(slots)
    # Random keys in a half-full table average 0.5.
    assert len(taken) == len(keys) and detours.double().mean() < 0.55 and detours.max() < 100


@pytest.mark.parametrize("backend", ["triton"])
def test_the_kernels_and_pytorch_share_an_index(device):
    keys = torch.randint(2**63 - 1, (256,))
    slots = KeyedEmbedding.from_rows(keys, torch.zeros(256, 1, device=device))._slots
    assert torch.equal(_index._probe(keys, _index.Index(keys, slots.cpu()), None), torch.arange(256, dtype=torch.int32))


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.SGD])
def test_sparse_training_equals_a_sparse_embedding(device, optimizer):
    module, values = table(device, sparse=True, padding_idx=7, missing="zeros")
    peer = nn.Embedding.from_pretrained(torch.cat([values, values[:1] * 0]), freeze=False, padding_idx=6, sparse=True)
    optimizers = [optimizer(model.parameters(), lr=0.1) for model in (module, peer)]
    for keys, rows in [([KEYS[0], 0, 0], [0, 1, 1]), ([7, 99, 2**32], [6, 6, 2]), ([7, 7, 7], [6, 6, 6])]:
        upstream = torch.randn(3, 8, device=device)
        for model, ids, stepper in zip((module, peer), (keys, rows), optimizers, strict=True):
            stepper.zero_grad()
            model(torch.tensor(ids, device=device)).backward(upstream)
            stepper.step()
        assert module.weight.grad.is_sparse and module.weight.grad._nnz() == len(set(rows) - {6})
        torch.testing.assert_close(module.weight, peer.weight[:6])


def test_clipping_counts_a_sparse_row_once():
    module, other = KeyedEmbedding(4, 1, missing="insert", sparse=True), nn.Parameter(torch.zeros(1))
    other.grad = torch.tensor([12.0])
    for _ in range(2):
        module(torch.tensor([5, 6])).backward(torch.tensor([[1.5], [2.0]]))
    assert tpembed.clip_grad_norm_([module.weight, other], 1.3).item() == pytest.approx(13)
    assert module.weight.grad.to_dense().flatten().tolist() == pytest.approx([0.3, 0.4, 0, 0])


@pytest.mark.parametrize("how", ["load", "assign", "to_empty", "in place", "deepcopy", "inference"])
def test_a_restored_table_finds_its_keys_and_inserts_after_them(how):
    source, values = table(capacity=8, missing="insert")
    module = KeyedEmbedding(8, 8, missing="insert", device="meta" if how in ("assign", "to_empty") else "cpu")
    if how == "deepcopy":
        module = copy.deepcopy(source)
    elif how == "in place":
        for name, tensor in module.state_dict().items():
            tensor.copy_(source.state_dict()[name])
    else:
        if how == "to_empty":
            assert module.to_empty(device="cpu").num_keys == 0
        with torch.inference_mode(how == "inference"):
            module.load_state_dict(source.state_dict(), assign=how == "assign")
    assert list(module.state_dict()) == ["weight", "row_keys"]
    assert torch.equal(module(torch.tensor([*KEYS, 99])), torch.cat([values, source.weight[6:7]]))


@pytest.mark.parametrize("row_keys", [[1, 1, 2, 3, 4, 5], [1, -2, 2, 3, 4, 5]])
def test_a_bad_checkpoint_overwrites_nothing(row_keys):
    module, values = table()
    with pytest.raises(ValueError, match=r"duplicate|free row"):
        module.load_state_dict({"weight": values * 0, "row_keys": torch.tensor(row_keys)})
    assert torch.equal(module(torch.tensor(KEYS)), values)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: KeyedEmbedding.from_rows(torch.tensor([4, 4]), torch.ones(2, 1)), ValueError, "4 is a duplicate"),
        (lambda: KeyedEmbedding.from_rows(torch.tensor([-4]), torch.ones(1, 1)), IndexError, "-4 is negative"),
        (lambda: KeyedEmbedding.from_rows(torch.tensor([4]), torch.ones(2, 1)), ValueError, "a row for each"),
        (lambda: table(capacity=5), ValueError, "capacity of 5"),
        (lambda: table(dtype=torch.int32), TypeError, "int8 or int16"),
        (lambda: table(dtype=torch.int8, sparse=True), ValueError, "only looked up"),
        (lambda: table(padding_idx=-1), ValueError, "or None"),
        (lambda: table(missing="skip"), ValueError, "missing must be"),
        (lambda: table()[0](torch.ones(1)), TypeError, "int32 or int64"),
        (lambda: KeyedEmbedding(2**31, 1, device="meta"), ValueError, "capacity must be below"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_loading_does_not_wrap_integer_rows():
    wide = KeyedEmbedding.from_rows(torch.tensor([5]), torch.tensor([[300]], dtype=torch.int16))
    with pytest.raises(TypeError, match="truncated"):
        KeyedEmbedding(1, 1, dtype=torch.int8).load_state_dict(wide.state_dict())

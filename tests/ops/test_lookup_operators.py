"""PyTorch's own checks of the ragged, quantized and keyed operators: `opcheck` and `gradcheck`."""

import pytest
import torch
from torch._library.custom_ops import OPDEFS
from torch.func import functional_call

from support.lookup_cases import KeyedCase, RaggedCase
from support.lookup_oracles import LAYOUTS, random_packed
from tpembed import RaggedBatch
from tpembed.functional import ragged_embedding

MODULES = tuple(f"tpembed.ops.lookup.{stem}" for stem in ("_ragged", "keyed", "_quantized", "_packing"))


def id_samples(device):
    ids = torch.randint(7, (2, 3), device=device)
    return [ids.T, ids[0, 0].int(), ids[:0]]


def ragged_samples(device):
    for ids, with_positions in zip(id_samples(device), (True, False, True), strict=True):
        batch = RaggedBatch.from_lengths([ids.numel() // 2], [1], pad_to=ids.numel(), device=device)
        shard, positions = (torch.randn(3, rows, device=device).T for rows in (4, 5))
        buffers = batch.batch_metadata, batch.seq_metadata, batch.tokens_to_seq
        yield ids, shard, positions if with_positions else None, *buffers, 2, 7, 1, True


def ragged_samples_with_out(device):
    for ids, *rest in ragged_samples(device):
        yield torch.zeros(*ids.shape, 3, device=device), ids, *rest


def decode_samples(device):
    for ids, layout in zip(id_samples(device), LAYOUTS, strict=True):
        yield ids, random_packed(4, 8, layout, device), layout, torch.float16, 2, 7, 3


def find_samples(device):
    module = KeyedCase(device).module()
    for keys in [*id_samples(device), module.row_keys.flip(0)]:
        yield keys, module.row_keys, module._slots, None, 3, True, False


def segment_samples(device):
    source, segments = torch.randn(3, 4, device=device).T, torch.tensor([0, 0, 2, 2, 2, 3], device=device).int()
    for picks in id_samples(device):
        yield source, picks.flatten(), 2, segments[: picks.numel()]


def sum_samples(device):
    for source, picks, *rest in segment_samples(device):
        yield source.half(), picks, *rest, torch.randn(len(picks), device=device), 5, False, 0


SAMPLES = {
    "sum_segments": sum_samples,
    "dot_rows": lambda device: [(*each, torch.randn(4, 3, device=device)) for each in segment_samples(device)],
    "sort_rows": lambda device: [(ids.flatten(), 2, 4) for ids in id_samples(device)],
    "stamp_rows": lambda device: [(ids.int(), torch.zeros(4, device=device)) for ids in id_samples(device)],
    "surviving_rows": lambda device: [(ids.int(), torch.tensor([-1, 0]), ids.float()) for ids in id_samples(device)],
    "ragged_rows": ragged_samples,
    "ragged_rows_into": ragged_samples_with_out,
    "decode_rows": decode_samples,
    "find_rows": find_samples,
}


def test_every_operator_has_samples():
    registered = {name for name, operator in OPDEFS.items() if operator._init_fn.__module__.startswith(MODULES)}
    assert registered == {f"tpembed::{name}" for name in SAMPLES}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name, device):
    # A stamp names its index, so it differs between the copies of the arguments that the tracing check compares.
    checks = {"test_utils": ("test_schema", "test_faketensor")} if name == "stamp_rows" else {}
    for arguments in SAMPLES[name](device):
        assert set(torch.library.opcheck(getattr(torch.ops.tpembed, name), arguments, **checks).values()) == {"SUCCESS"}


def test_gradcheck_of_the_ragged_function(device):
    ids, batch = (
        torch.tensor([2, 9, 2, 0, -1], device=device),
        RaggedBatch.from_lengths([3, 1], pad_to=5, device=device),
    )
    tables = [torch.randn(rows, 2, device=device, dtype=torch.float64, requires_grad=True) for rows in (3, 2)]
    assert torch.autograd.gradcheck(
        lambda *tables: ragged_embedding(ids, batch, *tables, on_invalid="zeros"), tables, fast_mode=True
    )


class Densified(torch.autograd.Function):
    """`gradcheck` wants a dense gradient for a dense table."""

    forward = staticmethod(lambda ctx, table: table.clone())
    backward = staticmethod(lambda ctx, grad: grad.to_dense())


@pytest.mark.parametrize(("kind", "sparse"), [(RaggedCase, False), (KeyedCase, False), (KeyedCase, True)])
def test_gradcheck_of_a_module(kind, sparse, device):
    case = kind(device)
    case.sparse = sparse
    module, inputs = case.module().double(), case.inputs()
    names, tables = zip(*module.named_parameters(), strict=True)

    def lookup(*tables):
        return functional_call(module, dict(zip(names, map(Densified.apply, tables), strict=True)), inputs)

    assert torch.autograd.gradcheck(lookup, tables, fast_mode=True)

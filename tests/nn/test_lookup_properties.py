"""Randomly drawn ragged, quantized and keyed lookups against dense PyTorch in fp64, on 1 to 4 ranks."""

import math
import random

import pytest
import torch
from torch import nn

from support import assert_rounds_to, seeded_mesh, whole
from support.lookup_oracles import LAYOUTS, dense_keyed, dense_ragged, dense_unpacked, random_packed
from tpembed import KeyedEmbedding, QuantizedEmbedding, RaggedBatch, RaggedEmbedding
from tpembed.functional import dequant_embedding
from tpembed.testing import run_ranks

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ID_SHAPES = [(), (0,), (1,), (7,), (2, 0), (3, 5), (2, 1, 3)]
# On 4 ranks, these leave three, two, one and no ranks without rows.
ROW_COUNTS = [1, 2, 5, 7, 13]
WIDTHS = [1, 2, 3, 13, 16]


def strided(draw, tensor):
    """The same values in contiguous, transposed, spaced or shifted memory."""
    form = draw.randrange(4)
    if form == 1 and tensor.ndim > 1:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if form == 2:
        return torch.stack([tensor, tensor], -1)[..., 1]
    if form == 3:
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return tensor


def as_ids(draw, values, shape, device):
    dtype = draw.choice([torch.int32, torch.int64]) if max(values, default=0) < 2**31 else torch.int64
    return strided(draw, torch.tensor(values, dtype=dtype, device=device).view(shape))


def restride(draw, module):
    """Without a mesh, a module's tables may be any view."""
    module.load_state_dict({name: strided(draw, value) for name, value in module.state_dict().items()}, assign=True)


def assert_same_backward(draw, out, expected, parameters, exact_tables):
    upstream = torch.randn(out.shape, device=out.device).to(out.dtype)
    upstream = strided(draw, upstream) if draw.random() < 0.8 else out.new_full((), 0.5).expand(out.shape)
    before = upstream.clone()
    out.backward(upstream)
    expected.backward(upstream.double())
    assert torch.equal(upstream, before)
    for parameter, exact in zip(parameters, exact_tables, strict=True):
        if parameter.requires_grad:
            assert_rounds_to(whole(parameter.grad.detach().to_dense()), exact.grad)
        else:
            assert parameter.grad is None


def ragged(draw, device, dtype, mesh):
    shape, rows, width, offset = *map(draw.choice, (ID_SHAPES, ROW_COUNTS, WIDTHS)), draw.randint(-2, 2)
    room, on_invalid = math.prod(shape), draw.choice(["error", "zeros"])
    ends = sorted(draw.randint(0, room) for _ in range(draw.randint(0, 3)))
    cu_seqlens = torch.tensor([0, *ends], device=device)
    lengths, seen = cu_seqlens.diff().tolist(), [draw.randint(0, 4) for _ in ends]
    seen_tokens = as_ids(draw, seen, -1, device)
    if draw.random() < 0.5:
        batch = RaggedBatch.from_cu_seqlens(strided(draw, cu_seqlens), seen_tokens, pad_to=room)
    else:
        batch = RaggedBatch.from_lengths([0] * 3, pad_to=room, device=device)
        batch.update(as_ids(draw, lengths, -1, device), seen_tokens)
    lenient = on_invalid == "zeros"
    values = [draw.randint(-lenient, rows - 1 + lenient) for _ in range(sum(lengths))]
    ids = as_ids(draw, values + [draw.choice([-1, 0, rows])] * (room - len(values)), shape, device)

    sizes = [rows, draw.choice([1, 5])][: draw.choice([1, 2, 2])]
    tables = [nn.Embedding(size, width, device=device, dtype=dtype) for size in sizes]
    if len(tables) == 2 and draw.random() < 0.4:
        draw.choice(tables).requires_grad_(False)
    module = RaggedEmbedding.from_modules(*tables, position_offset=offset, on_invalid=on_invalid, mesh=mesh)
    if mesh is None:
        restride(draw, module)
    exact = [table.weight.detach().double().requires_grad_() for table in tables]
    expected = dense_ragged(ids.flatten(), lengths, seen, *exact, offset=offset).view(*shape, width)
    for recording in (False, False, True):
        buffer = strided(draw, torch.full_like(expected, torch.nan, dtype=dtype)) if draw.random() < 0.5 else None
        with torch.set_grad_enabled(recording):
            out = module(ids, batch, out=buffer)
        assert out.dtype == dtype and (buffer is None or torch.equal(buffer, out))
        assert_rounds_to(out, expected)
    assert_same_backward(draw, out, expected, module.parameters(), exact)


def quantized(draw, device, dtype, mesh):
    shape, rows, width, layout = map(draw.choice, (ID_SHAPES, ROW_COUNTS, WIDTHS, LAYOUTS))
    table = random_packed(rows, width * {"paddle8": 4, "torch8": 1, "torch4": 2}[layout], layout, device)
    ids = as_ids(draw, [draw.randrange(rows) for _ in range(math.prod(shape))], shape, device)
    options = {"layout": layout, "padding_idx": draw.choice([None, draw.randrange(rows)]), "dtype": dtype}
    exact = dense_unpacked(table, layout)
    if options["padding_idx"] is not None:
        exact[options["padding_idx"]] = 0
    source = strided(draw, table.view(torch.float32) if layout == "paddle8" and draw.random() < 0.5 else table)
    module = QuantizedEmbedding.from_packed(source, mesh=mesh, **options)
    for out in (module(ids), dequant_embedding(ids, source, **options)):
        assert out.dtype == dtype
        assert_rounds_to(out, exact[ids.long()])


def keyed(draw, device, dtype, mesh):
    shape, capacity, width = map(draw.choice, (ID_SHAPES, ROW_COUNTS, WIDTHS))
    missing, limit = draw.choice([None, "error", "zeros", "insert"]), draw.choice([20, 2**31, 2**63 - 1])
    *keys, stranger = draw.sample(range(limit), capacity + 1)
    known = draw.randint(0 if missing in ("zeros", "insert") else 1, capacity)
    padding = draw.choice([None, keys[0], stranger])
    pool = {"zeros": [*keys, stranger], "insert": keys}.get(missing, keys[:known]) + [padding] * (padding is not None)
    queries = [draw.choice(pool) for _ in range(math.prod(shape))]
    if missing != "insert" and draw.random() < 0.3:
        dtype = draw.choice([torch.int8, torch.int16])
    values = (30 * torch.randn(known, width, device=device)).to(dtype)
    options = {"capacity": capacity, "padding_idx": padding, "missing": missing, "mesh": mesh}
    options["sparse"] = dtype.is_floating_point and draw.random() < 0.5
    module = KeyedEmbedding.from_rows(as_ids(draw, keys[:known], -1, device), strided(draw, values), **options)
    if mesh is None:
        restride(draw, module)

    order = keys[:known]
    if missing == "insert":
        order = list(dict.fromkeys(order + [key for key in queries if key != padding]))
    free_rows = whole(module.weight)[known:] if dtype.is_floating_point else values[:0]
    exact = torch.cat([values, free_rows]).double().requires_grad_()
    ids = as_ids(draw, queries, shape, device)
    out, expected = module(ids), dense_keyed(ids, order, exact, padding)
    assert out.dtype == dtype and torch.equal(out.double(), expected)
    assert module.row_keys[: module.num_keys].tolist() == order
    if dtype.is_floating_point:
        assert_same_backward(draw, out, expected, [module.weight], [exact])


def draw_cases(lookup, device, dtype, mesh, count):
    for case in range(count):
        # The same at every TP size, so that on a GPU the sizes share their compiled kernels.
        seed = f"{lookup.__name__}, {dtype}, case {case}"
        try:
            lookup(random.Random(seed), device, dtype, mesh)
        except Exception as error:
            raise AssertionError(seed) from error


every_lookup = pytest.mark.parametrize("lookup", [ragged, quantized, keyed])


@every_lookup
def test_on_one_device(lookup, backend, device, dtype):
    draw_cases(lookup, device, dtype, None, 40 if backend == "torch" else 5)


def on_mesh(lookup):
    mesh, device = seeded_mesh()
    for dtype in DTYPES:
        draw_cases(lookup, device, dtype, mesh, 5 if device == "cpu" else 2)


@pytest.mark.ranks
@every_lookup
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_on_a_mesh(lookup, ranks):
    run_ranks(on_mesh, ranks, args=[lookup])

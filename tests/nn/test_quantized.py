import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from support import assert_rounds_to
from support.lookup_oracles import LAYOUTS, dense_unpacked, random_packed
from tpembed import QuantizedEmbedding
from tpembed.functional import dequant_embedding
from tpembed.nn._lookup import _tables

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
PREPACK = {"torch8": "embedding_bag_byte_prepack", "torch4": "embedding_bag_4bit_prepack"}


@every_layout
def test_decodes_every_layout(device, dtype, layout):
    table, ids = random_packed(9, 24, layout, device), torch.randperm(18, device=device).view(2, 9) % 9
    out = QuantizedEmbedding.from_packed(table, layout=layout, padding_idx=4, dtype=dtype)(ids)
    assert out.dtype == dtype and not out[ids == 4].any()
    assert_rounds_to(out, dense_unpacked(table, layout)[ids] * (ids != 4)[..., None])


@given(
    shape=st.lists(st.integers(0, 3), max_size=2),
    form=st.sampled_from([("paddle8", 4), ("paddle8", 384), ("torch8", 7), ("torch4", 2), ("torch4", 4102)]),
    misalignment=st.integers(0, 1),
)
def test_any_shape_and_alignment(device, shape, form, misalignment):
    layout, width = form
    table = torch.nn.functional.pad(random_packed(3, width, layout, device), (misalignment, 0))[:, misalignment:]
    ids = torch.randint(3, (*shape, 2), device=device, dtype=torch.int32)[..., 0]
    assert_rounds_to(dequant_embedding(ids, table, layout=layout), dense_unpacked(table, layout)[ids.long()])


def test_paddles_float32_table_keeps_its_bytes(device):
    table = random_packed(5, 8, "paddle8", device)
    # As floats, these codes are a signalling NaN and a subnormal.
    table[0, 8:] = torch.tensor([1, 0, 128, 127, 1, 0, 0, 0])
    floats, ids = table.view(torch.float32), torch.arange(5, device=device)
    assert torch.equal(QuantizedEmbedding.from_packed(floats, layout="paddle8").table, table)
    assert_rounds_to(dequant_embedding(ids, floats, layout="paddle8"), dense_unpacked(table, "paddle8"))


def awkward_rows():
    weight = torch.randn(300, 64) * torch.logspace(-9, 3, 300)[:, None]
    weight[:3] = torch.tensor([0.0, 3.25, -0.1])[:, None]
    weight[3] = torch.arange(64) % 32 * 0.5
    weight[3, -1] = 255
    return weight


@pytest.mark.parametrize("layout", PREPACK)
def test_encodes_to_pytorchs_bytes(device, layout, monkeypatch):
    monkeypatch.setattr(_tables, "_BLOCK_ELEMENTS", 7 * 64)
    weight = awkward_rows()
    module = QuantizedEmbedding.from_float(weight.to(device), layout=layout)
    assert torch.equal(module.table.cpu(), getattr(torch.ops.quantized, PREPACK[layout])(weight))


def test_paddles_encoding_is_the_nearest_code():
    weight = awkward_rows()
    decoded = dense_unpacked(QuantizedEmbedding.from_float(weight, layout="paddle8").table, "paddle8")
    low, high = weight.double().aminmax(dim=1, keepdim=True)
    step = (high - low) / 256
    assert ((decoded - weight.double().clamp(max=high - step)).abs() <= 0.5001 * step).all()


def test_from_float_works_a_block_at_a_time(monkeypatch):
    class LargestFloats(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype != torch.uint8:
                self.elements = max(self.elements, result.numel())
            return result

    monkeypatch.setattr(_tables, "_BLOCK_ELEMENTS", 640)
    weight = torch.randn(100, 64).half()
    with LargestFloats() as largest:
        QuantizedEmbedding.from_float(weight)
    assert largest.elements == 640


@every_layout
def test_casts_and_checkpoints_keep_the_bytes(layout):
    table = random_packed(5, 8, layout)
    module, file = QuantizedEmbedding.from_packed(table, layout=layout), io.BytesIO()
    module.half().type(torch.float32).to("cpu", torch.bfloat16)
    assert module(torch.tensor([1])).dtype == torch.bfloat16
    torch.save(module.state_dict(), file)
    fresh = QuantizedEmbedding(5, 8, layout=layout, device="meta").to_empty(device="cpu")
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert fresh.table.dtype == torch.uint8 and torch.equal(fresh.table, table)


def with_value(value, layout="torch8"):
    weight = torch.zeros(4, 4)
    weight[2, 1] = value
    return QuantizedEmbedding.from_float(weight, layout=layout)


def packed(columns, layout, dtype=torch.uint8):
    return QuantizedEmbedding.from_packed(torch.zeros(3, columns, dtype=dtype), layout=layout)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: with_value(torch.nan), ValueError, "row 2 is not finite"),
        (lambda: with_value(-torch.inf, "paddle8"), ValueError, "row 2 is not finite"),
        (lambda: with_value(-1e5, "torch4"), ValueError, "row 2 has values too large"),
        (lambda: with_value(0, "int3"), ValueError, "layout must be"),
        (lambda: with_value(0)(torch.tensor([4])), IndexError, r"id 4 is outside \[0, 4\)"),
        (lambda: packed(8, "torch8"), ValueError, "does not fit layout 'torch8'"),
        (lambda: packed(4, "torch4"), ValueError, "does not fit"),
        (lambda: packed(13, "paddle8"), ValueError, "does not fit"),
        (lambda: packed(2, "paddle8", torch.float32), ValueError, "does not fit"),
        (lambda: packed(12, "torch8", torch.float32), TypeError, "must be uint8"),
        (lambda: packed(12, "torch8").load_state_dict(packed(12, "paddle8").state_dict()), RuntimeError, "paddle8"),
        (lambda: packed(12, "torch8").load_state_dict({"torch8_table": torch.ones(3, 12)}), TypeError, "uint8"),
        (lambda: QuantizedEmbedding(3, 5, layout="torch4"), ValueError, "width that 2 divides"),
        (lambda: QuantizedEmbedding(3, 4, padding_idx=-1), ValueError, "or None"),
        (lambda: QuantizedEmbedding(3, 4, padding_idx=3), ValueError, "padding_idx 3"),
        (lambda: QuantizedEmbedding(3, 4, dtype=torch.int8), TypeError, "dtype must be"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

"""The quantized lookup, which decodes only the rows that are asked for."""

import torch
from torch import Tensor

from tpembed._dtypes import math_dtype
from tpembed.ops import _dispatch
from tpembed.ops._checks import FLOAT_DTYPES, check_ids, check_in_range, check_padding, check_same_device
from tpembed.ops._dispatch import operator
from tpembed.ops.lookup._packing import as_packed_bytes, decode, unpacked_width
from tpembed.ops.lookup._rows import kernels, take_rows


def dequant_embedding(
    ids: Tensor, table: Tensor, *, layout: str, padding_idx: int | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """The rows of a packed table, decoded into `dtype`, which is fp32 by default. See `QuantizedEmbedding`."""
    table = as_packed_bytes(table, layout)
    check_padding(padding_idx, len(table))
    return dequantize(ids, table, layout, 0, len(table), padding_idx, output_dtype(dtype))


def output_dtype(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype}")
    return dtype or torch.float32


def dequantize(
    ids: Tensor, shard: Tensor, layout: str, start: int, vocab_size: int, padding_idx: int | None, dtype: torch.dtype
) -> Tensor:
    """Look up and decode `ids` in this rank's shard. Ids of other shards give zeros."""
    check_ids("ids", ids)
    if shard.dtype != torch.uint8:
        raise TypeError(f"the table must be uint8, not {shard.dtype}")
    check_same_device("ids", ids, "the table", shard)
    return _decode_rows(ids, shard, layout, dtype, start, vocab_size, -1 if padding_idx is None else padding_idx)


def _empty_output(ids: Tensor, shard: Tensor, layout: str, dtype: torch.dtype, *_: int) -> Tensor:
    return shard.new_empty((*ids.shape, unpacked_width(shard.shape[1], layout)), dtype=dtype)


@operator("decode_rows", fake=_empty_output)
def _decode_rows(
    ids: Tensor, shard: Tensor, layout: str, dtype: torch.dtype, start: int, vocab_size: int, padding_id: int
) -> Tensor:
    if not ids.is_cuda:
        check_in_range("id", ids, (ids >= 0) & (ids < vocab_size), vocab_size)
    out = _empty_output(ids, shard, layout, dtype)
    if _dispatch.uses_kernels(shard):
        return kernels("gather").gather_rows(ids, shard, out, start, vocab_size, layout=layout, padding_id=padding_id)
    ids = ids.reshape(-1).long()
    # A row of zero bytes decodes to zeros in every layout.
    rows = take_rows(shard, (ids - start).where(ids != padding_id, -1))
    return out.copy_(decode(rows, layout, math_dtype(dtype)).view(out.shape))

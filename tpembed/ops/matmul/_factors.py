"""LoRA's factors, packed so that all the adapters of one matmul are one pair of thin matrices.

The `a` matrices of joined projections are stacked, and their `b` matrices lie along a diagonal. A rank packs only the
features that it computes with, so it gets only a part of each factor's gradient. Those parts are summed in the
all-reduce that the block's input needs anyway.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tpembed.distributed._collectives import CopyToShards, refuse_second_derivative, sum_in_buckets
from tpembed.distributed._layout import Layout
from tpembed.distributed._redistribution import Spans
from tpembed.ops import _dispatch
from tpembed.ops._dispatch import needs_grad, operator
from tpembed.ops.matmul._alignment import ALIGNMENT

Tensor = torch.Tensor
# Takes a shape and a device, and returns which elements dropout keeps.
DrawMask = Callable[[tuple[int, int], torch.device], Tensor]


class Adapter(NamedTuple):
    """It adds `scale * (x * mask) @ a.T @ b.T` to a projection's output. Both factors are whole."""

    a: Tensor
    b: Tensor
    scale: float
    draw_mask: DrawMask | None = None


class Projection(NamedTuple):
    """A projection's adapters, and which of its features this rank computes with."""

    adapters: Sequence[Adapter]
    inputs: Spans
    outputs: Spans


class Matmul(NamedTuple):
    """Projections of one input. The sizes are those of the operands, which may be padded."""

    projections: Sequence[Projection]
    in_features: int
    # For each projection.
    out_features: Sequence[int]
    # The packed rank is padded to a multiple of this.
    multiple: int = ALIGNMENT
    # If set, each span of a projection's outputs is padded to this many features.
    span_width: int = 0


class Factors(NamedTuple):
    """One matmul's adapters: `a` is `[rank, in_features]`, times the scales, and `b` is `[out_features, rank]`."""

    a: Tensor
    b: Tensor
    # Where each adapter starts within the rank, and where the last ends.
    bounds: list[int]
    draws: list[DrawMask | None]

    def draw_masks(self, tokens: int) -> list[Tensor | None]:
        """One for each adapter, or an empty list if none has dropout."""
        masks = [None if draw is None else draw((tokens, self.a.shape[1]), self.a.device) for draw in self.draws]
        return masks if any(mask is not None for mask in masks) else []


def enter(x: Tensor, matmuls: Sequence[Matmul], layout: Layout) -> tuple[Tensor, list[Factors]]:
    """Enter a block with its input, which is in the dtype of compute, and the adapters of its matmuls."""
    factors: list[Tensor] = []
    sizes: list[int] = []
    scales, pieces, all_bounds = [], [], []
    for matmul in matmuls:
        bounds = [0]
        for adapter in (each for projection in matmul.projections for each in projection.adapters):
            bounds.append(bounds[-1] + _rounded_up(adapter.a.shape[0], ALIGNMENT))
        rank, width, height = _rounded_up(bounds[-1], matmul.multiple), matmul.in_features, sum(matmul.out_features)
        a_start, top, number = sum(sizes), 0, 0
        b_start = a_start + rank * width
        for projection, rows in zip(matmul.projections, matmul.out_features, strict=True):
            for adapter in projection.adapters:
                pieces += _pieces(len(factors), projection.inputs, a_start + bounds[number] * width, 1, width)
                first = b_start + top * rank + bounds[number]
                pieces += _pieces(len(factors) + 1, projection.outputs, first, rank, rank, matmul.span_width)
                factors += (adapter.a, adapter.b)
                scales.append(adapter.scale)
                number += 1
            top += rows
        sizes += (rank * width, height * rank)
        all_bounds.append((bounds, rank))

    sums_input = layout.size > 1 and needs_grad(x)
    packing = _Packing(scales, pieces, sum(sizes), x.dtype, layout)
    if needs_grad(*factors):
        packed, *copies = _Enter.apply(packing, x if sums_input else None, *factors)
    else:
        packed, copies = packing.pack(factors), CopyToShards.apply(layout, x) if sums_input else []
    matrices, results = packed.split_with_sizes(sizes), []
    for index, (matmul, (bounds, rank)) in enumerate(zip(matmuls, all_bounds, strict=True)):
        a = matrices[2 * index].view(rank, matmul.in_features)
        b = matrices[2 * index + 1].view(sum(matmul.out_features), rank)
        results.append(Factors(a, b, bounds, [each.draw_mask for it in matmul.projections for each in it.adapters]))
    return copies[0] if copies else x, results


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _pieces(factor: int, spans: Spans, offset: int, step: int, stride: int, span_width: int = 0) -> list[int]:
    """Five numbers for each span: the factor, the span, and its place and row stride in the packed buffer."""
    numbers = []
    for start, length in spans:
        numbers += [factor, start, length, offset, stride]
        offset += (span_width or length) * step
    return numbers


class _Packing(NamedTuple):
    scales: list[float]
    pieces: list[int]
    size: int
    dtype: torch.dtype
    layout: Layout

    def pack(self, factors: Sequence[Tensor]) -> Tensor:
        return _pack(self.scaled(factors), self.pieces, self.size, self.dtype)

    def scaled(self, factors: Sequence[Tensor]) -> list[Tensor]:
        """Factors alternate between `a` and `b`."""
        scaled = list(factors)
        scaled[::2] = torch._foreach_mul(scaled[::2], self.scales)
        return scaled


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packing: _Packing, *tensors: Any) -> tuple[Tensor, ...]:
        x, *factors = tensors
        ctx.packing, ctx.dtype = packing, factors[0].dtype
        ctx.shapes = [size for factor in factors for size in factor.shape]
        packed = packing.pack(factors)
        return (packed,) if x is None else (packed, x.view_as(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *grad_x: Any) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a tpembed layer")
        packing, shapes = ctx.packing, ctx.shapes
        if packing.layout.size == 1:
            whole = _unpack(grad, packing.pieces, shapes, ctx.dtype)
        else:
            # In the input's dtype, so that one all-reduce takes both.
            parts = _unpack(grad, packing.pieces, shapes, packing.dtype)
            *grad_x, whole = sum_in_buckets([*grad_x, parts], packing.layout)  # type: ignore[assignment]
        return None, grad_x[0] if grad_x else None, *packing.scaled(_matrices(whole.to(ctx.dtype), shapes))


def _matrices(flat: Tensor, shapes: list[int]) -> list[Tensor]:
    parts = flat.split_with_sizes(_sizes(shapes))
    return [part.view(shapes[2 * index], shapes[2 * index + 1]) for index, part in enumerate(parts)]


def _sizes(shapes: list[int]) -> list[int]:
    return [rows * columns for rows, columns in zip(shapes[::2], shapes[1::2], strict=True)]


@functools.cache
def _places(pieces: tuple[int, ...], shapes: tuple[int, ...]) -> tuple[tuple[int, int, int, int, int, int], ...]:
    """Each piece's shape, its offset and row stride among the whole factors, and those in the packed buffer."""
    starts, found = [0, *accumulate(_sizes(list(shapes)))], []
    for first in range(0, len(pieces), 5):
        factor, start, length, offset, stride = pieces[first : first + 5]
        rows, columns = shapes[2 * factor : 2 * factor + 2]
        # The spans of `a` are columns, and those of `b` are rows.
        height, width, skipped = (length, columns, start * columns) if factor % 2 else (rows, length, start)
        if height and width:
            found.append((height, width, starts[factor] + skipped, columns, offset, stride))
    return tuple(found)


def _copy(whole: Tensor, packed: Tensor, pieces: list[int], shapes: list[int], unpacks: bool) -> None:
    places = _places(tuple(pieces), tuple(shapes))
    if _dispatch.uses_kernels(whole):
        from tpembed_kernels.matmul.pieces import copy_pieces

        return copy_pieces(whole, packed, places, unpacks)
    for height, width, start, step, offset, stride in places:
        piece = whole[start:].as_strided((height, width), (step, 1))
        place = packed[offset:].as_strided((height, width), (stride, 1))
        piece.copy_(place) if unpacks else place.copy_(piece)


@operator("pack_factors", fake=lambda factors, _, size, dtype: factors[0].new_empty(size, dtype=dtype))
def _pack(factors: list[Tensor], pieces: list[int], size: int, dtype: torch.dtype) -> Tensor:
    packed, shapes = factors[0].new_zeros(size, dtype=dtype), [size for each in factors for size in each.shape]
    _copy(torch._utils._flatten_dense_tensors(factors), packed, pieces, shapes, unpacks=False)
    return packed


@operator("unpack_factors", fake=lambda packed, _, shapes, dtype: packed.new_empty(sum(_sizes(shapes)), dtype=dtype))
def _unpack(packed: Tensor, pieces: list[int], shapes: list[int], dtype: torch.dtype) -> Tensor:
    """The whole factors one after another, with zeros for the other ranks' features."""
    whole = packed.new_zeros(sum(_sizes(shapes)), dtype=dtype)
    _copy(whole, packed.contiguous(), pieces, shapes, unpacks=True)
    return whole

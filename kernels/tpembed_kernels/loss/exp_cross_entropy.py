"""Cross-entropy with no separate pass over the logits: the small kernels that run before and after `exp_matmul`.

bf16 has fp32's range, so `exp(logit - reference)` can be stored before the row's maximum is known. The reference is
one of the row's own logits plus _HEADROOM, so the row cannot underflow. If a logit exceeds the reference by more than
_EXCESS, the matmul runs again with the true maximum. The stored row is then the gradient up to a per-token factor,
which is applied to the small matrices of the two backward matmuls instead.
"""

import torch
import triton
import triton.language as tl

from tpembed_kernels.loss.exp_matmul import TILE_COLS, exp_matmul
from tpembed_kernels.loss.logit_transform import transform_factors, transform_logits
from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import block_width, ceil_div

_HEADROOM = tl.constexpr(45.0)
_EXCESS = tl.constexpr(15.0)
# A floor on the factor keeps the label's entry finite. It adds at most exp(_EXCESS) times this to a probability.
_SMALLEST_FACTOR = tl.constexpr(4e-18)


@triton.jit(do_not_specialize=["bar"], do_not_specialize_on_alignment=["columns_ptr", "label_logit_ptr"])
def _reference_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    label_logit_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    wanted_ptr: tl.tensor,
    count_ptr: tl.tensor,
    bar: tl.int64,
    width: int,
    depth: int,
    inner: tl.float64,
    outer: tl.float64,
    CAPPED: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.load(columns_ptr + token)
    owned = (column >= 0) & (column < width)
    row = tl.where(owned, column, 0).to(tl.int64)
    products = tl.zeros((BLOCK_DEPTH,), tl.float32)
    for first in range(0, depth, BLOCK_DEPTH):
        dims = first + tl.arange(0, BLOCK_DEPTH)
        x = tl.load(x_ptr + token * depth + dims, mask=dims < depth, other=0.0).to(tl.float32)
        products += x * tl.load(weight_ptr + row * depth + dims, mask=dims < depth, other=0.0).to(tl.float32)
    logit, slope = transform_logits(tl.sum(products), inner, outer, CAPPED)
    tl.store(label_logit_ptr + token, tl.where(owned, logit, 0.0))
    tl.store(reference_ptr + token, logit + _HEADROOM)
    tl.store(slope_ptr + token, slope)
    if token == 0:
        tl.store(wanted_ptr, 1 if count_ptr is None else (tl.load(count_ptr) > bar).to(tl.int32))
        tl.store(wanted_ptr + 1, 0)


@triton.jit(do_not_specialize=["tokens"])
def _total_kernel(
    sums_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    others_ptr: tl.tensor,
    wanted_ptr: tl.tensor,
    tokens: int,
    tiles_across: int,
    ATTEMPT: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    if tl.load(wanted_ptr + ATTEMPT) != 0:
        token = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        reference = tl.load(reference_ptr + token, mask=token < tokens, other=0.0)
        sums = tl.zeros((BLOCK_TILES, BLOCK_ROWS), tl.float32)
        maxima = tl.full((BLOCK_TILES, BLOCK_ROWS), float("-inf"), tl.float32)
        for first in range(0, tiles_across, BLOCK_TILES):
            tile = first + tl.arange(0, BLOCK_TILES)[:, None]
            mask = (tile < tiles_across) & (token < tokens)[None, :]
            offsets = tile * tokens + token[None, :]
            sums += tl.load(sums_ptr + offsets, mask=mask, other=0.0)
            maxima = tl.maximum(maxima, tl.load(maxima_ptr + offsets, mask=mask, other=float("-inf")))
        tl.store(others_ptr + token, reference + tl.log(tl.sum(sums, axis=0)), mask=token < tokens)
        if ATTEMPT == 0:
            largest = tl.max(maxima, axis=0)
            too_large = largest > reference + _EXCESS
            tl.store(reference_ptr + token, largest, mask=too_large)
            if tl.max(too_large.to(tl.int32)) != 0:
                tl.store(wanted_ptr + 1, 1)


@triton.jit(do_not_specialize=["tokens"])
def _tile_summary_kernel(
    sums_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    tokens: int,
    tiles_across: int,
    BLOCK_TILES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    present = token < tokens
    size = tl.cast(tokens, tl.int64) * tiles_across
    sums = tl.zeros((BLOCK_TILES, BLOCK_ROWS), tl.float32)
    moments = tl.zeros((BLOCK_TILES, BLOCK_ROWS), tl.float32)
    totals = tl.zeros((BLOCK_TILES, BLOCK_ROWS), tl.float32)
    places = tl.zeros((BLOCK_TILES, BLOCK_ROWS), tl.float32)
    maxima = tl.full((BLOCK_TILES, BLOCK_ROWS), float("-inf"), tl.float32)
    for first in range(0, tiles_across, BLOCK_TILES):
        tile = first + tl.arange(0, BLOCK_TILES)[:, None]
        mask = (tile < tiles_across) & present[None, :]
        offsets = tile * tokens + token[None, :]
        sums += tl.load(sums_ptr + offsets, mask=mask, other=0.0)
        tile_maxima = tl.load(maxima_ptr + offsets, mask=mask, other=float("-inf"))
        places = tl.where(tile_maxima > maxima, tl.load(maxima_ptr + size + offsets, mask=mask, other=0.0), places)
        maxima = tl.maximum(maxima, tile_maxima)
        moments += tl.load(maxima_ptr + 2 * size + offsets, mask=mask, other=0.0)
        totals += tl.load(maxima_ptr + 3 * size + offsets, mask=mask, other=0.0)
    others = tl.load(statistics_ptr + token, mask=present, other=0.0)
    exp_sum, largest = tl.sum(sums, axis=0), tl.max(maxima, axis=0)
    entropy = tl.where(exp_sum == 0, 0.0, others - tl.sum(moments, axis=0) / exp_sum)
    place = tl.min(tl.where(maxima == largest[None, :], places, float("inf")), axis=0)
    tl.store(statistics_ptr + 2 * tokens + token, tl.sum(totals, axis=0), mask=present)
    tl.store(statistics_ptr + 3 * tokens + token, entropy, mask=present)
    tl.store(statistics_ptr + 4 * tokens + token, largest, mask=present)
    tl.store(statistics_ptr + 5 * tokens + token, place, mask=present)


@triton.jit(do_not_specialize=["tokens"])
def _factor_kernel(
    exps_ptr: tl.tensor,
    x_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    scaled_x_ptr: tl.tensor,
    tokens: int,
    width: int,
    depth: int,
    exps_stride: int,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.load(columns_ptr + token)
    logsumexp = tl.load(terms_ptr + token)
    gain = tl.load(terms_ptr + token + tokens)
    at_label = tl.load(terms_ptr + token + 2 * tokens) * tl.load(slope_ptr + token)
    factor = gain * tl.exp(tl.load(reference_ptr + token) - logsumexp)
    if (column >= 0) & (column < width):
        factor = tl.where(tl.abs(factor) < _SMALLEST_FACTOR, _SMALLEST_FACTOR, factor)
        entry = (at_label / factor).to(exps_ptr.dtype.element_ty)
        tl.store(exps_ptr + token * exps_stride + column, entry)
        # The label's entry is the largest, so adjust the factor to cancel that entry's rounding error.
        factor = tl.where(tl.abs(entry.to(tl.float32)) > 1e-30, at_label / entry.to(tl.float32), factor)
    factor *= tl.load(terms_ptr + token + 3 * tokens)
    tl.store(factors_ptr + token, factor)
    if scaled_x_ptr is not None:
        for first in range(0, depth, BLOCK_DEPTH):
            dims = first + tl.arange(0, BLOCK_DEPTH)
            x = tl.load(x_ptr + token * depth + dims, mask=dims < depth, other=0.0).to(tl.float32)
            tl.store(scaled_x_ptr + token * depth + dims, x * factor, mask=dims < depth)


class Exponentials:
    """Computes and holds one chunk's exponentials. `x` and `weight` must be contiguous, with 16-byte aligned rows."""

    def __init__(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        out: torch.Tensor | None,
        columns: torch.Tensor,
        scale: float,
        softcap: float | None,
        only_above: tuple[torch.Tensor, int] | None = None,
        summarize: bool = False,
    ) -> None:
        """With `only_above=(count, bar)`, the matmul runs only if `count`, a tensor on the device, exceeds `bar`."""
        (tokens, depth), width = x.shape, weight.shape[0]
        self._x, self._out, self._columns = x, out, columns
        self._block_depth = block_width(depth, 4096)
        #: The first two rows of what `summary.logit_summary` returns, or with `summarize` the first six.
        self.statistics = x.new_empty((6 if summarize else 2, tokens), dtype=torch.float32)
        self._reference, self._slope = (x.new_empty(tokens, dtype=torch.float32) for _ in range(2))
        tiles = (ceil_div(width, TILE_COLS), tokens)
        partials = [x.new_empty(shape, dtype=torch.float32) for shape in (tiles, (4, *tiles) if summarize else tiles)]
        wanted = x.new_empty(2, dtype=torch.int32)
        launch(
            _reference_kernel,
            tokens,
            x.device,
            *(x, weight, columns, self.statistics[1], self._reference, self._slope, wanted),
            *(only_above or (None, 0)),
            *(width, depth),
            *transform_factors(scale, softcap),
            CAPPED=softcap is not None,
            BLOCK_DEPTH=self._block_depth,
        )
        for attempt in range(2):
            exp_matmul(x, weight, out, columns, self._reference, partials, wanted[attempt], scale, softcap)
            launch(
                _total_kernel,
                ceil_div(tokens, 16),
                x.device,
                *(*partials, self._reference, self.statistics, wanted, tokens, len(partials[0])),
                ATTEMPT=attempt,
                BLOCK_TILES=128,
                BLOCK_ROWS=16,
            )
        if summarize:
            launch(
                _tile_summary_kernel,
                ceil_div(tokens, 16),
                x.device,
                *(*partials, self.statistics, tokens, len(partials[0])),
                BLOCK_TILES=64,
                BLOCK_ROWS=16,
            )

    def factor_gradient(self, terms: torch.Tensor, scale_x: bool) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Make `factors[:, None] * out` the logits' gradient. Returns `factors[:, None] * x` if asked, and `factors`.

        `terms` is as for `cross_entropy.logits_to_gradient`, with no uniform part.
        """
        assert self._out is not None
        tokens, depth = self._x.shape
        factors = torch.empty_like(self._slope)
        scaled_x = torch.empty_like(self._x) if scale_x else None
        launch(
            _factor_kernel,
            tokens,
            self._x.device,
            *(self._out, self._x, self._columns, self._reference, self._slope, terms, factors, scaled_x),
            *(tokens, self._out.shape[1], depth, self._out.stride(0)),
            BLOCK_DEPTH=self._block_depth,
        )
        return scaled_x, factors

"""The fused loss's one sweep over the tokens, a chunk at a time: losses, and gradients as far as they are wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tpembed._dtypes import gradient_dtype, math_dtype
from tpembed.ops._census import Census
from tpembed.ops._checks import check_in_range
from tpembed.ops._dispatch import operator
from tpembed.ops._logit_chunks import Head, stored_logits_chunk
from tpembed.ops._loss_terms import loss_terms
from tpembed.ops._products import fits_epilogue_kernels, product_into

Tensor = torch.Tensor

# The most that one chunk's logits may take. The CPU path makes several fp32 temporaries of that shape.
SCRATCH_BYTES = {"cuda": 1200 << 20, "cpu": 32 << 20}
# Summing more chunks than this in 16 bits would lose more precision than dense PyTorch does.
_MOST_CHUNKS_IN_16_BITS = 2


def chunk_tokens(x: Tensor, longest_shard: int, chosen: int | None = None) -> int:
    """Tokens a chunk. It follows the longest shard, because the ranks must cut at the same places."""
    # A chunk holds its scaled inputs and, if its tokens were chosen, copies of their inputs and gradients.
    tokens, copies = (len(x), 1) if chosen is None else (chosen, 3)
    fitting = max(SCRATCH_BYTES[x.device.type] // ((_padded(longest_shard) + copies * x.shape[1]) * x.itemsize), 1)
    tile = 128 if fitting >= 128 else 1
    chunks = max(-(-tokens // (fitting // tile * tile)), 1)
    return max(-(-tokens // (chunks * tile)), 1) * tile


def _padded(columns: int) -> int:
    """A row stride that keeps the products on their fastest kernels."""
    return -(-columns // 64) * 64


def _empty_results(x: Tensor, weight: Tensor, wanted: list[bool], weight_dtype: torch.dtype) -> list[Tensor]:
    wants_x, wants_weight, wants_bias = wanted
    wide = math_dtype(x.dtype)
    return [
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(x.shape if wants_x else 0),
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(weight.shape if wants_weight else 0, dtype=weight_dtype),
        x.new_empty(weight.shape[0] if wants_bias else 0, dtype=wide),
    ]


def _fake_sweep(x: Tensor, weight: Tensor, bias: Any, labels: Any, _: Any, wanted: list[bool], *__: Any) -> Any:
    return _empty_results(x, weight, wanted, gradient_dtype(x.dtype, weight.dtype))


@operator("cross_entropy_sweep", fake=_fake_sweep)
def sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    wanted: list[bool],
    start: int,
    vocab_size: int,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
    group_name: str | None,
) -> list[Tensor]:
    """Each token's loss, and this shard's part of the gradients of `(losses * token_weights).sum()`.

    Returns the losses; the input's gradient as a matrix and a factor for each of its rows; and the weight's and the
    bias's gradients. `wanted` says which of input, weight and bias need one. `token_weights` is 0 for ignored tokens.
    """
    counted = labels != ignore_index
    check_in_range("label", labels, (labels.clamp(0, vocab_size - 1) == labels) | ~counted, vocab_size)
    # Operators take no process group, so it travels by name, as in PyTorch's functional collectives.
    group = None if group_name is None else dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    longest_shard = -(-vocab_size // (1 if group is None else group.size()))
    head = Head(weight.to(x.dtype), None if bias is None else bias.to(x.dtype), logit_scale, softcap)
    job = _Job(
        x,
        head,
        columns=labels - start if start else labels.contiguous(),
        weights=x.new_zeros(len(x), dtype=math_dtype(x.dtype)) if token_weights is None else token_weights.contiguous(),
        wanted=wanted,
        weight_dtype=gradient_dtype(x.dtype, weight.dtype),
        in_epilogue=bias is None and label_smoothing == 0 and fits_epilogue_kernels(x, head.weight),
        longest_shard=longest_shard,
        find_terms=partial(loss_terms, group, vocab_size, label_smoothing, z_loss),
    )
    census = Census.where_it_may_pay(counted, longest_shard * x.shape[1])
    results = job.run(None, census)
    if census is not None and not results:
        results = job.run(census.counted_tokens(), None)
    return [results[0].where(counted, 0), *results[1:]]


@dataclass(frozen=True)
class _Job:
    x: Tensor
    head: Head
    columns: Tensor
    weights: Tensor
    wanted: list[bool]
    weight_dtype: torch.dtype
    in_epilogue: bool
    longest_shard: int
    find_terms: Callable[[Tensor, Tensor], Tensor]

    def run(self, chosen: Tensor | None, census: Census | None) -> list[Tensor]:
        """Over the `chosen` tokens, or all. Returns nothing if `census` finds that tokens should be left out."""
        count = len(self.x if chosen is None else chosen)
        step = chunk_tokens(self.x, self.longest_shard, None if chosen is None else count)
        results = self._start_results(count, step)
        keeps_logits = any(self.wanted) or not self.in_epilogue
        buffer = self.x.new_empty((min(step, count), _padded(len(self.head.weight)) if keeps_logits else 0))
        for first in range(0, count, step):
            tokens = slice(first, first + step) if chosen is None else chosen[first : first + step]
            scratch = buffer[: count - first, : len(self.head.weight)]
            chunk = self._multiply(tokens, scratch, None if first else census)
            if chunk is None:
                return []
            terms = self.find_terms(chunk.statistics, self.weights[tokens])
            results[0][tokens] = terms[5]
            if any(self.wanted):
                self._add_gradients(results, chunk, terms[:5], tokens, scratch, accumulate=first > 0)
            del chunk
        return [*results[:3], results[3].to(self.weight_dtype), results[4]]

    def _start_results(self, count: int, step: int) -> list[Tensor]:
        sum_dtype = self.weight_dtype if count <= _MOST_CHUNKS_IN_16_BITS * step else math_dtype(self.x.dtype)
        results = _empty_results(self.x, self.head.weight, self.wanted, sum_dtype)
        _, grad_x, row_factors, grad_weight, grad_bias = results
        row_factors.fill_(1)
        grad_bias.zero_()
        if count < len(self.x):
            grad_x.zero_()
        if count == 0:
            grad_weight.zero_()
        return results

    def _multiply(self, tokens: Tensor | slice, scratch: Tensor, census: Census | None) -> Any:
        x, columns, head = self.x[tokens], self.columns[tokens], self.head
        if not self.in_epilogue:
            return None if census and census.leaves_out() else stored_logits_chunk(x, head, columns, scratch)
        from tpembed_kernels.exp_cross_entropy import Exponentials

        # The device skips this product if it is in vain, and otherwise works on it while the host waits for the count.
        only_above = (census.total, census.most) if census else None
        out = scratch if any(self.wanted) else None
        chunk = Exponentials(x, head.weight, out, columns, head.logit_scale, head.softcap, only_above)
        return None if census and census.leaves_out() else chunk

    def _add_gradients(
        self,
        results: list[Tensor],
        chunk: Any,
        terms: Tensor,
        tokens: Tensor | slice,
        scratch: Tensor,
        accumulate: bool,
    ) -> None:
        wants_x, wants_weight, wants_bias = self.wanted
        _, grad_x, row_factors, grad_weight, grad_bias = results
        if self.in_epilogue:
            x, row_factors[tokens] = chunk.factor_gradient(terms, wants_weight)
        else:
            x = chunk.x
            chunk.to_gradient(terms)
        if wants_x and isinstance(tokens, slice):
            product_into(grad_x[tokens], scratch, self.head.weight)
        elif wants_x:
            grad_x[tokens] = product_into(grad_x.new_empty((len(scratch), grad_x.shape[1])), scratch, self.head.weight)
        if wants_weight:
            product_into(grad_weight, scratch.T, x, accumulate)
        if wants_bias:
            grad_bias += scratch.sum(0, dtype=grad_bias.dtype)

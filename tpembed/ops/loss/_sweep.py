"""The one sweep over the logits, a chunk of tokens at a time. It gives an objective's losses and their gradients."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist

from tpembed._dtypes import gradient_dtype, math_dtype
from tpembed.distributed._collectives import all_gather
from tpembed.ops.loss._chunks import Chunk, EpilogueChunk, Head, Statistics, Terms, stored_logits_chunk
from tpembed.ops.loss._objectives import Objective
from tpembed.ops.loss._token_count import TokenCount
from tpembed.ops.matmul._alignment import padded
from tpembed.ops.matmul._gemm import fits_epilogue_kernels, matmul_into

Tensor = torch.Tensor

# The most that one chunk's logits may take. The CPU path makes several fp32 temporaries of that shape.
SCRATCH_BYTES = {"cuda": 1200 << 20, "cpu": 32 << 20}
# Summing more chunks than this in 16 bits would lose more precision than dense PyTorch does.
_MOST_CHUNKS_IN_16_BITS = 2


class Wanted(NamedTuple):
    """Which gradients to compute."""

    x: bool = False
    weight: bool = False
    bias: bool = False


class Results(NamedTuple):
    """Each token's loss, and this shard's part of the gradients. One that is not wanted is empty."""

    losses: Tensor
    # The input's gradient is `grad_x * row_factors[:, None]`.
    grad_x: Tensor
    row_factors: Tensor
    grad_weight: Tensor
    grad_bias: Tensor

    @classmethod
    def empty(cls, x: Tensor, weight: Tensor, wanted: Wanted, weight_dtype: torch.dtype) -> "Results":
        wide = math_dtype(x.dtype)
        return cls(
            losses=x.new_empty(x.shape[0], dtype=wide),
            grad_x=x.new_empty(x.shape if wanted.x else 0),
            row_factors=x.new_empty(x.shape[0], dtype=wide),
            grad_weight=x.new_empty(weight.shape if wanted.weight else 0, dtype=weight_dtype),
            grad_bias=x.new_empty(weight.shape[0] if wanted.bias else 0, dtype=wide),
        )


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The gradients are those of `(losses * token_weights).sum()`."""

    # A contiguous matrix with a row for each token, in the dtype of compute.
    x: Tensor
    head: Head
    objective: Objective
    # Each token's label as a column of this shard. It lies outside the shard if another one has the label.
    columns: Tensor
    # Whether each token's label counts. The others get a loss of 0, and must have a weight of 0.
    counted: Tensor
    token_weights: Tensor
    wanted: Wanted
    # The ranks that hold the other shards, and the most rows that any of them has.
    group: dist.ProcessGroup | None
    longest_shard: int

    def run(self) -> Results:
        count = TokenCount.if_worthwhile(self.counted, self.longest_shard * self.x.shape[1])
        results = self._over(None, count)
        if results is None:
            assert count is not None
            results = self._over(count.counted_tokens(), None)
        assert results is not None
        grad_weight = results.grad_weight.to(self._weight_dtype)
        return results._replace(losses=results.losses.where(self.counted, 0), grad_weight=grad_weight)

    @property
    def _weight_dtype(self) -> torch.dtype:
        return gradient_dtype(self.x.dtype, self.head.weight.dtype)

    @cached_property
    def _cast_head(self) -> Head:
        weight, bias, dtype = self.head.weight, self.head.bias, self.x.dtype
        return self.head._replace(weight=weight.to(dtype), bias=None if bias is None else bias.to(dtype))

    @cached_property
    def _in_epilogue(self) -> bool:
        plain = self.head.bias is None and not self.objective.needs_logit_sum
        return plain and fits_epilogue_kernels(self.x, self._cast_head.weight)

    def _over(self, chosen: Tensor | None, count: TokenCount | None) -> Results | None:
        """Sweep the `chosen` tokens, or all. Returns `None` if `count` turns out to leave tokens out."""
        total, width = len(self.x if chosen is None else chosen), len(self.head.weight)
        step = chunk_tokens(self.x, self.longest_shard, None if chosen is None else total)
        results = self._start_results(total, step)
        keeps_logits = any(self.wanted) or not self._in_epilogue
        buffer = self.x.new_empty((min(step, total), padded(width) if keeps_logits else 0))
        for first in range(0, total, step):
            tokens = slice(first, first + step) if chosen is None else chosen[first : first + step]
            scratch = buffer[: total - first, :width]
            chunk = self._chunk(tokens, scratch, None if first else count)
            if chunk is None:
                return None
            terms = self.objective.terms(self._from_all_shards(chunk.statistics), self.token_weights[tokens])
            results.losses[tokens] = terms[Terms._fields.index("loss")]
            if any(self.wanted):
                self._add_gradients(results, chunk, terms, tokens, scratch, accumulate=first > 0)
            del chunk
        return results

    def _start_results(self, total: int, step: int) -> Results:
        sum_dtype = self._weight_dtype if total <= _MOST_CHUNKS_IN_16_BITS * step else math_dtype(self.x.dtype)
        results = Results.empty(self.x, self.head.weight, self.wanted, sum_dtype)
        results.row_factors.fill_(1)
        results.grad_bias.zero_()
        if total < len(self.x):
            results.grad_x.zero_()
        if total == 0:
            results.grad_weight.zero_()
        return results

    def _chunk(self, tokens: Tensor | slice, scratch: Tensor, count: TokenCount | None) -> Chunk | None:
        x, columns, head = self.x[tokens], self.columns[tokens], self._cast_head
        if not self._in_epilogue:
            return None if count and count.leaves_out() else stored_logits_chunk(x, head, columns, scratch)
        # The device skips this matmul if it is in vain, and otherwise works on it while the host waits for the count.
        only_above = (count.total, count.most) if count else None
        chunk = EpilogueChunk(x, head, columns, scratch if any(self.wanted) else None, only_above)
        return None if count and count.leaves_out() else chunk

    def _from_all_shards(self, statistics: Tensor) -> Tensor:
        if not self.objective.needs_logit_sum:
            statistics = statistics[: Statistics._fields.index("logit_sum")]
        return statistics[None] if self.group is None else all_gather(statistics, self.group, self.group.size())

    def _add_gradients(
        self, results: Results, chunk: Chunk, terms: Tensor, tokens: Tensor | slice, scratch: Tensor, accumulate: bool
    ) -> None:
        factored, weight, grad_x = chunk.to_gradient(terms, self.wanted.weight), self._cast_head.weight, results.grad_x
        if factored.row_factors is not None:
            results.row_factors[tokens] = factored.row_factors
        if self.wanted.x and isinstance(tokens, slice):
            matmul_into(grad_x[tokens], scratch, weight)
        elif self.wanted.x:
            grad_x[tokens] = matmul_into(grad_x.new_empty((len(scratch), grad_x.shape[1])), scratch, weight)
        if self.wanted.weight:
            matmul_into(results.grad_weight, scratch.T, factored.x, accumulate)
        if self.wanted.bias:
            results.grad_bias.add_(scratch.sum(0, dtype=results.grad_bias.dtype))


def chunk_tokens(x: Tensor, longest_shard: int, chosen: int | None = None) -> int:
    """The number of tokens in a chunk. It follows the longest shard, because the ranks must cut at the same places."""
    # A chunk holds its scaled inputs and, if its tokens were chosen, copies of their inputs and gradients.
    tokens, copies = (len(x), 1) if chosen is None else (chosen, 3)
    fitting = max(SCRATCH_BYTES[x.device.type] // ((padded(longest_shard) + copies * x.shape[1]) * x.itemsize), 1)
    tile = 128 if fitting >= 128 else 1
    chunks = max(-(-tokens // (fitting // tile * tile)), 1)
    return max(-(-tokens // (chunks * tile)), 1) * tile

"""The one sweep over the logits, a chunk of tokens at a time. It gives an objective's losses and their gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from tpembed._dtypes import gradient_dtype, math_dtype
from tpembed.distributed._collectives import all_gather
from tpembed.ops.loss._chunks import Factored, Head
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
    # Whatever else the objective tells of each token, with a column for each.
    report: Tensor
    # The input's gradient is `grad_x * row_factors[:, None]`.
    grad_x: Tensor
    row_factors: Tensor
    grad_weight: Tensor
    grad_bias: Tensor

    @classmethod
    def empty(cls, x: Tensor, weight: Tensor, wanted: Wanted, weight_dtype: torch.dtype, report_rows: int) -> "Results":
        wide = math_dtype(x.dtype)
        return cls(
            losses=x.new_empty(x.shape[0], dtype=wide),
            report=x.new_empty((report_rows, x.shape[0]), dtype=wide),
            grad_x=x.new_empty(x.shape if wanted.x else 0),
            row_factors=x.new_empty(x.shape[0], dtype=wide),
            grad_weight=x.new_empty(weight.shape if wanted.weight else 0, dtype=weight_dtype),
            grad_bias=x.new_empty(weight.shape[0] if wanted.bias else 0, dtype=wide),
        )


def fake_results(x: Tensor, weight: Tensor, wanted: list[bool], report_rows: int) -> list[Tensor]:
    """For tracing: tensors shaped as those that a sweep's operator returns."""
    return list(Results.empty(x, weight, Wanted(*wanted), gradient_dtype(x.dtype, weight.dtype), report_rows))


class Work(NamedTuple):
    """One chunk of tokens, as an objective gets it."""

    # Which of the sweep's tokens these are, and their inputs and weights.
    tokens: Tensor | slice
    x: Tensor
    weights: Tensor
    head: Head
    # For the logits, and then their gradient. In the epilogue it is `None` unless gradients are wanted.
    scratch: Any
    in_epilogue: bool
    only_above: tuple[Tensor, int] | None
    group: dist.ProcessGroup | None


class Outcome(NamedTuple):
    losses: Tensor | float
    report: Tensor | None
    # Leaves the logits' gradient in the scratch matrix. Its argument is whether the weight's gradient is wanted.
    to_gradient: Callable[[bool], Factored]


class Objective(Protocol):
    """What a loss computes from one chunk's logits. The sweep does the rest."""

    @property
    def report_rows(self) -> int:
        """The number of rows in each `Outcome.report`."""

    @property
    def fits_epilogue(self) -> bool:
        """Whether an `EpilogueChunk`, which never stores the logits, is enough for it."""

    @property
    def logit_matrices(self) -> int:
        """A chunk's memory, in matrices like the scratch."""

    def start(self, work: Work) -> Any:
        """Queue this shard's matmuls, with no collective. The sweep may yet drop the result."""

    def finish(self, work: Work, started: Any) -> Outcome:
        """Combine the shards' numbers into each token's loss. `started` is what `start` returned."""


def from_all_shards(rows: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    return rows[None] if group is None else all_gather(rows, group, group.size())


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The gradients are those of `(losses * token_weights).sum()`."""

    # A contiguous matrix with a row for each token, in the dtype of compute.
    x: Tensor
    head: Head
    objective: Objective
    # Whether each token counts. The others get a loss and a report of 0, and must have a weight of 0.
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
        report = results.report.where(self.counted, 0) if len(results.report) else results.report
        return results._replace(losses=results.losses.where(self.counted, 0), report=report, grad_weight=grad_weight)

    @property
    def _weight_dtype(self) -> torch.dtype:
        return gradient_dtype(self.x.dtype, self.head.weight.dtype)

    @cached_property
    def _cast_head(self) -> Head:
        return self.head.to(self.x.dtype)

    @cached_property
    def _in_epilogue(self) -> bool:
        plain = self.head.bias is None and self.objective.fits_epilogue
        return plain and fits_epilogue_kernels(self.x, self._cast_head.weight)

    def _over(self, chosen: Tensor | None, count: TokenCount | None) -> Results | None:
        """Sweep the `chosen` tokens, or all. Returns `None` if `count` turns out to leave tokens out."""
        total, width = len(self.x if chosen is None else chosen), len(self.head.weight)
        step = chunk_tokens(
            self.x, self.longest_shard * self.objective.logit_matrices, None if chosen is None else total
        )
        results = self._start_results(total, step)
        keeps_logits = any(self.wanted) or not self._in_epilogue
        buffer = self.x.new_empty((min(step, total), padded(width) if keeps_logits else 0))
        for first in range(0, total, step):
            tokens = slice(first, first + step) if chosen is None else chosen[first : first + step]
            scratch = buffer[: total - first, :width]
            outcome = self._outcome(tokens, scratch if keeps_logits else None, None if first else count)
            if outcome is None:
                return None
            results.losses[tokens] = outcome.losses
            if outcome.report is not None:
                results.report[:, tokens] = outcome.report
            if any(self.wanted):
                self._add_gradients(results, outcome, tokens, scratch, accumulate=first > 0)
            del outcome
        return results

    def _start_results(self, total: int, step: int) -> Results:
        sum_dtype = self._weight_dtype if total <= _MOST_CHUNKS_IN_16_BITS * step else math_dtype(self.x.dtype)
        results = Results.empty(self.x, self.head.weight, self.wanted, sum_dtype, self.objective.report_rows)
        results.row_factors.fill_(1)
        results.grad_bias.zero_()
        if total < len(self.x):
            results.grad_x.zero_()
        if total == 0:
            results.grad_weight.zero_()
        return results

    def _outcome(self, tokens: Tensor | slice, scratch: Tensor | None, count: TokenCount | None) -> Outcome | None:
        if count and not self._in_epilogue and count.leaves_out():
            return None
        # In the epilogue, the device skips the matmul if it is in vain, or else works while the host awaits the count.
        only_above = (count.total, count.most) if count else None
        x, weights = self.x[tokens], self.token_weights[tokens]
        work = Work(tokens, x, weights, self._cast_head, scratch, self._in_epilogue, only_above, self.group)
        started = self.objective.start(work)
        return None if count and count.leaves_out() else self.objective.finish(work, started)

    def _add_gradients(
        self, results: Results, outcome: Outcome, tokens: Tensor | slice, scratch: Tensor, accumulate: bool
    ) -> None:
        factored, weight, grad_x = outcome.to_gradient(self.wanted.weight), self._cast_head.weight, results.grad_x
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

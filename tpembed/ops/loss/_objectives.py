"""The sweep's objectives for tokens that have labels."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tpembed._dtypes import math_dtype
from tpembed.ops import _dispatch
from tpembed.ops.loss._chunks import (
    FOR_THE_LOSS,
    SUMMARY,
    WITH_LOGIT_SUM,
    WITH_SQUARES,
    Chunk,
    EpilogueChunk,
    Factored,
    Statistics,
    Terms,
    logit_gradient,
    stored_logits_chunk,
    transform_logits,
    transform_slope,
    weighted,
)
from tpembed.ops.loss._summary import mixture
from tpembed.ops.loss._sweep import Outcome, Work, from_all_shards

Tensor = torch.Tensor


class ClassWeights(NamedTuple):
    """Only label smoothing needs these. Without it, a class's weight is just that of its tokens."""

    of_columns: Tensor
    of_labels: Tensor
    total: Tensor


@dataclass(frozen=True, kw_only=True)
class CrossEntropy:
    """Its report is this shard's first `summary_rows` of `Statistics`, and then its logits at `picked`."""

    # Each token's label as a column of this shard. It lies outside the shard if another one has the label.
    columns: Tensor
    vocab_size: int
    label_smoothing: float
    z_loss: float
    class_weights: ClassWeights | None
    summary_rows: int
    # More columns for each token, likewise.
    picked: Tensor | None
    logit_matrices = 1

    @property
    def report_rows(self) -> int:
        return self.summary_rows + (0 if self.picked is None else self.picked.shape[1])

    @property
    def fits_epilogue(self) -> bool:
        return not self.label_smoothing and self.summary_rows < WITH_SQUARES and self.picked is None

    @property
    def _loss_rows(self) -> int:
        return WITH_LOGIT_SUM if self.label_smoothing else FOR_THE_LOSS

    def start(self, work: Work) -> Chunk:
        rows, columns = max(self._loss_rows, self.summary_rows), self.columns[work.tokens]
        if work.in_epilogue:
            return EpilogueChunk(work.x, work.head, columns, work.scratch, rows, work.only_above)
        class_weights = None if self.class_weights is None else self.class_weights.of_columns
        return stored_logits_chunk(work.x, work.head, columns, work.scratch, rows, class_weights)

    def finish(self, work: Work, chunk: Chunk) -> Outcome:
        terms = self._terms(from_all_shards(chunk.statistics[: self._loss_rows], work.group), work)
        report = chunk.statistics[: self.summary_rows] if self.report_rows else None
        if report is not None and self.picked is not None:
            _, owned, logits = _pick(work, self.picked[work.tokens])
            report = torch.cat([report, logits.where(owned, 0).T])
        return Outcome(terms[Terms._fields.index("loss")], report, partial(chunk.to_gradient, terms))

    def _terms(self, statistics: Tensor, work: Work) -> Tensor:
        """The rows of `Terms`, given the rows of `Statistics` from every shard as `[shards, rows, tokens]`."""
        matrix, smoothing = _plain_terms(statistics, work.weights), self.label_smoothing
        if not (smoothing or self.z_loss):
            return matrix
        terms, z_loss = Terms(*matrix), self.z_loss
        label_probability = torch.exp(-terms.loss)
        if smoothing:
            mean_logit = Statistics(*statistics.unbind(1)).logit_sum.sum(0) / self.vocab_size
            terms.uniform.fill_(smoothing / self.vocab_size)
        if self.class_weights is not None:
            own = self.class_weights.of_labels[work.tokens]
            hard, soft = (1 - smoothing) * own, self.class_weights.total * (smoothing / self.vocab_size)
            z_gain = z_loss * own * terms.logsumexp
            terms.loss.mul_(hard).add_((soft + z_gain) * terms.logsumexp - smoothing * mean_logit)
            terms.gain.copy_(hard + soft + 2 * z_gain)
            terms.at_label.mul_(hard).add_((soft + 2 * z_gain) * label_probability - terms.uniform * own)
            return matrix
        if smoothing:
            terms.loss.mul_(1 - smoothing).add_(terms.logsumexp - mean_logit, alpha=smoothing)
            terms.at_label.add_(smoothing - terms.uniform)
        if z_loss:
            terms.loss.add_(z_loss * terms.logsumexp.square())
            terms.gain.add_(2 * z_loss * terms.logsumexp)
            terms.at_label.add_(2 * z_loss * terms.logsumexp * label_probability)
        return matrix


@dataclass(frozen=True, kw_only=True)
class StatisticsGradient:
    """Only the gradient of the tokens' statistics.

    It finds the statistics again, from its own rounded logits. With the forward pass's, which may come from unrounded
    ones, the probabilities would not add up to 1.
    """

    columns: Tensor
    # The gradients of each token's loss, entropy and logsumexp, as three rows.
    upstream: Tensor
    # Columns of which none is repeated within a token, and what adds to their logits' gradient.
    picked: Tensor | None
    picked_grads: Any
    report_rows, fits_epilogue, logit_matrices = 0, False, 1

    def start(self, work: Work) -> Any:
        return stored_logits_chunk(work.x, work.head, self.columns[work.tokens], work.scratch, SUMMARY)

    def finish(self, work: Work, chunk: Any) -> Outcome:
        statistics = from_all_shards(chunk.statistics[:SUMMARY], work.group)
        terms = _plain_terms(statistics, work.weights)
        term, (of_loss, of_entropy, of_logsumexp) = Terms(*terms), self.upstream[:, work.tokens]
        # The entropy's gradient is `-p * (log(p) + entropy)`, of which the part in `log(p)` is the tilt.
        shared = of_logsumexp - of_entropy * mixture(Statistics(*statistics.unbind(1)))[2]
        term.gain.copy_(of_loss + shared)
        term.at_label.mul_(of_loss).add_(weighted(torch.exp(-term.loss), shared + of_entropy * term.loss))
        return Outcome(0.0, None, partial(self._to_gradient, work, chunk, terms, -of_entropy))

    def _to_gradient(self, work: Work, chunk: Any, terms: Tensor, tilts: Tensor, wants_weight: bool) -> Factored:
        if self.picked is None or not len(work.head.weight):
            return chunk.to_gradient(terms, wants_weight, tilts)
        # A picked column's two parts may nearly cancel, so they are added before they are rounded.
        places, owned, logits = _pick(work, self.picked[work.tokens])
        added = self.picked_grads[work.tokens].where(owned, 0)
        # Other shards' columns stand at column 0, and must all write its true gradient.
        added = added.where(places != 0, added.where(places == 0, 0).sum(1, keepdim=True))
        grad = logit_gradient(logits, places == self.columns[work.tokens, None], terms, tilts) + added
        factored = chunk.to_gradient(terms, wants_weight, tilts)
        work.scratch.scatter_(1, places, (grad * transform_slope(logits, work.head)).to(work.scratch.dtype))
        return factored


def _pick(work: Work, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`columns` with 0 for those outside this shard, which are inside, and the logits there."""
    width = len(work.head.weight)
    owned = (columns >= 0) & (columns < width)
    places = columns.where(owned, 0)
    raw = work.scratch.gather(1, places) if width else work.x.new_zeros(places.shape)
    return places, owned, transform_logits(raw.to(math_dtype(raw.dtype)), work.head.logit_scale, work.head.softcap)


def _plain_terms(statistics: Tensor, token_weights: Tensor) -> Tensor:
    """Cross-entropy with no smoothing and no z-loss."""
    if _dispatch.uses_kernels(statistics):
        from tpembed_kernels.loss.loss_terms import plain_terms

        return plain_terms(statistics, token_weights)
    shards = Statistics(*statistics.unbind(1))
    others, label_logit = shards.other_logsumexp.logsumexp(0), shards.label_logit.sum(0)
    # Not logsumexp - label_logit, which cancels for a confident prediction.
    loss = F.softplus(others - label_logit, threshold=40)
    terms = Terms(
        logsumexp=torch.logaddexp(others, label_logit),
        gain=torch.ones_like(loss),
        at_label=torch.expm1(-loss),
        weight=token_weights,
        uniform=torch.zeros_like(loss),
        loss=loss,
    )
    return torch.stack(terms)

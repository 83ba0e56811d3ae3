"""Distillation: both heads' matmuls and the divergence between their distributions, as one autograd operation."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tpembed._dtypes import math_dtype, matmul_dtype
from tpembed.distributed._collectives import check_sequence_parts
from tpembed.distributed._layout import Layout
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_hidden_states, check_numbers, check_same_device
from tpembed.ops._dispatch import as_rows, operator
from tpembed.ops.loss._chunks import Factored, Head, softmax_parts, transform_logits, transform_slope, weighted
from tpembed.ops.loss._reduced import (
    LossReport,
    ReducedLoss,
    all_rows,
    check_one_for_each_token,
    check_reduction,
    check_whole_head,
    group_name,
    logit_transform,
    other_shards,
    reduced,
    token_shape,
    wanted_gradients,
)
from tpembed.ops.loss._sweep import Outcome, Results, Sweep, Wanted, Work, fake_results, from_all_shards
from tpembed.ops.matmul._gemm import linear_into

Tensor = torch.Tensor


class Teacher(NamedTuple):
    """A teacher's logits, as the hidden states and the head that would give them. It gets no gradient."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    #: The `VocabParallelLMHead` that returned this, if one did. `weight` and `bias` are then this rank's rows.
    head: Any = None


class DivergenceOptions(NamedTuple):
    vocab_size: int
    beta: float
    logit_scale: float
    softcap: float | None
    teacher_scale: float
    teacher_softcap: float | None

    def without_report(self) -> "DivergenceOptions":
        return self

    def sweep(
        self, x: Tensor, shard: Tensor, bias: Tensor | None, weights: Tensor, wanted: Wanted, layout: Layout, *rest: Any
    ) -> Results:
        tensors: Any = all_rows(x, layout), shard, bias, weights.reshape(-1), *rest
        return Results(*_sweep_operator(*tensors, wanted=list(wanted), group_name=group_name(layout), **self._asdict()))


def linear_divergence(
    x: Tensor,
    weight: Tensor,
    teacher: Teacher,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    reduction: str = "mean",
    report: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Any:
    """The divergence of `softmax(F.linear(x, weight, bias))` from a teacher's, from a bounded chunk at a time.

    The options are those of `VocabParallelLMHead`.
    """
    check_whole_head(weight, bias)
    head = Head(weight, bias, logit_scale, softcap)
    loss, seen = sharded_divergence(x, head, teacher, mask, beta, temperature, reduction, len(weight), Layout(), report)
    return (loss, seen) if report else loss


def sharded_divergence(
    x: Tensor,
    head: Head,
    teacher: Teacher,
    mask: Tensor | None,
    beta: float,
    temperature: float,
    reduction: str,
    vocab_size: int,
    layout: Layout,
    report: bool,
) -> tuple[Tensor, LossReport | None]:
    check_hidden_states(x, head.weight, head.bias)
    check_reduction(reduction)
    check_numbers(beta=beta)
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be between 0 and 1, not {beta}")
    if mask is None:
        check_sequence_parts(x, layout)
        mask = x.new_ones(token_shape(x, layout), dtype=torch.bool)
    elif mask.is_floating_point():
        raise TypeError(f"mask must be bool or integer, not {mask.dtype}; to weigh tokens, use reduction='none'")
    check_same_device("mask", mask, "the input", x)
    check_one_for_each_token("mask", mask, x, layout)
    teacher = _own_rows(teacher, mask, vocab_size, layout)
    options = DivergenceOptions(
        vocab_size,
        float(beta),
        *logit_transform(head.logit_scale, head.softcap, temperature),
        *logit_transform(teacher.logit_scale, teacher.softcap, temperature),
    )
    x, counted = x.to(matmul_dtype(x, head.weight, head.bias)), mask != 0
    weights = counted.to(math_dtype(x.dtype))
    if reduction == "mean":
        weights = weights / weights.sum().clamp(min=1)
    teacher_x = as_rows(teacher.x.detach().to(matmul_dtype(teacher.x, teacher.weight, teacher.bias)))
    loss, rows = ReducedLoss.apply(
        *(x, head.weight, head.bias, weights, reduction == "none", options, layout, False),
        wanted_gradients(x, head.weight, head.bias),
        *(counted.reshape(-1), teacher_x, teacher.weight, teacher.bias),
    )
    return loss, LossReport(entropy=reduced(rows[0], counted, reduction)) if report else None


def _own_rows(teacher: Teacher, mask: Tensor, vocab_size: int, layout: Layout) -> Teacher:
    """Check the teacher, and return it with the rows that this rank has of the student."""
    if not isinstance(teacher, Teacher):
        raise TypeError(
            f"teacher must be what a head returns with as_teacher=True, or a tpembed.functional.Teacher, "
            f"not a {type(teacher).__name__}"
        )
    theirs = Layout() if teacher.head is None else teacher.head._layout
    if theirs.size == 1:
        check_whole_head(teacher.weight, teacher.bias, "the teacher's")
    elif (theirs.size, theirs.rank) != (layout.size, layout.rank):
        raise ValueError(
            f"the teacher's head is split over {theirs.size} ranks, but not as the student's is over {layout.size}; "
            "shard both on one mesh"
        )
    if (classes := len(teacher.weight) if theirs.size == 1 else teacher.head.vocab_size) != vocab_size:
        raise ValueError(f"the teacher has a vocabulary of {classes}, but the student of {vocab_size}")
    check_hidden_states(teacher.x, teacher.weight, teacher.bias)
    check_same_device("the teacher", teacher.x, "the student", mask)
    if teacher.x.shape[:-1] != mask.shape:
        raise ValueError(f"the teacher has {tuple(teacher.x.shape[:-1])} tokens, but the student {tuple(mask.shape)}")
    first, rows = layout.span(vocab_size) if theirs.size == 1 else (0, len(teacher.weight))
    bias = None if teacher.bias is None else teacher.bias.detach()[first : first + rows]
    return teacher._replace(weight=teacher.weight.detach()[first : first + rows], bias=bias)


class _TorchPair:
    """`tpembed_kernels.loss.divergence.LogitPair` in plain PyTorch, for the CPU."""

    def __init__(self, student: Tensor, teacher: Tensor, head: Head, teacher_head: Head, beta: float) -> None:
        self.scratch, self.head, self.beta, wide = student, head, beta, math_dtype(student.dtype)
        self.student = transform_logits(student.to(wide), head.logit_scale, head.softcap)
        self.teacher = transform_logits(teacher.to(wide), teacher_head.logit_scale, teacher_head.softcap)

    def statistics(self) -> Tensor:
        logsumexp, student, entropy = softmax_parts(self.student, 1)
        teacher_logsumexp, teacher, _ = softmax_parts(self.teacher, 1)
        gaps = self.student - self.teacher
        gap = weighted(teacher, -gaps) if self.beta == 0 else weighted(student, gaps)
        return torch.stack([logsumexp, teacher_logsumexp, entropy, gap.sum(1)])

    def against_mixture(self, logsumexps: Tensor) -> Tensor:
        *sides, mixture = self._log_probs(logsumexps)
        return torch.stack([weighted(side.exp(), side - mixture).sum(1) for side in sides])

    def to_gradient(self, terms: Tensor) -> None:
        student, teacher, target = self._log_probs(terms)
        if self.beta == 0:
            grad = student.exp() - teacher.exp()
        else:
            grad = weighted(student.exp(), student - target - terms[2, :, None])
        self.scratch.copy_(weighted(terms[3, :, None], grad * transform_slope(self.student, self.head)))

    def _log_probs(self, logsumexps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The student's, the teacher's, and their mixture's if there is one, or else the teacher's again."""
        student, teacher = self.student - logsumexps[0, :, None], self.teacher - logsumexps[1, :, None]
        if self.beta in (0, 1):
            return student, teacher, teacher
        return student, teacher, torch.logaddexp(student + math.log1p(-self.beta), teacher + math.log(self.beta))


@dataclass(frozen=True)
class _Divergence:
    """Its report is the student's entropy."""

    teacher_x: Tensor
    teacher: Head
    beta: float
    logit_matrices: int
    report_rows, fits_epilogue = 1, False

    def start(self, work: Work) -> Any:
        head, teacher, x = work.head, self.teacher, self.teacher_x[work.tokens].contiguous()
        student_logits = linear_into(work.scratch, work.x, head.weight, head.bias)
        scratch = x.new_empty((len(x), work.scratch.stride(0)))[:, : len(head.weight)]
        teacher_logits = linear_into(scratch, x, teacher.weight, teacher.bias)
        if not _dispatch.uses_kernels(x):
            return _TorchPair(student_logits, teacher_logits, head, teacher, self.beta)
        from tpembed_kernels.loss.divergence import LogitPair

        transforms = (head.logit_scale, head.softcap), (teacher.logit_scale, teacher.softcap)
        return LogitPair(student_logits, teacher_logits, *transforms, self.beta)

    def finish(self, work: Work, pair: Any) -> Outcome:
        shards, beta, weights = from_all_shards(pair.statistics(), work.group), self.beta, work.weights
        logsumexps, shares, entropies = softmax_parts(shards[:, :2], 0)
        entropy = entropies[0] + (shares[:, 0] * shards[:, 2]).sum(0)
        if beta in (0, 1):
            # KL(p || q) is p's mean gap between the logits, less the gap between the logsumexps.
            p, q = (1, 0) if beta == 0 else (0, 1)
            losses = student_kl = weighted(shares[:, p], shards[:, 3]).sum(0) - (logsumexps[p] - logsumexps[q])
        else:
            student_kl, teacher_kl = from_all_shards(pair.against_mixture(logsumexps), work.group).sum(0)
            losses, weights = torch.lerp(student_kl, teacher_kl, beta), (1 - beta) * weights

        def to_gradient(wants_weight: bool) -> Factored:
            pair.to_gradient(torch.stack([*logsumexps, student_kl, weights]))
            return Factored(None, work.x)

        return Outcome(losses, entropy[None], to_gradient)


def _fake_sweep(x: Tensor, weight: Tensor, *_: object, wanted: list[bool], **__: object) -> list[Tensor]:
    return fake_results(x, weight, wanted, 1)


@operator("divergence_sweep", fake=_fake_sweep)
def _sweep_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    token_weights: Tensor,
    counted: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    *,
    wanted: list[bool],
    vocab_size: int,
    beta: float,
    logit_scale: float,
    softcap: float | None,
    teacher_scale: float,
    teacher_softcap: float | None,
    group_name: str | None,
) -> list[Tensor]:
    teacher = Head(teacher_weight, teacher_bias, teacher_scale, teacher_softcap).to(teacher_x.dtype)
    sweep = Sweep(
        x=x,
        head=Head(weight, bias, logit_scale, softcap),
        objective=_Divergence(teacher_x, teacher, beta, logit_matrices=1 + -(-teacher_x.itemsize // x.itemsize)),
        counted=counted,
        token_weights=token_weights.contiguous(),
        wanted=Wanted(*wanted),
        **other_shards(group_name, vocab_size),
    )
    return list(sweep.run())

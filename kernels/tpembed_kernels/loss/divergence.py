"""The divergence between a student's and a teacher's stored logits, and its gradient.

`beta` is 0 for KL(teacher || student), 1 for KL(student || teacher), and between them the teacher's share in the
mixture of the generalized Jensen-Shannon divergence. Rows are padded as for `cross_entropy.py`, both to one stride.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tpembed_kernels.loss.cross_entropy import padded_columns
from tpembed_kernels.loss.logit_transform import transform_factors, transform_logits
from tpembed_kernels.loss.summary import add_to_softmax, entropy_of, weighted
from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import block_width, tile_indices, tiling


@triton.jit
def _load_logits(
    ptrs: tl.tensor,
    stored: tl.tensor,
    real: tl.tensor,
    inner: tl.float64,
    outer: tl.float64,
    CAPPED: tl.constexpr,
    MATH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    logits, slope = transform_logits(tl.load(ptrs, mask=stored, other=0.0).to(MATH), inner, outer, CAPPED)
    return tl.where(real, logits, float("-inf")), slope


@triton.jit
def _against_mixture(
    student: tl.tensor, teacher: tl.tensor, log_student_share: tl.float64, log_teacher_share: tl.float64
) -> tuple[tl.tensor, tl.tensor]:
    """Each of two log-probabilities minus that of their mixture."""
    a = student + tl.full((), log_student_share, student.dtype)
    b = teacher + tl.full((), log_teacher_share, student.dtype)
    mixture = tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))
    return student - mixture, teacher - mixture


@triton.jit(do_not_specialize=["tokens"])
def _pair_kernel(
    student_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    width: int,
    padded_width: int,
    stride: int,
    inner: tl.float64,
    outer: tl.float64,
    teacher_inner: tl.float64,
    teacher_outer: tl.float64,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    wide: tl.constexpr = out_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    # A finite start keeps a row of -inf logits from giving NaN.
    largest, teacher_largest = tl.full((), -3e38, wide), tl.full((), -3e38, wide)
    exp_sum, teacher_sum = tl.zeros((), wide), tl.zeros((), wide)
    moment, gap = tl.zeros((), wide), tl.zeros((), wide)
    for first in range(0, width, BLOCK_COLS):
        cols = first + tl.arange(0, BLOCK_COLS)
        offsets, stored, real = token * stride + cols, cols < padded_width, cols < width
        student = _load_logits(student_ptr + offsets, stored, real, inner, outer, CAPPED, wide)[0]
        teacher = _load_logits(teacher_ptr + offsets, stored, real, teacher_inner, teacher_outer, TEACHER_CAPPED, wide)[
            0
        ]
        largest, exp_sum, moment, exps, shrink = add_to_softmax(largest, exp_sum, moment, student, tl.max(student))
        new_largest = tl.maximum(teacher_largest, tl.max(teacher))
        teacher_shrink, teacher_exps = tl.exp(teacher_largest - new_largest), tl.exp(teacher - new_largest)
        teacher_largest, teacher_sum = new_largest, teacher_sum * teacher_shrink + tl.sum(teacher_exps)
        if KIND == "forward":
            gap = weighted(teacher_shrink, gap) + tl.sum(weighted(teacher_exps, teacher - student))
        elif KIND == "reverse":
            gap = weighted(shrink, gap) + tl.sum(weighted(exps, student - teacher))
    tl.store(out_ptr + token, largest + tl.log(exp_sum))
    tl.store(out_ptr + token + tokens, teacher_largest + tl.log(teacher_sum))
    tl.store(out_ptr + token + 2 * tokens, entropy_of(exp_sum, moment))
    mass = teacher_sum if KIND == "forward" else exp_sum
    tl.store(out_ptr + token + 3 * tokens, tl.where(mass == 0, 0.0, gap / mass))


@triton.jit(do_not_specialize=["tokens"])
def _mixture_kernel(
    student_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    width: int,
    padded_width: int,
    stride: int,
    inner: tl.float64,
    outer: tl.float64,
    teacher_inner: tl.float64,
    teacher_outer: tl.float64,
    log_student_share: tl.float64,
    log_teacher_share: tl.float64,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    wide: tl.constexpr = out_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    logsumexp, teacher_logsumexp = tl.load(terms_ptr + token), tl.load(terms_ptr + token + tokens)
    student_sums, teacher_sums = tl.zeros((BLOCK_COLS,), wide), tl.zeros((BLOCK_COLS,), wide)
    for first in range(0, width, BLOCK_COLS):
        cols = first + tl.arange(0, BLOCK_COLS)
        offsets, stored, real = token * stride + cols, cols < padded_width, cols < width
        student = _load_logits(student_ptr + offsets, stored, real, inner, outer, CAPPED, wide)[0]
        teacher = _load_logits(teacher_ptr + offsets, stored, real, teacher_inner, teacher_outer, TEACHER_CAPPED, wide)[
            0
        ]
        student, teacher = student - logsumexp, teacher - teacher_logsumexp
        student_gap, teacher_gap = _against_mixture(student, teacher, log_student_share, log_teacher_share)
        student_sums += weighted(tl.exp(student), student_gap)
        teacher_sums += weighted(tl.exp(teacher), teacher_gap)
    tl.store(out_ptr + token, tl.sum(student_sums))
    tl.store(out_ptr + token + tokens, tl.sum(teacher_sums))


@triton.jit(do_not_specialize=["tokens"])
def _divergence_gradient_kernel(
    student_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    tokens: int,
    width: int,
    padded_width: int,
    stride: int,
    inner: tl.float64,
    outer: tl.float64,
    teacher_inner: tl.float64,
    teacher_outer: tl.float64,
    log_student_share: tl.float64,
    log_teacher_share: tl.float64,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    wide: tl.constexpr = terms_ptr.dtype.element_ty
    token, cols = tile_indices(padded_width, BLOCK_ROWS, BLOCK_COLS)
    token, cols = token[:, None], cols[None, :]
    present = token < tokens
    offsets, stored, real = token * stride + cols, present & (cols < padded_width), cols < width
    student, slope = _load_logits(student_ptr + offsets, stored, real, inner, outer, CAPPED, wide)
    teacher = _load_logits(teacher_ptr + offsets, stored, real, teacher_inner, teacher_outer, TEACHER_CAPPED, wide)[0]
    student -= tl.load(terms_ptr + token, mask=present, other=0.0)
    teacher -= tl.load(terms_ptr + token + tokens, mask=present, other=0.0)
    if KIND == "forward":
        grad = tl.exp(student) - tl.exp(teacher)
    else:
        if KIND == "reverse":
            gap = student - teacher
        else:
            gap = _against_mixture(student, teacher, log_student_share, log_teacher_share)[0]
        grad = weighted(tl.exp(student), gap - tl.load(terms_ptr + token + 2 * tokens, mask=present, other=0.0))
    weight = tl.load(terms_ptr + token + 3 * tokens, mask=present, other=0.0)
    tl.store(student_ptr + offsets, weighted(weight, grad * slope), mask=stored)


class LogitPair(NamedTuple):
    """Two matrices of logits, each with the scale and the cap that it has yet to get."""

    student: torch.Tensor
    teacher: torch.Tensor
    transform: tuple[float, float | None]
    teacher_transform: tuple[float, float | None]
    beta: float

    def statistics(self) -> torch.Tensor:
        """Per token, over these columns alone: each side's logsumexp, the student's entropy, and a mean gap.

        That is the teacher's mean of `teacher - student` if `beta` is 0, and the student's of the opposite if it is 1.
        """
        out = self._per_token(4)
        self._launch(_pair_kernel, len(self.student), (out,), (), KIND=self._kind, BLOCK_COLS=self._block_cols)
        return out

    def against_mixture(self, logsumexps: torch.Tensor) -> torch.Tensor:
        """These columns' parts of KL(student || mixture) and KL(teacher || mixture), given each side's logsumexp."""
        out = self._per_token(2)
        self._launch(_mixture_kernel, len(self.student), (logsumexps, out), self._shares, BLOCK_COLS=self._block_cols)
        return out

    def to_gradient(self, terms: torch.Tensor) -> None:
        """Overwrite `student` with its gradient.

        The rows of `terms` are each side's logsumexp, the student's KL from the teacher or the mixture, and a weight.
        """
        programs, rows, cols = tiling(len(self.student), padded_columns(self.student), tile_size=2048, max_width=2048)
        options = {"KIND": self._kind, "BLOCK_ROWS": rows, "BLOCK_COLS": cols}
        self._launch(_divergence_gradient_kernel, programs, (terms,), self._shares, **options)

    @property
    def _kind(self) -> str:
        return "forward" if self.beta == 0 else "reverse" if self.beta == 1 else "mixture"

    @property
    def _shares(self) -> tuple[float, ...]:
        return (math.log1p(-self.beta), math.log(self.beta)) if 0 < self.beta < 1 else (0.0, 0.0)

    @property
    def _block_cols(self) -> int:
        return block_width(self.student.shape[1], 2048)

    def _per_token(self, rows: int) -> torch.Tensor:
        dtype = torch.promote_types(self.student.dtype, torch.float32)
        return self.student.new_empty((rows, len(self.student)), dtype=dtype)

    def _launch(
        self, kernel: Any, programs: int, tensors: tuple[torch.Tensor, ...], numbers: tuple[float, ...], **options: Any
    ) -> None:
        student, teacher = self.student, self.teacher
        assert student.shape == teacher.shape and student.stride() == teacher.stride()
        launch(
            kernel,
            programs,
            student.device,
            *(student, teacher, *tensors, *student.shape, padded_columns(student), student.stride(0)),
            *(*transform_factors(*self.transform), *transform_factors(*self.teacher_transform), *numbers),
            CAPPED=self.transform[1] is not None,
            TEACHER_CAPPED=self.teacher_transform[1] is not None,
            **options,
        )

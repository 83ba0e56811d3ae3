"""The head's matmul and the cross-entropy loss as one autograd operation."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import torch

from tpembed._dtypes import math_dtype, matmul_dtype
from tpembed.distributed._layout import Layout
from tpembed.ops._checks import (
    check_float,
    check_hidden_states,
    check_ids,
    check_in_range,
    check_numbers,
    check_same_device,
)
from tpembed.ops._dispatch import as_rows, needs_grad, operator
from tpembed.ops.loss._chunks import SUMMARY, Head
from tpembed.ops.loss._objectives import ClassWeights, CrossEntropy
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
    wanted_gradients,
)
from tpembed.ops.loss._summary import SUMMARY_ROWS, Summary, check_predictable, summarize
from tpembed.ops.loss._sweep import Results, Sweep, Wanted, fake_results, from_all_shards

Tensor = torch.Tensor


class LossOptions(NamedTuple):
    vocab_size: int
    ignore_index: int
    logit_scale: float
    softcap: float | None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    # How many rows of `Statistics` to make a `Summary` of, if any.
    summary_rows: int = 0

    def without_report(self) -> "LossOptions":
        return self._replace(summary_rows=0)

    def sweep(
        self,
        x: Tensor,
        shard: Tensor,
        bias: Tensor | None,
        weights: Tensor,
        wanted: Wanted,
        layout: Layout,
        labels: Tensor,
        class_weights: Tensor | None = None,
        picked: Tensor | None = None,
    ) -> Results:
        results = _sweep_operator(
            all_rows(x, layout),
            shard,
            bias,
            labels.reshape(-1).long(),
            weights.reshape(-1),
            class_weights,
            None if picked is None else as_rows(picked),
            wanted=list(wanted),
            first_row=layout.span(self.vocab_size)[0],
            group_name=group_name(layout),
            **self._asdict(),
        )
        return Results(*results)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weights: Tensor | None = None,
    report: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Any:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), labels)`, holding only a bounded chunk of the logits.

    The options are those of `VocabParallelLMHead`. Labels are not shifted. The mean over no counted labels is 0.
    """
    check_whole_head(weight, bias)
    transform = logit_transform(logit_scale, softcap)
    options = LossOptions(weight.shape[0], ignore_index, *transform, label_smoothing, z_loss)
    loss, seen = sharded_cross_entropy(x, weight, bias, labels, reduction, options, Layout(), class_weights, report)
    return (loss, seen) if report else loss


def sharded_cross_entropy(
    x: Tensor,
    shard: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    reduction: str,
    options: LossOptions,
    layout: Layout,
    class_weights: Tensor | None,
    report: bool,
    partial_gradient: bool = False,
) -> tuple[Tensor, LossReport | None]:
    """With `partial_gradient`, the caller sums the gradient of `x` over the ranks."""
    check_hidden_states(x, shard, bias)
    check_reduction(reduction)
    check_numbers(label_smoothing=options.label_smoothing, z_loss=options.z_loss)
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {options.label_smoothing}")
    if not 0 <= options.z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, not {options.z_loss}")
    check_labels(labels, options.ignore_index, x, layout)
    if report:
        check_predictable(options.vocab_size)
        options = options._replace(summary_rows=SUMMARY)
    x = x.to(matmul_dtype(x, shard, bias))
    counted = labels != options.ignore_index
    shares = weights = counted.to(math_dtype(x.dtype))
    is_weighted = class_weights is not None
    if class_weights is not None:
        _check_class_weights(class_weights, x, options.vocab_size)
        class_weights = class_weights.to(weights.dtype)
        shares = class_weights[labels.clamp(0, options.vocab_size - 1)].where(counted, 0)
        if not options.label_smoothing:
            weights, class_weights = shares, None
    total: Any = 1
    if reduction == "mean":
        total = shares.sum()
        total = total.masked_fill(total == 0, 1) if is_weighted else total.clamp(min=1)
        weights = weights / total
    wanted = wanted_gradients(x, shard, bias)
    loss, rows = ReducedLoss.apply(
        x, shard, bias, weights, reduction == "none", options, layout, partial_gradient, wanted, labels, class_weights
    )
    if not report:
        return loss, None
    summary = Summary(*rows)
    correct = ((summary.prediction == labels.reshape(-1)) & counted.reshape(-1)).to(rows.dtype)
    z_losses = options.z_loss * summary.logsumexp.square().view(labels.shape) * shares
    return loss, LossReport(
        entropy=reduced(summary.entropy, counted, reduction),
        accuracy=reduced(correct, counted, reduction),
        z_loss=z_losses if reduction == "none" else z_losses.sum() / total,
    )


def check_labels(labels: Tensor, ignore_index: int, x: Tensor, layout: Layout) -> None:
    check_ids("labels", labels)
    check_same_device("labels", labels, "the input", x)
    if not isinstance(ignore_index, Integral):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    check_one_for_each_token("labels", labels, x, layout)


def _check_class_weights(class_weights: Tensor, x: Tensor, vocab_size: int) -> None:
    check_float("class_weights", class_weights)
    check_same_device("class_weights", class_weights, "the input", x)
    if class_weights.shape != (vocab_size,):
        raise ValueError(f"class_weights must have shape ({vocab_size},), not {tuple(class_weights.shape)}")
    if needs_grad(class_weights):
        raise ValueError("class_weights would get no gradient; detach them")


def _fake_sweep(
    x: Tensor, weight: Tensor, *tensors: Any, wanted: list[bool], summary_rows: int, **_: object
) -> list[Tensor]:
    picked = tensors[-1]
    rows = SUMMARY_ROWS + (0 if picked is None else picked.shape[1]) if summary_rows else 0
    return fake_results(x, weight, wanted, rows)


@operator("cross_entropy_sweep", fake=_fake_sweep)
def _sweep_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor,
    class_weights: Tensor | None,
    picked: Tensor | None,
    *,
    wanted: list[bool],
    first_row: int,
    vocab_size: int,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
    summary_rows: int,
    group_name: str | None,
) -> list[Tensor]:
    """The sweep with the flat arguments and results that an operator must have."""
    counted = labels != ignore_index
    nearest = labels.clamp(0, vocab_size - 1)
    check_in_range("label", labels, (nearest == labels) | ~counted, vocab_size)
    if picked is not None:
        check_in_range("token id", picked, (picked < vocab_size) & (picked >= -1), vocab_size)
    smoothed = None
    if class_weights is not None:
        of_columns = class_weights[first_row : first_row + len(weight)].contiguous()
        smoothed = ClassWeights(of_columns, class_weights[nearest], class_weights.sum())
    objective = CrossEntropy(
        columns=labels - first_row if first_row else labels.contiguous(),
        vocab_size=vocab_size,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        class_weights=smoothed,
        summary_rows=summary_rows,
        picked=None if picked is None else picked - first_row,
    )
    sweep = Sweep(
        x=x,
        head=Head(weight, bias, logit_scale, softcap),
        objective=objective,
        counted=counted,
        token_weights=token_weights.contiguous(),
        wanted=Wanted(*wanted),
        **other_shards(group_name, vocab_size),
    )
    results = sweep.run()
    if summary_rows:
        reports = from_all_shards(results.report, sweep.group)
        summary = summarize(reports, summary_rows, labels, vocab_size, sweep.longest_shard)
        results = results._replace(report=summary.where(counted, 0))
    return list(results)

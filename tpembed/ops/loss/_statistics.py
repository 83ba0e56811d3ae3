"""Statistics of each token's predicted distribution, such as its label's log-probability, without the full logits."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tpembed._dtypes import math_dtype, matmul_dtype
from tpembed.distributed._collectives import check_sequence_parts, refuse_second_derivative
from tpembed.distributed._layout import Layout
from tpembed.ops._checks import check_hidden_states, check_ids, check_same_device
from tpembed.ops._dispatch import as_rows, is_traced, operator
from tpembed.ops.loss._chunks import SUMMARY, WITH_SQUARES, Head
from tpembed.ops.loss._cross_entropy import LossOptions, check_labels
from tpembed.ops.loss._objectives import StatisticsGradient
from tpembed.ops.loss._reduced import (
    all_rows,
    check_whole_head,
    finish_gradients,
    gradients_of,
    group_name,
    logit_transform,
    other_shards,
    take_gradients,
    token_shape,
    wanted_gradients,
)
from tpembed.ops.loss._summary import SUMMARY_ROWS, Summary, check_predictable
from tpembed.ops.loss._sweep import Results, Sweep, Wanted, fake_results

Tensor = torch.Tensor


class TokenStatistics(NamedTuple):
    """One value for each token, or `None` for what was not asked. The first four have gradients.

    Where the label is ignored, `prediction` is -1 and the others are 0.
    """

    #: The label's log-probability.
    log_probs: Any = None
    entropy: Any = None
    logsumexp: Any = None
    #: The log-probabilities of `score_ids`, in their shape.
    score_log_probs: Any = None
    #: The first token that has the largest logit, and whether that is the label.
    prediction: Any = None
    is_top1: Any = None
    mean_logits: Any = None
    #: `log(sum(p ** 2))`.
    log_sum_sq_probs: Any = None


_NAMES = tuple(name for name in TokenStatistics._fields if name != "score_log_probs")


def linear_token_statistics(
    x: Tensor,
    weight: Tensor,
    labels: Tensor | None = None,
    statistics: Collection[str] = ("log_probs",),
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> TokenStatistics:
    """The named `statistics` of `softmax(F.linear(x, weight, bias) / temperature)`, from a bounded chunk at a time.

    The options are those of `VocabParallelLMHead`. Labels are not shifted.
    """
    check_whole_head(weight, bias)
    options = LossOptions(weight.shape[0], ignore_index, *logit_transform(logit_scale, softcap, temperature))
    return sharded_statistics(x, weight, bias, labels, statistics, support_ids, score_ids, options, Layout())


def sharded_statistics(
    x: Tensor,
    shard: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    names: Collection[str],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    options: LossOptions,
    layout: Layout,
    summed: bool = False,
) -> TokenStatistics:
    """`summed` says that the loss is likely a multiple of the sum of `log_probs`. It changes only the speed."""
    check_hidden_states(x, shard, bias)
    _check_names(names, labels is not None, support_ids is not None, options.vocab_size)
    if labels is None:
        check_sequence_parts(x, layout)
        labels, options = x.new_zeros(token_shape(x, layout), dtype=torch.long), options._replace(ignore_index=-100)
    check_labels(labels, options.ignore_index, x, layout)
    counted = labels != options.ignore_index
    lists = [] if support_ids is None else [labels[..., None], _checked_ids("support_ids", support_ids, labels)]
    lists += [] if score_ids is None else [_checked_ids("score_ids", score_ids, labels)]
    picked = slots = None
    if lists:
        picked, slots = _without_repeats(torch.cat(lists, -1).long().where(counted[..., None], -1))
    if lists or any(name != "log_probs" for name in names):
        options = options._replace(summary_rows=WITH_SQUARES if "log_sum_sq_probs" in names else SUMMARY)

    x = x.to(matmul_dtype(x, shard, bias))
    wanted = wanted_gradients(x, shard, bias)
    log_probs, entropy, logsumexp, logits, rows = _Statistics.apply(
        x, shard, bias, labels, picked, options, layout, wanted, summed and not is_traced()
    )
    found = {"log_probs": log_probs, "entropy": entropy, "logsumexp": logsumexp}
    if options.summary_rows:
        summary = Summary(*rows.view(SUMMARY_ROWS, *labels.shape))
        prediction = summary.prediction.long().where(counted, -1)
        found.update(prediction=prediction, is_top1=(prediction == labels) & counted)
        found.update(mean_logits=summary.mean_logit, log_sum_sq_probs=summary.log_sum_sq_probs)
    scores = None
    if support_ids is not None:
        assert picked is not None and slots is not None
        found["log_probs"], logsumexp = _within_support(logits, picked, slots[..., : 1 + support_ids.shape[-1]])
    if score_ids is not None:
        assert slots is not None
        scores = logits.gather(-1, slots[..., slots.shape[-1] - score_ids.shape[-1] :]) - logsumexp[..., None]
        scores = scores.where((score_ids >= 0) & counted[..., None], 0)
    return TokenStatistics(score_log_probs=scores, **{name: found[name] for name in names})


def _check_names(names: Collection[str], has_labels: bool, has_support: bool, vocab_size: int) -> None:
    if isinstance(names, str) or any(name not in _NAMES for name in names):
        raise ValueError(f"statistics must be a list of names from {', '.join(_NAMES)}, not {names!r}")
    if not has_labels and (has_support or "log_probs" in names or "is_top1" in names):
        raise ValueError("log_probs, is_top1 and support_ids need labels")
    if "prediction" in names or "is_top1" in names:
        check_predictable(vocab_size)


def _checked_ids(name: str, ids: Tensor, labels: Tensor) -> Tensor:
    check_ids(name, ids)
    check_same_device(name, ids, "the input", labels)
    if ids.ndim == 0 or ids.shape[:-1] != labels.shape:
        raise ValueError(
            f"{name} must have the tokens' shape {tuple(labels.shape)} and one more dimension, not {tuple(ids.shape)}"
        )
    return ids


def _without_repeats(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's ids in order, with -1 in place of repeats, and where among those each given id is."""
    ordered = ids.sort(-1).values
    repeated = F.pad(ordered, (1, 0), value=-1)[..., :-1] == ordered
    return ordered.masked_fill(repeated, -1), torch.searchsorted(ordered, ids)


def _within_support(logits: Tensor, picked: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The label's log-probability and the logsumexp, over the logits at `slots`, of which the first is the label's."""
    is_rival = torch.zeros_like(picked, dtype=torch.bool).scatter(-1, slots, True).scatter(-1, slots[..., :1], False)
    # A finite floor, since the logsumexp of nothing has a gradient of NaN.
    floor = torch.finfo(logits.dtype).min / 2
    rivals = logits.clamp(min=floor).where(is_rival & (picked >= 0), floor).logsumexp(-1)
    label_logit = logits.gather(-1, slots[..., :1])[..., 0]
    log_probs = F.logsigmoid(label_logit - rivals)
    return log_probs, label_logit - log_probs


class _Statistics(torch.autograd.Function):
    """The backward pass sweeps again, since each token has its own upstream gradient. Two cases save that matmul.

    With a frozen head, a token's gradient is known up to its own factor. If the loss is `summed`, all are known up to
    one factor, and the backward pass checks that it really is.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shard: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        picked: Tensor | None,
        options: LossOptions,
        layout: Layout,
        wanted: Wanted,
        summed: bool,
    ) -> tuple[Tensor, ...]:
        ctx.options, ctx.layout, ctx.wanted = options, layout, wanted
        ctx.set_materialize_grads(False)
        weights = (labels != options.ignore_index).to(math_dtype(x.dtype))
        ctx.frozen = not (wanted.weight or wanted.bias)
        early = wanted.x if ctx.frozen else summed
        early = early and picked is None and x.dtype != torch.float16 and labels.numel() > 0
        results = options.sweep(x, shard, bias, weights, wanted if early else Wanted(), layout, labels, None, picked)
        ctx.gradients = gradients_of(results) if early else None
        ctx.save_for_backward(x, shard, bias, labels, picked)
        rows = results.report[:SUMMARY_ROWS].clone()
        ctx.mark_non_differentiable(rows)
        if not options.summary_rows:
            return -results.losses.view(labels.shape), x.new_empty(0), x.new_empty(0), x.new_empty(0), rows
        summary = Summary(*results.report[:SUMMARY_ROWS].view(SUMMARY_ROWS, *labels.shape))
        logits = x.new_empty(0) if picked is None else results.report[SUMMARY_ROWS:].T.reshape(picked.shape).clone()
        return -results.losses.view(labels.shape), summary.entropy.clone(), summary.logsumexp.clone(), logits, rows

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the head's statistics")
        x, shard, bias, labels, picked = ctx.saved_tensors
        options, layout, wanted = ctx.options, ctx.layout, ctx.wanted
        counted, gradients = labels != options.ignore_index, take_gradients(ctx)
        factor = x.new_ones((), dtype=math_dtype(x.dtype))

        def flat(grad: Tensor | None) -> Tensor:
            # Dividing by a count of 0 gives ignored tokens a gradient that is not finite.
            return factor.new_zeros(labels.numel()) if grad is None else grad.where(counted, 0).reshape(-1)

        of_log_probs, of_entropy, of_logsumexp, of_logits, _ = grads
        of_loss = -flat(of_log_probs)
        if options.summary_rows and any(grad is not None for grad in (of_entropy, of_logsumexp, of_logits)):
            del gradients
            results = _gradient_operator(
                all_rows(x, layout),
                shard,
                bias,
                labels.reshape(-1).long(),
                torch.stack([of_loss, flat(of_entropy), flat(of_logsumexp)]),
                None if of_logits is None or picked is None else as_rows(picked),
                None if of_logits is None or picked is None else as_rows(of_logits),
                wanted=list(wanted),
                first_row=layout.span(options.vocab_size)[0],
                vocab_size=options.vocab_size,
                ignore_index=options.ignore_index,
                logit_scale=options.logit_scale,
                softcap=options.softcap,
                group_name=group_name(layout),
            )
            gradients = gradients_of(Results(*results))
        elif gradients is not None and ctx.frozen:
            gradients = [gradients[0], gradients[1] * of_loss, *gradients[2:]]
        elif gradients is not None and (common := _common_factor(of_loss, counted.reshape(-1))) is not None:
            factor = common
        else:
            del gradients
            gradients = gradients_of(options.without_report().sweep(x, shard, bias, of_loss, wanted, layout, labels))
        return *finish_gradients(gradients, factor, (*labels.shape, x.shape[-1]), wanted, layout), *[None] * 6


def _common_factor(grad: Tensor, counted: Tensor) -> Tensor | None:
    """The value that `grad` has at every counted token, if there is one. The host waits for the answer."""
    if grad.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    first = grad.gather(0, counted.byte().argmax(0, keepdim=True))[0]
    return first if ((grad == first) | ~counted).all() else None


def _fake_gradient(x: Tensor, weight: Tensor, *_: object, wanted: list[bool], **__: object) -> list[Tensor]:
    return fake_results(x, weight, wanted, 0)


@operator("statistics_gradient", fake=_fake_gradient)
def _gradient_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    upstream: Tensor,
    picked: Tensor | None,
    picked_grads: Tensor | None,
    *,
    wanted: list[bool],
    first_row: int,
    vocab_size: int,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    group_name: str | None,
) -> list[Tensor]:
    counted = labels != ignore_index
    objective = StatisticsGradient(
        columns=labels - first_row,
        upstream=upstream,
        picked=None if picked is None else picked - first_row,
        picked_grads=picked_grads,
    )
    sweep = Sweep(
        x=x,
        head=Head(weight, bias, logit_scale, softcap),
        objective=objective,
        counted=counted,
        token_weights=counted.to(upstream.dtype),
        wanted=Wanted(*wanted),
        **other_shards(group_name, vocab_size),
    )
    return list(sweep.run())

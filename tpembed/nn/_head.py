"""The language-model head, sharded by vocabulary."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from tpembed._dtypes import math_dtype, matmul_dtype
from tpembed.distributed._collectives import GatherColumns, all_gather_sequence, check_sequence_parts
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed.agreement._batches import check_same_batch
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, check_sizes, watch_parameters
from tpembed.nn._block import TwoWays
from tpembed.nn._hooks import global_hook, has_hooks
from tpembed.nn._linear import ShardedLinear
from tpembed.nn._source import check_plain
from tpembed.ops._checks import check_hidden_states
from tpembed.ops.loss._chunks import Head, transform_logits
from tpembed.ops.loss._cross_entropy import LossOptions, sharded_cross_entropy
from tpembed.ops.loss._deferred import deferred_logits
from tpembed.ops.loss._divergence import Teacher, sharded_divergence
from tpembed.ops.loss._reduced import logit_transform
from tpembed.ops.loss._statistics import TokenStatistics, sharded_statistics
from tpembed.ops.matmul._linear import sharded_linear
from tpembed.ops.matmul._sharded import Edges

# The argument that chooses what a call returns, in order of precedence, and the others that go with it.
_CALLS = {
    "as_teacher": (),
    "teacher": ("mask", "beta", "reduction", "report"),
    "statistics": ("labels", "support_ids", "score_ids"),
    "labels": ("reduction", "label_smoothing", "z_loss", "class_weights", "report"),
    # A loss's settings may stay in a call that has no labels.
    "logits": ("reduction", "label_smoothing", "z_loss", "class_weights"),
}


class VocabParallelLMHead(TwoWays, ShardedLinear):
    """`nn.Linear` onto a vocabulary that is split over the TP ranks, with a fused cross-entropy loss.

    Tie it with `head.weight = embedding.weight`.

    Args:
        logit_scale: Multiplies the logits.
        softcap: Then limits them to `softcap * tanh(logits / softcap)`.
        sequence_parallel: The input is this rank's part of dimension -2. Labels, logits and losses are full-length.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    _checks_within_a_model = True

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        *,
        bias: bool = False,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        sequence_parallel: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(hidden_size=hidden_size, vocab_size=vocab_size)
        logit_scale, softcap = logit_transform(logit_scale, softcap)
        layout = Layout.of(mesh, sequence_parallel)
        check_peers_agree(
            "the head",
            layout,
            hidden_size=hidden_size,
            vocab_size=vocab_size,
            bias=bias,
            logit_scale=logit_scale,
            softcap=softcap,
            dtype=dtype,
        )
        super().__init__(hidden_size, vocab_size, bias, layout, device, dtype)
        self.logit_scale, self.softcap = logit_scale, softcap

    @property
    def hidden_size(self) -> int:
        return self.in_features

    @property
    def vocab_size(self) -> int:
        return self.out_features

    @classmethod
    def from_module(  # type: ignore[override]
        cls,
        module: nn.Linear,
        *,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        sequence_parallel: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "VocabParallelLMHead":
        """A copy of `module`, with the weights that it has on the first TP rank. Call it on every rank."""
        check_plain(module, nn.Linear, "the head")
        vocab_size, hidden_size = module.weight.shape
        copy = cls(
            hidden_size,
            vocab_size,
            logit_scale=logit_scale,
            softcap=softcap,
            sequence_parallel=sequence_parallel,
            mesh=mesh,
            device="meta",
        )
        return copy._copy_from(module, device, dtype)

    def forward(  # type: ignore[override]
        self,
        x: torch.Tensor,
        labels: torch.Tensor | None = None,
        *,
        gather: bool = True,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        class_weights: torch.Tensor | None = None,
        report: bool = False,
        statistics: Collection[str] | None = None,
        support_ids: torch.Tensor | None = None,
        score_ids: torch.Tensor | None = None,
        as_teacher: bool = False,
        teacher: Teacher | None = None,
        mask: torch.Tensor | None = None,
        beta: float = 0.0,
        temperature: float = 1.0,
        logit_scale: float | None = None,
        softcap: float | None = None,
        _with_logits: bool = False,
        _summed: bool = False,
        _partial_gradient: bool = False,
    ) -> Any:
        """The logits or, given `labels`, the loss, for which only a bounded chunk of this rank's logits ever exists.

        With `statistics` it returns `TokenStatistics`, and with `teacher` a distillation loss, in the same memory.

        Args:
            labels: One for each token, not shifted.
            gather: Without labels, whether to return all columns or only this rank's.
            reduction: `"mean"` over the counted labels, which is 0 if there are none; `"sum"`; or `"none"`.
            z_loss: Adds `z_loss * logsumexp(logits) ** 2` for each counted token.
            class_weights: One for each class of the whole vocabulary, as `weight` in `F.cross_entropy`.
            report: Return the loss and a `LossReport`.
            statistics: The fields of `TokenStatistics` to compute.
            support_ids: For each token, the ids over which to normalize log-probabilities, padded with -1.
            score_ids: For each token, more ids whose log-probabilities to return, padded with -1.
            as_teacher: Return what another head takes as its `teacher`.
            mask: Which tokens count in a distillation loss.
            beta: 0 for KL(teacher || student), 1 for the reverse, and between them the generalized Jensen-Shannon.
            temperature: Divides the logits after the cap, and a teacher's too.
            logit_scale, softcap: For this call, in place of the head's own.
        """
        given = {
            "labels": labels is not None,
            "reduction": reduction != "mean",
            "label_smoothing": label_smoothing != 0,
            "z_loss": z_loss != 0,
            "class_weights": class_weights is not None,
            "report": report,
            "statistics": statistics is not None,
            "support_ids": support_ids is not None,
            "score_ids": score_ids is not None,
            "as_teacher": as_teacher,
            "teacher": teacher is not None,
            "mask": mask is not None,
            "beta": beta != 0,
        }
        call = _kind_of_call([name for name in given if given[name]])
        own_scale = self.logit_scale if logit_scale is None else logit_scale
        own_softcap = self.softcap if softcap is None else softcap
        logit_scale, softcap = logit_transform(own_scale, own_softcap, temperature)
        is_due = self._compare_inputs(*(each for each in (x if labels is None else labels, mask) if each is not None))
        (shard, bias), layout = self._shards(), self._layout
        if call == "as_teacher":
            return self._as_teacher(x, Head(shard, bias, logit_scale, softcap))
        if teacher is not None:
            head = Head(shard, bias, own_scale, own_softcap)
            loss, seen = sharded_divergence(
                x, head, teacher, mask, beta, temperature, reduction, self.vocab_size, layout, report
            )
            loss = self._watched(watch_parameters(loss, [self] if teacher.head is None else [self, teacher.head]))
            return (loss, seen) if report else loss
        options = LossOptions(self.vocab_size, ignore_index, logit_scale, softcap, label_smoothing, z_loss)
        if statistics is not None:
            found = sharded_statistics(
                x, shard, bias, labels, statistics, support_ids, score_ids, options, layout, _summed
            )
            self._compare_hidden_states(is_due, x, labels, ignore_index)
            return TokenStatistics(*(each if each is None else self._watch(each) for each in found))
        if labels is not None:
            loss, seen = sharded_cross_entropy(
                x, shard, bias, labels, reduction, options, layout, class_weights, report, _partial_gradient
            )
            self._compare_hidden_states(is_due, x, labels, ignore_index)
            if _with_logits:
                # For a model in evaluation. Only within this call is FSDP sure to have gathered the weight.
                return loss, deferred_logits(x, Head(shard, bias, logit_scale, softcap), self.vocab_size, layout)
            return (self._watch(loss), seen) if report else self._watch(loss)

        logits = sharded_linear(x, shard, bias, False, Edges(self._layout, enters=True, leaves=False))
        logits, sharded = self._watch(logits), self._layout.size > 1
        if logit_scale != 1 or softcap is not None:
            wide = logits.to(math_dtype(logits.dtype))
            logits = transform_logits(wide, logit_scale, softcap).to(logits.dtype)
        return GatherColumns.apply(logits, self.vocab_size, self._layout) if gather and sharded else logits

    def _compare_hidden_states(self, is_due: bool, x: torch.Tensor, labels: torch.Tensor | None, ignored: int) -> None:
        """Equal ids do not make these equal, if a hook within the model adds something else on each rank."""
        if is_due and labels is not None and self._exchange is not None and not self._layout.sequence_parallel:
            # Those without a label may not have been computed.
            check_same_batch(x.detach().masked_fill(labels.unsqueeze(-1) == ignored, 0), self._layout)

    def _watch(self, out: torch.Tensor) -> torch.Tensor:
        return self._watched(watch_parameters(out, [self]))

    @torch.no_grad()
    def _as_teacher(self, x: torch.Tensor, head: Head) -> Teacher:
        check_hidden_states(x, head.weight, head.bias)
        check_sequence_parts(x, self._layout)
        # FSDP frees the weights that it has gathered, perhaps as soon as this call returns.
        dtype, copy = matmul_dtype(x, head.weight, head.bias), getattr(self, "_is_fsdp_managed_module", False)
        weight, bias = (each if each is None else each.detach().to(dtype, copy=copy) for each in head[:2])
        x = all_gather_sequence(x.detach(), self._layout).to(dtype)
        return Teacher(x, weight, bias, head.logit_scale, head.softcap, self)  # type: ignore[arg-type]

    def _change(self) -> str | None:
        """What might rely on a model's head giving logits, and not a loss."""
        return "it has a hook or a patched forward" if "forward" in self.__dict__ or has_hooks(self) else global_hook()

    def _takes_adapters(self) -> bool:
        # An adapter would be added to the loss, or after the cap.
        return False

    def extra_repr(self) -> str:
        scale = f", logit_scale={self.logit_scale}" if self.logit_scale != 1 else ""
        softcap = f", softcap={self.softcap}" if self.softcap is not None else ""
        sizes = f"hidden_size={self.hidden_size}, vocab_size={self.vocab_size}, bias={self.bias is not None}"
        return sizes + scale + softcap + self._layout.describe()


def _kind_of_call(given: list[str]) -> str:
    """Refuses an argument that the call would ignore."""
    call = [name for name in _CALLS if name in given or name == "logits"][0]  # noqa: RUF015
    for name in given:
        if name != call and name not in _CALLS[call]:
            needs = " or ".join(other for other in _CALLS if name in _CALLS[other])
            raise ValueError(f"{name} needs {needs}" if call == "logits" else f"{name} does not go with {call}")
    return call

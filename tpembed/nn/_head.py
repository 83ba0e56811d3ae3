"""The language-model head, sharded by vocabulary."""

import torch
from torch import nn

from tpembed._dtypes import math_dtype
from tpembed.distributed._collectives import GatherColumns
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, check_sizes, watch_parameters
from tpembed.nn._block import TwoWays
from tpembed.nn._hooks import has_hooks
from tpembed.nn._linear import ShardedLinear
from tpembed.nn._source import check_plain
from tpembed.ops.loss._chunks import Head, transform_logits
from tpembed.ops.loss._cross_entropy import LossOptions, logit_transform, sharded_cross_entropy
from tpembed.ops.loss._deferred import deferred_logits
from tpembed.ops.matmul._linear import sharded_linear
from tpembed.ops.matmul._sharded import Edges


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
        logit_scale: float | None = None,
        softcap: float | None = None,
        _with_logits: bool = False,
    ) -> torch.Tensor:
        """The logits or, given `labels`, the loss, for which only a bounded chunk of this rank's logits ever exists.

        Args:
            labels: One for each token, not shifted.
            gather: Without labels, whether to return all columns or only this rank's.
            reduction: `"mean"` over the counted labels, which is 0 if there are none; `"sum"`; or `"none"`.
            z_loss: Adds `z_loss * logsumexp(logits) ** 2` for each counted token.
            logit_scale, softcap: For this call, in place of the head's own.
        """
        logit_scale, softcap = logit_transform(
            self.logit_scale if logit_scale is None else logit_scale, self.softcap if softcap is None else softcap
        )
        self._compare_inputs(x if labels is None else labels)
        shard, bias = self._shards()
        if labels is not None:
            options = LossOptions(self.vocab_size, ignore_index, logit_scale, softcap, label_smoothing, z_loss)
            loss = sharded_cross_entropy(x, shard, bias, labels, reduction, options, self._layout)
            if _with_logits:
                # For a model in evaluation. Only within this call is FSDP sure to have gathered the weight.
                head = Head(shard, bias, logit_scale, softcap)
                return loss, deferred_logits(x, head, self.vocab_size, self._layout)  # type: ignore[return-value]
            return self._watched(watch_parameters(loss, [self]))

        logits = sharded_linear(x, shard, bias, False, Edges(self._layout, enters=True, leaves=False))
        logits, sharded = self._watched(watch_parameters(logits, [self])), self._layout.size > 1
        if logit_scale != 1 or softcap is not None:
            wide = logits.to(math_dtype(logits.dtype))
            logits = transform_logits(wide, logit_scale, softcap).to(logits.dtype)
        return GatherColumns.apply(logits, self.vocab_size, self._layout) if gather and sharded else logits

    def _change(self) -> str | None:
        """What might rely on a model's head giving logits, and not a loss."""
        return "it has a hook or a patched forward" if "forward" in self.__dict__ or has_hooks(self) else None

    def _takes_adapters(self) -> bool:
        # An adapter would be added to the loss, or after the cap.
        return False

    def extra_repr(self) -> str:
        scale = f", logit_scale={self.logit_scale}" if self.logit_scale != 1 else ""
        softcap = f", softcap={self.softcap}" if self.softcap is not None else ""
        sizes = f"hidden_size={self.hidden_size}, vocab_size={self.vocab_size}, bias={self.bias is not None}"
        return sizes + scale + softcap + self._layout.describe()

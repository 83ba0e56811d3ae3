"""The language-model head, sharded by vocabulary."""

import torch
import torch.nn.functional as F
from torch import nn

from tpembed._dtypes import math_dtype, product_dtype
from tpembed.distributed._agreement import check_peers_agree
from tpembed.distributed._collectives import EnterShards, JoinColumns, check_sequence_parts
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.nn._base import Device, check_plain, check_sizes, watch_parameters
from tpembed.nn._linear import LinearShard
from tpembed.ops._checks import check_hidden_states
from tpembed.ops._logit_chunks import transform_logits
from tpembed.ops._loss import LossOptions, logit_transform, sharded_cross_entropy


class VocabParallelLMHead(LinearShard):
    """`nn.Linear` onto a vocabulary that is split over the TP ranks, with a fused cross-entropy loss.

    Tie it with `head.weight = embedding.weight`.

    Args:
        logit_scale: Multiplies the logits.
        softcap: Then limits them to `softcap * tanh(logits / softcap)`.
        sequence_parallel: The input is this rank's part of dimension -2. Labels, logits and losses are full-length.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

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
        super().__init__(hidden_size, vocab_size, bias, 0, layout, device, dtype)
        self.logit_scale, self.softcap = logit_scale, softcap

    @property
    def hidden_size(self) -> int:
        return self.in_features

    @property
    def vocab_size(self) -> int:
        return self.out_features

    @classmethod
    def from_module(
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
        copy._copy_from(module, device, dtype)
        return copy.train(module.training)

    def forward(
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
        shard, bias = self._shards()
        if labels is not None:
            options = LossOptions(ignore_index, logit_scale, softcap, label_smoothing, z_loss)
            loss = sharded_cross_entropy(x, shard, bias, labels, self.vocab_size, reduction, options, self._layout)
            return watch_parameters(loss, [self])

        check_hidden_states(x, shard, bias)
        x = x.to(product_dtype(x, shard, bias))
        check_sequence_parts(x, self._layout)
        sharded = self._layout.size > 1
        logits = watch_parameters(F.linear(EnterShards.apply(x, self._layout) if sharded else x, shard, bias), [self])
        if logit_scale != 1 or softcap is not None:
            wide = logits.to(math_dtype(logits.dtype))
            logits = transform_logits(wide, logit_scale, softcap).to(logits.dtype)
        return JoinColumns.apply(logits, self.vocab_size, self._layout) if gather and sharded else logits

    def extra_repr(self) -> str:
        scale = f", logit_scale={self.logit_scale}" if self.logit_scale != 1 else ""
        softcap = f", softcap={self.softcap}" if self.softcap is not None else ""
        sizes = f"hidden_size={self.hidden_size}, vocab_size={self.vocab_size}, bias={self.bias is not None}"
        return sizes + scale + softcap + self._layout.describe()

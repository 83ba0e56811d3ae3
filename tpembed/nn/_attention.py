"""Causal self-attention, sharded by heads."""

from collections.abc import Sequence
from typing import Any

import torch

from tpembed.distributed._collectives import CopyToShards
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._random import Seeding
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, check_sizes
from tpembed.nn._block import Block, change_within
from tpembed.nn._hooks import global_hook
from tpembed.nn._linear import ColumnParallelLinear, RowParallelLinear
from tpembed.nn._norm import RMSNorm
from tpembed.nn._projections import project_in, project_out
from tpembed.nn._way import run_on_way
from tpembed.ops.attention._causal import PackedSequences, causal_attention
from tpembed.ops.attention._heads import split_heads
from tpembed.ops.attention._rotary import rotary_qkv

_KINDS = (ColumnParallelLinear, RowParallelLinear, RMSNorm)


class SelfAttention(Block):
    """Causal attention with Llama's parameters. Q, K and V are one matmul, and their norms and RoPE one pass.

    Any numbers of heads work on any number of ranks. If a child has a hook, or has been wrapped or replaced, the
    children are called one at a time and see all the heads, as in one process. That is slower, and does not use `fp8`.

    Args:
        num_key_value_heads: By default `num_heads`, which it must divide.
        head_dim: By default `hidden_size // num_heads`.
        qk_norm: Normalize each query and key head, with an RMSNorm of this `eps`, as Qwen3 does.
        window, scale, dropout: As for `functional.causal_attention`. Dropout applies in training mode.
        sequence_parallel: Input and output are this rank's part of the length.
        fp8: Run the projections in fp8.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_key_value_heads: int | None = None,
        *,
        head_dim: int | None = None,
        bias: bool = False,
        qk_norm: bool = False,
        eps: float = 1e-6,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        sequence_parallel: bool = False,
        fp8: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, num_heads=num_heads)
        shared = num_heads if num_key_value_heads is None else num_key_value_heads
        head_dim = hidden_size // num_heads if head_dim is None else head_dim
        check_sizes(num_key_value_heads=shared, head_dim=head_dim, window=1 if window is None else window)
        if num_heads % shared:
            raise ValueError(f"num_key_value_heads must divide num_heads, but they are {shared} and {num_heads}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and less than 1, not {dropout}")
        self.num_heads, self.num_key_value_heads, self.head_dim = num_heads, shared, head_dim
        self.window, self.scale, self.dropout, self.fp8 = window, scale, dropout, fp8
        self._layout = layout = Layout.of(mesh, sequence_parallel)
        settings = {"window": window, "scale": scale, "dropout": dropout, "qk_norm": qk_norm, "fp8": fp8}
        check_peers_agree("attention", layout, heads=num_heads, key_value_heads=shared, head_dim=head_dim, **settings)

        factory: dict[str, Any] = {"mesh": layout.mesh, "device": device, "dtype": dtype}
        options = {"bias": bias, "sequence_parallel": sequence_parallel, **factory}
        self.q_proj = ColumnParallelLinear(hidden_size, num_heads * head_dim, **options)
        self.k_proj = ColumnParallelLinear(hidden_size, shared * head_dim, **options)
        self.v_proj = ColumnParallelLinear(hidden_size, shared * head_dim, **options)
        self.o_proj = RowParallelLinear(num_heads * head_dim, hidden_size, **options)
        self.q_norm = RMSNorm(head_dim, eps, **factory) if qk_norm else None
        self.k_norm = RMSNorm(head_dim, eps, **factory) if qk_norm else None
        self._claim_projections()

        split = split_heads(num_heads, shared, layout.size)
        queries = [((each.queries.start * head_dim, len(each.queries) * head_dim),) for each in split]
        self.q_proj._compute_with([*queries])
        self.o_proj._compute_with([() if each.spare else own for each, own in zip(split, queries, strict=True)])
        for each in (self.k_proj, self.v_proj):
            each._compute_with([((own.key_values.start * head_dim, len(own.key_values) * head_dim),) for own in split])
        self._own_heads = len(split[layout.rank].queries), len(split[layout.rank].key_values)

    def reset_parameters(self) -> None:
        child: Any
        for child in self.children():
            child.reset_parameters()

    def forward(
        self, x: torch.Tensor, cos_sin: Sequence[torch.Tensor] | None = None, sequences: PackedSequences | None = None
    ) -> torch.Tensor:
        """`x` is `[batch, length, hidden_size]`.

        Args:
            cos_sin: RoPE's cosines and sines for the whole length, as `functional.rotary_qkv` takes them.
            sequences: Where the sequences of a packed batch lie. By default, each row is one.
        """
        if x.ndim != 3:
            raise ValueError(f"the input must be [batch, length, hidden_size], not {tuple(x.shape)}")
        gathered = self._is_changed()
        self._set_way(gathered)
        if not (self.dropout and self.training) or self._layout.mesh is None:
            return run_on_way(not gathered, self._attend, x, cos_sin, sequences, gathered)
        with Seeding(self._layout, sharded=not gathered).during(self):
            return run_on_way(not gathered, self._attend, x, cos_sin, sequences, gathered)

    def _attend(self, x: torch.Tensor, cos_sin: Any, sequences: PackedSequences | None, gathered: bool) -> torch.Tensor:
        heads = self._all_heads(x, cos_sin) if gathered else self._fused_heads(x, cos_sin)
        dropout = self.dropout if self.training else 0.0
        out = causal_attention(*heads, sequences, window=self.window, scale=self.scale, dropout=dropout).flatten(2)
        return self.o_proj(out) if gathered else project_out(self.o_proj, out, self.fp8)

    def _fused_heads(self, x: torch.Tensor, cos_sin: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        qkv = project_in((self.q_proj, self.k_proj, self.v_proj), x, self.fp8)
        norms, angles = (self.q_norm, self.k_norm), tuple(cos_sin or ())
        weights = tuple(self._layout.unwrap(each.weight) for each in norms if each is not None)
        if self._layout.size > 1:
            # Each rank's heads give only a part of these gradients.
            weights, angles = (_summed(tensors, self._layout) for tensors in (weights, angles))
        form: Any = {} if self.q_norm is None else {"eps": self.q_norm.eps, "offset": self.q_norm.offset}
        return rotary_qkv(qkv, *self._own_heads, angles, norm_weights=weights, **form)

    def _all_heads(self, x: torch.Tensor, cos_sin: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        parts = []
        for projection, norm in ((self.q_proj, self.q_norm), (self.k_proj, self.k_norm), (self.v_proj, None)):
            part = projection(x)
            parts.append(part if norm is None else norm(part.unflatten(-1, (-1, self.head_dim))).flatten(2))
        return rotary_qkv(torch.cat(parts, -1), self.num_heads, self.num_key_value_heads, cos_sin)

    def _change(self) -> str | None:
        if "forward" in self.__dict__:
            return "it has a patched forward"
        forms = [(each.eps, each.offset) for each in (self.q_norm, self.k_norm) if type(each) is RMSNorm]
        if forms[:1] != forms[1:]:
            return "its two norms differ"
        return change_within(self._modules, _KINDS) or global_hook()

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, window={self.window}, fp8={self.fp8}{self._layout.describe()}"


def _summed(tensors: tuple[torch.Tensor, ...], layout: Layout) -> tuple[torch.Tensor, ...]:
    return CopyToShards.apply(layout, *tensors) if any(each.requires_grad for each in tensors) else tensors

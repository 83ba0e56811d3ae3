"""RMSNorm, with the residual add before it."""

from typing import Any

import torch
from torch import nn

from tpembed.distributed._collectives import CopyToShards
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._parameters import copy_parameter, empty_parameter
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, Layer, check_sizes, device_for_copy
from tpembed.nn._source import check_unmodified
from tpembed.ops.norm._rms_norm import add_rms_norm, rms_norm


class RMSNorm(Layer):
    """`x / sqrt(mean(x^2) + eps) * (offset + weight)` over the last dimension. The weight is replicated.

    Args:
        offset: 1 for Gemma's form, whose weight starts at zero.
        sequence_parallel: Each TP rank passes its own tokens, so the weight's gradient is summed over the ranks.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        offset: float = 0.0,
        sequence_parallel: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size)
        if not eps >= 0:
            raise ValueError(f"eps must not be negative, but it is {eps}")
        self.hidden_size, self.eps, self.offset = hidden_size, eps, offset
        self._layout = layout = Layout.of(mesh, sequence_parallel)
        check_peers_agree("the norm", layout, hidden_size=hidden_size, eps=eps, offset=offset, dtype=dtype)
        self.weight = empty_parameter((hidden_size,), None, layout, layout.device(device), dtype)
        self.reset_parameters()

    @classmethod
    def from_module(
        cls,
        module: Any,
        *,
        sequence_parallel: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "RMSNorm":
        """A copy of an RMSNorm, with the weight that it has on the first TP rank. Call it on every rank.

        Its `eps` and `offset` are found by trying its `forward`.
        """
        eps, offset = _form_of(module)
        copy = cls(
            len(module.weight), eps, offset=offset, sequence_parallel=sequence_parallel, mesh=mesh, device="meta"
        )
        device = device_for_copy(module.weight, copy._layout, device)
        copy.weight = copy_parameter(module.weight, None, copy._layout, device, dtype)
        return copy.train(module.training)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 - self.offset)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        """The norm of `x`. Given a `residual`, the norm of `x + residual`, and that sum."""
        weight = self._layout.unwrap(self.weight)
        if self._layout.splits_sequence:
            (weight,) = CopyToShards.apply(self._layout, weight)
        if residual is None:
            return rms_norm(x, weight, eps=self.eps, offset=self.offset)
        return add_rms_norm(x, residual, weight, eps=self.eps, offset=self.offset)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, offset={self.offset}{self._layout.describe()}"


@torch.no_grad()
def _form_of(module: Any) -> tuple[float, float]:
    """The module's `eps` and `offset`."""
    check_unmodified(module, "the norm")
    eps = getattr(module, "eps", getattr(module, "variance_epsilon", None))
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters()}
    if shapes == {"weight": 1} and isinstance(eps, float | int):
        weight = torch.linspace(3, -2, len(module.weight), device="cpu", dtype=torch.float32)
        # The second row is small enough for `eps` to matter.
        x = torch.stack([weight.flip(0).sin() + 0.5, weight.cos() * (eps or 1) ** 0.5])
        with torch.autocast("cpu", enabled=False):
            theirs = torch.func.functional_call(module, {"weight": weight}, x)
        for offset in (0.0, 1.0):
            if torch.allclose(theirs.float(), rms_norm(x, weight, eps=eps, offset=offset), atol=1e-5):
                return eps, offset
    raise NotImplementedError(
        f"the {type(module).__name__} is not an RMSNorm with one weight, and a number as its eps or variance_epsilon"
    )

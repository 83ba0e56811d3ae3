"""What an expert does between its two matmuls."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "relu", "relu2")


class Gate(NamedTuple):
    """`activation(min(a, limit)) * (clamp(b, -limit, limit) + up_offset)`, or with no b only the first factor."""

    activation: str = "silu"
    # How a and b lie in the first matmul's output: "halves", "interleaved", or "ungated" for a alone.
    columns: str = "halves"
    # SiLU is `a * sigmoid(alpha * a)`.
    alpha: float = 1.0
    limit: float | None = None
    # The limit applies to the activation's result instead of to a.
    limit_after_activation: bool = False
    up_offset: float = 0.0

    def check(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {self.activation!r}")
        if not 0 < self.alpha < math.inf or (self.alpha != 1 and self.activation != "silu"):
            raise ValueError(f"alpha must be positive, and applies only to 'silu', but it is {self.alpha!r}")
        if self.limit is not None and not 0 < self.limit < math.inf:
            raise ValueError(f"limit must be a positive number or None, not {self.limit!r}")
        if self.limit_after_activation and self.limit is None:
            raise ValueError("limit_after_activation needs a limit")
        if self.up_offset and self.columns == "ungated":
            raise ValueError("up_offset applies only to gated experts")

    def width(self, columns: int) -> int:
        """The width of the result, for an input with that many columns."""
        return columns if self.columns == "ungated" else columns // 2

    def apply(self, pre: Tensor) -> Tensor:
        a, b = self._split(pre)
        return self._first(a) if b is None else self._first(a) * self._second(b)

    def backward(self, grad: Tensor, pre: Tensor) -> Tensor:
        """The gradient of `pre`. It is written out because autograd does not run inside an operator."""
        a, b = self._split(pre)
        grad_a = self._activation_backward(grad if b is None else grad * self._second(b), a)
        if self.limit is not None:
            grad_a = grad_a.masked_fill((self._activation(a) if self.limit_after_activation else a) > self.limit, 0)
        if b is None:
            return grad_a
        grad_b = grad * self._first(a)
        if self.limit is not None:
            grad_b = grad_b.masked_fill(b.abs() > self.limit, 0)
        return torch.stack((grad_a, grad_b), -1 if self.columns == "interleaved" else -2).flatten(-2)

    def _split(self, pre: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.columns == "ungated":
            return pre, None
        a, b = (pre[..., ::2], pre[..., 1::2]) if self.columns == "interleaved" else pre.tensor_split(2, -1)
        return a, b

    def _first(self, a: Tensor) -> Tensor:
        if self.limit is None:
            return self._activation(a)
        if self.limit_after_activation:
            return self._activation(a).clamp(max=self.limit)
        return self._activation(a.clamp(max=self.limit))

    def _second(self, b: Tensor) -> Tensor:
        b = b if self.limit is None else b.clamp(-self.limit, self.limit)
        return b + self.up_offset if self.up_offset else b

    def _activation(self, a: Tensor) -> Tensor:
        if self.activation == "silu":
            return F.silu(a) if self.alpha == 1 else a * torch.sigmoid(self.alpha * a)
        if self.activation in ("relu", "relu2"):
            return a.relu() if self.activation == "relu" else a.relu().square()
        return F.gelu(a, approximate="none" if self.activation == "gelu" else "tanh")

    def _activation_backward(self, grad: Tensor, a: Tensor) -> Tensor:
        if self.activation == "silu":
            return torch.ops.aten.silu_backward(grad, self.alpha * a)
        if self.activation in ("relu", "relu2"):
            return grad * (a > 0 if self.activation == "relu" else 2 * a.relu())
        return torch.ops.aten.gelu_backward(grad, a, approximate="none" if self.activation == "gelu" else "tanh")

"""The precisions in which a matmul can run: the input's own dtype, or fp8.

| Pass            | Result        | Operands                             |
| --------------- | ------------- | ------------------------------------ |
| Forward         | `[T, out]`    | `x [T, in]`, weights `[out, in]`     |
| Input gradient  | `[T, in]`     | `grad [T, out]`, weights             |
| Weight gradient | `[out, in]`   | `grad`, `x`                          |

Several weights may share one input, as gate and up do. They count as one matrix, stacked from top to bottom.

A precision casts each operand to a list of tensors that only it reads. The forward pass returns `scales`, which the
backward passes need to cast the same operands again.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from tpembed._dtypes import as_dtype, bias_gradient
from tpembed.ops._dispatch import operator
from tpembed.ops.activation._swiglu import activate, input_gradient
from tpembed.ops.matmul import _fp8_casts as fp8
from tpembed.ops.matmul._gemm import linear_into, matmul, matmul_into

Tensor = torch.Tensor


class Precision:
    """Matmuls in the input's dtype. A subclass overrides every step."""

    def padded(self, tensor: Tensor, dims: int) -> Tensor:
        """`tensor`, with zeros added to its last one or two `dims` until this precision can multiply it."""
        return tensor

    def pads(self, weight: Tensor) -> bool:
        return False

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the forward result, for an input of `dtype`."""
        return dtype

    def cast_input(self, x: Tensor, activation: str | None = None) -> Sequence[Tensor]:
        """Given `activation`, `x` is `[a | b]` and the operand is `activation(a) * b`."""
        return [x if activation is None else activate(x, activation, x.dtype, None)]

    def forward(
        self, out: Tensor, x: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Fill `out`, and return the scales."""
        parts = [out] if len(weights) == 1 else out.tensor_split(len(weights), dim=1)
        for part, weight, bias in zip(parts, weights, biases, strict=True):
            linear_into(part, x[0], weight, bias)
        return []

    def empty_scales(self, x: Tensor, out_features: int) -> list[Tensor]:
        """For tracing: tensors shaped as the scales that `forward` returns."""
        return []

    def cast_gradient(self, grad: Tensor, scales: Sequence[Tensor]) -> list[Tensor]:
        return [grad]

    def empty_gradient(self, like: Tensor, scales: Sequence[Tensor]) -> list[Tensor]:
        """For tracing: tensors shaped as those of `cast_gradient`."""
        return [like.new_empty(like.shape)]

    def input_gradient(
        self, grad: Sequence[Tensor], weights: Sequence[Tensor], scales: Sequence[Tensor], dtype: torch.dtype
    ) -> Tensor:
        (values,) = grad
        if len(weights) == 1:
            return matmul(values, as_dtype(weights[0], dtype), dtype)
        rows, columns = weights[0].shape
        if len(weights) * rows <= values.shape[0]:
            # Joining the weights then moves fewer bytes than adding one matmul's result to another's.
            return matmul(values, torch.cat(list(weights), out=values.new_empty(len(weights) * rows, columns)), dtype)
        out = values.new_empty(values.shape[0], columns)
        for index, weight in enumerate(weights):
            matmul_into(out, values[:, index * rows : (index + 1) * rows], weight.to(dtype), accumulate=index > 0)
        return out

    def recast_input(self, x: Tensor, scales: Sequence[Tensor]) -> Tensor:
        """The input as `weight_gradient` takes it."""
        return x

    def weight_gradient(self, grad: Sequence[Tensor], x: Tensor, dtype: torch.dtype, rows: slice | None) -> Tensor:
        """The gradient of these `rows` of the stacked weights, or of all."""
        values = grad[0] if rows is None else grad[0][:, rows]
        return matmul(values.T, x, dtype)

    def backward_through_activation(
        self, grad: Tensor, both: Tensor, activation: str, scales: tuple[Sequence[Tensor], ...], wants_bias: bool
    ) -> tuple[list[Tensor], Tensor, Tensor | None]:
        """One pass between two matmuls, the first of which gave `both`. It may overwrite `grad`.

        Returns the first one's cast gradient, the second one's recast input, and if wanted the first one's bias
        gradient. `scales` has the scales of each.
        """
        grad_both = input_gradient(grad, both, activation, output_over_grad=True)
        return [grad_both], grad, bias_gradient(grad_both) if wants_bias else None


class _FP8(Precision):
    """Its scales are a vector for the input's rows and one for the weights'."""

    def padded(self, tensor: Tensor, dims: int) -> Tensor:
        sizes = tensor.shape[-dims:]
        if fp8.is_aligned(sizes[0]) and fp8.is_aligned(sizes[-1]):
            return tensor
        return F.pad(tensor, [side for size in reversed(sizes) for side in (0, fp8.aligned(max(size, 1)) - size)])

    def pads(self, weight: Tensor) -> bool:
        return not (fp8.is_aligned(weight.shape[0]) and fp8.is_aligned(weight.shape[1]))

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # The only one that cuBLAS gives from operands with a scale for each row.
        return torch.bfloat16

    def cast_input(self, x: Tensor, activation: str | None = None) -> Sequence[Tensor]:
        return fp8.cast_rows(x, activation=activation)

    def forward(
        self, out: Tensor, x: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> list[Tensor]:
        rows, stacked, bias = fp8.Rows(*x), fp8.cast_rows(*weights), None  # type: ignore[arg-type]
        if biases[0] is not None or biases[-1] is not None:
            parts = [out.new_zeros(len(weights[0])) if each is None else each for each in biases]
            bias = torch.cat(parts).to(out.dtype)
        fp8.forward_matmul(out, rows, stacked, bias)
        return [rows.scales, stacked.scales]

    def empty_scales(self, x: Tensor, out_features: int) -> list[Tensor]:
        return [x.new_empty(size, dtype=torch.float32) for size in (x.shape[0], out_features)]

    def cast_gradient(self, grad: Tensor, scales: Sequence[Tensor]) -> list[Tensor]:
        return _cast_gradient(grad, *scales)

    def empty_gradient(self, like: Tensor, scales: Sequence[Tensor]) -> list[Tensor]:
        return list(fp8.empty_gradient(*scales))

    def input_gradient(
        self, grad: Sequence[Tensor], weights: Sequence[Tensor], scales: Sequence[Tensor], dtype: torch.dtype
    ) -> Tensor:
        return fp8.backward_to_input(fp8.Gradient(*grad), fp8.cast_transposed(scales[1], *weights), dtype)

    def recast_input(self, x: Tensor, scales: Sequence[Tensor]) -> Tensor:
        return fp8.cast_transposed(scales[0], x)

    def weight_gradient(self, grad: Sequence[Tensor], x: Tensor, dtype: torch.dtype, rows: slice | None) -> Tensor:
        return fp8.backward_to_weight(fp8.Gradient(*grad), x, dtype, rows)

    def backward_through_activation(
        self, grad: Tensor, both: Tensor, activation: str, scales: tuple[Sequence[Tensor], ...], wants_bias: bool
    ) -> tuple[list[Tensor], Tensor, Tensor | None]:
        (x_scales, weight_scales), (hidden_scales, _) = scales
        grad_both, hidden, grad_bias = fp8.cast_gradient_through_activation(
            grad, both, activation, (x_scales, weight_scales, hidden_scales), wants_bias
        )
        return list(grad_both), hidden, grad_bias


@operator("fp8_cast_gradient", fake=lambda grad, *scales: list(fp8.empty_gradient(*scales)))
def _cast_gradient(grad: Tensor, input_scales: Tensor, weight_scales: Tensor) -> list[Tensor]:
    return list(fp8.cast_gradient(grad, input_scales, weight_scales))


# By name, since an operator's arguments cannot be objects.
PRECISIONS = {"native": Precision(), "fp8": _FP8()}


def choose_precision(wants_fp8: bool, x: Tensor) -> str:
    """The name of the precision for an input that is in its dtype of compute."""
    if wants_fp8 and x.dtype == torch.float64:
        raise TypeError("fp8=True takes float16, bfloat16 or float32, not float64")
    return "fp8" if wants_fp8 and x.numel() else "native"

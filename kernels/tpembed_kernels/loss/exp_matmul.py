"""The head's matmul on Hopper, with `exp(logit - reference)` and its row sums taken in the epilogue."""

import struct

import torch

from tpembed_kernels.matmul.hopper import Matmul, address

TILE_COLS = 192


def exp_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor | None,
    columns: torch.Tensor,
    reference: torch.Tensor,
    partials: list[torch.Tensor],
    wanted: torch.Tensor,
    scale: float,
    softcap: float | None,
) -> None:
    """Fill `out` with `exp(logit - reference)` times the transform's slope, and zero in each label's column.

    Rows of `out` must be padded to a multiple of 8 columns. `partials[0]` and `partials[1]` get each tile's row
    sums of the exponentials and its largest logits, without the label's. Nothing runs if the flag `wanted` holds 0.

    If `partials[1]` is a stack of four such matrices, the others get the first column that has the largest logit, the
    sum of the exponentials times their logits, and the sum of all the logits, the label's too.
    """
    forms = (scale != 1, softcap is not None, out is not None, partials[1].ndim == 3)
    epilogue = f"Exponentials<{', '.join(str(int(form)) for form in forms)}>"
    addresses = map(address, (out, columns, reference, *partials))
    fields = struct.pack("PPPPPiff4x", *addresses, 0 if out is None else out.stride(0), scale, softcap or 0)
    Matmul("loss/exponentials.cu", epilogue, TILE_COLS).launch(x, (weight,), fields, wanted)

"""The head's scale and soft cap, on the device."""

import triton
import triton.language as tl


@triton.jit
def transform_logits(raw: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logits that the loss sees, and their derivative with respect to `raw`."""
    if SOFTCAP is None:
        logits = raw * SCALE
        slope = tl.full(raw.shape, SCALE, raw.dtype)
    else:
        u = raw * (SCALE / SOFTCAP)
        # The exponential form cancels near zero, which a large cap would magnify.
        series = u * (1 - u * u * (1 / 3 - u * u * (2 / 15 - u * u * (17 / 315))))
        tanh = tl.where(tl.abs(u) < 0.02, series, 2 / (1 + tl.exp(-2 * u)) - 1)
        logits = tanh * SOFTCAP
        slope = (1 - tanh * tanh) * SCALE
    return logits, slope

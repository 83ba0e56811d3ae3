"""The head's scale and soft cap. Both are run-time arguments, so that a new temperature needs no recompilation."""

import triton
import triton.language as tl


def transform_factors(scale: float, softcap: float | None) -> tuple[float, float]:
    """The factors before and after the cap's tanh."""
    return (float(scale), 1.0) if softcap is None else (scale / softcap, float(softcap))


@triton.jit
def transform_logits(
    raw: tl.tensor, inner: tl.float64, outer: tl.float64, CAPPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logits that the loss sees, and their derivative with respect to `raw`."""
    slope = tl.full(raw.shape, inner, raw.dtype)
    logits = raw * slope
    if CAPPED:
        u, cap = logits, tl.full((), outer, raw.dtype)
        # Use tanh's series near zero, where the exponential form has a cancellation error that a large cap magnifies.
        series = u * (1 - u * u * (1 / 3 - u * u * (2 / 15 - u * u * (17 / 315))))
        tanh = tl.where(tl.abs(u) < 0.02, series, 2 / (1 + tl.exp(-2 * u)) - 1)
        logits = tanh * cap
        slope *= (1 - tanh * tanh) * cap
    return logits, slope

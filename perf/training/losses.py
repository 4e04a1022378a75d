"""Whether runs trained the same thing, by their losses at each step."""

import math

FLOAT32_TOLERANCE = 1e-3
BF16_SHARE_OF_FALL = 0.02


def gap(first: list[float], second: list[float]) -> float:
    """The largest difference at any step."""
    if not math.isfinite(sum(first + second)):
        return math.inf
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def tolerance(reference: list[float], bf16: bool) -> float:
    """In bf16 a share of what training gained, so that a wrong update shows at any size."""
    if not bf16 or not math.isfinite(sum(reference)):
        return FLOAT32_TOLERANCE
    return max(FLOAT32_TOLERANCE, BF16_SHARE_OF_FALL * (reference[0] - min(reference)))

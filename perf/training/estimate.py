"""Sums up the samples of a benchmark, with their spread."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# Student's t at 97.5%, for 1 to 9 degrees of freedom.
T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


class Estimate(NamedTuple):
    """A geometric mean with its 95% confidence interval, in no more digits than hold."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        """The last digit is the first that the interval leaves in doubt, and the third at most."""
        if not self.low:
            return f"about {float(f'{self.mean:.1g}'):g}"
        doubt = min(max((self.high - self.low) / 2, self.mean / 100), self.low)
        digits = max(-math.floor(math.log10(doubt)), 0)
        scale = 10**digits
        low, high = math.floor(self.low * scale) / scale, math.ceil(self.high * scale) / scale
        return f"{self.mean:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def estimate(samples: list[float]) -> Estimate:
    mean, freedom = statistics.geometric_mean(samples), len(samples) - 1
    if not freedom:
        return Estimate(mean, 0, math.inf)
    # Beyond the table, the formula is within 1% and errs on the wide side.
    t = T_QUANTILES[freedom - 1] if freedom <= len(T_QUANTILES) else 1.96 + 2.7 / freedom
    factor = math.exp(t * statistics.stdev(map(math.log, samples)) / math.sqrt(len(samples)))
    return Estimate(mean, mean / factor, mean * factor)


def median_ratio(seconds: Sequence[float], reference: Sequence[float]) -> str:
    """The median and the range of the ratios within each round."""
    ratios = [mine / theirs for mine, theirs in zip(seconds, reference, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

"""Statistical intervals: for a change measured on the same cases, and for the sum of new cases."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

CONFIDENCE = 0.95  # of an interval for a change
_UPPER_TAIL = (1 + CONFIDENCE) / 2
_MAX_WEIGHT = 0.99  # a total that is all one case has no spread to measure
_Z = statistics.NormalDist().inv_cdf(0.95)  # for the two ends of a forecast's 90% interval
_MAX_SKEW = 3  # the approximation fails beyond it


class IntervalRecord(TypedDict):
    low: float
    high: float


class Estimate(NamedTuple):
    """What some new cases will use. `low` and `high` bound the 90% interval."""

    per_case: int
    low: int
    expected: int
    high: int


def excludes_zero(interval: IntervalRecord) -> bool:
    return interval["low"] > 0 or interval["high"] < 0


def cost_interval(before: Sequence[float], after: Sequence[float]) -> IntervalRecord | None:
    """Return an interval for the total's relative change, by the delta method on its log.

    A few expensive cases often carry the total. So each residual is scaled up by its case's weight,
    as in a jackknife, and the degrees of freedom follow the effective number of cases.
    """
    total_before = sum(before)
    total_after = sum(after)
    if not total_before or not total_after:
        return None
    shares = [(a / total_before, b / total_after) for a, b in zip(before, after, strict=True)]
    weights = [(a + b) / 2 for a, b in shares]
    if max(weights) > _MAX_WEIGHT:
        return None
    residuals = [(b - a) / (1 - weight) for (a, b), weight in zip(shares, weights, strict=True)]
    effective_cases = round(1 / sum(weight**2 for weight in weights))
    margin = student_t(max(1, effective_cases - 1)) * math.hypot(*residuals)
    ratio = total_after / total_before
    return {"low": ratio * math.exp(-margin) - 1, "high": ratio * math.exp(margin) - 1}


def score_interval(before: Sequence[float], after: Sequence[float]) -> IntervalRecord | None:
    """Return a paired t interval for the change in the mean score.

    Cases that all pass or fail alike would give it no width at all. So, after Agresti and Min,
    its spread also counts half a case that gains the whole range of the scores, and half a case
    that loses it.
    """
    cases = len(before)
    if cases < 2:
        return None
    changes = [b - a for a, b in zip(before, after, strict=True)]
    mean = sum(changes) / cases
    score_range = max(*before, *after) - min(*before, *after)
    deviations = [change - mean for change in changes]
    spread = math.hypot(*deviations, score_range or 1.0)
    margin = student_t(cases - 1) * spread / math.sqrt(cases * (cases - 1))
    if not math.isfinite(margin):
        return None
    if all(0 <= score <= 1 for score in (*before, *after)):  # a share cannot move by more than 1
        return {"low": max(mean - margin, -1.0), "high": min(mean + margin, 1.0)}
    return {"low": mean - margin, "high": mean + margin}


def student_t(freedom: int) -> float:
    """Return the upper quantile: exact up to two degrees of freedom, then by Fisher's expansion."""
    if freedom == 1:
        return math.tan(math.pi * (_UPPER_TAIL - 0.5))
    if freedom == 2:
        return CONFIDENCE * math.sqrt(2 / (1 - CONFIDENCE**2))
    z = statistics.NormalDist().inv_cdf(_UPPER_TAIL)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))


def estimate(costs: Sequence[float], cases: float) -> Estimate:
    """Return the sum of that many new cases, from the costs of those seen.

    The interval is a Bayesian bootstrap in closed form, so it takes in both the doubt about the
    mean and the luck of the sweep. A small pilot has usually not met its most expensive cases, and
    a plain bootstrap runs low for it. So the upper end is computed with one more case, more
    expensive than any seen, and the lower with one more of the cheapest.
    """
    mean = statistics.fmean(costs)
    expected = cases * mean
    unseen = max(costs) + 1.5 * (max(costs) - statistics.median(costs))
    low = _quantile([*costs, min(costs)], cases, -_Z)
    high = _quantile([*costs, unseen], cases, _Z)
    return Estimate(
        per_case=round(mean),
        low=round(min(expected, max(0, low))),
        expected=round(expected),
        high=round(max(expected, high)),
    )


def _quantile(costs: Sequence[float], cases: float, z: float) -> float:
    """Return a quantile of a Pólya urn's sum, from three moments (Wilson–Hilferty)."""
    seen = len(costs)
    mean = statistics.fmean(costs)
    scale = cases * (cases + seen) / (seen + 1)
    variance = scale * statistics.fmean((cost - mean) ** 2 for cost in costs)
    if not variance:
        return cases * mean
    third_scale = scale * (2 * cases + seen) / (seen + 2)
    third_moment = third_scale * statistics.fmean((cost - mean) ** 3 for cost in costs)
    deviation = math.sqrt(variance)
    skew = max(-_MAX_SKEW, min(_MAX_SKEW, third_moment / deviation**3))
    sixth = skew / 6
    shift = z - sixth
    return cases * mean + deviation * (shift + sixth * shift**2 + sixth**2 * shift**3 / 3)

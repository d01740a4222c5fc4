"""Seeded draws that give the same bytes under every NumPy release.

NumPy freezes its bit generators but not its distributions, so everything here starts from raw bits,
and arrays meet only integer arithmetic and correctly rounded float operations.
"""

import math
from enum import IntEnum
from functools import cache, lru_cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

CHUNK = 2**15  # values drawn at once, few enough that the temporaries stay in cache
_QUANTILE_BITS = 12
_NORMAL = NormalDist()


def rounded(values: Any) -> Ints:
    whole: Ints = np.rint(values).astype(np.int64)
    return whole


class Purpose(IntEnum):
    MATRIX = 0
    BAGS = 1
    INDICES = 2
    SAMPLE_WEIGHTS = 3
    SCATTER = 4
    TABLES = 5


def stream(seed: int, purpose: Purpose, *place: int) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(purpose), *place)))


def uniform(bits: np.random.PCG64, count: int) -> Floats:
    """Floats in [0, 1)."""
    return (bits.random_raw(count) >> np.uint64(11)).view(np.int64) * np.float64(2.0**-53)


def sizes(
    bits: np.random.PCG64, count: int, mean: float, std: float, shape: str = "normal"
) -> Ints:
    """Whole numbers >= 0 that have the given mean, fractional or not, and as nearly as they can the
    given std.
    """
    if mean == 0 or (std == 0 and mean % 1 == 0):
        return np.full(count, int(mean), dtype=np.int64)
    quantiles = _quantiles(shape, mean, std)
    drawn = np.empty(count, dtype=np.int64)
    for start in range(0, count, CHUNK):
        raw = bits.random_raw(min(CHUNK, count - start))
        # A size of 2.3 is rounded up three times in ten, which keeps the mean.
        dither = (raw & np.uint64(2**20 - 1)).view(np.int64) * 2.0**-20
        drawn[start : start + CHUNK] = (
            quantiles[(raw >> np.uint64(64 - _QUANTILE_BITS)).view(np.int64)] + dither
        )
    return drawn


@lru_cache(maxsize=2048)
def _quantiles(shape: str, mean: float, std: float) -> Floats:
    # Random rounding adds a variance of about 1/6.
    spread = math.sqrt(max(0.0, std * std - 1 / 6)) / mean
    if shape == "lognormal":
        sigma = math.sqrt(math.log1p(min(spread, 1e6) ** 2))
        curve = np.array([math.exp(sigma * score) for score in _normal_scores()])
    elif shape == "uniform":
        curve = 1 + spread * math.sqrt(3) * (2 * _levels() - 1)
    elif spread < 1 / 8:
        curve = 1 + spread * _normal_scores()
    else:
        curve = _clipped_normal_centre(spread) + _normal_scores()
    curve = np.maximum(curve, 0)
    # Rounding to a grid gives the same draws where maths libraries differ in the last digit.
    quantiles: Floats = (
        np.round(curve * (mean * len(curve) / math.fsum(curve)) * 2.0**16) * 2.0**-16
    )
    return quantiles


def _levels() -> Floats:
    return (np.arange(2**_QUANTILE_BITS, dtype=np.float64) + 0.5) / 2.0**_QUANTILE_BITS


@cache
def _normal_scores() -> Floats:
    return np.array([_NORMAL.inv_cdf(level) for level in _levels().tolist()])


def _clipped_normal_centre(spread: float) -> float:
    """Where to centre a unit normal so that, clipped at zero, its std over its mean is `spread`."""
    low, high = -3.0, 8.0
    for _ in range(30):
        centre = (low + high) / 2
        below, density = _NORMAL.cdf(centre), _NORMAL.pdf(centre)
        first, second = centre * below + density, (centre * centre + 1) * below + centre * density
        low, high = (
            (centre, high) if second > first * first * (1 + spread * spread) else (low, centre)
        )
    return low

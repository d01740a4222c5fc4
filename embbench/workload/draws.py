"""Seeded draws of sizes and row ids, which give the same bytes under every NumPy release.

NumPy freezes its bit generators but not its distributions, so everything here starts from raw bits,
and arrays meet only integer arithmetic and correctly rounded float operations.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, lru_cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embbench.workload.values import MAX_COUNT

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

CHUNK = 2**15  # values drawn at once, few enough that the temporaries stay in cache
_QUANTILE_BITS = 12
_NORMAL = NormalDist()

_BUCKETS_PER_OCTAVE = 512
_COIN_BITS = 28
_COARSE_BUCKETS = 256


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


@dataclass(frozen=True)
class Skew:
    rows: int
    exponent: float
    offset: float = 1.0
    heavy_hitters: tuple[float, ...] = ()  # probabilities of rows that come before the Zipf ranks


class RowSampler:
    """Row ids under a bounded Zipf law, for any exponent >= 0 and any number of rows.

    The k-th hottest row, from 0, has weight (k + offset)^-exponent. The hottest 1,024 rows get a
    bucket each. The rest share buckets at most 1/512 as wide as their rank, inside which the law is
    all but flat. An alias table picks the bucket, so a draw costs the same for any table.
    """

    def __init__(self, skew: Skew, seed: int, table: int) -> None:
        self._rows = skew.rows
        self._buckets = _buckets(skew) if skew.exponent or skew.heavy_hitters else None
        # Seeded by table, so that features which share a table share its hot rows.
        self._shift = int(stream(seed, Purpose.SCATTER, table).random_raw()) % skew.rows
        self._stride = _scatter_stride(skew.rows)

    def draw(self, bits: np.random.PCG64, count: int) -> Ints:
        if self._buckets is None:
            return (uniform(bits, count) * self._rows).astype(np.int64)
        return self.row_of_rank(self._buckets.draw_ranks(bits, count))

    def row_of_rank(self, ranks: Ints) -> Ints:
        """A permutation that spreads the hot rows through the table."""
        spread = ranks * self._stride + self._shift
        # NumPy's // by a scalar is much faster than its %.
        return spread - spread // self._rows * self._rows


def expected_rows(skew: Skew, lookups: float) -> float:
    """How many distinct rows that many lookups touch. Coarse buckets keep it quick."""
    _, widths, masses = _bucket_masses(skew, _coarse_edges)
    chances = np.minimum(masses / widths, 1 - 1e-12)
    return float(-np.expm1(lookups * np.log1p(-chances)) @ widths)


@lru_cache(maxsize=64)
def _coarse_edges(ranks: int) -> Ints:
    return np.unique(np.geomspace(1, ranks + 1, _COARSE_BUCKETS).round().astype(np.int64)) - 1


def count_unique(chunks: Iterable[Ints], lookups: int, rows: int) -> int:
    if lookups == 0:
        return 0
    if rows > 64 * lookups:  # sorting few indices beats scanning many rows
        return int(np.count_nonzero(np.diff(np.sort(np.concatenate(list(chunks)))))) + 1
    seen = np.zeros(rows, dtype=np.bool_)
    unchecked = 0
    for chunk in chunks:
        seen[chunk] = True
        unchecked += len(chunk)
        if unchecked > rows:
            if seen.all():
                break
            unchecked = 0
    return int(np.count_nonzero(seen))


def fit_exponent(rows: int, lookups: float, unique: int, offset: float = 1.0) -> float:
    """The exponent under which that many lookups are expected to touch that many distinct rows."""

    def expected(exponent: float) -> float:
        return expected_rows(Skew(rows, exponent, offset), lookups)

    uniform_unique = expected(0)
    chance = 2 * math.sqrt(max(0.0, min(lookups, rows) - uniform_unique))
    if unique >= uniform_unique - chance - 1e-3:
        return 0.0
    low, high = 0.0, 8.0
    for _ in range(13):
        middle = (low + high) / 2
        low, high = (middle, high) if expected(middle) > unique else (low, middle)
    return round(low, 3)


def extended(ids: Ints, count: int, step: int) -> Ints:
    """Real ids, followed up to `count` by draws with their fitted skew and their hot rows.

    Repeating them instead would touch no further rows, which reads as a far stronger skew.
    """
    seen, uses = np.unique(ids, return_counts=True)
    rows = min(int(seen[-1]) + 1, MAX_COUNT)
    sampler = RowSampler(Skew(rows, fit_exponent(rows, len(ids), len(seen))), 0, 0)
    # Seeded by the ids, so that a feature gets the same ones under any plan.
    bits = stream(int(ids.sum()) % 2**64, Purpose.INDICES, step)
    drawn, places = np.unique(sampler.draw(bits, count - len(ids)), return_inverse=True)
    # The sampler's hottest rows trade places with the real ones.
    real = seen[np.argsort(-uses, kind="stable")[: (uses > 1).sum()]]
    sampled = sampler.row_of_rank(np.arange(len(real)))
    old, new = np.r_[sampled, np.setdiff1d(real, sampled)], np.r_[real, np.setdiff1d(sampled, real)]
    _, in_drawn, in_old = np.intersect1d(drawn, old, return_indices=True)
    drawn[in_drawn] = new[in_old]
    return np.concatenate([ids, drawn[places]])


def _scatter_stride(rows: int) -> int:
    stride = max(1, min(rows * 618_034 // 1_000_000, 2**62 // rows))
    while math.gcd(stride, rows) != 1:
        stride -= 1
    return stride


@dataclass(frozen=True)
class _Buckets:
    """An alias table. Slot i holds its own bucket at 2i, and the one that fills it up at 2i + 1."""

    slot_bits: int
    thresholds: Ints
    starts: Ints
    widths: Floats

    def draw_ranks(self, bits: np.random.PCG64, count: int) -> Ints:
        raw = bits.random_raw(count).view(np.int64)
        slots = (raw >> _COIN_BITS) & (2**self.slot_bits - 1)
        picked = 2 * slots + ((raw & (2**_COIN_BITS - 1)) >= self.thresholds.take(slots))
        within: Ints = (uniform(bits, count) * self.widths.take(picked)).astype(np.int64)
        within += self.starts.take(picked)
        return within


@lru_cache(maxsize=64)
def _buckets(skew: Skew) -> _Buckets:
    starts, widths, masses = _bucket_masses(skew, _edges)
    slot_bits = max(1, (len(masses) - 1).bit_length())
    padding = (0, 2**slot_bits - len(masses))
    shares = np.pad(np.floor(masses * 2.0 ** (slot_bits + _COIN_BITS)).astype(np.int64), padding)
    shares[masses.argmax()] += 2 ** (slot_bits + _COIN_BITS) - shares.sum()
    thresholds, aliases = _alias_table(shares, 2**_COIN_BITS)
    pairs = np.stack([np.arange(len(shares)), aliases], axis=1).ravel()
    return _Buckets(
        slot_bits, thresholds, np.pad(starts, padding)[pairs], np.pad(widths, padding)[pairs] * 1.0
    )


def _bucket_masses(skew: Skew, edges_of: Callable[[int], Ints]) -> tuple[Ints, Ints, Floats]:
    """Each bucket's first rank, width and probability."""
    hottest = np.array(skew.heavy_hitters[: skew.rows], dtype=np.float64)
    edges = edges_of(skew.rows - len(hottest))
    middles = edges[:-1] + (np.diff(edges) - 1) / 2
    # Rounded, because the last digit of a vectorised power differs between processors.
    mantissas, exponents = np.frexp((1 + middles / skew.offset) ** -skew.exponent)
    tail = np.ldexp(np.round(mantissas * 2.0**20), exponents) * np.diff(edges)
    if len(tail):
        tail *= max(0.0, 1 - math.fsum(hottest)) / math.fsum(tail)
    masses = np.concatenate([hottest, tail])
    if not masses.any():
        masses += 1
    edges = np.concatenate([np.arange(len(hottest)), edges + len(hottest)])
    return edges[:-1], np.diff(edges), masses / math.fsum(masses)


def _edges(ranks: int) -> Ints:
    octaves = [np.arange(min(ranks, 2 * _BUCKETS_PER_OCTAVE))]
    start = 2 * _BUCKETS_PER_OCTAVE
    while start < ranks:
        octaves.append(np.arange(start, min(2 * start, ranks), start // _BUCKETS_PER_OCTAVE))
        start *= 2
    return np.concatenate([*octaves, [ranks]]).astype(np.int64)


def _alias_table(shares: Ints, capacity: int) -> tuple[Ints, Ints]:
    """Walker's table in one sweep: heavy slots top up the light ones in order, and each other once
    they run short.
    """
    thresholds, aliases = shares.copy(), np.arange(len(shares))
    light, heavy = np.flatnonzero(shares < capacity), np.flatnonzero(shares > capacity)
    if len(light):
        missing = capacity - shares[light]
        taken, given = np.cumsum(missing), np.cumsum(shares[heavy] - capacity)
        aliases[light] = heavy[np.searchsorted(given, taken - missing, side="right")]
        thresholds[heavy] = capacity - (taken[np.searchsorted(taken, given)] - given)
        aliases[heavy[:-1]] = heavy[1:]
    return thresholds, aliases

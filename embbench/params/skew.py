"""How unevenly a feature's lookups fall on its table's rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from embbench.workload.draws import Ints
from embbench.workload.reuse import count_unique
from embbench.workload.summary import HOTTEST_ROWS

_SAMPLED = 2**16  # lookups, which give a share to within about 0.004


@dataclass(frozen=True)
class RowUse:
    unique_rows: int
    hottest_shares: list[float]


def row_use(chunks: Iterable[Ints], lookups: int, rows: int) -> RowUse:
    """Samples only the first chunk: drawn chunks are alike, and a real batch is one chunk."""
    if lookups == 0:
        return RowUse(0, [])
    chunks = iter(chunks)
    first = next(chunks)
    sample = first
    if len(first) > _SAMPLED:  # at random, since a stride could hit one place in every bag
        golden_steps = np.arange(_SAMPLED) * 0.6180339887498949 % 1
        sample = first[(golden_steps * len(first)).astype(np.int64)]
    counts = np.sort(np.unique(sample, return_counts=True)[1])[::-1][:HOTTEST_ROWS]
    shares = [round(count / len(sample), 6) for count in counts.tolist()]
    return RowUse(count_unique(chain([first], chunks), lookups, rows), shares)

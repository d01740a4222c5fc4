"""How often the same rows come up."""

from collections.abc import Iterable

import numpy as np

from embbench.workload.draws import Ints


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

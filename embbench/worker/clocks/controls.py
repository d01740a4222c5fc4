"""Small fixed work, timed between samples, that shows how fast the machine is just now.

It uses none of the libraries under test, and is too small to evict a kernel's rows.
"""

from statistics import geometric_mean

import numpy as np

from embbench.worker.clocks.clock import Call
from embbench.worker.clocks.cpu import elapsed_us, python_loop

_ROWS, _DIM = 4096, 64  # 1 MB
_KEYS = 6000
_PYTHON_TURNS = 5000


class Controls:
    def __init__(self) -> None:
        self._table = np.ones((_ROWS, _DIM), dtype=np.float32)
        self._rows = np.arange(_ROWS).reshape(-1, 512) * 2531 % _ROWS
        self._output = np.ones((512, _DIM), dtype=np.float32)
        self._keys = np.random.default_rng(0).integers(2**40, size=_KEYS)

    def time_us(self) -> float:
        """The time of a gather, a sort and a Python loop, which are what kernels are made of."""
        calls: list[Call] = [self._gather, self._keys.argsort, self._loop]
        return geometric_mean(map(elapsed_us, calls))

    def _gather(self) -> None:
        for rows in self._rows:
            self._table.take(rows, axis=0, out=self._output, mode="wrap")

    def _loop(self) -> None:
        python_loop(_PYTHON_TURNS)

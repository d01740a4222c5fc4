"""The sizes of every call. Training only queues them; the writing thread makes the arrays."""

from collections import deque
from itertools import chain

import numpy as np

from embbench.sources.traces.capture_meta import CALLS_KEY, SIZES_KEY
from embbench.workload.steps import MAX_CELLS_OF_ALL_STEPS, MAX_STEPS

# A call's step, its lookups, its bags, and the cells of its matrix if it has one.
Call = tuple[int, int, int, list[int] | None]
_CELLS_AT_ONCE = 2**14  # converting them keeps other threads out of Python for about 0.3 ms


class CallSizes:
    def __init__(self, shape: tuple[int, int], is_vbe: bool) -> None:
        self.queue: deque[Call] = deque()
        self.count = self.left_out = 0
        self.last_step = -1
        self._shape, self._is_vbe = shape, is_vbe
        self._cells = shape[0] * shape[1]
        self._most = min(MAX_STEPS, MAX_CELLS_OF_ALL_STEPS // self._cells)
        self._chunks: list[tuple[np.ndarray, np.ndarray]] = []  # of calls, and of their matrices

    @property
    def is_full(self) -> bool:
        return self.count == self._most

    def arrays(self) -> dict[str, np.ndarray]:
        """Of all calls so far. Most are the same objects as last time, and need no writing."""
        waiting = min(len(self.queue), self._most - self.count)
        at_once = max(1, _CELLS_AT_ONCE // (self._cells + 3))
        for start in range(0, waiting, at_once):
            self._add([self.queue.popleft() for _ in range(min(at_once, waiting - start))])
        arrays: dict[str, np.ndarray] = {}
        for calls, matrices in self._chunks:
            arrays |= {f"{CALLS_KEY}{calls[0, 0]}": calls, f"{SIZES_KEY}{calls[0, 0]}": matrices}
        return arrays

    def _add(self, queued: list[Call]) -> None:
        calls = np.array([call[:3] for call in queued], dtype=np.int64)
        bags = np.maximum(calls[:, 2], 0)  # an empty call may have no offsets at all
        if self._is_vbe:
            matrices = self._matrices(queued)
        else:
            fixed = np.where([call[3] is None for call in queued], bags // self._cells, 0)
            matrices = np.repeat(fixed, self._cells).reshape(-1, *self._shape)
        is_sound = (matrices.sum(axis=(1, 2)) == bags) & (matrices.min(axis=(1, 2)) >= 0)
        self.left_out += int(np.count_nonzero(~is_sound))
        if is_sound.any():
            narrow = matrices[is_sound].astype(np.min_scalar_type(matrices.max()))
            self._append(calls[is_sound, :2], narrow)

    def _matrices(self, queued: list[Call]) -> np.ndarray:
        """Zeros for a call that has no matrix of the first call's shape."""
        zeros = [0] * self._cells
        cells = (own if own and len(own) == self._cells else zeros for *_, own in queued)
        return np.fromiter(chain.from_iterable(cells), np.int64).reshape(-1, *self._shape)

    def _append(self, calls: np.ndarray, matrices: np.ndarray) -> None:
        """Chunks merge as the digits of a binary counter do, so they are few and seldom change."""
        self.count += len(calls)
        self.last_step = int(calls[-1, 0])
        while self._chunks and len(self._chunks[-1][0]) < 2 * len(calls):
            earlier_calls, earlier_matrices = self._chunks.pop()
            calls = np.concatenate([earlier_calls, calls])
            matrices = np.concatenate([earlier_matrices, matrices])
        self._chunks.append((calls, matrices))

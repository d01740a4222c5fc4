"""Table contents that any row can be worked out from, so verifying needs no second copy.

Row r is `pattern[r % PERIOD] + shifts[r // PERIOD]`, with shifts of its own for each table. Values differ by table,
row and column, lie in [-1, 1), and filling runs at memory speed.
"""

import torch

from embbench.workload.draws import Purpose, stream, uniform
from embbench.workload.spec import Workload

TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
    "int64": torch.int64,
}
_PERIOD = 1021
_EXACT_BITS = {"fp16": 10, "bf16": 7}  # on a grid this fine the sum needs no rounding


class Tables:
    """The rows that every backend starts from."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload = workload
        self._device = device
        self._pattern = self._draw((min(_PERIOD, max(workload.rows)), max(workload.dim)))
        self._last_shifts = (-1, self._pattern)

    def tensor(self, table: int) -> torch.Tensor:
        """A new [rows, dim] tensor on the device, in the workload's weights dtype."""
        workload = self._workload
        shape = (workload.rows[table], workload.dim[table])
        weights = torch.empty(shape, dtype=TORCH_DTYPES[workload.weights_dtype], device=self._device)
        self.fill(table, weights)
        return weights

    def fill(self, table: int, out: torch.Tensor) -> None:
        """Write a table into contiguous [rows, dim] storage that the backend owns."""
        rows, dim = out.shape
        pattern, shifts = self._pattern[:, :dim].to(out).contiguous(), self._shifts(table).to(out)
        blocks, rest = divmod(rows, _PERIOD)
        if blocks:
            torch.add(pattern, shifts[:blocks].unsqueeze(1), out=out[: rows - rest].view(blocks, _PERIOD, dim))
        if rest:
            torch.add(pattern[:rest], shifts[blocks], out=out[rows - rest :])

    def exact_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        """Some rows' first values, in float64."""
        pattern = self._pattern[:, : self._workload.dim[table]]
        return (
            pattern.index_select(0, rows % _PERIOD).add_(self._shifts(table).index_select(0, rows // _PERIOD)).double()
        )

    def _shifts(self, table: int) -> torch.Tensor:
        if self._last_shifts[0] != table:
            shape = (self._workload.rows[table] // _PERIOD + 1, self._workload.dim[table])
            self._last_shifts = (table, self._draw(shape, table))
        return self._last_shifts[1]

    def _draw(self, shape: tuple[int, int], *place: int) -> torch.Tensor:
        steps = 2.0 ** _EXACT_BITS.get(self._workload.weights_dtype, 22)
        drawn = uniform(stream(self._workload.seed, Purpose.TABLES, *place), shape[0] * shape[1]) * steps // 1
        return torch.from_numpy(drawn / steps - 0.5).view(shape).to(self._device, torch.float32)

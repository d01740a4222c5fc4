"""This machine's memory bandwidth: streaming, and by random rows."""

from functools import partial

import torch
from torch.nn.functional import embedding_bag

from embbench.report.explanation import Limits
from embbench.report.records import Settings
from embbench.worker.clocks import cuda, devices
from embbench.worker.clocks.clock import Call, Clock
from embbench.worker.clocks.cpu import last_level_cache_bytes

_REPEATS = 7
_BAG = 32


def measure_limits(settings: Settings, row_bytes: int) -> Limits:
    device = devices.enter(settings)
    clock = devices.clock_for(device, "warm")
    cache_bytes = (
        cuda.describe(device).l2_bytes if device.type == "cuda" else last_level_cache_bytes()
    )
    columns = max(1, round(row_bytes / 4))
    half = min(max(8 * cache_bytes, 2**28), 2**30) // (4 * columns)
    table = torch.ones(2 * half, columns, device=device)
    stream = (
        2
        * half
        * 4
        * columns
        / _best_us(clock, [lambda: table[half:].copy_(table[:half])] * _REPEATS)
    )
    lookups = max(1, min(half // 2, 2**22) // _BAG)
    draws = torch.randint(2 * half, (_REPEATS, lookups, _BAG), device=device)
    # Which of the two is nearer the limit depends on the device and the row's width.
    pooled: list[Call] = [partial(embedding_bag, rows, table, mode="sum") for rows in draws]
    gathered: list[Call] = [partial(table.index_select, 0, rows.view(-1)) for rows in draws[:3]]
    random_rows = lookups * _BAG * 4 * columns / _best_us(clock, pooled + gathered)
    return Limits(table.nbytes, stream / 1000, random_rows / 1000, 4 * columns)


def _best_us(clock: Clock, calls: list[Call]) -> float:
    """A limit is the best that the machine did, not its usual."""
    return min(clock.time(call).elapsed_us for call in calls)

"""Batch sizes that NumPy or torch saved: one matrix, or one for each step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming
from embbench.sources.entries import Reader, Source, WorkloadEntry
from embbench.sources.traces.trace_files import holds_batches, reading, saved_sizes
from embbench.sources.traces.unpack import SIZES_KEYS
from embbench.workload import values
from embbench.workload.build import Fields, parse_fields
from embbench.workload.steps import StepSizes, holds_steps

_OTHER_KEYS = ("steps", "step", "feature_names", "keys")


def _takes(source: Source) -> bool:
    if source.path.suffix.lower() == ".npy":
        return True
    return holds_batches(source.path) and saved_sizes(source.path) is not None


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    if source.path.suffix.lower() == ".npy":
        with reading(source.path):  # mapped, so that its shape is checked before it is read
            saved = np.lib.format.open_memmap(source.path, mode="r")
    else:
        saved = saved_sizes(source.path)
    named: Mapping[str, Any] = saved if isinstance(saved, Mapping) else {"batch_sizes": saved}
    sizes_key = next(key for key in (*SIZES_KEYS, *named) if key in named)
    if unknown := [key for key in named if key not in (sizes_key, *_OTHER_KEYS)]:
        raise UserError(f"beside {sizes_key!r} it has {unknown[0]!r}, which embbench does not read")
    sizes, numbers = named[sizes_key], named.get("steps", named.get("step"))
    if numbers is not None:
        with blaming("steps"):
            numbers = values.listed(values.whole(), most=len(sizes))(numbers)
    if getattr(sizes, "ndim", 0) > 3:
        raise UserError(f"its shape is {list(sizes.shape)}, not [steps, features, ranks]")
    fields = {
        "name": source.job_name,
        "batch_sizes": StepSizes.checked(sizes, numbers) if holds_steps(sizes) else sizes,
        "feature_names": named.get("feature_names", named.get("keys")),
    }
    return [WorkloadEntry(parse_fields(fields))]


READER = Reader(_takes, _read)

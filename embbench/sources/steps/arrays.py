"""Batch sizes that NumPy or torch saved: one matrix, or one for each step."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming
from embbench.sources.entries import Reader, Source, WorkloadEntry
from embbench.sources.traces.archives import reading
from embbench.sources.traces.trace_files import holds_batches, saved_sizes
from embbench.sources.traces.unpack import SIZES_KEYS
from embbench.workload import values
from embbench.workload.build import Fields, parse_fields
from embbench.workload.steps import StepSizes, holds_steps

_NAMES_KEYS = ("feature_names", "keys")
_OTHER_KEYS = ("steps", "step", *_NAMES_KEYS)


def _takes(source: Source) -> bool:
    if source.path.suffix.lower() == ".npy":
        return True
    return holds_batches(source.path) and saved_sizes(source.path) is not None


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    if source.path.suffix.lower() == ".npy":
        with reading(source.path):  # mapped, so that its shape is checked before it is read
            saved = np.lib.format.open_memmap(source.path, mode="r")
        has_more = source.path.stat().st_size > saved.offset + saved.nbytes
    else:
        saved, has_more = saved_sizes(source.path), _has_several_archives(source.path)
    if has_more:
        raise UserError("it was saved to several times; collect the steps in a list and save once")
    named = _named(saved)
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


def _has_several_archives(path: Path) -> bool:
    """zipfile finds the last archive of a file, and torch loads the first."""
    if not zipfile.is_zipfile(path):
        return False
    with reading(path), zipfile.ZipFile(path) as archive:
        return min(member.header_offset for member in archive.infolist()) > 0


def _named(saved: Any) -> Mapping[str, Any]:
    if isinstance(saved, Mapping):
        if all(isinstance(key, int) for key in saved):
            return {"batch_sizes": list(saved.values()), "steps": list(saved)}
        return saved
    if not isinstance(saved, list | tuple) or not isinstance(saved[0], Mapping):
        return {"batch_sizes": saved}
    # A record for each step.
    names = {key: saved[0][key] for key in _NAMES_KEYS if key in saved[0]}
    for number, record in enumerate(saved):
        has_other_names = any(list(record.get(key, ())) != list(names[key]) for key in names)
        if has_other_names or record.keys() != saved[0].keys():
            raise UserError(f"record {number} has other keys or features than the first")
    return {key: [record[key] for record in saved] for key in saved[0]} | names


READER = Reader(_takes, _read)

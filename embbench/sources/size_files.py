"""A file of batch sizes that --batch-sizes or a spec's `batch_sizes` names."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from embbench.errors import UserError, blaming
from embbench.notes.note import Note
from embbench.sources import size_tables
from embbench.sources.entries import Source, WorkloadEntry
from embbench.sources.steps import arrays, logs, reporter_folder
from embbench.workload.build import parse_fields

_STEP_READERS = (reporter_folder.READER, logs.RANKS_READER, arrays.READER, logs.READER)


def with_size_table(raw: dict[str, Any], folder: Path) -> tuple[dict[str, Any], list[Note]]:
    """The fields with a file named in `batch_sizes` read in, and notes on how it was read."""
    keys = [key for key in ("batch_sizes", "batch-sizes") if isinstance(raw.get(key), str)]
    if not keys:
        return raw, []
    key = keys[0]
    path = folder / os.path.expanduser(raw[key])
    is_typed_matrix = re.fullmatch(r"\s*\[.*|[\d\s,;.+eE-]*", raw[key], re.DOTALL)
    looks_like_a_path = os.path.exists(path) or re.search(r"/|\.[A-Za-z]\w*$", raw[key])
    if is_typed_matrix or not looks_like_a_path:
        return raw, []
    source, step = Source((path,)), parse_fields({"step": raw.get("step")}, as_flags=True)
    with blaming(path):
        reader = next((each for each in _STEP_READERS if each.takes(source)), size_tables.READER)
        sizes, names, notes = _sizes_alone(reader.read(source, step))
    return names | raw | {key: sizes}, notes


def _sizes_alone(entries: list[WorkloadEntry]) -> tuple[Any, dict[str, Any], list[Note]]:
    if len(entries) > 1:
        raise UserError(f"it holds the sizes of {len(entries)} modules; give it as a WORKLOAD")
    fields = entries[0].fields
    job = fields.get("step_sizes")
    sizes = replace(job, lookups=None) if job else fields["batch_sizes"]
    names = {"feature_names": fields["feature_names"]} if "feature_names" in fields else {}
    # The reporter's notes are on its tables and bags, which are not taken.
    return sizes, names, [] if "rows" in fields else list(entries[0].notes)

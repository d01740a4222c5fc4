"""A file of batch sizes that --batch-sizes or a spec's `batch_sizes` names."""

import os
import re
from pathlib import Path
from typing import Any

from embbench.notes.note import Note
from embbench.sources.size_tables import read_size_table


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
    table = read_size_table(path)
    names = {"feature_names": table.names} if table.names else {}
    return names | raw | {key: table.matrix}, list(table.notes)

"""Which files a capture writes, and which files it may replace."""

import itertools
import os
import re
import secrets
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from embbench.errors import UserError
from embbench.recording.finding import LocatedModule, idle_ranks
from embbench.sources.traces.capture_meta import CapturePlace
from embbench.sources.traces.trace_files import read_capture_meta

_STEM_IN_A_FOLDER = "capture"
_LONGEST_MODULE_BYTES = 160  # a file's name has room for 255
_captures_so_far: Counter[Path] = Counter()  # by stem


def is_idle_rank(model: torch.nn.Module) -> bool:
    return _has_process_group() and dist.get_rank() in idle_ranks(model, dist.get_world_size())


def places_of(model: torch.nn.Module, modules: list[LocatedModule]) -> list[CapturePlace]:
    rank_text, world_size = os.environ.get("RANK", ""), None
    rank = int(rank_text) if rank_text.isdecimal() else None
    if _has_process_group():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    paths = [""] if len(modules) == 1 else _in_file_names([located.path for located in modules])
    short_paths = _in_file_names([located.short_path for located in modules])
    idle = idle_ranks(model, world_size or 0)
    return [
        CapturePlace(path, short_path, rank, world_size, len(modules), idle_ranks=idle)
        for path, short_path in zip(paths, short_paths, strict=True)
    ]


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _in_file_names(paths: list[str]) -> list[str]:
    """All different, even where the file system ignores case."""
    names: dict[str, str] = {}
    for path in paths:
        safe = re.sub(r"[^\w.-]", "_", path).encode()[-_LONGEST_MODULE_BYTES:]
        name = base = safe.decode(errors="ignore")
        numbers = itertools.count(2)
        while name.casefold() in names:
            name = f"{base}.{next(numbers)}"
        names[name.casefold()] = name
    return list(names.values())


def stem_of(path: str | os.PathLike[str]) -> Path:
    """What all the capture's files begin with. It is absolute, since the job may change folder."""
    text = os.path.expanduser(path)
    stem = Path(text).absolute()
    if text.endswith(os.sep) or stem.is_dir():
        return stem / _STEM_IN_A_FOLDER
    return stem.with_suffix("") if stem.suffix.lower() == ".npz" else stem


def file_for(stem: Path, place: CapturePlace) -> Path:
    return stem.with_name(f"{stem.name}{place.name_ending}.npz")


def free_stem(wanted: Path, places: list[CapturePlace], in_use: Collection[Path]) -> Path:
    """`wanted`, or else a numbered one, if that would replace what is no earlier run of this."""
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(
        stem
        for stem in itertools.chain([wanted], numbered)
        if stem not in in_use and all(may_replace(file_for(stem, at), stem) for at in places)
    )


def may_replace(file: Path, stem: Path, started_ns: int | None = None) -> bool:
    """Only a capture of the same name may go, and not one that began after `started_ns`."""
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return True
    with suppress(UserError):
        if file.is_file() and (meta := read_capture_meta(file)):
            is_later = started_ns is not None and meta.job and meta.job.started_ns > started_ns
            is_namesake = meta.place.modules is None or file_for(stem, meta.place) == file
            return is_namesake and not is_later
    return False


def run_token(stem: Path) -> str:
    """Tells this capture's files from an earlier one's.

    Ranks agree on it through their store, where the first to come sets it, so none waits.
    """
    token = secrets.token_hex(8)
    if not _has_process_group():
        return token
    _captures_so_far[stem] += 1
    key = f"embbench/{stem.name}/{_captures_so_far[stem]}"
    agreed: bytes = dist.distributed_c10d._get_default_store().compare_set(key, "", token)
    return agreed.decode()

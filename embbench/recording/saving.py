"""Which files a capture writes and may replace, and the thread that writes them as the job goes."""

import itertools
import os
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from embbench.errors import UserError
from embbench.recording.modules import LocatedModule, idle_ranks
from embbench.recording.recorder import Recorder
from embbench.recording.recording import Recording
from embbench.sources.traces.capture_meta import CapturePlace, read_capture_meta
from embbench.sources.traces.growing_archive import GrowingArchive
from embbench.workload.build import build, parse_fields
from embbench.workload.values import dotted

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 4.0

_STEM_IN_A_FOLDER = "capture"
_LONGEST_MODULE_BYTES = 160  # a file's name has room for 255
_captures_so_far: Counter[Path] = Counter()  # by stem


class Saver:
    def __init__(self, stem: Path, recorder: Recorder, files: list[Path]) -> None:
        self._stem, self._recorder, self._files = stem, recorder, files
        self._run, self._started_ns = run_token(stem), time.time_ns()
        self._is_run_shared = _has_process_group()
        self._archives: dict[Path, GrowingArchive] = {}
        self._saved: dict[Path, object] = {}  # what tells whether a file is up to date
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._keep_saving, name="embbench", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._is_ending.set()
        self._thread.join()
        self._save_all(is_final=True)

    def _keep_saving(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self._is_ending.wait(pause_s):
            self._save_all(is_final=False)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _save_all(self, *, is_final: bool) -> None:
        files = []
        for watched in self._recorder.modules:
            # Calls without gradients have the plain name until the module trains. They are saved
            # first, so that they are under their new name before the plain one is taken.
            recordings = sorted(watched.recordings, key=attrgetter("steps.trains"))
            saved: dict[bool, list[Path]] = {True: [], False: []}
            for recording in recordings:
                trains, tag = recording.steps.trains, recording.tag
                if recordings[-1].steps.trains and not trains:
                    tag = dotted("eval", tag)
                with self._recorder.problems.reporting(f"cannot save {watched.located.name}"):
                    saved[trains].append(self._save(recording, tag, is_final))
            files += saved[True] + saved[False]
        self._files[:] = dict.fromkeys(files + self._files)

    def _calls_in_a_step(self) -> Iterator[str]:
        """Every file lists them, so that a reader can tell which it lacks."""
        is_serving = self._recorder.training.number < 0
        for watched in self._recorder.modules:
            recorded = [recording.tag for recording in watched.recordings]
            tags = recorded if is_serving else sorted(watched.tags_in_training.copy())
            yield from map(watched.meta.place.call_name, tags if recorded else [""])

    def _save(self, recording: Recording, tag: str, is_final: bool) -> Path:
        watched, sizes = recording.watched, recording.sizes
        place = replace(watched.meta.place, tag=tag)
        file = file_for(self._stem, place)
        current_step = recording.steps.number
        arrays = recording.arrays()
        self._recorder.is_stopped |= sizes.is_full
        # The current step may yet call this module, or would have if it had not been cut short.
        has_ended = is_final and not self._recorder.model_calls.is_unfinished
        is_over = has_ended or sizes.last_step >= current_step
        steps = max(current_step + is_over, sizes.last_step + 1)
        state = recording, sizes.count, steps, len(arrays)
        if not is_final and self._saved.get(file) == state:
            return file
        if file not in self._archives:
            build(parse_fields(recording.fields))  # which refuses what cannot be replayed
            self._archives[file] = GrowingArchive(file, self._check_replaceable)
        job = replace(
            watched.job,
            run=self._run,
            is_run_shared=self._is_run_shared,
            started_ns=self._started_ns,
            steps=steps,
            trains=recording.steps.trains,
            calls=tuple(self._calls_in_a_step()),
            ended_early=self._recorder.is_stopped,
        )
        arrays = {"meta": np.array(recording.meta(place, job).to_json())} | arrays
        archive = self._archives[file]
        (archive.finish if is_final else archive.update)(arrays)
        self._saved[file] = state
        return file

    def _check_replaceable(self, file: Path) -> None:
        if not may_replace(file, self._stem, self._started_ns):
            raise FileExistsError(f"{file} holds something else, and is left as it is")


def places_of(model: torch.nn.Module, modules: list[LocatedModule]) -> list[CapturePlace]:
    texts = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    rank, world_size = (int(text) if text.isdecimal() else None for text in texts)
    if rank is None or rank >= (world_size or 0):
        world_size = None
    if _has_process_group():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    idle = idle_ranks(model, world_size or 0)
    # A rank without tables writes nothing, but must count this capture as the others do.
    if not modules and rank not in idle:
        raise LookupError("the model holds no FBGEMM embedding module")
    paths = [""] if len(modules) == 1 else _in_file_names([located.path for located in modules])
    short_paths = _in_file_names([located.short_path for located in modules])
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

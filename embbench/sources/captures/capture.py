"""Records the real calls of a model's FBGEMM modules. Nothing here may raise into training."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from embbench.sources.captures.finding import LocatedModule, embedding_modules
from embbench.sources.captures.recording import Budget, Recording
from embbench.sources.captures.taps import Arguments, InverseIndices, Tap
from embbench.sources.entries import distinct_names
from embbench.sources.traces.capture_meta import CapturePlace
from embbench.workload.values import whole

_log = logging.getLogger("embbench")
_MOST_PROBLEMS = 100


@dataclass
class Captured:
    """Filled in as the `with` block ends."""

    files: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@contextmanager
def capture(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    every: int = 1,
    max_bytes: int = 256 * 10**6,
    statistics_only: bool = False,
) -> Iterator[Captured]:
    """Record each FBGEMM module's first call and one in `every` after it.

    Recording stops when the modules hold `max_bytes` together. The files are written when the
    block ends. With `statistics_only` they hold no indices and no weights. Trouble is logged and
    listed in the result's `problems`, never raised.
    """
    result = Captured()
    with ExitStack() as stack:
        with _reporting(result, "cannot start"):
            budget = Budget(whole()(max_bytes), statistics_only)
            interval = whole(1)(every)
            if not (modules := embedding_modules(model)):
                raise LookupError("the model holds no FBGEMM embedding module")
            inverse = _watch_inverse_indices(modules, stack)
            short_paths = distinct_names([located.short_path for located in modules])
            for watched, short_path in zip(modules, short_paths, strict=True):
                place = _place(watched.path if len(modules) > 1 else "", short_path)
                place = replace(place, modules=len(modules))
                with _reporting(result, f"cannot watch {watched.path or 'the module'}"):
                    recording = Recording(watched, budget, inverse)
                    stack.enter_context(_tapped(recording, interval, Path(path), place, result))
        yield result


def _watch_inverse_indices(modules: list[LocatedModule], stack: ExitStack) -> InverseIndices:
    hook = InverseIndices()
    for holder in {
        id(holder): holder for located in modules for holder in located.holders
    }.values():
        if not isinstance(holder, torch.jit.ScriptModule):  # which takes no hooks
            stack.enter_context(holder.register_forward_pre_hook(hook, with_kwargs=True))
    return hook


@contextmanager
def _tapped(
    recording: Recording, every: int, path: Path, place: CapturePlace, result: Captured
) -> Iterator[None]:
    name = recording.located.path or "the module"

    def record(arguments: Arguments) -> None:
        if not recording.is_full:
            with _reporting(result, f"cannot record a call of {name}"):
                recording.add(arguments)

    tap = Tap(recording.located.module, every, record)
    try:
        yield
    finally:
        tap.remove()
        recording.note_calls(tap.calls, every)
        with _reporting(result, f"cannot save {name}"):
            file = _file_for(path, place)
            recording.save(file, place)
            result.files.insert(0, file)  # the taps end in reverse order
        for problem in recording.problems():
            _report(result, f"{name}: {problem}")


@contextmanager
def _reporting(result: Captured, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _report(result, f"{what}: {error}")


def _report(result: Captured, problem: str) -> None:
    if problem not in result.problems and len(result.problems) < _MOST_PROBLEMS:
        result.problems.append(problem)
        _log.warning("embbench.capture %s", problem)


def _place(module_path: str, short_path: str) -> CapturePlace:
    in_file_name = partial(re.sub, r"[^\w.-]", "_")
    module, short_module = in_file_name(module_path), in_file_name(short_path)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return CapturePlace(module, short_module, rank, world_size)
    rank_text = os.environ.get("RANK", "")
    return CapturePlace(module, short_module, int(rank_text) if rank_text.isdecimal() else None)


def _file_for(path: Path, place: CapturePlace) -> Path:
    rank = None if place.rank is None else f"rank{place.rank}"
    parts = [path.name.removesuffix(".npz"), place.module, rank, "npz"]
    return path.with_name(".".join(filter(None, parts)))

"""Records the real calls of a model's FBGEMM modules. Nothing here may raise into training."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from embbench.sources.captures.finding import LocatedModule, common_holders, embedding_modules
from embbench.sources.captures.module_facts import module_facts
from embbench.sources.captures.naming import free_stem, is_idle_rank, places_of, stem_of
from embbench.sources.captures.recorder import Recorder
from embbench.sources.captures.recording import WatchedModule
from embbench.sources.captures.saving import Saver
from embbench.sources.captures.taps import ModelTap, Tap
from embbench.sources.traces.capture_meta import CapturePlace
from embbench.workload.values import whole

_log = logging.getLogger("embbench")
_MOST_PROBLEMS = 100
_running: dict[Path, Recorder] = {}  # by the stem of their files


@dataclass
class Captured:
    """Filled in as the job goes, and complete when the `with` block ends."""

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
    """Record the sizes of every call of each FBGEMM module, and the ids of some steps.

    Those are one step in `every`, or fewer if they outgrow `max_bytes`, and the largest. The files
    are written every few seconds. With `statistics_only` they hold no indices and no weights.
    Trouble is logged and listed in the result's `problems`, never raised.
    """
    result = Captured()
    with ExitStack() as stack:
        with _reporting(result, "cannot start"):
            report = partial(_report, result)
            recorder = Recorder(whole(1)(every), whole()(max_bytes), statistics_only, report)
            modules = embedding_modules(model)
            # A rank without tables writes nothing, but must count this capture as the others do.
            if not modules and not is_idle_rank(model):
                raise LookupError("the model holds no FBGEMM embedding module")
            places = places_of(model, modules)
            watched = list(_watchable(modules, places, result))
            wanted = stem_of(path)
            stem = free_stem(wanted, places, _running)
            if stem != wanted:
                report(
                    f"{path} is not a capture and is left as it is; writing to {stem}*.npz instead"
                )
            saver = Saver(stem, recorder, watched, result.files, report)
            _running[stem] = recorder
            stack.callback(_finish, stem, recorder, saver, watched, result)
            _tap(watched, recorder, result, stack)
        yield result


def _watchable(
    modules: list[LocatedModule], places: list[CapturePlace], result: Captured
) -> Iterator[WatchedModule]:
    for located, place in zip(modules, places, strict=True):
        with _reporting(result, f"cannot watch {located.name}"):
            if not located.can_be_recorded:
                raise TypeError(f"embbench does not replay {type(located.module).__name__}")
            yield WatchedModule(located, module_facts(located), place)


def _tap(
    modules: list[WatchedModule], recorder: Recorder, result: Captured, stack: ExitStack
) -> None:
    for depth, holder in enumerate(common_holders([watched.located for watched in modules])):
        stack.callback(ModelTap(holder, depth, recorder.model_calls).remove)
    sharded = [watched.located for watched in modules if watched.located.config]
    for holder in {id(holder): holder for at in sharded for holder in at.holders}.values():
        if not isinstance(holder, torch.jit.ScriptModule):  # which takes no hooks
            hook = holder.register_forward_pre_hook(recorder.inverse, with_kwargs=True)
            stack.enter_context(hook)
    for watched in modules:
        compiled = (
            f"cannot record the calls of {watched.located.name} under torch.compile, as that would "
            "change the compiled graph; capture some steps under "
            'torch.compiler.set_stance("force_eager")'
        )
        record, when_compiled = recorder.recorder_of(watched), partial(_report, result, compiled)
        stack.callback(Tap(watched.located.module, record, when_compiled).remove)


def _finish(
    stem: Path, recorder: Recorder, saver: Saver, modules: list[WatchedModule], result: Captured
) -> None:
    if _running.get(stem) is not recorder:  # this is a forked child, and the files are its parent's
        return
    del _running[stem]
    saver.finish()
    for watched in modules:
        name = watched.located.name
        if not watched.recordings and not any(f" {name}" in said for said in result.problems):
            _report(
                result,
                f"recorded nothing of {name}: it was never called with a batch that holds bags, "
                "or only by code that torch.compile or a CUDA graph had recorded before the "
                "capture began",
            )
        for recording in watched.recordings.values():
            for problem in recording.problems():
                _report(result, f"{name}: {problem}")


def _stop_in_child() -> None:
    for recorder in _running.values():
        recorder.is_stopped = True
    _running.clear()


os.register_at_fork(after_in_child=_stop_in_child)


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

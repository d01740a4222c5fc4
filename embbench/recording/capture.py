"""Records the real calls of a model's FBGEMM modules. Nothing here may raise into training."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from embbench.recording.modules import LocatedModule, all_modules, common_holders, module_meta
from embbench.recording.recorder import Problems, Recorder
from embbench.recording.recording import WatchedModule
from embbench.recording.saving import Saver, free_stem, places_of, stem_of
from embbench.recording.taps import ModelTap, ShardedTap, Tap
from embbench.sources.traces.capture_meta import CapturedJob
from embbench.workload.values import whole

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
    problems = Problems(result.problems)
    with ExitStack() as stack:
        with problems.reporting("cannot start"):
            recorder = Recorder(whole(1)(every), whole()(max_bytes), problems)
            everything = all_modules(model)
            modules = [located for located in everything if located.is_embedding]
            places = places_of(model, modules)
            for located, place in zip(modules, places, strict=True):
                with problems.reporting(f"cannot watch {located.name}"):
                    meta = replace(
                        module_meta(located), statistics_only=statistics_only, place=place
                    )
                    # Asked now, since the job may end its process group before the last save.
                    job = CapturedJob(origins=located.origins, replica=located.replica)
                    recorder.modules.append(WatchedModule(located, meta, job))
            wanted = stem_of(path)
            stem = free_stem(wanted, places, _running)
            if stem != wanted:
                problems.report(
                    f"{path} is not a capture and is left as it is; writing to {stem}*.npz instead"
                )
            saver = Saver(stem, recorder, result.files)
            _running[stem] = recorder
            stack.push(partial(_finish, stem, recorder, saver))
            for tap in _taps(everything, recorder):
                stack.callback(tap.remove)
        yield result


def _taps(
    everything: list[LocatedModule], recorder: Recorder
) -> Iterator[ModelTap | ShardedTap | Tap]:
    holders = common_holders([watched.located for watched in recorder.modules])
    for depth, holder in enumerate(holders):
        yield ModelTap(holder, depth, recorder.model_calls)
    # Also those with no table on this rank, so that all ranks give a batch the same step.
    for sharded in (located.module for located in everything if located.is_sharded):
        for stage in ShardedTap.STAGES:
            yield ShardedTap(sharded, stage, recorder.model_calls)
    for watched in recorder.modules:
        compiled = (
            f"cannot record the calls of {watched.located.name} under torch.compile, as that would "
            "change the compiled graph; capture some steps under "
            'torch.compiler.set_stance("force_eager")'
        )
        when_compiled = partial(recorder.problems.report, compiled)
        yield Tap(watched.located.module, recorder.recorder_of(watched), when_compiled)


def _finish(
    stem: Path, recorder: Recorder, saver: Saver, raised: type[BaseException] | None, *_: object
) -> None:
    if _running.get(stem) is not recorder:  # this is a forked child, and the files are its parent's
        return
    del _running[stem]
    # A train pipeline raises StopIteration when its batches run out.
    recorder.is_stopped |= raised not in (None, StopIteration)
    saver.finish()
    problems = recorder.problems
    for watched in recorder.modules:
        name = watched.located.name
        if not watched.recordings and not any(f" {name}" in said for said in problems.listed):
            problems.report(
                f"recorded nothing of {name}: it was never called with a batch that holds bags, "
                "or only by code that torch.compile or a CUDA graph had recorded before the "
                "capture began"
            )
        for recording in watched.recordings:
            for problem in recording.problems():
                problems.report(f"{name}: {problem}")


def _stop_in_child() -> None:
    for recorder in _running.values():
        recorder.is_stopped = True
    _running.clear()


os.register_at_fork(after_in_child=_stop_in_child)

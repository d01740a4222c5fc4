"""Runs on the training thread: sorts calls into steps, and chooses whose ids are kept.

Ids are kept for every `stride`th step, for each module's largest call, and for the step in which
all modules together looked up most. When they outgrow `max_bytes`, the stride doubles, so the kept
steps stay spread over the whole job, and are the same ones in all modules.
"""

import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from types import FrameType

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _current_graph_task_id  # -1 outside a backward pass

from embbench.recording.recording import Recording, Steps, WatchedModule
from embbench.recording.taps import Arguments, InverseIndices, ModelCalls, current_inverse
from embbench.sources.traces.unpack import MATRIX_KEY
from embbench.units import size

_log = logging.getLogger("embbench")
_MOST_PROBLEMS = 100

_MOST_KEPT_STEPS = 1000  # of one recording; each write lists them all
_MOST_FILES = 64  # of one module

# How many calls of the module came before in the step, the cells of the call's matrix if it has
# one, and whether it lacks weights. Each kind of call has a file, so that it replays as it ran.
_Kind = tuple[int, int, bool]


class Problems:
    """A capture's trouble is logged and listed, and never raised into the job."""

    def __init__(self, listed: list[str]) -> None:
        self.listed = listed

    def report(self, problem: str) -> None:
        if problem not in self.listed and len(self.listed) < _MOST_PROBLEMS:
            self.listed.append(problem)
            _log.warning("embbench.capture %s", problem)

    def report_error(self, what: str, error: Exception) -> None:
        """The job's signal handlers run in the middle of our code. What they raise is the job's."""
        if any(_is_signal_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error
        self.report(f"{what}: {error}")

    @contextmanager
    def reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report_error(what, error)


def _is_signal_handler(frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupted, which is also its caller."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]  # *arguments
    return frame.f_back is not None and any(value is frame.f_back for value in values)


@dataclass(slots=True)
class _Turns:
    """One module's calls in one kind of step."""

    steps: Steps
    step: int = -2  # of its last call
    calls: int = 0  # in that step
    is_called_in_forward: bool = False
    recordings: dict[_Kind, Recording] = field(default_factory=dict)


class Recorder:
    def __init__(self, every: int, max_bytes: int, problems: Problems) -> None:
        self.model_calls = ModelCalls()
        self.training, self._validating = Steps(trains=True), Steps(trains=False)
        self.modules: list[WatchedModule] = []
        self.problems = problems
        self.is_stopped = False  # before its block was over
        self._stride, self._max_bytes = every, max_bytes
        self._kept_bytes: dict[tuple[Recording, int], int] = {}  # by recording and step
        self._free_bytes = max_bytes
        # A server may call its model from several threads, and a job from a signal handler.
        self._lock = threading.RLock()

    def recorder_of(self, watched: WatchedModule) -> Callable[[Arguments], None]:
        """The function that runs for every call. Unless ids are kept, it reads no device memory.

        The model has emptied the processor's caches by then, so that every function call shows.
        After a change, run `scripts/speed.py capture`.
        """
        model, lock = self.model_calls, self._lock
        validating = _Turns(self._validating)
        training = validating if watched.meta.is_inference else _Turns(self.training)

        def record(arguments: Arguments) -> None:
            try:
                if (
                    "indices" in arguments
                    and "offsets" in arguments
                    and type(indices := arguments["indices"]) is Tensor
                    and not (indices.is_cuda and torch.cuda.is_current_stream_capturing())
                ):
                    lookups, bags = indices.numel(), arguments["offsets"].numel() - 1
                elif _is_real_call(arguments):
                    lookups, offsets = arguments["indices"].numel(), arguments.get("offsets")
                    bags = arguments["lengths"].numel() if offsets is None else offsets.numel() - 1
                else:
                    return
                if model.is_out_of_step and model.calls_out_of_step > 1:
                    raise ValueError("the pipeline looks the other modules up two batches ahead")
                if self.is_stopped or model.is_out_of_step:
                    return
                cells = []  # a copy, as the caller may fill its lists again for the next call
                if MATRIX_KEY in arguments:
                    for row in arguments[MATRIX_KEY] or ():
                        cells += row
                turns = training if is_grad_enabled() else validating
                if turns is validating and model.is_training:
                    # This call is part of a step, unless backward repeats it with gradients.
                    watched.tags_in_training.add("eval" if training.is_called_in_forward else "")
                # Activation checkpointing repeats a call during backward. Its reentrant kind has
                # gradients only then, and otherwise the call has been recorded already.
                if _current_graph_task_id() < 0:
                    turns.is_called_in_forward = True
                elif turns.is_called_in_forward:
                    return
                steps = turns.steps
                with lock:
                    # A step is a call of the model. Outside one, a module's next call ends it.
                    step = steps.number
                    earlier = turns.calls if turns.step == step else 0
                    if (earlier and not model.is_running) or steps.model_call != model.count:
                        steps.number = step = step + 1
                        steps.model_call = model.count
                        steps.lookups = earlier = 0
                    turns.step, turns.calls = step, earlier + 1
                    kind = earlier, len(cells), arguments.get("per_sample_weights") is None
                    if kind not in turns.recordings:
                        if bags <= 0:
                            return
                        self._begin(watched, turns, kind, arguments)
                    recording = turns.recordings[kind]
                    recording.sizes.queue.append((step, lookups, bags, cells))
                    if bags > 0:
                        steps.lookups += lookups
                        recording.held = arguments, current_inverse.get()
                        recording.held_step = step
                        if (
                            lookups > recording.most_lookups
                            or steps.lookups > steps.most_lookups
                            or step == steps.largest
                            or not step % self._stride
                        ):
                            self._keep_wanted(recording, lookups)
            except Exception as error:
                self.problems.report_error(f"cannot record a call of {watched.located.name}", error)

        return record

    def _begin(
        self, watched: WatchedModule, turns: _Turns, kind: _Kind, arguments: Arguments
    ) -> None:
        earlier, cells, _ = kind
        tags = [f"call{earlier + 1}"] if earlier else []
        if others := sum(other[0] == earlier for other in turns.recordings):
            tags.append(("vbe" if cells else "fixed") + (str(others) if others > 1 else ""))
        tag = ".".join(tags)
        if turns.steps.trains:  # so that a reader misses it, should it fail to be recorded
            watched.tags_in_training.add(tag)
        if len(turns.recordings) >= _MOST_FILES:
            raise ValueError(f"it makes more than {_MOST_FILES} different calls in a step")
        recording = turns.recordings[kind] = Recording(watched, turns.steps, tag, arguments)
        turns.steps.recordings.append(recording)
        watched.recordings.append(recording)

    def _keep_wanted(self, latest: Recording, lookups: int) -> None:
        steps = latest.steps
        were_largest = latest.largest_step, steps.largest
        if lookups > latest.most_lookups:
            latest.most_lookups, latest.largest_step = lookups, steps.number
        if steps.lookups > steps.most_lookups:
            steps.most_lookups, steps.largest = steps.lookups, steps.number
        # This call may have shown that the step is the largest, and its earlier calls are wanted.
        concerned = steps.recordings if steps.largest == steps.number else [latest]
        for recording, step in product(concerned, were_largest):
            if step % self._stride and not recording.is_largest(step):
                self._drop(recording, step)
        for recording in (latest, *concerned):
            if recording.held and recording.held_step == steps.number:
                call, recording.held = recording.held, None
                self._keep(recording, steps.number, *call)

    def _keep(
        self, recording: Recording, step: int, arguments: Arguments, named: InverseIndices | None
    ) -> None:
        inverse = recording.rows_of(named)
        needed_bytes = recording.bytes_to_keep(arguments, inverse)
        if self._make_room(recording, step, needed_bytes):
            recording.keep(step, arguments, inverse)
            self._kept_bytes[recording, step] = needed_bytes
            self._free_bytes -= needed_bytes
        elif recording.is_largest(step):
            self.problems.report(
                f"{recording.watched.located.name}: the ids of a large step do not fit in "
                f"max_bytes ({size(self._max_bytes)}), so only its sizes are kept"
            )

    def _make_room(self, recording: Recording, step: int, needed_bytes: int) -> bool:
        is_largest = recording.is_largest(step)
        while needed_bytes > self._free_bytes or len(recording.kept) >= _MOST_KEPT_STEPS:
            spare = [kept for kept in self._kept_bytes if not Recording.is_largest(*kept)]
            if needed_bytes > self._free_bytes + sum(self._kept_bytes[kept] for kept in spare):
                return False
            if any(number for _, number in spare):
                self._stride *= 2
                spare = [(owner, number) for owner, number in spare if number % self._stride]
            elif not is_largest:  # no stride drops step 0, which gives way only to a largest
                return False
            for kept in spare:
                self._drop(*kept)
            if step % self._stride and not is_largest:
                return False
        return True

    def _drop(self, recording: Recording, step: int) -> None:
        recording.kept.pop(step, None)
        self._free_bytes += self._kept_bytes.pop((recording, step), 0)


def _is_real_call(arguments: Arguments) -> bool:
    """False while the call is only traced, for an export or a CUDA graph."""
    indices = arguments.get("indices")
    if indices is None or not arguments.keys() & {"offsets", "lengths"}:
        raise TypeError("its forward does not take indices with offsets or lengths")
    if torch.compiler.is_compiling() or not isinstance(indices, Tensor):
        return False
    return not (indices.is_cuda and torch.cuda.is_current_stream_capturing())

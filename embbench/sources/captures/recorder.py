"""Runs on the training thread: sorts calls into steps, and chooses whose ids are kept.

Ids are kept for every `stride`th step, for each module's largest call, and for the step in which
all modules together looked up most. When they outgrow `max_bytes`, the stride doubles, so the kept
steps stay spread over the whole job, and are the same ones in all modules.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, is_grad_enabled

from embbench.sources.captures.recording import Recording, WatchedModule
from embbench.sources.captures.taps import Arguments, InverseIndices, ModelCalls
from embbench.sources.traces.unpack import MATRIX_KEY
from embbench.units import size

_MOST_KEPT_STEPS = 1000  # of one recording; each write lists them all
_MOST_CALLS_IN_A_STEP = 64  # of one module; each has a file


@dataclass(slots=True)
class Steps:
    """Steps that train and steps that do not are counted apart."""

    number: int = -1  # of the current one
    model_call: int = -1
    lookups: int = 0
    calls: dict[WatchedModule, int] = field(default_factory=dict)
    # The step's calls so far. A later one may show that it is the largest step.
    held: list[tuple[Recording, Arguments]] = field(default_factory=list)
    most_lookups: int = -1
    largest: int = -1


class Recorder:
    def __init__(
        self, every: int, max_bytes: int, statistics_only: bool, report: Callable[[str], None]
    ) -> None:
        self.model_calls = ModelCalls()
        self.inverse = InverseIndices()
        self.steps = {True: Steps(), False: Steps()}  # by whether they train
        self.is_stopped = False
        self._stride, self._max_bytes, self._statistics_only = every, max_bytes, statistics_only
        self._report = report
        self._steps_of: dict[Recording, Steps] = {}
        self._kept_bytes: dict[tuple[Recording, int], int] = {}  # by recording and step
        self._used_bytes = 0
        self._lock = threading.Lock()  # a server may call its model from several threads

    def record(self, watched: WatchedModule, arguments: Arguments) -> None:
        """This runs for every call. Unless ids are kept, it reads nothing on the device."""
        try:
            indices = arguments.get("indices")
            offsets = arguments.get("offsets")
            is_plain = type(indices) is Tensor and offsets is not None and not indices.is_cuda
            if self.is_stopped or not (is_plain or _is_real_call(arguments)):
                return
            bags = arguments["lengths"].numel() if offsets is None else offsets.numel() - 1
            lookups, matrix = arguments["indices"].numel(), arguments.get(MATRIX_KEY)
            trains = is_grad_enabled() and not watched.facts.is_inference
            steps, model = self.steps[trains], self.model_calls
            with self._lock:
                # A step is a call of the model. Outside one, it ends when a module is called again.
                earlier = steps.calls.get(watched, 0)
                if steps.model_call != model.count or (earlier and not model.is_running):
                    steps.number += 1
                    steps.model_call = model.count
                    steps.lookups = earlier = 0
                    steps.calls, steps.held = {}, []
                steps.calls[watched] = earlier + 1
                recording = watched.recordings.get((trains, earlier))
                if recording is None:
                    if bags <= 0:
                        return
                    recording = self._begin(watched, trains, earlier, arguments)
                # The caller may fill the same lists again for its next call.
                rows = tuple(map(tuple, matrix)) if matrix else None
                recording.sizes.queue.append((steps.number, lookups, bags, rows))
                if bags > 0:
                    steps.lookups += lookups
                    steps.held.append((recording, arguments))
                    if (
                        lookups > recording.most_lookups
                        or steps.lookups > steps.most_lookups
                        or steps.number == steps.largest
                        or not steps.number % self._stride
                    ):
                        self._keep_wanted(steps, recording, lookups)
        except Exception as error:
            self._report(f"cannot record a call of {watched.located.name}: {error}")

    def _begin(
        self, watched: WatchedModule, trains: bool, earlier: int, arguments: Arguments
    ) -> Recording:
        if earlier >= _MOST_CALLS_IN_A_STEP:
            raise ValueError(f"it is called more than {_MOST_CALLS_IN_A_STEP} times in a step")
        recording = Recording(watched, arguments, self._statistics_only)
        self._steps_of[recording] = self.steps[trains]
        watched.recordings[trains, earlier] = recording
        return recording

    def _keep_wanted(self, steps: Steps, latest: Recording, lookups: int) -> None:
        outdone = []
        if lookups > latest.most_lookups:
            outdone.append((latest, latest.largest_step))
            latest.most_lookups, latest.largest_step = lookups, steps.number
        if steps.lookups > steps.most_lookups:
            if steps.largest != steps.number:
                outdone += [(recording, steps.largest) for recording in self._steps_of]
            steps.most_lookups, steps.largest = steps.lookups, steps.number
        for recording, step in outdone:
            if step % self._stride and not self._is_largest(recording, step):
                self._drop(recording, step)
        waiting = steps.held if steps.largest == steps.number else steps.held[-1:]
        steps.held = steps.held[: -len(waiting)]
        # The hook remembers only the inverse indices of each module's last call.
        for recording, arguments in reversed(waiting):
            watched = recording.watched
            is_last = recording is latest or steps.calls[watched] == 1
            inverse = self.inverse.of(watched.located) if is_last else None
            self._keep(recording, steps.number, arguments, inverse)

    def _keep(
        self, recording: Recording, step: int, arguments: Arguments, inverse: Tensor | None
    ) -> None:
        needed_bytes = recording.bytes_to_keep(arguments, inverse)
        if self._make_room(recording, step, needed_bytes):
            recording.keep(step, arguments, inverse)
            self._kept_bytes[recording, step] = needed_bytes
            self._used_bytes += needed_bytes
        elif self._is_largest(recording, step):
            self._report(
                f"{recording.watched.located.name}: the ids of a large step do not fit in "
                f"max_bytes ({size(self._max_bytes)}), so only its sizes are kept"
            )

    def _is_largest(self, recording: Recording, step: int) -> bool:
        return step in (recording.largest_step, self._steps_of[recording].largest)

    def _make_room(self, recording: Recording, step: int, needed_bytes: int) -> bool:
        is_largest = self._is_largest(recording, step)
        while (
            self._used_bytes + needed_bytes > self._max_bytes
            or len(recording.kept) >= _MOST_KEPT_STEPS
        ):
            spare = [kept for kept in self._kept_bytes if not self._is_largest(*kept)]
            spare_bytes = sum(self._kept_bytes[kept] for kept in spare)
            if self._used_bytes - spare_bytes + needed_bytes > self._max_bytes:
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
        self._used_bytes -= self._kept_bytes.pop((recording, step), 0)


def _is_real_call(arguments: Arguments) -> bool:
    """False while the call is only traced, for an export or a CUDA graph."""
    indices = arguments.get("indices")
    if indices is None or not arguments.keys() & {"offsets", "lengths"}:
        raise TypeError("its forward does not take indices with offsets or lengths")
    if torch.compiler.is_compiling() or not isinstance(indices, Tensor):
        return False
    return not (indices.is_cuda and torch.cuda.is_current_stream_capturing())

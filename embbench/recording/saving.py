"""Writes a capture's files from a thread of its own, as the job goes."""

import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from embbench.recording.naming import file_for, may_replace, run_token
from embbench.recording.problems import Problems
from embbench.recording.recorder import Recorder
from embbench.recording.recording import Recording, WatchedModule
from embbench.sources.traces.capture_meta import CapturedJob
from embbench.sources.traces.growing_archive import GrowingArchive

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 4.0


class Saver:
    def __init__(
        self,
        stem: Path,
        recorder: Recorder,
        modules: list[WatchedModule],
        files: list[Path],
        problems: Problems,
    ) -> None:
        self._stem, self._recorder, self._modules = stem, recorder, modules
        self._files, self._problems = files, problems
        self._run, self._started_ns = run_token(stem), time.time_ns()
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
        for watched in self._modules:
            recordings = watched.recordings.copy()
            has_trained = any(trains for trains, _ in recordings)
            saved = []
            # Calls without gradients have the plain name until the module trains. They are saved
            # first, so that they are under their new name before the plain one is taken.
            for trains, earlier in sorted(recordings):
                tags = ["eval"] if has_trained and not trains else []
                tags += [f"call{earlier + 1}"] if earlier else []
                with self._problems.reporting(f"cannot save {watched.located.name}"):
                    file = self._save(recordings[trains, earlier], trains, ".".join(tags), is_final)
                    saved.append((not trains, earlier, file))
            files += [file for *_, file in sorted(saved)]
        self._files[:] = dict.fromkeys(files + self._files)

    def _save(self, recording: Recording, trains: bool, tag: str, is_final: bool) -> Path:
        watched, sizes = recording.watched, recording.sizes
        place = replace(watched.place, tag=tag)
        file = file_for(self._stem, place)
        current_step = self._recorder.steps[trains].number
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
            recording.check_replayable()
            self._archives[file] = GrowingArchive(file, self._check_replaceable)
        job = CapturedJob(
            self._run, self._started_ns, steps, trains, watched.origins, watched.replica
        )
        arrays = {"meta": np.array(recording.meta(place, job).to_json())} | arrays
        archive = self._archives[file]
        (archive.finish if is_final else archive.update)(arrays)
        self._saved[file] = state
        return file

    def _check_replaceable(self, file: Path) -> None:
        if not may_replace(file, self._stem, self._started_ns):
            raise FileExistsError(f"{file} holds something else, and is left as it is")

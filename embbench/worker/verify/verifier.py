"""The checks that belong to the phase being timed."""

from contextlib import AbstractContextManager, nullcontext

from embbench.worker.clocks.clock import Stopwatch
from embbench.worker.kernel import LoadedBackend, Lookup
from embbench.worker.phases import Phase
from embbench.worker.verify.checks import PhaseChecks
from embbench.worker.verify.inference import InferenceChecks
from embbench.worker.verify.training import TrainingChecks


class Verifier:
    """A rank may have no kernel, or no bags in some batch. It then has nothing to look up."""

    def __init__(self, kernel: LoadedBackend | None, rank: int) -> None:
        has_bags = kernel is not None and any(map(kernel.has_bags, range(len(kernel.batches))))
        self._kernel = kernel if has_bags else None
        self._rank = rank
        self._checks: PhaseChecks | None = None

    def before_timing(self, phase: Phase, process: int) -> None:
        if not self._kernel:
            return
        if not phase.trains:
            self._checks = InferenceChecks(self._kernel, process)
            self._checks.before_timing()
            return
        # One reference follows the optimizer's state through all phases of a process.
        if not isinstance(self._checks, TrainingChecks):
            self._checks = TrainingChecks(self._kernel, process, self._rank)
        self._checks.before_timing()
        self._checks.charge_deferred_work()

    def draw_ahead(self, numbers_by_call: dict[int, int]) -> None:
        """Training gains nothing by it, since its gradients are made between the calls anyway."""
        if isinstance(self._checks, InferenceChecks):
            self._checks.draw_ahead(numbers_by_call)

    def timed(self, number: int, call: int | None) -> AbstractContextManager[Lookup | None]:
        if self._checks and self._kernel and self._kernel.has_bags(number):
            return self._checks.timed(number, call)
        return nullcontext()

    def check_nothing_is_deferred(
        self, phase: Phase, clock: Stopwatch, samples_us: dict[int, list[float]]
    ) -> None:
        if isinstance(self._checks, TrainingChecks):
            self._checks.deferred.check_none_is_left(phase, clock, samples_us)

    def after_timing(self) -> None:
        if self._checks:
            self._checks.after_timing()

"""What the checks of inference and of training share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from embbench.worker.kernel import LoadedBackend, Lookup
from embbench.worker.verify.inputs import Inputs, checksum
from embbench.worker.verify.tolerance import WrongResultError

# How many elements of looked-up rows a check reads, beyond which it takes a sample.
_FIRST_PROCESS_ELEMENTS = 2**24
SAMPLE_ELEMENTS = 2**17
_CALLS_OF_A_PROCESS = 1_000_003
MANY_LOOKUPS = 2**23  # beyond which a further call only for checking costs seconds


def elements_to_check(process: int) -> int:
    return SAMPLE_ELEMENTS if process else _FIRST_PROCESS_ELEMENTS


def elements_of(inputs: Inputs) -> int:
    return int(np.diff(inputs.host.index_starts) @ inputs.workload.feature_dims)


def share_of(inputs: Inputs, elements: int) -> float:
    """The share of bags to check so as to read about `elements` values. An empty bag counts as one
    lookup.
    """
    return elements / max(1, elements_of(inputs), int(np.prod(inputs.layout.shape)))


def numbers_to_check(lookups: dict[int, int], process: int) -> list[int]:
    """The batches to check in full. The first process checks them all, unless they are huge, and
    each later process checks one.
    """
    numbers = list(lookups)
    if process:
        return [numbers[process % len(numbers)]]
    fitting = np.cumsum(list(lookups.values())) <= MANY_LOOKUPS
    return numbers[: max(1, int(fitting.sum()))]


class PhaseChecks(ABC):
    """Hands out the lookups to time, and sees each of them again once it has been timed."""

    def __init__(self, kernel: LoadedBackend, process: int) -> None:
        self._kernel = kernel
        self._process = process
        self._batches = {
            number: Inputs(kernel.workload, host, kernel.layouts[number], kernel.batches[number])
            for number, host in enumerate(kernel.host_batches)
            if kernel.has_bags(number)
        }
        self._checksums = {
            number: checksum(inputs.batch) for number, inputs in self._batches.items()
        }
        self._elements = elements_to_check(process)
        lookups = {number: len(inputs.batch.indices) for number, inputs in self._batches.items()}
        self._chosen = numbers_to_check(lookups, process)
        self._first = next(iter(self._batches.values()))
        self._spare_calls = 0

    def _call_number(self, call: int | None) -> int:
        """Calls that are no samples count down from 0, since their number differs by side."""
        if call is None:
            self._spare_calls += 1
            call = -self._spare_calls
        return self._process * _CALLS_OF_A_PROCESS + call

    @abstractmethod
    def before_timing(self) -> None: ...

    @abstractmethod
    def timed(self, number: int, call: int | None = None) -> AbstractContextManager[Lookup]:
        """A fresh input, made from batch `number`. Samples bring their own `call` numbers."""

    @abstractmethod
    def after_timing(self) -> None: ...

    def _check_inputs_unchanged(self) -> None:
        for number, inputs in self._batches.items():
            if checksum(inputs.batch) != self._checksums[number]:
                raise WrongResultError("the backend changed its inputs")


@contextmanager
def leaving_unchanged(inputs: Inputs) -> Iterator[None]:
    """Fails if the call changes its inputs. The reference reads the same tensors, so this comes
    before any other check of the call.
    """
    before = checksum(inputs.batch)
    yield
    if checksum(inputs.batch) != before:
        raise WrongResultError("the backend changed its inputs")


@contextmanager
def during(when: str, hint: str = "") -> Iterator[None]:
    """Adds to the message of a wrong result which check it failed."""
    try:
        yield
    except WrongResultError as error:
        raise WrongResultError(f"{when}, {error}{hint}") from None

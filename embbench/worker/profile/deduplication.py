"""Times VBE with its expansion against the repeated lookups, once they are seen to agree."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from embbench.backends.protocol import Backend
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.errors import UserError
from embbench.sources.traces.replay import captured_inverse_indices, typical_batch
from embbench.worker.clocks import devices
from embbench.worker.clocks.clock import Call, Clock
from embbench.worker.loading import load_backend
from embbench.worker.messages import DeduplicationTimes, Job
from embbench.worker.phases import PHASES
from embbench.worker.profile.expansion import Expanded, Repeated
from embbench.worker.survey import why_declined
from embbench.worker.verify.tolerance import WrongResultError, coarsest_ulp
from embbench.workload import duplicates
from embbench.workload.batches import HostBatch

_FEWEST_TURNS = 3
_SHARE_OF_TIME = 0.25  # of --time, for each way
_CHECKED_ROWS = 256  # of each feature
_ULPS = 64  # the two sum in different orders
_GRADIENT_UNIT = 2.0**-8
_MOST_UNITS = 7  # in one value of the gradient

Way = Repeated | Expanded


def time_deduplication(job: Job, with_extremes: bool) -> DeduplicationTimes:
    device = devices.enter(job.settings)
    typical = typical_batch(job.workload)
    batch, captured = duplicates.fitted(typical, captured_inverse_indices(job.workload))
    distinct = duplicates.deduplicated(batch, captured, job.workload.planned_batch_size)
    full = distinct.repeated()
    fixed_backend, vbe_backend = (
        _backend(job, layout, full, device) for layout in ("padded", "vbe")
    )
    expanded = partial(Expanded, vbe_backend)
    ways: dict[str, Way] = {"repeated": Repeated(fixed_backend, full), "vbe": expanded(distinct)}
    expected = _check_output(job, ways["vbe"], ways["repeated"])
    if with_extremes:  # the break-even lies between these two
        alike = distinct.all_repeats()
        ways |= {"no repeats": expanded(distinct.without_repeats()), "all repeats": expanded(alike)}
        _check_output(job, ways["no repeats"], ways["repeated"])
        _check_output(job, ways["all repeats"], Repeated(fixed_backend, alike.repeated()))
    clock = devices.clock_for(device, job.settings.cache, watched=False, cores=job.settings.threads)
    in_turns = partial(_in_turns, clock, len(ways) * _SHARE_OF_TIME * job.settings.time_s)

    samples_us = {}
    if "forward" in job.phases:
        calls = {name: partial(_forward, way) for name, way in ways.items()}
        samples_us["forward"] = in_turns(calls)
        _check_output(job, ways["vbe"], ways["repeated"])
    if "step" in job.phases:
        gradient = _gradient(expected.shape, job, device)
        unclipped = gradient * _scale_under(job.workload.max_gradient, distinct)
        _check_a_step(ways, vbe_backend, fixed_backend, unclipped, batch)
        gradients = (-gradient, gradient)  # alternating signs keep the rows from overflowing
        samples_us["step"] = in_turns(
            {name: partial(_step, way, gradients) for name, way in ways.items()}
        )
        _check_after_steps(ways["vbe"], vbe_backend, full)
        _check_after_steps(ways["repeated"], fixed_backend, full)
    lookups = {name: way.lookups for name, way in ways.items()}
    captured_rank = captured[0] if captured else None
    return DeduplicationTimes(lookups, samples_us, batch.matrix.shape[1], captured_rank)


def _backend(job: Job, layout: str, full: HostBatch, device: torch.device) -> Backend:
    """For the full batch, which is the largest that either is given."""
    sizes = tuple(map(tuple, full.matrix.tolist()))
    workload = replace(job.workload, layout=layout, batch_sizes=sizes, ranks=len(sizes[0]))
    backend = load_backend(job.target)
    for phase in job.phases:
        if reason := why_declined(backend, workload, device, PHASES[phase]):
            raise UserError(reason)
    return backend(workload, Tables(workload, device), device)


def _gradient(shape: torch.Size, job: Job, device: torch.device) -> torch.Tensor:
    """Positive, so that no sum of them is near zero, where Adagrad's step could go either way."""
    samples, columns = (torch.arange(size, device=device) for size in shape)
    steps = (samples[:, None] * 3 + columns) % _MOST_UNITS + 1
    return (steps * _GRADIENT_UNIT).to(TORCH_DTYPES[job.workload.output_dtype])


def _scale_under(bound: float, distinct: duplicates.Deduplicated) -> float:
    """A power of two that keeps the gradient from being clipped. The two ways would rightly
    differ if it were, since VBE clips the sum over a bag's repeats, and not each of them.
    """
    if not bound:
        return 1
    rows = (row for of_a_rank in distinct.inverse_indices for row in of_a_rank)
    repeats = max(int(np.bincount(row).max(initial=1)) for row in rows)
    return 2.0 ** min(0, math.floor(math.log2(bound / (repeats * _MOST_UNITS * _GRADIENT_UNIT))))


def _check_output(job: Job, vbe: Way, repeated: Way) -> torch.Tensor:
    """Returns the full batch's pooled rows."""
    actual, expected = _output(vbe), _output(repeated)
    what = "the outputs of VBE and of the repeated lookups"
    if actual.dtype != expected.dtype:
        raise WrongResultError(f"{what} are {actual.dtype} and {expected.dtype}")
    _check_equal(what, actual, expected, coarsest_ulp(job.workload))
    return expected


def _output(way: Way) -> torch.Tensor:
    way.shuffle(None)
    return torch.cat(way.forward()).detach()


def _check_a_step(
    ways: dict[str, Way], vbe: Backend, fixed: Backend, gradient: torch.Tensor, batch: HostBatch
) -> None:
    for backend, name in ((vbe, "vbe"), (fixed, "repeated")):
        backend.start_training()
        ways[name].shuffle(None)
        ways[name].step(gradient)
    for feature, table in enumerate(vbe.workload.feature_tables):
        ids = np.unique(batch.indices[batch.span_of(feature)][:_CHECKED_ROWS])
        rows = torch.from_numpy(ids).to(vbe.device)
        actual, expected = (backend.read_rows(table, rows).detach() for backend in (vbe, fixed))
        # A hot row's gradient is a long sum, which the two add up differently.
        ulp = coarsest_ulp(vbe.workload) + len(batch.indices) ** 0.5 * 2.0**-23
        what = f"table {table}'s rows after a step with VBE and with the repeated lookups"
        _check_equal(what, actual, expected, ulp)


def _check_after_steps(way: Way, backend: Backend, full: HostBatch) -> None:
    """The timed steps move the two ways' rows apart, so each is held against its own rows, in the
    longest bag of each feature.
    """
    workload = backend.workload
    outputs = _output(way).split(list(workload.feature_dims), dim=1)
    for feature, table in enumerate(workload.feature_tables):
        offsets = full.offsets_of(feature)
        sample = int(np.diff(offsets).argmax())
        bag = slice(*offsets[sample : sample + 2])
        if not len(ids := torch.tensor(full.indices[bag], device=backend.device)):
            continue
        rows = backend.read_rows(table, ids).detach().double().cpu()
        if workload.weighted and full.weights is not None:
            rows = rows * torch.tensor(full.weights[bag])[:, None]
        expected = rows.mean(0) if workload.pooling == "mean" else rows.sum(0)
        what = f"after the timed steps, feature {feature}'s output and its pooled rows"
        ulp = coarsest_ulp(workload) + len(ids) ** 0.5 * 2.0**-23
        _check_equal(what, outputs[feature][sample].cpu(), expected, ulp)


def _check_equal(what: str, actual: torch.Tensor, expected: torch.Tensor, ulp: float) -> None:
    if actual.shape != expected.shape:
        raise WrongResultError(f"{what} have different shapes")
    if not actual.numel():
        return
    difference = float((actual.float() - expected.float()).abs().max())
    if not difference <= min(_ULPS * ulp, 0.05) * max(1.0, float(expected.abs().max())):
        raise WrongResultError(f"{what} differ by {difference:.3g}")


def _forward(way: Way, turn: int) -> Call:
    way.shuffle(turn + 1)
    return way.forward


def _step(way: Way, gradients: tuple[torch.Tensor, ...], turn: int) -> Call:
    way.shuffle(-turn - 1)
    return partial(way.step, gradients[turn % 2])


def _in_turns(
    clock: Clock, seconds: float, calls: Mapping[str, Callable[[int], Call]]
) -> dict[str, list[float]]:
    """The first turn warms up. Each turn starts one further on, so that none is always last."""
    names = list(calls)
    samples_us: dict[str, list[float]] = {name: [] for name in names}
    turn, end = 0, time.monotonic() + seconds
    while turn <= _FEWEST_TURNS or time.monotonic() < end:
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples_us[name].append(clock.time(calls[name](turn)).elapsed_us)
        turn += 1
    return {name: times[1:] for name, times in samples_us.items()}

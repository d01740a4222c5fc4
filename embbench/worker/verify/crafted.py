"""Batches made to expose faults that random batches hide.

They keep a real batch's shape, so that the kernel runs the same code, and change what it holds.
`crafted` repeats rows both side by side and far apart, which shows a kernel that loses the updates
of duplicates. `in_the_memory_of` puts such a batch at the real one's address, which shows a kernel
that remembers results by address. `find_probes` picks a few bags to get a tiny gradient while all
others get none. Adagrad and Adam divide a gradient by its own size plus epsilon, so only a gradient
as small as epsilon shows that a kernel has scaled it wrongly.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch

from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.verify.gradients import Probe
from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.tolerance import uses_fp16

IDS = "made-up ids that repeat rows and reach both ends of each table"  # as a message names them
_MOST_HOT_LOOKUPS = 256
_PROBED_BAGS, _BAGS_TO_CHOOSE_FROM = 4, 1024
_NEAR_EPSILON, _LEAST_FP16 = 2.0**-27, 2.0**-24


def find_probes(inputs: Inputs) -> dict[int, Probe]:
    """Each feature's few longest bags, with a gradient about as small as epsilon.

    Adagrad and Adam step alike for g and for 1000 g. Only against epsilon does its size show.
    """
    workload = inputs.workload
    unit = _LEAST_FP16 if uses_fp16(workload) else _NEAR_EPSILON
    probes = {}
    for feature in filter(inputs.lookups, range(workload.features)):
        first = inputs.bag_at(feature, inputs.span(feature).start)
        bags = np.arange(first, min(first + _BAGS_TO_CHOOSE_FROM, inputs.bag_count(feature)))
        starts, lengths = inputs.bag_bounds(feature, bags)
        longest = np.argsort(-lengths, kind="stable")[:_PROBED_BAGS]
        starts, lengths = starts[longest], lengths[longest]
        positions = np.concatenate(
            [np.arange(s, s + n) for s, n in zip(starts, lengths, strict=True)]
        )
        sizes = unit * (lengths if workload.pooling == "mean" else np.ones_like(lengths))
        exact = inputs.tensor(np.repeat(sizes, lengths)).to(TORCH_DTYPES[workload.output_dtype])
        probes[feature] = Probe(inputs.tensor(positions), exact.double())
    return probes


def crafted(inputs: Inputs, probes: dict[int, Probe]) -> Inputs:
    """Other rows, with duplicates near and far. Row 0 is looked up once by each feature."""
    indices = torch.empty_like(inputs.batch.indices)
    weights = inputs.batch.per_sample_weights
    weights = None if weights is None else weights.detach().roll(1)
    for feature, probe in probes.items():
        last_row = inputs.workload.rows[inputs.workload.feature_tables[feature]] - 1
        own = indices[inputs.span(feature)]
        torch.neg(inputs.batch.indices[inputs.span(feature)], out=own)
        own.add_(last_row).clamp_(min=min(1, last_row))
        own[1::8] = own[:-1:8].clone()
        own[2 :: max(5, len(own) // _MOST_HOT_LOOKUPS)] = last_row
        indices[probe.positions[1:4]] = last_row
        indices[probe.positions[:1]] = 0
        if weights is not None:  # any other weight would round the least fp16 gradient away
            weights[probe.positions] = 1
    return replace(inputs, batch=replace(inputs.batch, indices=indices, per_sample_weights=weights))


def in_new_memory(inputs: Inputs) -> Inputs:
    return replace(inputs, batch=deepcopy(inputs.batch))


@contextmanager
def in_the_memory_of(real: Inputs, other: Inputs) -> Iterator[None]:
    """Swaps their contents for a while, so that whatever is cached by address goes wrong."""
    _swap(real, other)
    yield
    _swap(real, other)


def _swap(real: Inputs, other: Inputs) -> None:
    pairs = [(real.batch.indices, other.batch.indices)]
    if real.batch.per_sample_weights is not None and other.batch.per_sample_weights is not None:
        pairs.append((real.batch.per_sample_weights, other.batch.per_sample_weights))
    for first, second in pairs:
        # Through .data, which leaves the tensors' version counters as they are.
        for here, there in zip(first.data.split(2**20), second.data.split(2**20), strict=True):
            held = here.clone()
            here.copy_(there)
            there.copy_(held)

"""`explain`'s comparison of VBE with the repeated lookups, without the run before it."""

import math

from embbench.commands.explain import deduplication
from embbench.launch.workers import start_client
from embbench.worker.clocks.devices import find_device
from tests.support.helpers import task


def compared(backend, workload, phases=("forward", "step"), device="cpu", with_extremes=True):
    """The workers must be served in this process."""
    asked = task(backend, workload, phases, device, processes=1)
    with start_client(1) as client:
        facts = find_device(device)
        return list(
            deduplication._compare(
                client, asked, deduplication.as_given(workload), facts, math.inf, with_extremes
            )
        )

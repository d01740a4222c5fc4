import os
import subprocess
import sys
from collections import Counter

import pytest

from embbench.errors import UserError
from embbench.worker import sites
from embbench.worker.clocks import core_waits
from embbench.worker.clocks.cpu import elapsed_us
from tests.support.helpers import fake_cpu_clock


@pytest.mark.parametrize(
    ("spent_us", "charged_us"),
    [
        ({"now": 900, "computed": 300, "waited": 600}, 300),  # another process had the core
        ({"now": 900, "computed": 300}, 900),  # it slept
        ({"now": 900, "computed": 100, "waited": 300}, 600),  # both
        ({"now": 900, "computed": 900, "waited": 600}, 900),  # its own thread had the core
        ({"now": 900, "computed": 1800}, 900),  # it used two cores
    ],
)
def test_only_waiting_for_another_process_is_taken_off(monkeypatch, spent_us, charged_us):
    counters = Counter()
    readers = [lambda name=name: 1000 * counters[name] for name in ("now", "waited", "computed")]
    fake_cpu_clock(monkeypatch, *readers)
    assert elapsed_us(lambda: counters.update(spent_us)) == charged_us


def test_linux_counts_a_wait_for_a_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        before = core_waits.thread_wait_ns()
        with subprocess.Popen([sys.executable, "-S", "-c", "sum(range(10**6))"]) as rival:
            while rival.poll() is None:
                pass
        assert core_waits.thread_wait_ns() > before
    finally:
        os.sched_setaffinity(0, cores)


def test_a_pool_that_lost_its_cores_is_refused(monkeypatch):
    counters = Counter()
    monkeypatch.setattr(core_waits, "perf_counter_ns", lambda: counters["now"])
    monkeypatch.setattr(core_waits, "_other_threads_wait_ns", lambda: counters["waited"])
    pool = core_waits.PoolWatch(2)
    with pool.watching():
        counters.update(now=100, waited=5)
    pool.check()
    counters.update(now=1000)  # the other side's turn
    with pool.watching():
        counters.update(now=100, waited=115)
    with pytest.raises(UserError, match=r"60% .* --threads 1"):
        pool.check()


def test_waiting_for_a_core_does_not_use_up_the_sampling_time(monkeypatch):
    fake_cpu_clock(monkeypatch, lambda: 10 * 10**9, waited_ns=lambda: 4 * 10**9)
    assert sites.SingleProcess.now(None) == 6.0

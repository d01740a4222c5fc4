"""Processes are set up side by side, sample alone, and stop once they are steady."""

import os
from contextlib import contextmanager

import psutil
import pytest

from embbench.launch.workers import Client, WorkerError, remote, start_client
from embbench.runner import memory
from tests.support.fake_client import InProcessWorker, ScriptedWorker, scripted

SIZES = ("--batch-sizes=3,4", "--rows=10", "--phase=forward", "--processes=5", "--format=json")


@pytest.fixture
def samplings(monkeypatch):
    """For each sampling: how many workers lived, how many were not paused, and when it may stop."""
    samplings, alive, paused, start = [], set(), set(), Client.worker

    @contextmanager
    def among(workers, worker):
        workers.add(worker)
        yield worker
        workers.remove(worker)

    @contextmanager
    def counted_worker(client, timeout_s):
        with start(client, timeout_s) as worker, among(alive, worker):
            yield worker

    def sample(worker, steady_errors):
        samplings.append((len(alive), len(alive - paused), steady_errors))

    monkeypatch.setattr(Client, "worker", counted_worker)
    monkeypatch.setattr(InProcessWorker, "paused", lambda worker: among(paused, worker))
    monkeypatch.setattr(ScriptedWorker, "sample", sample)
    monkeypatch.setattr(memory.host, "cores", lambda: 3.0)
    return samplings


@pytest.mark.parametrize(
    ("flags", "at_once"),
    [
        (["--backend=torch"], 4),
        (["--backend=torch", "--threads=2"], 1),
        (["--backend=mine:Kernel"], 1),
    ],
)
def test_nothing_else_runs_while_a_process_samples(cli, monkeypatch, samplings, flags, at_once):
    scripted(monkeypatch, lambda call: 100 + call.process)
    (case,) = cli("run", *SIZES, *flags).json["cases"]
    assert [samples[0] for samples in case["samples_us"]] == [100, 101, 102, 103, 104]
    assert max(alive for alive, _, _ in samplings) == at_once
    assert [awake for _, awake, _ in samplings] == [1] * 5


def test_processes_run_alone_where_memory_is_short(cli, monkeypatch, samplings):
    scripted(monkeypatch, lambda call: 100)
    monkeypatch.setattr(memory.host, "available_memory", lambda: 10**9)
    assert cli("run", *SIZES, "--backend=torch").code == 0
    assert {alive for alive, _, _ in samplings} == {1}


def test_a_failure_costs_only_its_own_case(cli, monkeypatch, samplings):
    def time_us(call):
        if call.phase == "forward":
            raise ValueError(f"wrong in process {call.process}")
        return 100

    scripted(monkeypatch, time_us)
    forward, step = cli("run", *SIZES, "--backend=torch", "--phase=step").json["cases"]
    assert "wrong in process 0" in forward["reason"]
    assert len(step["samples_us"]) == 5


def test_a_process_may_stop_early_only_if_no_time_was_asked_for(cli, monkeypatch, samplings):
    scripted(monkeypatch, lambda call: 100 * 1.1 ** (call.process % 3))
    cli("run", *SIZES, "--backend=mine:Kernel")
    errors = [steady["forward"] for _, _, steady in samplings]
    assert errors[:4] == pytest.approx([0.01, 0.01, 0.0337, 0.0477], rel=0.01)
    samplings.clear()
    cli("run", *SIZES, "--backend=mine:Kernel", "--time=0.2")
    assert [steady for _, _, steady in samplings] == [{}] * 5


def test_a_paused_worker_is_stopped_and_then_goes_on():
    with start_client(1) as client, client.worker(60) as worker:
        worker.send(remote.devices.find_device, "cpu")
        with worker.paused():
            while psutil.Process(worker._pid).status() == psutil.STATUS_SLEEPING:
                os.sched_yield()
            assert psutil.Process(worker._pid).status() == psutil.STATUS_STOPPED
        assert worker.answer().device == "cpu"


def test_a_worker_is_replaced_only_after_a_call_has_failed():
    with start_client(1) as client, client.worker(60) as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first
        with pytest.raises(WorkerError, match="SIGABRT"):
            worker.call(os.abort)
        second = worker.call(os.getpid)
        with pytest.raises(WorkerError, match="ValueError"):
            worker.call(int, "no number")
        assert worker.call(os.getpid) not in (first, second)
        assert not psutil.pid_exists(second)

import re

import pytest
import torch

from embbench.backends.registry import target_of
from embbench.backends.torch import sparse
from embbench.errors import UserError
from embbench.runner.memory import check_fits, uses_of
from embbench.system import host
from embbench.worker.loading import load_backend
from embbench.worker.messages import BackendSurvey
from embbench.worker.survey import memory_use
from embbench.worker.verify import checks, inputs
from embbench.workload import footprint
from embbench.workload.footprint import Use, cpu_need, gpu_need, host_need
from tests.support.helpers import measured, tiny
from tests.support.live_bytes import LiveBytes


def use(backend, work, *, trains=False, device="cpu"):
    return memory_use(load_backend(target_of(backend)), work, torch.device(device), trains)


@pytest.fixture
def a_gigabyte_free(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 10**9)


def test_only_fbgemm_holds_optimizer_state_without_training():
    work = tiny(features=1, rows=1000, dim=8, optimizer="adam")
    assert cpu_need(work, use("torch", work)).table_bytes == 32_000
    assert cpu_need(work, use("fbgemm", work)).table_bytes == 96_000


def test_the_uvm_cache_is_as_wide_as_the_widest_table():
    work = tiny(rows=[10**6, 10], dim=[4, 256], placement="uvm-cached", cache_ratio=0.5)
    assert gpu_need(work, use("fbgemm", work)).table_bytes > 500_000 * 256 * 4


@pytest.mark.parametrize(
    ("optimizer", "on_gpu", "on_host"), [("rowwise-adagrad", 4_000, 32_000), ("adam", 0, 96_000)]
)
def test_under_uvm_only_rowwise_state_stays_on_the_gpu(optimizer, on_gpu, on_host):
    work = tiny(features=1, rows=1000, placement="uvm", optimizer=optimizer)
    assert gpu_need(work, use("fbgemm", work)).table_bytes == on_gpu
    assert host_need(work, use("fbgemm", work)).table_bytes == on_host


def test_fbgemm_pads_uneven_features_only_on_a_cpu(a_gigabyte_free):
    work = tiny(batch_sizes=[[100_000]] + [[1]] * 99, dim=64)
    check_fits(work, [use("torch", work)])
    check_fits(work, [use("fbgemm", work, device="cuda")], gpu_free_bytes=10**9)
    with pytest.raises(UserError, match=r"needs [\d.]+ GB of memory.*smaller batch"):
        check_fits(work, [use("torch", work), use("fbgemm", work)])


@pytest.mark.parametrize("backend", ["torch", "fbgemm", "triton", "embbench:Backend"])
def test_backward_sorts_the_lookups(backend):
    work = tiny(features=1, batch_size=10**5, bag_size=100)
    training = use(backend, work, trains=True, device="cuda")
    with pytest.raises(UserError, match="GPU memory"):
        check_fits(work, [training], gpu_free_bytes=12 * 10**8)
    check_fits(work, [use(backend, work, device="cuda")], gpu_free_bytes=12 * 10**8)


def test_hot_rows_need_less_of_the_optimizer_step():
    shape = {"features": 1, "batch_size": 10**5, "rows": 10**6, "dim": 128}
    works = [tiny(**shape, zipf=zipf) for zipf in (0, 1.5)]
    uniform, skewed = (cpu_need(work, use("torch", work, trains=True)) for work in works)
    assert uniform.batch_bytes - skewed.batch_bytes > 200_000 * 128 * 4


def test_a_declined_case_takes_no_memory():
    work = tiny()
    surveys = {
        "fbgemm": BackendSurvey({}, {(work.name, "forward"): "no", (work.name, "step"): "no"}),
        "fbgemm-nbit": BackendSurvey({}, {(work.name, "step"): "no"}),
        "torch": BackendSurvey({}, {(work.name, "step"): None}),
    }
    expected = [Use(trains=False), Use(trains=True)]
    assert uses_of(work, ("forward", "step"), surveys) == expected


def test_the_batches_must_fit_even_if_every_case_is_declined(a_gigabyte_free):
    with pytest.raises(UserError, match="smaller batch"):
        check_fits(tiny(features=1, batch_size=10**8), [])


def test_both_sides_of_a_comparison_are_counted(a_gigabyte_free):
    work = tiny(features=1, rows=2 * 10**7)
    check_fits(work, [use("torch", work)])
    with pytest.raises(UserError, match="--max-rows 10000000"):
        check_fits(work, [use("torch", work)], copies=2)


def test_each_side_on_a_gpu_has_a_context_of_its_own():
    work = tiny()
    one_side = gpu_need(work, use("torch", work)).total_bytes
    check_fits(work, [use("torch", work)], gpu_free_bytes=one_side)
    with pytest.raises(UserError, match="GPU memory"):
        check_fits(work, [use("torch", work)], gpu_free_bytes=2 * one_side + 5 * 10**8, copies=2)


@pytest.mark.parametrize("phase", ["forward", "step"])
@pytest.mark.parametrize(
    "fields",
    [
        {"dim": 128, "rows": 8000, "batch_size": 2048, "optimizer": "adam"},
        {"dim": 1, "rows": 500_000, "batch_size": 2**18, "bag_size": 1, "weighted": True},
    ],
    ids=["wide", "narrow"],
)
def test_the_gpu_estimate_holds_what_verification_keeps_alive(monkeypatch, fields, phase):
    """With pieces a sixteenth of a GPU's, which workloads of this size can fill."""
    monkeypatch.setattr(inputs, "CPU_PIECE_ELEMENTS", 2**18)
    monkeypatch.setattr(footprint, "GPU_PIECE_ELEMENTS", 2**18)
    monkeypatch.setattr(checks, "_MOST_ROW_ELEMENTS", 2**16)
    monkeypatch.setattr(sparse, "searches", lambda device: True)
    work = tiny(features=1, batches=1, **fields)
    with LiveBytes() as live:
        measured("torch", work, [phase])
    estimate = gpu_need(work, use("torch", work, trains=phase == "step", device="cuda")).total_bytes
    assert 0.5 * estimate < live.peak <= estimate


def test_the_advised_row_cap_fits_every_backend(a_gigabyte_free):
    fields = {"rows": 10**9, "optimizer": "adam"}
    uses = [use("torch", tiny(**fields)), use("fbgemm", tiny(**fields), trains=True)]
    with pytest.raises(UserError) as refusal:
        check_fits(tiny(**fields), uses)
    cap = int(re.search(r"Try --max-rows (\d+)", str(refusal.value))[1])
    check_fits(tiny(**fields, max_rows=cap), uses)


def test_every_timed_batch_must_fit(cli, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2 * 10**9)
    batches = [(torch.zeros(bags).long(), torch.arange(bags + 1)) for bags in (2, 100_000)]
    torch.save(batches, "batches.pt")
    assert cli("run", "batches.pt", "--rows=10", "--dim=8192", "--backend=torch").is_refusal(
        "needs"
    )

import re
from dataclasses import astuple, replace

import pytest
import torch

from embbench import Backend
from embbench.backends.torch import sparse
from embbench.backends.torch.bag import TorchBag
from embbench.errors import UserError
from embbench.runner.memory import check_fits
from embbench.system import host
from embbench.worker.verify import checks, inputs
from embbench.workload import byte_counts
from embbench.workload.byte_counts import Need
from tests.support.helpers import QUICK, measured, surveyed, tiny
from tests.support.libraries import HAS_FBGEMM
from tests.support.live_bytes import LiveBytes


class Bare(TorchBag):
    """It declares no scratch, and still sets an attribute that 0.3 had."""

    heap_gaps = 7
    scratch_bytes = vars(Backend)["scratch_bytes"]


@pytest.fixture(autouse=True)
def every_build_has_cuda(monkeypatch):
    if HAS_FBGEMM:
        monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda", raising=False)


def need(backend, work, *, trains=False, device="cpu"):
    (case,) = surveyed(backend, work, ["step" if trains else "forward"], device)
    assert case.is_open, case.record.reason
    return case.need


@pytest.fixture
def a_gigabyte_free(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 10**9)


def test_only_fbgemm_holds_optimizer_state_without_training():
    work = tiny(features=1, rows=1000, dim=8, optimizer="adam")
    assert need("torch", work).table_bytes == 32_000
    assert need("fbgemm", work, device="cuda").table_bytes == 96_000


def test_the_uvm_cache_is_as_wide_as_the_widest_table():
    work = tiny(rows=[10**6, 10], dim=[4, 256], placement="uvm-cached", cache_ratio=0.5)
    assert need("fbgemm", work, device="cuda").table_bytes > 500_000 * 256 * 4


@pytest.mark.parametrize(
    ("optimizer", "on_gpu", "on_host"), [("rowwise-adagrad", 4_000, 32_000), ("adam", 0, 96_000)]
)
def test_under_uvm_only_rowwise_state_stays_on_the_gpu(optimizer, on_gpu, on_host):
    work = tiny(features=1, rows=1000, placement="uvm", optimizer=optimizer)
    assert need("fbgemm", work, device="cuda").table_bytes == on_gpu
    assert need("fbgemm", work, device="cuda").managed_bytes == on_host


def test_fbgemm_pads_uneven_features_only_on_a_cpu(a_gigabyte_free):
    work = tiny(batch_sizes=[[100_000]] + [[1]] * 99, dim=64)
    check_fits(work, [need("torch", work)])
    check_fits(work, [need("fbgemm", work, device="cuda")], gpu_free_bytes=10**9)
    with pytest.raises(UserError, match=r"needs [\d.]+ GB of memory.*smaller batch"):
        check_fits(work, [need("torch", work), need("fbgemm", work)])


@pytest.mark.parametrize("backend", ["torch", "fbgemm", "triton", f"{__name__}:Bare"])
def test_backward_sorts_the_lookups(backend):
    work = tiny(features=1, batch_size=10**5, bag_size=100)
    training = need(backend, work, trains=True, device="cuda")
    with pytest.raises(UserError, match="GPU memory"):
        check_fits(work, [training], gpu_free_bytes=12 * 10**8)
    check_fits(work, [need(backend, work, device="cuda")], gpu_free_bytes=12 * 10**8)


@pytest.mark.parametrize(("rows", "touched"), [(10**3, 10**3), (10**7, 3 * 10**5)])
def test_the_torch_optimizer_copies_at_most_a_row_for_each_lookup(rows, touched):
    work = tiny(features=1, batch_size=10**5, rows=rows, dim=128, optimizer="adam")
    ours, bare = (need(name, work, trains=True) for name in ("torch", f"{__name__}:Bare"))
    assert ours.batch_bytes - bare.batch_bytes == 4 * touched * 128 * 4


def test_a_declined_case_takes_no_memory(cli, a_gigabyte_free):
    forward, step = surveyed("tests.support.faulty:HidesItsRows", tiny(), ["forward", "step"])
    assert forward.need != Need() == step.need
    adam = ("--features=1", "--rows=20000000", "--dim=8", "--optimizer=adam", "--batch-size=2")
    assert cli("run", *adam, *QUICK, "--backend=faulty:SlightlyOff").is_refusal("--max-rows")
    assert cli("run", *adam, *QUICK, "--backend=faulty:HidesItsRows").code == 0


def test_the_largest_batch_counts_even_if_its_rows_are_narrow(a_gigabyte_free):
    steps = tiny(batch_sizes=[[1], [1]], dim=[4096, 1], bag_size=[1, 1000], batches=2)
    steps = replace(steps, step_sizes=(((1000,), (1,)), ((1,), (3000,))))
    assert need("torch", steps).batch_bytes > 4 * 8 * 3000 * 1000


def test_the_batches_must_fit_even_if_every_case_is_declined(a_gigabyte_free):
    with pytest.raises(UserError, match="smaller batch"):
        check_fits(tiny(features=1, batch_size=10**8), [])


def test_both_sides_of_a_comparison_are_counted(a_gigabyte_free):
    work = tiny(features=1, rows=2 * 10**7)
    check_fits(work, [need("torch", work)])
    with pytest.raises(UserError, match="--max-rows 10000000"):
        check_fits(work, [need("torch", work)], copies=2)


def test_each_side_on_a_gpu_has_a_context_of_its_own():
    work = tiny()
    one_side = sum(astuple(need("torch", work)))
    check_fits(work, [need("torch", work)], gpu_free_bytes=one_side)
    with pytest.raises(UserError, match="GPU memory"):
        check_fits(work, [need("torch", work)], gpu_free_bytes=2 * one_side + 5 * 10**8, copies=2)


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
    monkeypatch.setattr(byte_counts, "GPU_PIECE_ELEMENTS", 2**18)
    monkeypatch.setattr(checks, "_MOST_ROW_ELEMENTS", 2**16)
    monkeypatch.setattr(sparse, "searches", lambda device: True)
    work = tiny(features=1, batches=1, **fields)
    with LiveBytes() as live:
        measured("torch", work, [phase])
    estimate = sum(astuple(need("torch", work, trains=phase == "step", device="cuda")))
    assert 0.5 * estimate < live.peak <= estimate


def test_the_advised_row_cap_fits_every_backend(a_gigabyte_free):
    def check(work):
        check_fits(work, [need("torch", work), need("fbgemm", work, trains=True)])

    fields = {"rows": 10**9, "optimizer": "adagrad", "layout": "padded"}
    with pytest.raises(UserError) as refusal:
        check(tiny(**fields))
    cap = int(re.search(r"Try --max-rows (\d+)", str(refusal.value))[1])
    check(tiny(**fields, max_rows=cap))


def test_every_timed_batch_must_fit(cli, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2 * 10**9)
    batches = [(torch.zeros(bags).long(), torch.arange(bags + 1)) for bags in (2, 100_000)]
    torch.save(batches, "batches.pt")
    assert cli("run", "batches.pt", "--rows=10", "--dim=8192", "--backend=torch").is_refusal(
        "needs"
    )

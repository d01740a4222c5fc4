import gc
import weakref

import pytest

from embbench.backends.torch.bag import TorchBag
from embbench.report.settings import Settings
from embbench.worker.messages import Job
from embbench.worker.service import WorkerService
from tests.support.helpers import tiny

ALIVE = weakref.WeakSet()


class CountsItsTables(TorchBag):
    def __init__(self, workload, tables, device):
        if workload.name == "second":
            assert not ALIVE, "the first job's tables are still in memory"
        super().__init__(workload, tables, device)
        ALIVE.add(self)


@pytest.mark.parametrize("phase", ["forward", "step"])
def test_a_worker_frees_one_jobs_tables_before_it_makes_the_next(request, phase):
    gc.disable()  # so that no collection frees them by chance
    request.addfinalizer(gc.enable)
    service, settings = WorkerService(), Settings("cpu", cache="warm", time_s=0)
    ALIVE.clear()
    for name in ("first", "second"):
        job = Job(tiny(name=name), "mine", f"{__name__}:CountsItsTables", (phase,), settings)
        service.open(job, None)
        service.verify((phase,), 1)
        service.sample({})
        assert service.finish()[phase].samples_us

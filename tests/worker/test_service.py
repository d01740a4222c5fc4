import gc
import weakref

import pytest

from embbench.backends.torch.bag import TorchBag
from tests.support.helpers import measured, tiny

ALIVE = weakref.WeakSet()


class CountsItsTables(TorchBag):
    def __init__(self, workload, tables, device):
        if workload.name == "second":
            assert not ALIVE, "the first task's tables are still in memory"
        super().__init__(workload, tables, device)
        ALIVE.add(self)


@pytest.mark.parametrize("phase", ["forward", "step"])
def test_a_worker_frees_one_tasks_tables_before_it_makes_the_next(request, phase):
    gc.disable()  # so that no collection frees them by chance
    request.addfinalizer(gc.enable)
    ALIVE.clear()
    for name in ("first", "second"):
        assert measured(f"{__name__}:CountsItsTables", tiny(name=name), [phase], process=1)[phase]

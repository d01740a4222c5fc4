"""Backends with one fault each."""

import os
import signal
import time
from pathlib import Path

import torch

from embbench import Backend
from embbench.backends.torch.bag import TorchBag


def hang():
    """Leaves a file, so that a test can tell a hang here from a worker that was slow to start."""
    Path("hung").write_text(str(os.getpid()))
    time.sleep(600)


class Aborts(TorchBag):
    def forward(self, batch):
        print("heap is corrupt", flush=True)
        os.abort()


class AbortsBesideItsChild(TorchBag):
    def forward(self, batch):
        if os.fork() == 0:
            time.sleep(6000)
        os.abort()


class Hangs(TorchBag):
    def backward(self, batch, output, gradient):
        hang()


class IsKilled(TorchBag):
    def forward(self, batch):
        os.kill(os.getpid(), signal.SIGKILL)


class Raises(TorchBag):
    def forward(self, batch):
        raise RuntimeError(
            f"no file {os.path.expanduser('~')}/kernel.so with {os.environ.get('MY_TOKEN')}"
        )


class SlightlyOff(TorchBag):
    def forward(self, batch):
        return super().forward(batch) * 1.001


class SkipsUpdate(TorchBag):
    def backward(self, batch, output, gradient):
        pass


class HidesItsRows(TorchBag):
    read_rows = Backend.read_rows


class ForgetsClassmethod(TorchBag):
    def unsupported(self, workload, device, phase):
        return None


class _OnRankOne(TorchBag):
    def forward(self, batch):
        output = super().forward(batch)
        return self.fault(output) if os.environ.get("RANK") == "1" else output


class DiesOnRankOne(_OnRankOne):
    def fault(self, output):
        os.abort()


class HangsOnRankOne(_OnRankOne):
    def fault(self, output):
        hang()


class WrongOnRankOne(_OnRankOne):
    def fault(self, output):
        return output + 1


class WrongOnOneTable(TorchBag):
    def forward(self, batch):
        return super().forward(batch) + (self.workload.tables == 1)


class WrongWhenProfiled(TorchBag):
    def forward(self, batch):
        return super().forward(batch) + torch.autograd._profiler_enabled()


class WrongOnOtherSizes(TorchBag):
    def forward(self, batch):
        is_other = self.workload.batch_sizes == ((2, 3), (2, 3))
        return super().forward(batch) + is_other


class UpdatesWronglyOnOtherSizes(TorchBag):
    def backward(self, batch, output, gradient):
        is_other = self.workload.batch_sizes == ((2, 3), (2, 3))
        super().backward(batch, output, -gradient if is_other else gradient)


class RightButStrided(TorchBag):
    def forward(self, batch):
        return super().forward(batch).repeat_interleave(2, dim=-1)[..., ::2]


class DeclinesOneTable(WrongOnOneTable):
    @classmethod
    def unsupported(cls, workload, device, phase):
        return "needs two tables" if workload.tables == 1 else None

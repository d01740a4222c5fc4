"""Backends with one fault each."""

import os
import signal
import time

from embbench import Backend
from embbench.backends.torch_bag import TorchBag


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
        time.sleep(600)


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
        time.sleep(600)


class WrongOnRankOne(_OnRankOne):
    def fault(self, output):
        return output + 1

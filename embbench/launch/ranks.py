"""Starts the ranks of `dist`, or joins those that torchrun has started.

Without torchrun, this process is rank 0, and the others are forked from it. They agree through
files, so none of them imports torch or opens a port. Only their workers do.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from urllib.parse import quote

from embbench import exits
from embbench.launch.peers import Peers, Place
from embbench.launch.workers import describe_exit
from embbench.system import scratch

_PR_SET_PDEATHSIG = 1
_PARTING_S = 10.0

RunRank = Callable[[Place, Peers], int]  # gives the exit code


class _FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, key: str) -> Path:
        return self._folder / quote(key, safe="")

    def set(self, key: str, value: str, /) -> None:
        draft = self._file(f"{key}.{os.getpid()}")  # so that no rank reads half a value
        draft.write_text(value)
        draft.replace(self._file(key))

    def get(self, key: str, /) -> bytes:
        return self._file(key).read_bytes()

    def check(self, keys: list[str], /) -> bool:
        return all(self._file(key).exists() for key in keys)


def run_local_ranks(ranks: int, run_rank: RunRank) -> int:
    """Returns rank 0's exit code. No rank outlives the call."""
    with ExitStack() as stack:
        folder = stack.enter_context(scratch.folder())
        peers_of = partial(Peers, _FolderStore(folder), world_size=ranks, prefix="embbench")
        others: dict[int, BaseProcess] = {}
        stack.callback(_stop, others)
        for rank in range(1, ranks):
            work = partial(run_rank, _place(rank, ranks, folder), peers_of(rank))
            process = multiprocessing.get_context("fork").Process(target=_be_forked, args=[work])
            process.start()
            others[rank] = process
        return run_rank(_place(0, ranks, folder), peers_of(0, ended=partial(_ended, others)))


def _place(rank: int, ranks: int, folder: Path) -> Place:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    variables = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    # A kernel may ask for its rank as it would under torchrun.
    variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return Place(ranks, rank, ranks, folder, variables)


def _end_with_parent() -> None:
    """Even with one that is killed outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _be_forked(work: Callable[[], int]) -> None:
    code = exits.INTERRUPTED
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        os.setsid()  # Ctrl-C is for rank 0, which saves the report and then stops the others
        _end_with_parent()
        code = work()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # nothing is left to clean up
    os._exit(code)


def _ended(others: Mapping[int, BaseProcess]) -> dict[int, str]:
    return {
        rank: describe_exit(process.exitcode, out_of_memory=False)
        for rank, process in others.items()
        if process.exitcode is not None
    }


def _stop(others: Mapping[int, BaseProcess]) -> None:
    for process in others.values():
        process.terminate()
    for process in others.values():
        process.join(_PARTING_S)
        process.kill()
        process.join()


def place_under_torchrun() -> Place | None:
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")):
        return None
    return Place(
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["LOCAL_RANK"]),
        int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    )


def join_torchrun() -> Peers:
    from torch import distributed  # slow to import

    _end_with_parent()
    store, rank, world_size = next(distributed.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Peers(store, rank, world_size, f"embbench/{attempt}")

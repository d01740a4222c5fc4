"""Starts the ranks of `dist`, or joins those that torchrun has started, and lets them agree.

Their runners agree through a store. Without torchrun, this process is rank 0, the others are forked
from it, and the store is a folder. So none of them imports torch or opens a port; only their
workers do.
"""

import ctypes
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import msgspec

from embbench import exits
from embbench.launch.workers import describe_exit
from embbench.system import scratch

_POLL_S = 0.02
_PR_SET_PDEATHSIG = 1
_PARTING_S = 10.0


class PeersLostError(Exception):
    """Some rank no longer answers at all."""


def named(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


@dataclass
class Peers:
    """This process among the ranks. Every rank makes the same calls in the same order."""

    rank: int
    world_size: int
    on_this_machine: range
    folder: Path | None = None  # where ranks and workers meet, if torchrun has not started them
    forked: Mapping[int, BaseProcess] = field(default_factory=dict)  # by rank, for rank 0
    _round: int = 0

    def variables(self) -> dict[str, str]:
        """For the workers' environment. A kernel may ask for its rank as under torchrun."""
        if not self.folder:
            return {}
        variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(self.rank))
        return variables | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.world_size))

    def join(self) -> None:
        """Comes before all of the calls below."""
        self._store = _FolderStore(self.folder) if self.folder else torchruns_store()

    def key(self, name: object) -> str:
        """A key that can name a file too. The same name gives a new one after every gather."""
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return f"embbench-{attempt}-{self._round}-{name}"

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value as plain JSON data, once all have given theirs."""
        keys = [self.key(rank) for rank in range(self.world_size)]
        deadline = time.monotonic() + timeout_s
        self._round += 1
        try:
            self._store.set(keys[self.rank], msgspec.json.encode(value))
            while not self._store.check(keys):
                for rank, process in self.forked.items():
                    if not (process.is_alive() or self._store.check([keys[rank]])):
                        how = describe_exit(process.exitcode)
                        raise PeersLostError(f"rank {rank} {how}, which ended the run")
                if time.monotonic() > deadline and (silent := self._silent(keys)):
                    raise PeersLostError(f"{named(silent)} stopped answering")
                time.sleep(_POLL_S)
            return [msgspec.json.decode(self._store.get(key)) for key in keys]
        except RuntimeError:
            raise PeersLostError("the node of rank 0 stopped answering") from None
        except OSError as error:
            raise PeersLostError(
                f"the ranks cannot use their temporary folder: {error.strerror}"
            ) from None

    def _silent(self, keys: list[str]) -> list[int]:
        return [rank for rank, key in enumerate(keys) if not self._store.check([key])]

    def raise_alarm(self) -> None:
        self._store.set(self.key("alarm"), b"")

    def is_alarmed(self) -> bool:
        are_alive = all(process.is_alive() for process in self.forked.values())
        try:
            return self._store.check([self.key("alarm")]) or not are_alive
        except RuntimeError:  # the store is gone, as the next gather will say
            return True


class _FolderStore:
    """As much of torch's `Store` as the ranks use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def set(self, key: str, value: bytes, /) -> None:
        draft = self._folder / f"{key}.{os.getpid()}"  # so that no rank reads half a value
        draft.write_bytes(value)
        draft.replace(self._folder / key)

    def get(self, key: str, /) -> bytes:
        return (self._folder / key).read_bytes()

    def check(self, keys: list[str], /) -> bool:
        return all((self._folder / key).exists() for key in keys)


def run_local_ranks(ranks: int, run_rank: Callable[[Peers], int]) -> int:
    """Returns rank 0's exit code. No rank outlives the call."""
    forked: dict[int, BaseProcess] = {}
    with scratch.folder() as folder:
        try:
            for rank in range(1, ranks):
                work = run_rank, Peers(rank, ranks, range(ranks), folder)
                process = multiprocessing.get_context("fork").Process(target=_be_forked, args=work)
                process.start()
                forked[rank] = process
            return run_rank(Peers(0, ranks, range(ranks), folder, forked))
        finally:
            for other in forked.values():
                other.terminate()
            for other in forked.values():
                other.join(_PARTING_S)
                other.kill()
                other.join()


def _end_with_parent() -> None:
    """Even with one that is killed outright."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _be_forked(run_rank: Callable[[Peers], int], peers: Peers) -> None:
    code = exits.INTERRUPTED
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        os.setsid()  # Ctrl-C is for rank 0, which saves the report and then stops the others
        _end_with_parent()
        code = run_rank(peers)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # nothing is left to clean up
    os._exit(code)


def peers_under_torchrun() -> Peers | None:
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
    if not os.environ.keys() >= {*names, "MASTER_ADDR"}:
        return None
    rank, world_size, local_rank = (int(os.environ[name]) for name in names)
    first, local_ranks = rank - local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    return Peers(rank, world_size, range(first, first + local_ranks))


def torchruns_store() -> Any:  # whose declared type takes no bytes
    from torch import distributed  # slow to import

    _end_with_parent()
    return next(distributed.rendezvous("env://"))[0]

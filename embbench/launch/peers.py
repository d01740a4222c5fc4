"""The runners of all ranks, agreeing through a store: torchrun's, or a folder on one machine."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

_POLL_S = 0.02


@dataclass(frozen=True)
class Place:
    """Where this process stands among the ranks. The last two are not needed under torchrun."""

    world_size: int
    local_rank: int
    local_world_size: int
    meeting_folder: Path | None = None  # where the ranks' workers find each other
    variables: Mapping[str, str] = field(default_factory=dict)  # of the workers' environment


class Store(Protocol):
    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...


class PeersLostError(Exception):
    """Some rank no longer answers at all."""


def named(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


class Peers:
    """Every rank makes the same calls in the same order."""

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        prefix: str,
        ended: Callable[[], Mapping[int, str]] = dict,
    ) -> None:
        """`ended` says which ranks are known to have ended, and how."""
        self._ended = ended
        self.rank, self.world_size = rank, world_size
        self._store, self._prefix, self._round = store, prefix, 0

    def key(self, name: object) -> str:
        """A key in the store. The same name gives a new key after every gather."""
        return f"{self._prefix}/{self._round}/{name}"

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value, once all have given theirs."""
        keys = [self.key(rank) for rank in range(self.world_size)]
        deadline = time.monotonic() + timeout_s
        self._round += 1
        try:
            self._store.set(keys[self.rank], json.dumps(value))
            while not self._store.check(keys):
                self._check_none_ended(keys)
                if time.monotonic() > deadline:
                    self._check_all_answered(keys)
                time.sleep(_POLL_S)
            return [json.loads(self._store.get(key)) for key in keys]
        except RuntimeError:
            raise PeersLostError("the node of rank 0 stopped answering") from None
        except OSError as error:
            raise PeersLostError(
                f"the ranks cannot use their temporary folder: {error.strerror}"
            ) from None

    def _check_none_ended(self, keys: list[str]) -> None:
        for rank, how in self._ended().items():
            if not self._store.check([keys[rank]]):
                raise PeersLostError(f"rank {rank} {how}, which ended the run")

    def _check_all_answered(self, keys: list[str]) -> None:
        if silent := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
            raise PeersLostError(f"{named(silent)} stopped answering")

    def raise_alarm(self) -> None:
        self._store.set(self.key("alarm"), "")

    def is_alarmed(self) -> bool:
        try:
            return self._store.check([self.key("alarm")]) or bool(self._ended())
        except RuntimeError:  # the store is gone, as the next gather will say
            return True

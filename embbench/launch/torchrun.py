"""Both ends of torchrun: starting local ranks on loopback, and being one of its ranks."""

import ctypes
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embbench import exits
from embbench.launch.peers import Peers, PeersLostError
from embbench.launch.workers import describe_exit

# torchrun turns any exit code but 0 into a page of errors and its own 1, so rank 0 leaves the real
# one in this file.
_EXIT_FILE = "EMBBENCH_EXIT_FILE"
_PR_SET_PDEATHSIG = 1
_ON_LOOPBACK = (
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--rdzv-conf=is_host=1",
    "--local-addr=127.0.0.1",
)


@dataclass(frozen=True)
class Place:
    """Where this process stands among torchrun's ranks."""

    world_size: int
    local_rank: int
    local_world_size: int


def own_place() -> Place | None:
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")):
        return None
    return Place(
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["LOCAL_RANK"]),
        int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    )


def join_peers() -> Peers:
    from torch import distributed  # slow to import

    if sys.platform == "linux":  # do not outlive a launcher that is killed outright
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    store, rank, world_size = next(distributed.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Peers(store, rank, world_size, f"embbench/{attempt}")


def is_launched_by_embbench() -> bool:
    return _EXIT_FILE in os.environ


def leave_exit_code(code: int) -> None:
    Path(os.environ[_EXIT_FILE]).write_text(str(code))


def launch_ranks(ranks: int, arguments: Sequence[str]) -> int:
    """Run `embbench ARGUMENTS` on local ranks, and return rank 0's exit code."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory(prefix="embbench-") as folder:
        exit_file = Path(folder, "exit")
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers set their own
        os.environ[_EXIT_FILE] = str(exit_file)
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
        flags = [*_ON_LOOPBACK, f"--nproc-per-node={ranks}", f"--log-dir={folder}"]
        parsed = run.parse_args([*flags, "--no-python", sys.executable])
        parsed.training_script_args = ["-P", "-m", "embbench", *arguments]
        try:
            run.run(parsed)
        except SignalException:
            return exits.INTERRUPTED
        except ChildFailedError as error:
            if not exit_file.exists() or int(exit_file.read_text()) == exits.INTERRUPTED:
                codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
                raise PeersLostError(_first_cause(codes)) from None
        return int(exit_file.read_text())


def _first_cause(exit_codes: dict[int, int]) -> str:
    """torchrun ends the other ranks by SIGTERM, so a rank that was killed outright came first."""
    killed = [rank for rank, code in exit_codes.items() if code == -signal.SIGKILL]
    rank = (killed or list(exit_codes))[0]
    return (
        f"rank {rank} {describe_exit(exit_codes[rank], out_of_memory=False)}, which ended the job"
    )

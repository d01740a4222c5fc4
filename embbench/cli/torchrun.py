"""Starts local ranks through torchrun, on loopback."""

import logging
import os
import sys
import tempfile
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from embbench.cli import exits
from embbench.cli.output import say
from embbench.launch.workers import describe_exit

# torchrun turns any exit code but 0 into a page of errors and its own 1, so rank 0 leaves the real one in this file.
EXIT_FILE = "EMBBENCH_EXIT_FILE"


def launch(ranks: int, arguments: list[str]) -> int:
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory(prefix="embbench-") as folder:
        exit_file = Path(folder, "exit")
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers set their own
        os.environ |= {
            EXIT_FILE: str(exit_file),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
        rendezvous = [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--rdzv-conf=is_host=1",
            "--local-addr=127.0.0.1",
        ]
        parsed = run.parse_args(
            [
                *rendezvous,
                f"--nproc-per-node={ranks}",
                f"--log-dir={folder}",
                "--no-python",
                sys.executable,
            ]
        )
        parsed.training_script_args = ["-P", "-m", "embbench", "dist", *arguments]
        try:
            run.run(parsed)
        except SignalException:
            return exits.INTERRUPTED
        except ChildFailedError as error:
            if not exit_file.exists() or int(exit_file.read_text()) == exits.INTERRUPTED:
                rank, failure = min(error.failures.items(), key=lambda item: item[1].exitcode != -9)
                say(
                    f"Rank {rank} {describe_exit(failure.exitcode, out_of_memory=False)}, which ended the job.",
                    "bad",
                )
                return exits.FAILED
        return int(exit_file.read_text())

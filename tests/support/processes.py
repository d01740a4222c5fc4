"""Real processes, and finding those that they leave behind."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support.helpers import Outcome

EMBBENCH = (sys.executable, "-m", "embbench")


def start(folder, *command, **options):
    """Everything that it starts inherits the mark."""
    environment = os.environ | {"TEST_MARK": str(folder)} | options.pop("env", {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen(
        list(map(str, command)), cwd=folder, env=environment, text=True, **streams
    )


def finish(process):
    out, err = process.communicate(timeout=240)
    return Outcome(process.returncode, out, err)


def marked(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if os.fsencode(f"TEST_MARK={folder}") in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result

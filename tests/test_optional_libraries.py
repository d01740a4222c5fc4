"""The tests themselves, where FBGEMM and TorchRec are not installed."""

import re
import subprocess
import sys
from pathlib import Path

WITHOUT_THEM = """
import contextlib, multiprocessing, sys
sys.modules.update(fbgemm_gpu=None, torchrec=None)

import pytest
from tests.support import warm_start

with contextlib.suppress(EOFError):
    warm_start.serve(multiprocessing.Pipe()[0])
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


def test_what_needs_them_is_skipped_and_the_rest_runs():
    chosen = (
        "tests/backends/test_fbgemm_adam.py",  # imports it at the top
        "tests/backends/test_equal_work.py",  # loads a backend that does
        "tests/cli/test_fbgemm_fronts.py",  # runs it in workers
        "-k=adam or (test_adagrad and sum and fp32) or defaults",
    )
    command = [sys.executable, "-c", WITHOUT_THEM, *chosen]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\b2 passed, 3 skipped\b", done.stdout), done.stdout

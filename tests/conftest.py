import gc
import os
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from embbench.cli.main import invoke
from embbench.launch import fork_server
from tests.support.helpers import Outcome
from tests.support.simulated_gpu import gpu  # noqa: F401  # a fixture
from tests.support.warm_start import WarmStarter

pytest_plugins = ["tests.support.libraries"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported


def pytest_collection_finish():
    """With torch imported, each full garbage collection would take a fifth of a second."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    # Workers find the tests' own backends, and `python -m embbench` finds this checkout.
    paths = [
        str(Path(__file__).parent / "support"),
        str(Path(__file__).parents[1]),
        os.environ.get("PYTHONPATH"),
    ]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))


@pytest.fixture(scope="session")
def warm_starter():
    with closing(WarmStarter(fork_server.worker_environment(threads=1))) as starter:
        yield starter


@pytest.fixture(autouse=True)
def warm_fork_servers(request, monkeypatch, warm_starter):
    # On a GPU, importing FBGEMM starts the driver, which a forked process cannot use.
    if not (request.node.get_closest_marker("cold_start") or HAS_GPU):
        monkeypatch.setattr(fork_server, "subprocess", warm_starter)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = invoke([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return run

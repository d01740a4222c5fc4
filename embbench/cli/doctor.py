from dataclasses import dataclass

import click

from embbench.backends.registry import known_backends
from embbench.cli import exits, options
from embbench.cli.output import Printable, emit
from embbench.launch.fork_server import Server
from embbench.launch.workers import WorkerError
from embbench.render.blocks import Block, Text
from embbench.runner.planning import find_device, survey_backend
from embbench.system.installation import Diagnosis, Installation, diagnose, installed_wheels


@dataclass(frozen=True)
class Checkup:
    device: str
    versions: dict[str, str]
    backends: dict[str, str | None]  # why each does not load, or None
    problem: Diagnosis | None


@click.command("doctor")
@options.format_option("table", "json", "markdown")
def command(output_format: str) -> int:
    """Check the installation, and give the command that mends it. Exits with 1 if FBGEMM needs mending."""
    checkup = _examine()
    emit(Printable(checkup, lambda: _view(checkup), list), output_format)
    return exits.FAILED if checkup.problem else exits.OK


def _examine() -> Checkup:
    errors: dict[str, str | None] = {}
    with Server(threads=1) as server:
        device = find_device(server, "auto")
        versions = dict(device.versions)
        for name, entry in known_backends().items():
            try:
                versions |= survey_backend(server, entry.target, [], device).versions
                errors[name] = None
            except WorkerError as error:
                is_absent = "No module named 'triton'" in str(error)
                errors[name] = (
                    "Triton is not installed; only this backend needs it"
                    if is_absent
                    else str(error)
                )
    wheels = installed_wheels()
    problem = diagnose(
        Installation(versions["torch"], wheels, device.gpu is not None, errors["fbgemm"])
    )
    return Checkup(f"{device.device} ({device.why})", versions | wheels, errors, problem)


def _view(checkup: Checkup) -> list[Block]:
    blocks: list[Block] = [
        Text(f"Device: {checkup.device}"),
        Text(
            "Installed: "
            + ", ".join(f"{name} {version}" for name, version in checkup.versions.items())
        ),
    ]
    for name, error in checkup.backends.items():
        blocks.append(
            Text(f"Backend {name}: {error}", "warning")
            if error
            else Text(f"Backend {name}: loads", "good")
        )
    if checkup.problem is None:
        return [*blocks, Text("Nothing to mend.", "good")]
    problem = checkup.problem
    return [
        *blocks,
        Text(f"Problem ({problem.kind}): {problem.problem}. To mend it:", "bad"),
        Text(problem.remedy, "strong"),
    ]

"""`doctor`: loads every backend, and diagnoses what is wrong with the installation."""

from dataclasses import dataclass
from functools import partial

from embbench import exits
from embbench.backends.registry import known_backends
from embbench.commands.answers import Answer, Front
from embbench.launch.workers import CALL_FAILURES, remote, start_client
from embbench.render.blocks import Text, View
from embbench.runner.readiness import SURVEY_TIMEOUT_S, installation, look_for_device
from embbench.system.installation import Diagnosis, diagnose, diagnose_toolchain


@dataclass(frozen=True)
class Checkup:
    device: str
    versions: dict[str, str]
    backends: dict[str, str | None]  # why each does not load, or None
    problems: list[Diagnosis]


def doctor(front: Front) -> int:
    errors: dict[str, str | None] = {}
    with start_client(threads=1) as client:
        device = look_for_device(client, "auto")
        versions = dict(device.versions)
        for name, entry in known_backends().items():
            try:
                survey = client.call(
                    SURVEY_TIMEOUT_S, remote.survey.survey_backend, entry.target, []
                )
            except CALL_FAILURES as error:
                errors[name] = str(error)
            else:
                errors[name] = None
                versions |= survey.versions
    installed = installation(device, errors["fbgemm"])
    needs_compiler = device.gpu and not errors["triton"]
    problems = [diagnose(installed), diagnose_toolchain() if needs_compiler else None]
    checkup = Checkup(
        f"{device.device} ({device.why})",
        versions | installed.wheels,
        errors,
        list(filter(None, problems)),
    )
    front.deliver(Answer(checkup, partial(_view, checkup)))
    return exits.FAILED if checkup.problems else exits.OK


def _view(checkup: Checkup) -> View:
    installed = ", ".join(f"{name} {version}" for name, version in checkup.versions.items())
    lines = [Text(f"Device: {checkup.device}"), Text(f"Installed: {installed}")]
    for name, error in checkup.backends.items():
        state = f"does not load: {error}" if error else "loads"
        lines.append(Text(f"Backend {name} {state}", "warning" if error else "good"))
    if not checkup.problems:
        where = " in embbench's own installation" if any(checkup.backends.values()) else ""
        lines.append(Text(f"Nothing to fix{where}.", "good"))
    for problem in checkup.problems:
        lines.append(Text(f"Problem ({problem.kind}): {problem.problem}. To fix it:", "bad"))
        is_sentence = problem.remedy.endswith(".")
        lines.append(Text(problem.remedy, "strong" if is_sentence else "command"))
    return View(lines)

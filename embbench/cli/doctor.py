from embbench import exits
from embbench.cli import options
from embbench.cli.output import emit
from embbench.commands.doctor import Checkup, examine
from embbench.render.blocks import Block, Text
from embbench.render.view import View


@options.command("doctor", "")
@options.format_option(("table", "json", "markdown"))
def command(format: str) -> int:
    """Check the installation, and give the command that fixes it. Exits with 1 if one is needed."""
    checkup = examine()
    emit(options.OutputOptions(format), checkup, lambda: View(_view(checkup)))
    return exits.FAILED if checkup.problems else exits.OK


def _view(checkup: Checkup) -> list[Block]:
    installed = ", ".join(f"{name} {version}" for name, version in checkup.versions.items())
    blocks: list[Block] = [Text(f"Device: {checkup.device}"), Text(f"Installed: {installed}")]
    for name, error in checkup.backends.items():
        blocks.append(Text(f"Backend {name}: {error or 'loads'}", "warning" if error else "good"))
    if not checkup.problems:
        where = " in embbench's own installation" if any(checkup.backends.values()) else ""
        blocks.append(Text(f"Nothing to fix{where}.", "good"))
    for problem in checkup.problems:
        blocks.append(Text(f"Problem ({problem.kind}): {problem.problem}. To fix it:", "bad"))
        is_sentence = problem.remedy.endswith(".")
        blocks.append(Text(problem.remedy, "strong" if is_sentence else "command"))
    return blocks

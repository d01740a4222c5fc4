from embbench.backends.registry import known_backends
from embbench.cli import options
from embbench.cli.output import emit
from embbench.render.blocks import Table, label_column
from embbench.render.view import View
from embbench.workload.presets import PRESETS


@options.command("list", "--format json")
@options.format_option()
def command(format: str) -> None:
    """List the presets and backends."""
    kinds = {
        "presets": {name: preset.description for name, preset in PRESETS.items()},
        "backends": {name: entry.description for name, entry in known_backends().items()},
    }
    data = {
        kind: [{"name": n, "description": text} for n, text in items.items()]
        for kind, items in kinds.items()
    }
    blocks = [
        Table(
            kind.title(),
            [label_column("name"), label_column("what it is")],
            [[name, text] for name, text in items.items()],
        )
        for kind, items in kinds.items()
    ]
    rows = [
        {"kind": kind.removesuffix("s"), **item} for kind, items in data.items() for item in items
    ]
    emit(options.OutputOptions(format), data, lambda: View(blocks), lambda: rows)

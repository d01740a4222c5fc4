"""The WORKLOAD arguments and flags, as checked workloads."""

from collections import Counter
from collections.abc import Sequence

from embbench.cli.options import Flags
from embbench.errors import UserError, suggestion
from embbench.workload.build import Fields, build, override, parse_fields
from embbench.workload.presets import DEFAULT_PRESET, PRESETS
from embbench.workload.spec import SETTINGS, Workload


def load_workloads(names: Sequence[str], flags: Flags) -> list[Workload]:
    changes = parse_fields({name: flags.get(name) for name in SETTINGS}, as_flags=True)
    is_ad_hoc = not names and ("batch_sizes" in changes or "features" in changes)
    bases = [{}] if is_ad_hoc else [_preset(name) for name in names or [DEFAULT_PRESET]]
    workloads = [build(override(base, changes)) for base in bases]
    name, count = Counter(workload.name for workload in workloads).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} workloads are named {name!r}; each needs a name of its own")
    return workloads


def _preset(name: str) -> Fields:
    if name not in PRESETS:
        raise UserError(f"WORKLOAD: {name!r} is not a preset. {suggestion(name, PRESETS)}")
    return parse_fields(PRESETS[name].fields | {"name": name})

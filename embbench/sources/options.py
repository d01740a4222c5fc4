"""Which workloads are asked for. It imports no reader, since --help reads these declarations."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from embbench.errors import UserError
from embbench.options import option
from embbench.workload.sweeps import sweep_texts
from embbench.workload.values import boolean


@dataclass(frozen=True)
class Reading:
    """How logs and tables are read."""

    match: str | None = option(
        None,
        lambda regex: str(getattr(regex, "pattern", regex)),
        "Read only the lines of a log that match. Groups named step and rank say where those are.",
        "REGEX",
    )
    restarted: bool = option(
        False, boolean, "Where a log or table has differing copies of a step, the last one counts."
    )

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        try:
            return re.compile(self.match or "")
        except (re.error, OverflowError) as error:
            raise UserError(f"--match: {self.match!r} is no regular expression: {error}") from None

    def narrowed(self, *patterns: str) -> str:
        """The flag that reads only the lines which also match these, as it is typed."""
        every = [self.match, *patterns] if self.match else patterns
        together = "^" + "".join(f"(?=.*?(?:{pattern}))" for pattern in every)
        return f"--match {shlex.quote(together if len(every) > 1 else every[0])}"


@dataclass(frozen=True)
class WorkloadOptions:
    sources: Sequence[str] = ()  # presets and files
    overrides: Mapping[str, object] = field(default_factory=dict)  # by workload field
    sweeps: Sequence[str] = option(
        (),
        lambda sweeps: tuple(chain(*map(sweep_texts, sweeps))),
        "Try several values of a workload flag, such as dim=32,64, in every combination.",
        "FIELD=A,B",
        keyword="sweep",
        repeatable=True,
    )
    plan: str | None = option(
        None,
        str,
        "How to place the tables on the ranks. balanced and column-wise even out the bytes that "
        "each rank moves, row-wise splits every table over all ranks, and captured is what a "
        "captured job ran under.",
        "balanced|round-robin|column-wise|row-wise|captured|FILE",
    )
    reading: Reading = Reading()

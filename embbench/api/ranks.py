"""`dist` from Python. It forks its ranks, which is safe only in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from embbench import exits
from embbench.commands.options import DistOptions
from embbench.errors import UserError
from embbench.options import OptionGroup, flag_of, repeated
from embbench.report.reading import decode_report
from embbench.report.records import Report
from embbench.sources.load import WorkloadOptions
from embbench.system import scratch
from embbench.workload.build import parse_fields
from embbench.workload.values import plain


def run_on_ranks(workloads: WorkloadOptions, options: DistOptions, output: str | None) -> Report:
    with scratch.folder() as folder:
        flags = [*_workload_flags(workloads, folder), *_option_flags(options)]
        flags += ["--format=json", f"--output={output or Path(folder, 'report.json')}"]
        done = subprocess.run(
            [sys.executable, "-m", "embbench", "dist", *flags, "--", *workloads.sources],
            # So that the ranks find the backends that the caller finds.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            text=True,
        )
    if options.measuring.verbose:
        sys.stderr.write(done.stderr)
    if done.returncode not in (exits.OK, exits.FAILED) or not done.stdout:
        raise UserError(done.stderr.strip().rpartition("Error: ")[2])
    return decode_report(done.stdout)


def _workload_flags(workloads: WorkloadOptions, folder: Path) -> Iterator[str]:
    for name, value in workloads.overrides.items():
        if name == "batch_sizes" and not isinstance(value, str):  # too long for a command line
            sizes = folder / "sizes.json"
            sizes.write_text(json.dumps(_as_lists(value)))
            value = sizes
        elif not isinstance(value, str):
            parse_fields({name: value})  # a huge array is refused before it is spelled out
        if isinstance(value, bool):
            yield flag_of(name if value else f"no_{name}")
        else:
            yield f"{flag_of(name)}={','.join(map(str, repeated(plain(value))))}"
    yield from (f"--sweep={sweep}" for sweep in workloads.sweeps)
    if workloads.plan:
        yield f"--plan={workloads.plan}"
    if workloads.reading.match is not None:
        yield f"--match={workloads.reading.match}"
    if workloads.reading.restarted:
        yield "--restarted"


def _as_lists(batch_sizes: object) -> object:
    """One matrix, or a matrix for each step of a job."""
    fields = parse_fields({"batch_sizes": batch_sizes})
    return fields["step_sizes"].sizes.tolist() if "step_sizes" in fields else fields["batch_sizes"]


def _option_flags(options: DistOptions) -> Iterator[str]:
    for keyword, (_, value) in OptionGroup(options, "", without=("case",)).declared().items():
        if value is True:
            yield flag_of(keyword)
        elif value is not False:
            yield from (f"{flag_of(keyword)}={item}" for item in repeated(value))

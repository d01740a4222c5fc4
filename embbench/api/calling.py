"""Runs a command for the Python API: silently, and with a result in place of an exit code."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embbench import exits
from embbench.commands import catalog
from embbench.commands.answers import Front
from embbench.errors import UserError, suggestion
from embbench.options import repeated
from embbench.system import scratch
from embbench.workload.build import parse_fields
from embbench.workload.spec import FIELDS


def call(
    command: catalog.Command,
    workloads: Sequence[object],
    keywords: dict[str, Any],
    **arguments: object,
) -> Any:
    known = command.keywords()
    if command.sources:
        known += ["output", *FIELDS, *command.sources.declared()]
    for name in keywords:
        if name not in known:
            raise UserError(f"{name!r} is not a keyword here. {suggestion(name, known)}")
    sources = [str(source) for given in workloads for source in repeated(given)]
    parsed = command.parse(sources, keywords | arguments)
    output = keywords.get("output")
    front = Front(output=output and os.fspath(output))
    if command is catalog.dist:
        return _result_of_dist(front, *parsed)
    return _result_of(command, front, *parsed)


def _result_of(command: catalog.Command, front: Front, *parsed: object) -> Any:
    if command.run(front, *parsed) == exits.INTERRUPTED:
        raise KeyboardInterrupt
    if front.result is None:
        raise UserError(front.error)
    return front.result


def _result_of_dist(front: Front, sources: Any, options: object) -> Any:
    """`dist` forks its ranks, which is safe only in a process of its own: this file, as a script.

    One file takes the options there, and brings back the result or the exception.
    """
    # An array is parsed here, so that a huge one is refused before it is copied.
    values = {
        name: value for name, value in sources.overrides.items() if not isinstance(value, str)
    }
    sources = replace(sources, overrides=sources.overrides | parse_fields(values, as_flags=True))
    variables = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # to find the same backends
        "OPENBLAS_NUM_THREADS": "1",
    }
    with scratch.folder() as folder:
        letter = folder / "letter.pickle"
        letter.write_bytes(pickle.dumps((front, sources, options)))
        script = [sys.executable, "-m", __name__, str(letter)]
        rank = subprocess.Popen(script, env=os.environ | variables, stdout=subprocess.DEVNULL)
        try:
            code = rank.wait()
        finally:  # after an interruption, it saves what it has and stops the other ranks
            rank.send_signal(signal.SIGINT)
            rank.wait()
        if code:
            raise UserError(f"the process of rank 0 ended with the exit code {code}")
        reply = pickle.loads(letter.read_bytes())
    if isinstance(reply, BaseException):
        raise reply
    return reply


def _reply_to(letter: Path) -> None:
    try:
        reply = _result_of(catalog.dist, *pickle.loads(letter.read_bytes()))
    except (UserError, OSError, KeyboardInterrupt) as error:
        reply = error
    letter.write_bytes(pickle.dumps(reply))


if __name__ == "__main__":
    _reply_to(Path(sys.argv[1]))

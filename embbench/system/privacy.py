"""Keeps secrets, the user's name and their home folder out of reports."""

import getpass
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from embbench.report.records import Report, WorkloadRecord

T = TypeVar("T")
HIDDEN = "(set)"  # in place of a variable's value
_SECRET = "(secret)"
_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTH|_KEY|APIKEY|_PWD?$|(^|_)(PASS|PIN)$",
    re.IGNORECASE,
)
_PLAIN_VALUE = re.compile(
    r"[0-9.,-]{0,12}|true|false|on|off|yes|no|[A-Za-z][A-Za-z0-9_]{0,7}", re.IGNORECASE
)
_LOGIN_IN_A_URL = re.compile(r"(?<=://)[^\s/@]+(?=@)")
_SHORTEST_SECRET = 8  # a shorter value would match ordinary words and numbers
_hidden_values: ContextVar[tuple[str, ...]] = ContextVar("hidden_values", default=())
# The paths that reports leave out, by what stands for them there. The command that was given a path
# prints it in the line that runs a case again.
withheld_paths: dict[str, str] = {}


def switches(changed: Mapping[str, str] | None = None) -> dict[str, str]:
    """The FBGEMM_* variables, and any `changed` for one side of an `ab`."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("FBGEMM_")}
    variables.update(changed or {})
    return {name: shown_value(name, value) for name, value in sorted(variables.items())}


def shown_value(name: str, value: str) -> str:
    """The value as a report shows it. Anything but a number or a short word is hidden, since it may
    be a path or a secret.
    """
    is_plain = _PLAIN_VALUE.fullmatch(value) and not _SECRET_NAME.search(name)
    return value if is_plain and scrub(value) == value else HIDDEN


@contextmanager
def hiding(variables: list[tuple[str, str]]) -> Iterator[None]:
    """Hide these values while workers run with them, since their errors may quote them."""
    values = tuple(value for name, value in variables if shown_value(name, value) == HIDDEN)
    token = _hidden_values.set(values)
    try:
        yield
    finally:
        _hidden_values.reset(token)


def scrub(text: str) -> str:
    """A message as a report may hold it."""
    return _scrubber(_hidden_values.get())(text)


def scrubbed(report: Report) -> Report:
    """The report with every text in it scrubbed, wherever that came from."""
    # A hidden value may well be a name of the run, so it is looked for only in workers' messages.
    cases = [replace(case, reason=case.reason and scrub(case.reason)) for case in report.cases]
    return replace(with_texts_scrubbed(replace(report, cases=cases)), format=report.format)


def with_texts_scrubbed(record: T) -> T:
    clean: T = _each_text(record, _scrubber(()))
    return clean


def _scrubber(hidden_values: tuple[str, ...]) -> Callable[[str], str]:
    secrets = [
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    for value in hidden_values:  # an error may quote only the password in an address
        passwords = [login.rpartition(":")[2] for login in _LOGIN_IN_A_URL.findall(value)]
        secrets += [secret for secret in (value, *passwords) if len(secret) > 3]
    secrets.sort(key=len, reverse=True)
    rules = [(_LOGIN_IN_A_URL, _SECRET)]
    if len(home := os.path.expanduser("~").rstrip("/")) > 1:
        rules.append((re.compile(rf"(?<![\w\]]){re.escape(home)}\b"), "~"))
    with suppress(KeyError, OSError):  # only within a path, since a case's id has slashes too
        user = re.escape(getpass.getuser())
        rules.append((re.compile(rf"(?<![\w\]/])(/(?:[^\s/]*/)*?){user}\b"), r"\1USER"))

    def scrub_text(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, _SECRET)
        for pattern, replacement in rules if "/" in text else ():
            text = pattern.sub(replacement, text)
        return text

    return scrub_text


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return type(value)(_each_text(item, change) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        each = {item.name: _each_text(getattr(value, item.name), change) for item in fields(value)}
        return replace(value, **each)
    return value


def without_paths(record: WorkloadRecord) -> WorkloadRecord:
    """Makes a trace's path relative if it lies in the current folder."""
    if "trace" not in record.spec:
        return record
    relative = os.path.relpath(record.spec["trace"])
    path = os.path.abspath(relative) if relative.startswith("..") else relative
    return replace(record, spec=record.spec | {"trace": path})

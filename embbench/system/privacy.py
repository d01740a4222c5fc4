"""Keeps secrets, the user's name and their home folder out of reports."""

import getpass
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from embbench.report.records import WorkloadRecord

HIDDEN = "(set)"  # in place of a variable's value
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_KEY|APIKEY", re.IGNORECASE)
_PLAIN_VALUE = re.compile(
    r"[0-9.,-]{0,12}|true|false|on|off|yes|no|[A-Za-z][A-Za-z0-9_]{0,7}", re.IGNORECASE
)


def switches(changed: Mapping[str, str] | None = None) -> dict[str, str]:
    """The FBGEMM_* variables, and any `changed` for one side of an `ab`."""
    found = {name: value for name, value in os.environ.items() if name.startswith("FBGEMM_")}
    found.update(changed or {})
    # More than a number or a short word may be a path or a secret.
    return {
        name: unless_secret(name, value) if _PLAIN_VALUE.fullmatch(value) else HIDDEN
        for name, value in sorted(found.items())
    }


def unless_secret(name: str, value: str) -> str:
    return HIDDEN if _SECRET_NAME.search(name) else scrub(value)


def scrub(text: str) -> str:
    """An error message as a report may hold it."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, "(secret)")
    home = os.path.expanduser("~")
    if len(home) > 1:
        text = re.sub(re.escape(home) + r"\b", "~", text)
    with suppress(KeyError, OSError):
        text = re.sub(rf"(?<=/){re.escape(getpass.getuser())}\b", "USER", text)
    return text


def without_paths(record: WorkloadRecord) -> WorkloadRecord:
    """Makes a trace's path relative if it lies in the current folder, else scrubs it."""
    if "trace" not in record.spec:
        return record
    relative = os.path.relpath(record.spec["trace"])
    path = os.path.abspath(relative) if relative.startswith("..") else relative
    return replace(record, spec=record.spec | {"trace": scrub(path)})

"""Keeps secrets, and the names of hosts and users, out of reports.

Names and data are stored as they are. Only two kinds of text are changed: a path, which may say
who ran what where, and a message from a kernel or a tool, which may quote a secret as well.
"""

import getpass
import os
import re
import shlex
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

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
_NOBODY_IN_PARTICULAR = ("root", "user", "localhost")
# Libraries that put the job's host into a file's name: glog, with the user, and torch's profiler.
_GLOG_ENDING = re.compile(r"\..+\.log\.(INFO|WARNING|ERROR|FATAL)\.\d{8}-\d{6}\.\d+")
_PROFILER_BEGINNING = re.compile(r"^[\w.-]+_\d+(?=\.\d{13,}\.pt\.trace\.json)")
_FILE_NAME = re.compile(r"[\w.-]+\.[A-Za-z][\w.-]*")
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
    return value if is_plain and _without_identity(value) == value else HIDDEN


@contextmanager
def hiding(variables: list[tuple[str, str]]) -> Iterator[None]:
    """Hide these values while workers run with them, since their errors may quote them."""
    values = tuple(value for name, value in variables if shown_value(name, value) == HIDDEN)
    token = _hidden_values.set(values)
    try:
        yield
    finally:
        _hidden_values.reset(token)


def scrub(message: str) -> str:
    """A kernel's or a tool's message, as a report may hold it."""
    secrets = [
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    for value in _hidden_values.get():  # an error may quote only the password in an address
        passwords = [login.rpartition(":")[2] for login in _LOGIN_IN_A_URL.findall(value)]
        secrets += [secret for secret in (value, *passwords) if len(secret) > 3]
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, _SECRET)
    message = _FILE_NAME.sub(lambda name: file_name(name[0]), without_folders_of_user(message))
    return _without_word(message, _identity()["HOST"], "HOST")


def without_folders_of_user(text: str) -> str:
    """For a label that may be a path."""
    text = _LOGIN_IN_A_URL.sub(_SECRET, text)
    if len(home := os.path.expanduser("~").rstrip("/")) > 1:
        text = re.sub(rf"(?<![\w\]]){re.escape(home)}\b", "~", text)
    if user := re.escape(_identity()["USER"]):  # only in a path, since a case's id has slashes too
        text = re.sub(rf"(?<![\w\]/])(/(?:[^\s/]*/)*?){user}\b", r"\1USER", text)
    return text


def file_name(name: str) -> str:
    """A file's name, as a workload may be named after it."""
    name = _PROFILER_BEGINNING.sub("profile", _GLOG_ENDING.sub(".log", name))
    return _without_identity(name)


def stored_path(path: str) -> str:
    """Relative if it lies in the current folder. `places_of` leads back to it."""
    relative = os.path.relpath(path)
    shown = os.path.abspath(path) if relative.startswith("..") else relative
    return _without_identity(without_folders_of_user(shown))


def places_of(stored: str, report_folder: Path) -> Iterator[Path]:
    """Where to look for a file that a report names. The two may have been moved together."""
    identity = _identity()
    for text in (stored, re.sub("USER|HOST", lambda word: identity[word[0]], stored)):
        path = Path(os.path.expanduser(text))
        yield from (path, report_folder / path, report_folder / path.name)


def _identity() -> dict[str, str]:
    identity = {"HOST": socket.gethostname().partition(".")[0], "USER": ""}
    with suppress(KeyError, OSError):  # a container's user may have no name
        identity["USER"] = getpass.getuser()
    return identity


def _without_identity(text: str) -> str:
    for placeholder, word in _identity().items():
        text = _without_word(text, word, placeholder)
    return text


def _without_word(text: str, word: str, placeholder: str) -> str:
    if not word or word in _NOBODY_IN_PARTICULAR:
        return text
    return re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", placeholder, text)


def shell_line(words: Iterable[str]) -> str:
    """The home folder is left to the shell, since the line may end up in a public summary."""
    home = os.path.expanduser("~/")
    words = (word if home == "/" else re.sub(f"^{re.escape(home)}", "~/", word) for word in words)
    return " ".join(
        f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word)
        for word in words
    )

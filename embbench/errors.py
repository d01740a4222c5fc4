"""The errors whose messages are written for users, and parts of those messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Bad usage or bad input. The CLI prints the message and exits with 2."""


class UnfairKernelError(Exception):
    """A kernel does something that leaves it without a time. It fails its case."""


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put the name of a file, flag or cell in front of any UserError raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    known = list(known)
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    nearest = [by_lower[name] for name in close] or [
        name for name in known if word and word in name
    ]
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known[:40])}."


def brief(value: object) -> str:
    """A value as a message quotes it."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."

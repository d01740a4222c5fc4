"""Keeps a user's names from being taken for commands by the CI system that reads a log.

GitHub Actions obeys a line that starts with `::`, and `##[` anywhere in one. Azure obeys `##vso[`.
"""

import re

_LINE_COMMAND = re.compile(r"^([^\S\n]*)(?=::)", re.MULTILINE)
_INLINE_COMMAND = re.compile(r"##(?=(vso)?\[)")
# The second # in a way that the format's reader takes for the same character.
_ESCAPED_HASH = {"json": r"\u0023", "html": "&#35;"}


def inert(text: str, output_format: str = "table") -> str:
    escaped = "#" + _ESCAPED_HASH.get(output_format, r"\#")
    return _INLINE_COMMAND.sub(lambda _: escaped, _LINE_COMMAND.sub(r"\1\\", text))

"""The ways in which programs print a matrix, and what launchers put before each of its lines."""

import re

_CALL = r"(?:[\w.]*(?:tensor|array)\(\s*)?"
# A traceback quotes code such as `[[size] for size in sizes]`, which holds no sizes.
_CODE = r"[\[ ]+(?!nan|inf|np\.|tensor|array)[a-z_]"
_STARTS = rf"""(?!{_CODE})(?=\[|None|null|\([(\[]\d|{{["'][^"']*["']: *\[)"""
_VALUE = rf"""(?:\(\))?["']?(?:\s*[=:]\s*$|[\s=:]+["']?{_CALL}{_STARTS})"""
# A pattern that starts with plain text is searched for many times faster than one that does not.
KEY = re.compile(
    rf"_per_rank(?:(?<=batch_size_per_feature_per_rank)|(?<=stride_per_key_per_rank)){_VALUE}",
    re.MULTILINE,
)
JSON_KEY = re.compile(rf'"batch_sizes":\s*{_STARTS}')

_WRITER = (
    r"\[[a-z_]+\d+\]:?|\d{1,5}:(?= |$)"  # torchrun and srun
    r"|(?:\w+/\d+ )?\[\d+\]:|\[\d+,\d+\]<std\w+>:"  # TorchX and mpirun
    r"|\(\w+ pid=\d+[^)]*\)|[a-z][\w-]*-\d+ +\|"  # Ray and Docker Compose
)
_TIME = (
    r"\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?"
    r"(?: std(?:out|err) F)?|[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\]"
)
_PREFIX = re.compile(rf"(?:\s*(?:(?P<writer>{_WRITER})|{_TIME}))*\s*{_CALL}")
_NUMBER_IN_BRACKETS = re.compile(r"\[\d+(?:/\d+)?\]")

_NAMED_ROW = re.compile(r"""("[^"]*"|'[^']*'): *(\[[^\]]*\])""")
_WRAPPED = re.compile(r"(?:np\.\w+|tensor|array)\(([^()a-z]*)(?:, \w+=[^()]*)?\)")
_TUPLES = re.compile(r"[\d\[\](), ]*[\])]")
_AS_BRACKETS = str.maketrans("()", "[]")


def prefix(line: str) -> re.Match[str]:
    """Its group `writer` tells one process's lines from another's."""
    match = _PREFIX.match(line)
    assert match, "the pattern matches nothing too"
    return match


def process_tag(line: str) -> str | None:
    """What starts the line, if that may stand for a process."""
    start = prefix(line)
    bare = _NUMBER_IN_BRACKETS.match(line, start.end())
    return bare[0] if bare else start["writer"]


def as_lists(text: str) -> str:
    """`text` starts with a matrix, which may be a dict of rows, or hold tuples or wrapped items."""
    if text.startswith(("None", "null")):
        return "[]" + text[4:]
    if text.startswith("{"):
        named, is_closed, rest = text.partition("}")
        if is_closed and not _NAMED_ROW.sub("", named).strip("{, "):
            names, rows = map(", ".join, zip(*_NAMED_ROW.findall(named), strict=True))
            return f"[{rows}] keys=[{names}]{rest}"
    if text.startswith(("[(", "(")) and (tuples := _TUPLES.match(text)):
        return tuples[0].translate(_AS_BRACKETS) + text[tuples.end() :]
    return _WRAPPED.sub(r"\1", text) if text.lstrip("[")[:1].isalpha() else text

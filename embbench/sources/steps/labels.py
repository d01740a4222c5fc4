"""What a log says around a matrix: its step, its rank and its features' names."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from embbench.workload.values import distinct_names

_NAMES = re.compile(
    r"""\b(?:keys|feature_names|features(?=\W+["']\w))(?:\(\))?["']?\s*[=:]\s*[\[(]"""
    r"""((?:'[^']*'|"[^"]*"|[^\])])*+)[\])]"""
)
# A word and the whole number after it, which may be out of a total: `step 17/200`, `"rank": 1`.
# A time, as in `step: 35 ms`, is no label. Neither is the line in a logger's `module:step:88`.
_NUMBERED = re.compile(
    r"(?<![a-z_/])(?!(?<=[a-z_]:)\w+:\d)((?:(?:global|local|node|per)[ -])?[a-z_/]++)"
    r"""["']?[\s=:#]*+["'\[]?\s*+(\d{1,3}(?:,\d{3})+|\d{1,15})(?:\.0+)?"""
    r"(?!\w|\.\d| (?:[mu]?s|sec)\b(?![=:]))(?:/(\d{1,9}))?"
)
# Where a line has several of these words, the earliest in the list counts.
_STEP_WORDS = (
    *("globalstep", "trainglobalstep", "trainerglobalstep", "step", "trainstep", "trainingstep"),
    *("stepidx", "stepid", "stepnum", "iteration", "iter", "batchidx"),
)
_RANK_WORDS = ("globalrank", "worldrank", "rank", "rankid")
_PROCESS = "default|trainer|worker|process|gpu"
# As srun, torchrun, TorchX and mpirun tag a line, or as a program does: `1:`, `[default1]:`,
# `[1]:`, `[1,1]<stdout>:`, `[GPU 1]`.
_LAUNCHERS_TAG = re.compile(
    rf"^\s*(\d{{1,5}}): |(?:^|\[)(?:{_PROCESS}|r) ?(\d{{1,5}})[\]: ]"
    r"|(?:^|(?<=\d) )\[(\d{1,5})\]:|\[\d+,(\d{1,5})\]<std"
)
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!node_)rank[_.=-]?(\d{1,9})(?!\d)")
_PROCESS_IN_NAME = re.compile(rf"(?<![a-z])(?:{_PROCESS})[_.=-]?(\d{{1,9}})(?!\d)")


class Labels(NamedTuple):
    step: int | None
    epoch: int | None
    rank: int | None
    world_size: int  # 0 where the line does not say
    names: tuple[str, ...]


def read_labels(text: str, files_rank: int | None) -> Labels:
    """`text` is a line without its matrix. A launcher's number may be a rank on one host only."""
    names: tuple[str, ...] = ()
    if ("keys" in text or "feature" in text) and (listed := _NAMES.search(text)):
        names, text = _names(listed[1]), text.replace(listed[0], " ")
    text = text.lower()
    numbers: dict[str, int] = {}
    for word, digits, total in _NUMBERED.findall(text):
        word = _letters(word)
        # A line starts with its own labels. "Next checkpoint at step 100" comes later.
        numbers.setdefault(word, int(digits.replace(",", "")))
        if total and word in _RANK_WORDS:
            numbers.setdefault("worldsize", int(total))
    rank = _first(numbers, _RANK_WORDS, files_rank)
    if rank is None:
        tag = _LAUNCHERS_TAG.search(text)
        rank = int("".join(tag.groups(""))) if tag else numbers.get("localrank")
    step = _first(numbers, _STEP_WORDS, None)
    return Labels(step, numbers.get("epoch"), rank, numbers.get("worldsize", 0), names)


def rank_in_path(path: Path) -> int | None:
    """As in rank3.log, worker3.log, 3.log, rank_3/train.log, and torchrun's 3/stdout.log."""
    name, folder = path.name.lower(), path.absolute().parent.name.lower()
    bare = folder if name.startswith(("stdout", "stderr")) else name.partition(".")[0]
    match = (
        _RANK_IN_NAME.search(name)
        or _RANK_IN_NAME.fullmatch(folder)
        or _PROCESS_IN_NAME.search(name)
        or _PROCESS_IN_NAME.fullmatch(folder)
        or re.fullmatch(r"r?(\d{1,4})", bare)
    )
    return int(match[1]) if match else None


def _first(numbers: dict[str, int], words: tuple[str, ...], default: int | None) -> int | None:
    for word in words:
        if word in numbers:
            return numbers[word]
    return default


@lru_cache(maxsize=1024)
def _letters(word: str) -> str:
    return re.sub(r"[^a-z]", "", word)


@lru_cache(maxsize=1024)
def _names(listed: str) -> tuple[str, ...]:
    quoted_or_bare = re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", listed)
    names = ["".join(groups) for groups in quoted_or_bare]
    with suppress(ValueError):  # JSON escapes letters that are not ASCII
        names = list(map(str, json.loads(f"[{listed}]")))
    return tuple(distinct_names(names))

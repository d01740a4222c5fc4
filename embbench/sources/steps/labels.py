"""What a log says around a matrix: its step, its rank and its features' names."""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from embbench.workload.values import distinct_names

_NAMES = re.compile(r"""\b(?:keys|feature_names)(?:\(\))?["']?\s*[=:]\s*\[([^\]]*)\]""")
# A word and the whole number after it, which may be out of a total: `step 17/200`, `"rank": 1`.
_NUMBERED = re.compile(
    r"""(?<![a-z_/])((?:global |local |node |per )?[a-z_/]++)["']?[\s=:#]*+["'\[]?\s*+"""
    r"(\d{1,3}(?:,\d{3})+|\d{1,15})(?:\.0+)?(?!\w|\.\d)(?:/(\d{1,9}))?"
)
# Where a line has several of these words, the earliest in the list counts.
_STEP_WORDS = (
    *("global_step", "global step", "train/global_step", "step", "train_step", "train/step"),
    *("_step", "iteration", "iter", "batch_idx"),
)
_RANK_WORDS = ("global_rank", "global rank", "rank")
_LOCAL_RANK_WORDS = ("default", "local_rank", "local rank")
_SRUN_TASK = re.compile(r"\s*(\d{1,5}): ")
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!node_)(?:rank|worker|gpu)[_.=-]?(\d{1,9})(?!\d)")


class Labels(NamedTuple):
    step: int | None
    epoch: int
    rank: int | None
    world_size: int  # 0 where the line does not say
    names: tuple[str, ...]


def read_labels(text: str, files_rank: int | None) -> Labels:
    """`text` is a line without its matrix. A launcher's number may be a rank on one host only."""
    names: tuple[str, ...] = ()
    if ("keys" in text or "_names" in text) and (listed := _NAMES.search(text)):
        names, text = _names(listed[1]), text.replace(listed[0], " ")
    numbered = _NUMBERED.findall(text.lower())
    numbers = {word: int(digits.replace(",", "")) for word, digits, _ in numbered}
    rank = _first(numbers, _RANK_WORDS, files_rank)
    if rank is None:
        task = _SRUN_TASK.match(text)
        rank = _first(numbers, _LOCAL_RANK_WORDS, int(task[1]) if task else None)
    world_size = numbers.get("world_size", 0)
    for word, _, total in numbered:
        if total and word in _RANK_WORDS:
            world_size = int(total)
    step = _first(numbers, _STEP_WORDS, None)
    return Labels(step, numbers.get("epoch", 0), rank, world_size, names)


def rank_in_path(path: Path) -> int | None:
    """As in rank3.log, 3.log, rank_3/train.log, and torchrun's 3/stdout.log."""
    name, folder = path.name.lower(), path.absolute().parent.name.lower()
    match = _RANK_IN_NAME.search(name) or _RANK_IN_NAME.fullmatch(folder)
    bare = folder if name.startswith(("stdout", "stderr")) else name.partition(".")[0]
    match = match or re.fullmatch(r"(\d{1,4})", bare)
    return int(match[1]) if match else None


def _first(numbers: dict[str, int], words: tuple[str, ...], default: int | None) -> int | None:
    for word in words:
        if word in numbers:
            return numbers[word]
    return default


@lru_cache(maxsize=1024)
def _names(listed: str) -> tuple[str, ...]:
    quoted_or_bare = re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", listed)
    return tuple(distinct_names(["".join(groups) for groups in quoted_or_bare]))

"""The files of one profile: torch writes one for each rank and each profiling cycle."""

import re
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from embbench.errors import UserError, blaming
from embbench.sources.entries import Source, joined_by_job, rank_in_path
from embbench.sources.kineto.events import Events, is_trace, read_events
from embbench.textfile import content_suffix


@dataclass(frozen=True)
class ProfileFile:
    path: Path
    events: Events

    @property
    def rank(self) -> int:
        return _rank_in_name(self.path) or 0 if self.events.rank is None else self.events.rank

    @property
    def steps(self) -> set[int | None]:
        return {lookup.step for lookup in self.events.lookups}

    @property
    def processes(self) -> set[int | str]:
        return {lookup.event.pid for lookup in self.events.lookups}

    def can_continue(self, other: "ProfileFile") -> bool:
        """Whether the two can be cycles of one rank. Every cycle numbers its steps."""
        return None not in self.steps | other.steps and self.steps.isdisjoint(other.steps)


def takes_several(source: Source) -> bool:
    if source.path.is_dir():
        return any(map(_is_profile, _json_in(source.path)))
    return len(source.paths) > 1 and _is_profile(source.path)


def files_by_rank(source: Source) -> dict[int, list[ProfileFile]]:
    """Each rank's files that hold a lookup, in the order of their steps."""
    if source.path.is_dir():
        # A file that is named as a trace is read whatever it holds, so that damage is not missed.
        paths = [
            path for path in _json_in(source.path) if ".trace." in path.name or _is_profile(path)
        ]
    else:
        paths = list(source.paths)
    files = []
    for path in paths:
        is_alone = path == source.place
        with nullcontext() if is_alone else blaming(path.relative_to(source.place)):
            text = source.text if is_alone else Source((path,)).text
            files.append(ProfileFile(path, read_events(text)))
    by_rank = defaultdict(list)
    for file in files:
        if file.events.lookups:
            by_rank[file.rank].append(file)
    if not by_rank:
        has_bags = any(file.events.has_embedding_bag for file in files)
        why = "; embbench does not read its aten::embedding_bag calls" if has_bags else ""
        raise UserError(f"this Kineto trace holds no FBGEMM lookup on the host{why}")
    for own in by_rank.values():
        for first, second in combinations(own, 2):
            if not first.can_continue(second):
                raise UserError(
                    f"{first.path.name} and {second.path.name} cannot be joined into one profile, "
                    "as their steps repeat or have no numbers. If they come from different "
                    "ranks, name them like rank0.json. If they come from different jobs, give "
                    "each as its own WORKLOAD"
                )
        own.sort(key=lambda file: file.events.lookups[0].step or 0)
    return dict(sorted(by_rank.items()))


def of_one_profile(sources: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The WORKLOAD arguments, with the ranks and cycles of a profile put together."""
    names = [source[0] for source in sources if _is_json(Path(source[0]))]
    files = {}
    for name in names if len(names) > 1 else ():
        with suppress(UserError):  # its own reader says what is wrong with it
            if is_trace(text := Source((Path(name),)).text):
                files[name] = ProfileFile(Path(name), read_events(text))

    def belong_together(group: list[str]) -> bool:
        return all(
            first.rank != second.rank
            or (first.can_continue(second) and first.processes == second.processes)
            for first, second in combinations([files[name] for name in group], 2)
        )

    def without_numbers(name: str) -> tuple[Path, str]:
        return Path(name).parent, re.sub(r"\d+", "", Path(name).name)

    return joined_by_job(sources, list(files), belong_together, without_numbers)


def _rank_in_name(path: Path) -> int | None:
    """A bare number, as in 4.json, is as likely to be a cycle's last step."""
    return None if path.name.partition(".")[0].isdecimal() else rank_in_path(path)


def _is_json(path: Path) -> bool:
    return content_suffix(path) == ".json" and path.is_file()


def _json_in(folder: Path) -> list[Path]:
    of_ranks = [path for path in folder.glob("*/*") if _rank_in_name(path) is not None]
    paths = [*folder.glob("*"), *of_ranks]
    return sorted(path for path in paths if _is_json(path) and not path.name.startswith("."))


def _is_profile(path: Path) -> bool:
    with blaming(path.name):
        return _is_json(path) and is_trace(Source((path,)).text)

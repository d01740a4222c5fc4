"""Which measured commits form one line of first parents, and in what order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from embbench.report.records import Git


@dataclass(frozen=True)
class Ancestry:
    """What the repository around the current folder knows. Lines are newest first."""

    head_line: Sequence[str] = ()
    other_lines: Sequence[Sequence[str]] = field(default_factory=list)


@dataclass(frozen=True)
class MainLine:
    position: dict[str, int]  # by commit, oldest first
    on_branches: list[str]


def main_line(commits: Iterable[Git], ancestry: Ancestry) -> MainLine:
    """A commit is left out only where it is known to have branched off the line."""
    measured = {Git.shortened(git.commit): git for git in commits}
    lines = [(name, *git.first_parents) for name, git in measured.items()]
    parent_of = {
        child: parent
        for line in (*lines, ancestry.head_line, *ancestry.other_lines)
        for child, parent in pairwise(line)
    }
    line = _longest_line(measured, parent_of, ancestry.head_line)
    rank = {name: number for number, name in enumerate(reversed(line))}
    off_line = {
        name
        for name in measured.keys() - rank.keys()
        if any(older in rank for older in _line_from(name, parent_of))
    }
    kept = [git for name, git in measured.items() if name not in off_line]
    if all(Git.shortened(git.commit) in rank for git in kept):
        kept.sort(key=lambda git: rank[Git.shortened(git.commit)])
    else:
        kept = _by_depth_and_date(kept)
    position = {git.commit: number for number, git in enumerate(kept)}
    return MainLine(position, [git.commit for name, git in measured.items() if name in off_line])


def _line_from(commit: str, parent_of: dict[str, str]) -> list[str]:
    line = {commit: None}
    while commit in parent_of and (commit := parent_of[commit]) not in line:
        line[commit] = None
    return list(line)


def _longest_line(
    measured: dict[str, Git], parent_of: dict[str, str], head_line: Sequence[str]
) -> list[str]:
    """Through the checkout's newest measured commit, and through as many others as can be."""
    anchor = next((name for name in head_line if name in measured), None)
    tips = measured.keys() - set(parent_of.values()) or measured.keys()
    tips |= {anchor} if anchor else set()

    def merit(line: list[str]) -> tuple[bool, int, int]:
        return anchor in line, len(measured.keys() & line), measured[line[0]].committed_at

    return max((_line_from(tip, parent_of) for tip in sorted(tips)), key=merit, default=[])


def _by_depth_and_date(commits: list[Git]) -> list[Git]:
    """A shallow clone's commit has no depth. It alone is placed by its date."""
    ordered = sorted(
        (git for git in commits if git.depth is not None),
        key=lambda git: (git.depth, git.committed_at),
    )
    for git in sorted((git for git in commits if git.depth is None), key=lambda g: g.committed_at):
        later = (n for n, other in enumerate(ordered) if other.committed_at > git.committed_at)
        ordered.insert(next(later, len(ordered)), git)
    return ordered

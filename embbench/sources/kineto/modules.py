"""Sorts one rank's lookups into modules, each with its call in every step.

A profile does not name the module behind a lookup. Modules whose settings differ are told apart
by those. Modules that are alike are told apart by their turn: a model calls them in the same order
in every step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise, zip_longest

from embbench.sources.kineto.lookups import Call, KernelSettings

# A module's mean bag changes little from step to step, even where its batch does.
_OTHER_MODULES_BAGS = 2
_MOST_TURNS = 64


@dataclass(frozen=True)
class Module:
    calls: dict[int, Call]  # by step
    is_validation: bool = False

    @property
    def first(self) -> Call:
        return next(iter(self.calls.values()))

    @property
    def is_vbe(self) -> bool:
        return any(call.is_vbe for call in self.calls.values())


def modules_of(calls: list[Call]) -> list[Module]:
    """`calls` are in the order in which they were made, and so are the modules."""
    by_kernel: dict[KernelSettings, list[Call]] = defaultdict(list)
    for call in calls:
        by_kernel[call.kernel].append(call)
    next_kernels = {id(call): later.kernel for call, later in pairwise(calls)}
    modules = []
    for alike in by_kernel.values():
        # Old releases never say that autograd was on, so only a difference shows validation.
        training = [call for call in alike if call.lookup.has_autograd] or alike
        trained = list(_training_modules(training, next_kernels))
        modules += trained
        if len(training) < len(alike):
            validation = [call for call in alike if not call.lookup.has_autograd]
            for own in _in_turns(validation, len(trained)):
                modules.append(Module(dict(enumerate(own)), is_validation=True))
    places = {id(call): place for place, call in enumerate(calls)}
    with_bags = [module for module in modules if any(call.bags for call in module.calls.values())]
    return sorted(with_bags, key=lambda module: places[id(module.first)])


def _training_modules(
    alike: list[Call], next_kernels: dict[int, KernelSettings]
) -> Iterator[Module]:
    if alike[0].lookup.step is not None:
        for own in _by_turn(alike, lambda call: call.lookup.step):
            yield Module({call.lookup.step or 0: call for call in own})
        return
    if any(call.lookup.next_backward is not None for call in alike):
        turns = _by_turn(alike, lambda call: call.lookup.next_backward)
    else:
        followers = [next_kernels[id(call)] for call in alike if id(call) in next_kernels]
        turns = _in_turns(alike, _period(followers))
    for turn in turns:
        for own in _in_turns(turn, _period_of_bags(turn)):
            yield Module(dict(enumerate(own)))


def _by_turn(calls: list[Call], step_of: Callable[[Call], object]) -> list[list[Call]]:
    """Every step's first call, every step's second, and so on."""
    steps = [list(step) for _, step in groupby(calls, step_of)]
    return [[call for call in turn if call] for turn in zip_longest(*steps)]


def _in_turns(calls: list[Call], modules: int) -> list[list[Call]]:
    return [calls[turn::modules] for turn in range(min(modules, len(calls)))]


def _period(followers: list[KernelSettings]) -> int:
    """After how many alike calls the lookups that follow them repeat."""
    lengths = range(1, min(len(followers), _MOST_TURNS) + 1)
    return next((turns for turns in lengths if followers[turns:] == followers[:-turns]), 1)


def _period_of_bags(calls: list[Call]) -> int:
    """Where nothing else parts alike modules, short and long bags that take turns still do."""
    means = [call.bag_size for call in calls]
    for turns in range(1, min(len(calls) // 2, _MOST_TURNS) + 1):
        pairs = zip(means, means[turns:], strict=False)
        if all(max(pair) <= _OTHER_MODULES_BAGS * min(pair) for pair in pairs):
            return turns
    return 1

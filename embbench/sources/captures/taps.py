"""What is put into a model while it is captured. A copy of the model gets none of it."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from embbench.sources.captures.finding import LocatedModule, class_names

Arguments = dict[str, Any]  # of a call, by name


class Tap:
    """Stands in for one module's `forward`. A hook would miss calls of `module.forward(...)`."""

    def __init__(
        self, module: torch.nn.Module, every: int, record: Callable[[Arguments], None]
    ) -> None:
        self._module = module
        self._forward = module.forward
        self._had_own_forward = "forward" in vars(module)
        self._names = _positional_names(module)
        self._every = every
        self._record: Callable[[Arguments], None] | None = record
        self.calls = 0
        vars(module)["forward"] = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            if self._record and self.calls % self._every == 0:
                self._record(dict(zip(self._names, arguments, strict=False)) | keywords)
            self.calls += 1
        return self._forward(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets its own plain forward."""
        return partial, (type(self._module).forward, self._module)

    def remove(self) -> None:
        self._record = None  # in case something wrapped this tap, and goes on calling it
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._had_own_forward:
                vars(self._module)["forward"] = self._forward


def _positional_names(module: torch.nn.Module) -> list[str]:
    """A subclass may name its arguments otherwise, and pass further ones on to its base."""
    names: list[str] = []
    for kind in type(module).__mro__:
        if "forward" in vars(kind):
            parameters = list(inspect.signature(vars(kind)["forward"]).parameters.values())[1:]
            names += [
                parameter.name
                for parameter in parameters
                if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            ][len(names) :]
            if all(parameter.kind != parameter.VAR_POSITIONAL for parameter in parameters):
                break
    return names


class InverseIndices:
    """A hook that notes the inverse_indices of the KeyedJaggedTensor on its way to a lookup.

    It also counts the calls of the modules that hold one.
    """

    def __init__(self) -> None:
        self._by_holder: dict[int, tuple[list[str], torch.Tensor] | None] = {}
        self.calls: Counter[int] = Counter()  # by the holder's id

    def __call__(
        self, holder: torch.nn.Module, arguments: tuple[Any, ...], keywords: Arguments
    ) -> None:
        if torch.compiler.is_compiling():
            return
        self.calls[id(holder)] += 1
        for argument in (*arguments, *keywords.values()):
            if "KeyedJaggedTensor" in class_names(argument):
                self._by_holder[id(holder)] = getattr(argument, "_inverse_indices", None)

    def of(self, located: LocatedModule) -> torch.Tensor | None:
        """A row for each of the module's features, from the nearest holder that saw any."""
        seen = (self._by_holder.get(id(holder)) for holder in reversed(located.holders))
        inverse = next(filter(None, seen), None)
        if inverse is None or not located.config:
            return None
        rows = {key: row for row, key in enumerate(inverse[0])}
        wanted = [name.partition("@")[0] for name in located.config.feature_names()]
        return inverse[1][[rows[name] for name in wanted]] if rows.keys() >= set(wanted) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_do_nothing,)


def _do_nothing(*_: object) -> None:
    pass

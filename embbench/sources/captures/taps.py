"""What is put into a model while it is captured. A copy of the model gets none of it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from embbench.sources.captures.finding import LocatedModule, class_names

Arguments = dict[str, Any]  # of a call, by name
_WHEN_COMPILED: dict[str, Callable[[], None]] = {}  # by the key of each tap


class _Forward:
    """Stands in for a module's `forward`. A hook would miss calls of `module.forward(...)`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._forward = self.__wrapped__ = module.forward
        self._had_own_forward = "forward" in vars(module)
        vars(module)["forward"] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets its own plain forward."""
        if self._had_own_forward:
            return partial, (self._forward,)
        return partial, (type(self._module).forward, self._module)

    def remove(self) -> None:
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._had_own_forward:
                vars(self._module)["forward"] = self._forward


class Tap(_Forward):
    """Hands over the arguments of each call of an embedding module."""

    def __init__(
        self,
        module: torch.nn.Module,
        record: Callable[[Arguments], None],
        when_compiled: Callable[[], None],
    ) -> None:
        self._names = _positional_names(module)
        self._record = record
        self._key = str(id(self))
        _WHEN_COMPILED[self._key] = when_compiled
        super().__init__(module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            _note_compiled(self._key)
        elif len(arguments) == 2 and len(self._names) >= 2:  # the usual call, and zip is slow
            names = self._names
            self._record({names[0]: arguments[0], names[1]: arguments[1], **keywords})
        elif arguments:
            self._record(dict(zip(self._names, arguments), **keywords))  # noqa: B905
        else:
            self._record(keywords)
        return self._forward(*arguments, **keywords)

    def remove(self) -> None:
        self._record = _do_nothing  # in case something wrapped this tap, and goes on calling it
        del _WHEN_COMPILED[self._key]
        super().remove()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_compiled(key: str) -> bool:
    """The compiler runs this as it traces, and puts nothing of it into the graph."""
    _WHEN_COMPILED.get(key, _do_nothing)()
    return True


@dataclass(slots=True)
class ModelCalls:
    count: int = 0
    is_running: bool = False
    depth: float = math.inf  # of the outermost holder that has been called


class ModelTap(_Forward):
    """Counts the calls of a module that holds all the embedding modules."""

    def __init__(self, holder: torch.nn.Module, depth: int, calls: ModelCalls) -> None:
        self._depth = depth
        self._calls = calls
        super().__init__(holder)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling() or self._depth > self._calls.depth:
            return self._forward(*arguments, **keywords)
        calls = self._calls
        calls.count += 1
        calls.depth, calls.is_running = self._depth, True
        try:
            return self._forward(*arguments, **keywords)
        finally:
            calls.is_running = False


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
    """A hook that notes the inverse_indices of the KeyedJaggedTensor on its way to a lookup."""

    def __init__(self) -> None:
        self._by_holder: dict[int, tuple[list[str], torch.Tensor] | None] = {}

    def __call__(
        self, holder: torch.nn.Module, arguments: tuple[Any, ...], keywords: Arguments
    ) -> None:
        if torch.compiler.is_compiling():
            return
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

"""An option is one field of a dataclass. That gives its flag, its help and its Python keyword."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Generic, Literal, TypeVar

from embbench.errors import blaming

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    parse: Callable[[Any], Any]  # of a repeatable option, from the list of its values
    help: str
    metavar: str = "N"
    keyword: str | None = None  # where it is not the field's name
    repeatable: bool = False
    shown_default: str | None = None  # for --help, where the field's default does not say it
    switches_off: str | None = None  # a field that becomes False when this option is given
    # These two are for a workload's fields. One of the group "file" has no flag.
    per: Literal["table", "feature"] | None = None
    group: Literal["shape", "kernel", "file"] = "shape"


def option(
    default: Any, parse: Callable[[Any], Any], help: str, metavar: str = "N", **more: Any
) -> Any:
    """A field whose default is a bool is a switch."""
    return field(default=default, metadata={"option": Option(parse, help, metavar, **more)})


@dataclass(frozen=True)
class OptionGroup(Generic[T]):
    """The options of a dataclass, and of the dataclasses in it, as one command takes them."""

    defaults: T
    title: str  # of its section in --help
    only: tuple[str, ...] | None = None
    without: tuple[str, ...] = ()

    def declared(self) -> dict[str, tuple[Option, Any]]:
        """Each option and its default, by keyword."""
        return {
            keyword: (declaration, default)
            for keyword, declaration, default in _declared_in(self.defaults)
            if keyword not in self.without and (self.only is None or keyword in self.only)
        }

    def parse(self, given: Mapping[str, Any]) -> T:
        """Takes its options from `given`. None, or no values, stands for one that was not given."""
        options: T = _parsed(self.defaults, {name: given.get(name) for name in self.declared()})
        return options


def _declared_in(options: Any) -> Iterator[tuple[str, Option, Any]]:
    for item in fields(options):
        default = getattr(options, item.name)
        if declaration := item.metadata.get("option"):
            yield declaration.keyword or item.name, declaration, default
        elif is_dataclass(default):
            yield from _declared_in(default)


def _parsed(defaults: Any, given: Mapping[str, Any]) -> Any:
    changes = {}
    for item in fields(defaults):
        default, declaration = getattr(defaults, item.name), item.metadata.get("option")
        if declaration is None:
            if is_dataclass(default):
                changes[item.name] = _parsed(default, given)
            continue
        keyword = declaration.keyword or item.name
        value = given.get(keyword)
        if declaration.repeatable:
            value = repeated(value) or None
        if value is not None:
            with blaming(flag_of(keyword)):
                changes[item.name] = declaration.parse(value)
            if declaration.switches_off:
                changes[declaration.switches_off] = False
    return replace(defaults, **changes)


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def repeated(value: object) -> list[Any]:
    """The values of a repeatable option. One value needs no list around it."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str | os.PathLike | Mapping):
        return list(value)
    return [value]

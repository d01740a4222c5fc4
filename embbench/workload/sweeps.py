"""--sweep FIELD=A,B as every combination of the values."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product

from embbench.errors import UserError, blaming, brief
from embbench.workload.spec import field_name
from embbench.workload.summary import ModelPart
from embbench.workload.values import MAX_CELLS, plain, ranges

MAX_SWEEP = 1000


def sweep_texts(given: object) -> tuple[str, ...]:
    """Sweeps as --sweep spells them, from one text, several, or a list for each field."""
    if isinstance(given, Mapping):
        for values in given.values():
            if isinstance(values, list | tuple | range) or getattr(values, "shape", None):
                check_swept(len(values))
        return tuple(f"{name}={_listed(values)}" for name, values in given.items())
    texts = [given] if isinstance(given, str) else given or []
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{brief(given)} is neither FIELD=A,B nor a list of values for each field")
    return tuple(texts)


def _listed(values: object) -> str:
    values = plain(values)
    if not isinstance(values, list | tuple | range):
        return str(values)
    return ",".join(
        f"[{_listed(value)}]" if isinstance(value, list) else str(value) for value in values
    )


def combinations(sweeps: Sequence[str]) -> list[dict[str, str]]:
    """Without a sweep there is one combination, which is empty."""
    axes: dict[str, list[str]] = {}
    for text in sweeps:
        with blaming(f"--sweep {text[:60]}"):
            key, _, listed = text.partition("=")
            name, items = field_name(key), _split(listed)
            if name == "owner" and all(items):
                items = list(map(str, ranges(MAX_CELLS)(listed)))
            if not all(items):
                raise UserError("write FIELD=A,B, with a value that is itself a list in brackets")
            if name in axes or len(set(items)) < len(items):
                raise UserError("a field or a value is given twice")
            axes[name] = items
    check_swept(math.prod(map(len, axes.values())))
    return [dict(zip(axes, chosen, strict=True)) for chosen in product(*axes.values())]


def check_swept(count: int) -> None:
    """A sweep applies to each workload of a suite, so the limit holds for them together too."""
    if count > MAX_SWEEP:
        raise UserError(
            f"the sweep makes {count:,} workloads or more, above the limit of {MAX_SWEEP:,}"
        )


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    items, depth = [""], 0
    for token in re.split(r"([\[\],])", text):
        depth += token.count("[") - token.count("]")
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token.strip()
    return items


def swept_name(name: str, combination: dict[str, str]) -> str:
    if not combination:
        return name
    settings = ",".join(f"{key}={value}" for key, value in combination.items())
    return f"{name}[{settings}]"


def swept_model(part: ModelPart, swept: Mapping[str, str]) -> str:
    """Each combination of values makes a model of its own, but its owners are all one."""
    return swept_name(part.model, {name: value for name, value in swept.items() if name != "owner"})

"""Records the real calls of a model's FBGEMM modules. Nothing here may raise into training."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from embbench.sources.recording import Budget, Recording
from embbench.workload.values import whole

_log = logging.getLogger("embbench")
_MODULE_CLASSES = {
    "SplitTableBatchedEmbeddingBagsCodegen",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "DenseTableBatchedEmbeddingBagsCodegen",
}


@dataclass
class Captured:
    """Filled in as the `with` block ends."""

    files: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@contextmanager
def capture(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    every: int = 1,
    max_bytes: int = 256 * 10**6,
    statistics_only: bool = False,
) -> Iterator[Captured]:
    """Record each FBGEMM module's first call and one in `every` after it.

    Recording stops when the modules hold `max_bytes` together. The files are written when the
    block ends. With `statistics_only` they hold no indices and no weights. Trouble is logged and
    listed in the result's `problems`, never raised.
    """
    result = Captured()
    taps: dict[str, _Tap] = {}
    with _reporting(result, "cannot start"):
        budget = Budget(whole()(max_bytes))
        interval = whole(1)(every)
        for name, module in _embedding_modules(model, "", set()):
            with _reporting(result, f"cannot watch {name or 'the module'}"):
                taps[name] = _Tap(
                    module, Recording(module, budget, statistics_only), interval, result
                )
        if not taps:
            raise LookupError("the model holds no FBGEMM embedding module")
    try:
        yield result
    finally:
        for name, tap in taps.items():
            with _reporting(result, f"cannot save {name or 'the module'}"):
                tap.remove()
                file = _file_for(Path(path), name if len(taps) > 1 else "")
                tap.recording.save(file)
                result.files.append(file)


@contextmanager
def _reporting(result: Captured, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem = f"{what}: {error}"
        if problem not in result.problems and len(result.problems) < 100:
            result.problems.append(problem)
            _log.warning("embbench.capture %s", problem)


def _embedding_modules(
    holder: Any, name: str, seen: set[int]
) -> Iterator[tuple[str, torch.nn.Module]]:
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if any(kind.__name__ in _MODULE_CLASSES for kind in type(holder).__mro__):
        yield name, holder
        return
    # TorchRec keeps its lookups in plain lists, where named_modules() does not look.
    lists = {key: items for key, items in vars(holder).items() if isinstance(items, list | tuple)}
    unlisted = [
        (f"{key}.{number}", item)
        for key, items in lists.items()
        for number, item in enumerate(items[:10_000])
    ]
    for key, child in [*holder._modules.items(), *unlisted]:
        if isinstance(child, torch.nn.Module):
            yield from _embedding_modules(child, f"{name}.{key}".lstrip("."), seen)


def _file_for(path: Path, module: str) -> Path:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = str(torch.distributed.get_rank()) if is_distributed else os.environ.get("RANK", "")
    parts = [path.name.removesuffix(".npz"), re.sub(r"[^\w.-]", "_", module)]
    if rank.isdecimal():
        parts.append(f"rank{rank}")
    parts.append("npz")
    return path.with_name(".".join(filter(None, parts)))


class _Tap:
    """Stands in for one module's `forward`. A hook would miss calls of `module.forward(...)`."""

    def __init__(
        self, module: torch.nn.Module, recording: Recording, every: int, result: Captured
    ) -> None:
        self.recording = recording
        self._module = module
        self._forward = module.forward
        self._had_own_forward = "forward" in vars(module)
        self._every = every
        self._calls = 0
        self._result = result
        vars(module)["forward"] = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            if self._calls % self._every == 0 and not self.recording.is_full:
                with _reporting(self._result, "cannot record a call"):
                    self.recording.add(*arguments, **keywords)
            self._calls += 1
        return self._forward(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets its own plain forward."""
        return partial, (type(self._module).forward, self._module)

    def remove(self) -> None:
        self.recording.is_full = True  # in case something wrapped this tap, and goes on calling it
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._had_own_forward:
                vars(self._module)["forward"] = self._forward

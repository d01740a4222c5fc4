"""Reads from a callable's parameters which kind of kernel it is, and what it wants to be told."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from embbench.errors import UserError
from embbench.workload.spec import Workload

Function = Callable[..., Any]

_FORMS = "(weight, indices, offsets) or (weights, batch)"
# A name's position, and the number of inputs, in the form that has it.
_PLACES = {"weight": (0, 3), "weights": (0, 2), "indices": (1, 3), "offsets": (2, 3)}
_KEYWORDS = ("mode", "per_sample_weights", "workload")


@dataclass(frozen=True)
class KernelFunction:
    call: Function
    takes_batch: bool  # true for (weights, batch), and false for (weight, indices, offsets)
    keywords: frozenset[str]  # those of _KEYWORDS that it has

    def __call__(
        self, workload: Workload, inputs: tuple[object, ...], weights: torch.Tensor | None
    ) -> object:
        known = {"mode": workload.pooling, "per_sample_weights": weights, "workload": workload}
        return self.call(*inputs, **{name: known[name] for name in self.keywords})


def read_function(function: Function, name: str) -> KernelFunction:
    if isinstance(function, type):
        if not issubclass(function, torch.autograd.Function):
            raise UserError(
                f"{name} is a class, but no subclass of embbench.Backend; name an instance of it"
            )
        function = function.apply
    try:
        signature = _signature(function)
    except (TypeError, ValueError):
        raise UserError(f"{name} has no signature; call it from a function of {_FORMS}") from None
    # What a partial has bound is the author's choice, and is not overruled.
    bound = function.keywords if isinstance(function, partial) else {}
    keywords = frozenset(_KEYWORDS).intersection(signature.parameters).difference(bound)
    inputs = _inputs(signature)
    try:
        signature.bind(*inputs, **dict.fromkeys(keywords))
    except TypeError:  # it needs an argument that embbench does not have
        inputs = []
    # The names show where the order is another, as in torch's own embedding_bag.
    is_misplaced = any(
        given in _PLACES and _PLACES[given] != (place, len(inputs))
        for place, given in enumerate(inputs[1:], start=1)
    )
    if len(inputs) not in (2, 3) or is_misplaced:
        raise UserError(
            f"{name} takes ({', '.join(signature.parameters)}), but a kernel is a subclass of "
            f"embbench.Backend, or a function of {_FORMS}. Give its other parameters defaults, "
            "or call it from such a function"
        )
    if _autograd_class(function) and keywords:
        function = partial(_call_by_position, function, signature)
    return KernelFunction(function, len(inputs) == 2, keywords)


def _inputs(signature: inspect.Signature) -> list[str]:
    """The parameters that are filled by position."""
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and (parameter.default is parameter.empty or name in ("indices", "offsets", "batch"))
        and name not in _KEYWORDS
    ]


def _signature(function: Function) -> inspect.Signature:
    """Modules and autograd functions take any arguments, and pass them on to their `forward`."""
    if isinstance(function, partial):
        return inspect.signature(
            partial(_described(function.func), *function.args, **function.keywords)
        )
    return inspect.signature(_described(function))


def _described(function: Function) -> Function:
    if isinstance(function, torch.nn.Module):
        forward: Function = getattr(function, "_orig_mod", function).forward  # if it is compiled
        return forward
    if owner := _autograd_class(function):
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        return partial(owner.forward, None) if takes_context else owner.forward
    return function


def _autograd_class(function: Function) -> type[torch.autograd.Function] | None:
    owner = getattr(inspect.unwrap(function), "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def _call_by_position(
    apply: Function, signature: inspect.Signature, *inputs: object, **keywords: object
) -> Any:
    """An autograd function's `apply` follows only positional arguments."""
    arguments = signature.bind(*inputs, **keywords)
    arguments.apply_defaults()
    return apply(*arguments.args)

"""Marks calls that a compiler must keep whole.

Attention depends on each batch's documents, routing on its counts, and communication on hooks that
cannot be traced. By default such a call breaks the graph. A plugin that compiles fills the seam
`opaque_call`, and makes it one operator of the graph.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class _Compiler:
    def __init__(self) -> None:
        self.opaque_call = lambda name, untraced, like, arguments: untraced(*arguments)


COMPILER = _Compiler()
"""The owner of the seam `opaque_call`. A process has one, as it has one torch.compile."""


def opaque(like: Callable[..., Tensor | None]) -> Callable[[Function], Function]:
    """Marks a function of tensors, ints and objects with carriers, which returns one tensor.

    `like` gets the same arguments, and returns a tensor of the result's shape and dtype, or None.
    """

    def decorate(function: Any) -> Any:
        name = f"{function.__module__}:{function.__qualname__}"
        untraced = torch.compiler.disable(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return COMPILER.opaque_call(name, untraced, like, arguments)
            return function(*arguments)

        return call

    return cast(Callable[[Function], Function], decorate)


def carrying(payload: object) -> Tensor:
    """A carrier: a tensor of one element whose storage has the attribute `payload`."""
    carrier = torch.empty(1, dtype=torch.uint8, device="cpu")
    vars(carrier.untyped_storage())["payload"] = payload
    return carrier


def give_carrier(owner: object) -> None:
    """Let `owner` be an argument of opaque calls, in a graph that takes only tensors."""
    vars(owner).setdefault("carrier", carrying(weakref.ref(owner)))

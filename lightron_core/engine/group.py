"""A group of ranks, and the requests by which it communicates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightron_core.engine.opaque import give_carrier

Operation = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "exchange"
]
Transfers = Sequence[tuple[int, Tensor]]
_NOTHING = torch.empty(0)


class Handle:
    """Work in flight. Its results are valid, and its inputs free to change, only after `wait`."""

    def __init__(self, finish: Callable[[], object] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        """On a GPU this orders the current stream and does not block the host."""
        finish, self._finish = self._finish, None
        if finish:
            finish()


@dataclass(frozen=True, eq=False)
class Request:
    """One collective, or one batch of sends and receives. Every reduction is a sum.

    `input` and `output` are flat and contiguous, and one tensor for `all_reduce` and `broadcast`.
    The input of an `all_gather` may be a view of its output. Peers are indices in the group.
    """

    operation: Operation
    group: Group
    purpose: str
    """What travels: gradient, parameter, activation, batch, shape or statistics."""
    input: Tensor = _NOTHING
    output: Tensor = _NOTHING
    input_splits: Sequence[int] = ()
    output_splits: Sequence[int] = ()
    source: int = 0
    sends: Transfers = ()
    receives: Transfers = ()

    def describe(self) -> str:
        tag = f" [{self.group.tag}]" if self.group.tag else ""
        return f"{self.operation} on {self.group.name}{tag} ({self.purpose})"

    @property
    def bytes_sent(self) -> int:
        """What this rank sends if the request is carried out in the cheapest way, as a ring."""
        size, own = self.group.size, self.group.index
        match self.operation:
            case "all_reduce":
                return 2 * self.input.nbytes * (size - 1) // size
            case "reduce_scatter":
                return self.output.nbytes * (size - 1)
            case "all_gather":
                return self.input.nbytes * (size - 1)
            case "all_to_all":
                return self.input.nbytes - self.input_splits[own] * self.input.element_size()
            case "broadcast":
                is_last_of_ring = own == (self.source - 1) % size
                return 0 if is_last_of_ring else self.input.nbytes
        return sum(tensor.nbytes for _, tensor in self.sends)


def _readable(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1)


def _writable(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():  # gloo would silently write to the wrong elements
        raise ValueError("a collective can only write into a contiguous tensor")
    return tensor.detach().view(-1)


@dataclass(frozen=True, eq=False)
class Group:
    """Ranks that communicate. Each method starts a request on the `communicate` hook."""

    name: str
    ranks: tuple[int, ...]
    index: int
    """This rank's index in `ranks`."""
    process_group: Any
    _communicate: Callable[[Request], Handle]
    tag: str = ""
    """What tells it from another group of the same ranks."""

    def __post_init__(self) -> None:
        give_carrier(self)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def neighbour(self, steps: int) -> int:
        """The index `steps` further round the group, seen as a ring."""
        return (self.index + steps) % self.size

    def all_reduce(self, tensor: Tensor, purpose: str) -> Handle:
        flat = _writable(tensor)
        return self._start(Request("all_reduce", self, purpose, flat, flat))

    def all_reduce_max(self, tensor: Tensor, purpose: str) -> Handle:
        """Each element's maximum. It travels as an all-gather, so every transport carries it."""
        flat = _writable(tensor)
        everyones = flat.new_empty(self.size, len(flat))
        handle = self.all_gather(everyones, flat, purpose)

        def finish() -> None:
            handle.wait()
            torch.amax(everyones, dim=0, out=flat)

        return Handle(finish)

    def broadcast(self, tensor: Tensor, source: int, purpose: str) -> Handle:
        flat = _writable(tensor)
        return self._start(Request("broadcast", self, purpose, flat, flat, source=source))

    def all_gather(self, output: Tensor, input: Tensor, purpose: str) -> Handle:
        """Fill `output` with every rank's `input`, end to end."""
        return self._start(
            Request("all_gather", self, purpose, _readable(input), _writable(output))
        )

    def reduce_scatter(self, output: Tensor, input: Tensor, purpose: str) -> Handle:
        """Fill `output` with the sum of this rank's part of every rank's `input`."""
        flat = _readable(input), _writable(output)
        return self._start(Request("reduce_scatter", self, purpose, *flat))

    def all_to_all(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        purpose: str,
    ) -> Handle:
        """Send `input_splits[i]` elements to rank i, and receive `output_splits[i]` from it."""
        flat = _readable(input), _writable(output)
        return self._start(Request("all_to_all", self, purpose, *flat, input_splits, output_splits))

    def exchange(self, purpose: str, *, sends: Transfers = (), receives: Transfers = ()) -> Handle:
        """Send to and receive from other ranks at once. Messages match by order; none has a tag."""
        sends = [(peer, _readable(tensor)) for peer, tensor in sends if tensor.numel()]
        receives = [(peer, _writable(tensor)) for peer, tensor in receives if tensor.numel()]
        if not sends and not receives:
            return Handle()
        return self._communicate(Request("exchange", self, purpose, sends=sends, receives=receives))

    def _start(self, request: Request) -> Handle:
        if self.size > 1:
            return self._communicate(request)
        if request.output is not request.input:
            request.output.copy_(request.input)
        return Handle()

"""Differentiable collectives. Each is one of a pair, and its backward pass is the other.

Each has a `start_` form, which returns at once. What is computed before its `wait` runs beside the
transfer, and backward mirrors that: there the transfer starts at the `wait`, and ends at the start.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightron_core.engine.group import Group
from lightron_core.engine.layout import even_share
from lightron_core.engine.opaque import opaque

Finish = Callable[[], Tensor]
Move = Callable[[Tensor], Finish]
"""Starts a transfer, and returns the function that waits for its result."""


@dataclass
class _Transfer:
    back: Move
    finish: Finish | None = None

    def result(self) -> Tensor:
        finish, self.finish = self.finish, None
        if finish is None:
            raise RuntimeError("a collective that was started can be waited for only once")
        return finish()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Move, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        transfer.finish = there(tensor.detach())
        return tensor.new_empty(0)  # it only links the two ends in the graph

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transfer.result(), None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.result()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.finish = ctx.transfer.back(gradient)
        return gradient.new_empty(0), None


class InFlight:
    """A collective that has started. Do not change its input before `wait`."""

    def __init__(self, tensor: Tensor, group: Group, there: Move, back: Move) -> None:
        self._transfer = _Transfer(back) if group.size > 1 else None
        self._link = _start(tensor, there, self._transfer) if self._transfer else tensor

    @torch.compiler.disable
    def wait(self) -> Tensor:
        return _Wait.apply(self._link, self._transfer) if self._transfer else self._link


@torch.compiler.disable  # traced hook dispatch silently loses gradients
def _start(tensor: Tensor, there: Move, transfer: _Transfer) -> Tensor:
    return _Start.apply(tensor, there, transfer)


def _after(wait: Callable[[], None], result: Finish) -> Finish:
    def finish() -> Tensor:
        wait()
        return result()

    return finish


def _keep(tensor: Tensor) -> Finish:
    return lambda: tensor


def _sum(group: Group, tensor: Tensor) -> Finish:
    total = tensor.clone(memory_format=torch.contiguous_format)
    return _after(group.all_reduce(total, "activation").wait, _keep(total))


def _gather(group: Group, dim: int, tensor: Tensor) -> Finish:
    parts = tensor.new_empty(group.size, *tensor.shape)
    handle = group.all_gather(parts, tensor, "activation")
    return _after(handle.wait, lambda: parts.movedim(0, dim).flatten(dim, dim + 1).detach())


def _own_part(group: Group, dim: int, tensor: Tensor) -> Finish:
    return _keep(tensor.chunk(group.size, dim)[group.index])


def _scatter_sum(group: Group, dim: int, tensor: Tensor) -> Finish:
    parts = tensor.unflatten(dim, (group.size, tensor.shape[dim] // group.size)).movedim(dim, 0)
    own = tensor.new_empty(parts.shape[1:])
    return _after(group.reduce_scatter(own, parts, "activation").wait, _keep(own))


def _trade(group: Group, send: Sequence[int], take: Sequence[int], tensor: Tensor) -> Finish:
    width = math.prod(tensor.shape[1:])
    result = tensor.new_empty(sum(take), *tensor.shape[1:])
    splits = [n * width for n in take], [n * width for n in send]
    return _after(group.all_to_all(result, tensor, *splits, "activation").wait, _keep(result))


def start_copy_to(tensor: Tensor, group: Group) -> InFlight:
    return InFlight(tensor, group, _keep, partial(_sum, group))


def start_all_reduce(tensor: Tensor, group: Group) -> InFlight:
    return InFlight(tensor, group, partial(_sum, group), _keep)


def start_all_gather(tensor: Tensor, group: Group, dim: int, *, repeated: bool = False) -> InFlight:
    back = partial(_own_part if repeated else _scatter_sum, group, dim)
    return InFlight(tensor, group, partial(_gather, group, dim), back)


def start_reduce_scatter(tensor: Tensor, group: Group, dim: int) -> InFlight:
    return InFlight(tensor, group, partial(_scatter_sum, group, dim), partial(_gather, group, dim))


def start_all_to_all(
    tensor: Tensor, group: Group, send: Sequence[int], take: Sequence[int]
) -> InFlight:
    there = partial(_trade, group, send, take)
    back = partial(_trade, group, take, send)
    return InFlight(tensor, group, there, back)


def overlapped(
    count: int,
    fetch: Callable[[int], InFlight],
    compute: Callable[[int, Tensor], Tensor],
    send: Callable[[int, Tensor], InFlight],
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Tensor]:
    """Work in `count` pieces, each of which is fetched, computed and sent on.

    While one is computed, the next arrives and the last leaves. They start one after another, since
    transfers that share a link would all end late. `meanwhile` runs while the final one leaves.
    """
    coming = fetch(0)
    results = []
    leaving: InFlight | None = None
    for number in range(count):
        piece = coming.wait()
        if number + 1 < count:
            coming = fetch(number + 1)
        result = compute(number, piece)
        if leaving:
            results.append(leaving.wait())
        leaving = send(number, result)
    meanwhile()
    return [*results, leaving.wait()] if leaving else []


def copy_to(tensor: Tensor, group: Group) -> Tensor:
    """Hand a tensor that all ranks share to work that they split: its gradients are summed."""
    return _copy_to(tensor, group)


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """Sum the ranks' partial results, for work that they all repeat."""
    return _all_reduce(tensor, group)


def all_gather(tensor: Tensor, group: Group, dim: int, *, repeated: bool = False) -> Tensor:
    """Join equal parts along `dim` (from 0), for work that the ranks split or, else, all repeat."""
    return _all_gather(tensor, group, dim, repeated)


def reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Sum the ranks' partial results, and keep this rank's equal part along `dim` (from 0)."""
    return _reduce_scatter(tensor, group, dim)


def all_to_all(tensor: Tensor, group: Group, send: Sequence[int], take: Sequence[int]) -> Tensor:
    """Send `send[i]` slices of the first dimension to rank i, and take `take[i]` from it."""
    return start_all_to_all(tensor, group, send, take).wait()


def redistribute(tensor: Tensor, group: Group, split: int, join: int, joined_size: int) -> Tensor:
    """From a rank's part along `join` to its part along `split`. Parts are as in `even_share`."""
    parts = tensor.tensor_split(group.size, split)
    own = list(parts[group.index].shape)
    shapes = [
        [*own[:join], len(even_share(joined_size, group.size, rank)), *own[join + 1 :]]
        for rank in range(group.size)
    ]
    send = [part.numel() for part in parts]
    take = [math.prod(shape) for shape in shapes]
    taken = all_to_all(torch.cat([part.flatten() for part in parts]), group, send, take).split(take)
    return torch.cat([part.view(shape) for part, shape in zip(taken, shapes, strict=True)], join)


# The forms that a compiled graph holds as operators.


def _resized(tensor: Tensor, dim: int, size: int) -> Tensor:
    return tensor.new_empty(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])


@opaque(like=lambda tensor, group: tensor)
def _copy_to(tensor: Tensor, group: Group) -> Tensor:
    return start_copy_to(tensor, group).wait()


@opaque(like=lambda tensor, group: tensor)
def _all_reduce(tensor: Tensor, group: Group) -> Tensor:
    return start_all_reduce(tensor, group).wait()


@opaque(like=lambda tensor, group, dim, _: _resized(tensor, dim, tensor.shape[dim] * group.size))
def _all_gather(tensor: Tensor, group: Group, dim: int, repeated: bool) -> Tensor:
    return start_all_gather(tensor, group, dim, repeated=bool(repeated)).wait()


@opaque(like=lambda tensor, group, dim: _resized(tensor, dim, tensor.shape[dim] // group.size))
def _reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Tensor:
    return start_reduce_scatter(tensor, group, dim).wait()

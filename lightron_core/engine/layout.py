"""How the ranks are arranged: a grid of named axes, worked out before any of them starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lightron_core.engine.component import Component
from lightron_core.errors import LightronError, counted

Splits = Literal["rows", "sequence", "weights", "layers"]
TOKENS: tuple[Splits, ...] = ("rows", "sequence")


@dataclass(frozen=True)
class Axis:
    """One direction of the grid, or a part of one. Neighbours on it are `stride` ranks apart."""

    name: str
    size: int
    stride: int
    splits: Splits
    copies_activations: bool = False
    subsets: tuple[tuple[int, ...], ...] | None = None

    def coordinate(self, rank: int) -> int:
        return rank // self.stride % self.size

    def factor(self, inner_size: int) -> tuple[Axis, Axis]:
        """This axis as two: runs of `inner_size` neighbours, and the direction across the runs."""
        outer = replace(self, size=self.size // inner_size, stride=self.stride * inner_size)
        return replace(self, size=inner_size), outer

    def restricted(self, *subsets: Sequence[int]) -> Axis:
        """This axis joining only the coordinates within each subset. Others stand alone."""
        return replace(self, subsets=tuple(tuple(sorted(subset)) for subset in subsets))

    def peers(self, rank: int) -> list[int]:
        own = self.coordinate(rank)
        subsets = [range(self.size)] if self.subsets is None else self.subsets
        coordinates = next((subset for subset in subsets if own in subset), [own])
        return [rank + (coordinate - own) * self.stride for coordinate in coordinates]


def even_share(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` things dealt as evenly as can be, the larger parts first."""
    size, larger = divmod(total, parts)
    start = index * size + min(index, larger)
    length = size + 1 if index < larger else size
    return range(start, start + length)


@dataclass(frozen=True)
class _AxisRequest:
    plugin: Component
    splits: Splits
    size: int | None
    length_multiple: Callable[[int], int] | None
    outermost: bool
    copies_activations: bool


class Layout:
    """Collects the plugins' axes in `build_mesh`, then fits them to the number of ranks."""

    def __init__(self) -> None:
        self._requests: list[_AxisRequest] = []
        self._folds: list[tuple[Component, int | None]] = []
        self.axes: dict[str, Axis] = {}
        self.folded: dict[str, tuple[Axis, ...]] = {}
        self.length_multiple = 1

    def add_axis(
        self,
        plugin: Component,
        splits: Splits,
        size: int | None,
        *,
        length_multiple: Callable[[int], int] | None = None,
        outermost: bool = False,
        copies_activations: bool = False,
    ) -> None:
        """Add an axis with the plugin's name. Without a `size` it takes the ranks that remain.

        `length_multiple(size)` is the number of equal pieces that it cuts a row into.
        `copies_activations` says that its ranks all hold the same tensors between layers.
        """
        self._requests.append(
            _AxisRequest(plugin, splits, size, length_multiple, outermost, copies_activations)
        )

    def fold_axis(self, plugin: Component, size: int | None) -> None:
        """Add an axis made of factors of those that split tokens; all of them without a `size`."""
        self._folds.append((plugin, size))

    def plugins_splitting(self, what: Splits) -> list[Component]:
        return [request.plugin for request in self._requests if request.splits == what]

    def fewest_ranks(self, open_size: int = 1) -> int:
        """The smallest rank count that fits, if an axis without a size has `open_size` or more."""
        ranks = math.prod(request.size or 1 for request in self._requests)
        tokens = math.prod(
            request.size or 1 for request in self._requests if request.splits in TOKENS
        )
        for request in self._requests:
            if request.size is None:
                folds = math.lcm(*(size or 1 for _, size in self._folds))
                needed = folds // math.gcd(folds, tokens) if request.splits in TOKENS else 1
                return ranks * needed * math.ceil(open_size / needed)
        return ranks

    def fit(self, ranks: int, order: Sequence[str] | None) -> None:
        open_size = self._open_size(ranks)
        stride = 1
        for request in self._ordered(order):
            name = request.plugin.name
            size = request.size or open_size
            self.axes[name] = Axis(name, size, stride, request.splits, request.copies_activations)
            self.length_multiple *= request.length_multiple(size) if request.length_multiple else 1
            stride *= size
        for plugin, fold in self._folds:
            self.folded[plugin.name] = self._fold(plugin, fold)

    def describe(self) -> str:
        grid = " x ".join(f"{axis.name} {axis.size}" for axis in self.axes.values())
        folds = [
            f"{n} {math.prod(a.size for a in axes)} folded in" for n, axes in self.folded.items()
        ]
        return ", ".join([grid or "one process", *folds])

    def _open_size(self, ranks: int) -> int:
        unsized = [request.plugin for request in self._requests if request.size is None]
        if len(unsized) > 1:
            raise unsized[0].error(
                f"has no size, and nor has {unsized[1].name}. Only one plugin may leave it out."
            )
        taken = math.prod(request.size or 1 for request in self._requests)
        sizes = " x ".join(f"{w.plugin.name} {w.size}" for w in self._requests if w.size)
        if unsized and ranks % taken:
            nearest = max(1, round(ranks / taken)) * taken
            raise LightronError(
                f"plugins: {sizes} needs a multiple of {taken} ranks, but there are {ranks}. "
                f"The nearest count that works is {nearest}."
            )
        if not unsized and ranks != taken:
            folded = [f"{plugin.name} adds no ranks" for plugin, _ in self._folds]
            sizes = ", ".join(filter(None, [sizes, *folded]))
            raise LightronError(
                f"plugins: the stack ({sizes or 'no parallelism'}) takes {counted(taken, 'rank')}, "
                f"but there are {ranks}. Start {taken}, change the sizes, "
                "or add a data-parallel plugin without a size to take the ranks that remain."
            )
        return ranks // taken

    def _ordered(self, order: Sequence[str] | None) -> list[_AxisRequest]:
        if order is None:
            return sorted(self._requests, key=lambda request: request.outermost)
        by_name = {request.plugin.name: request for request in self._requests}
        if sorted(order) != sorted(by_name):
            raise LightronError(
                f"mesh_order: found [{', '.join(order)}], but it must name each of the axes "
                f"[{', '.join(by_name)}] once."
            )
        return [by_name[name] for name in order]

    def _fold(self, plugin: Component, size: int | None) -> tuple[Axis, ...]:
        hosts = [axis for axis in self.axes.values() if axis.splits in TOKENS]
        available = math.prod(axis.size for axis in hosts)
        left = size or available
        if available % left:
            fitting = ", ".join(str(n) for n in range(1, available + 1) if available % n == 0)
            raise plugin.error(
                f"size {size} must divide the number of ranks that split rows or the sequence, "
                f"which is {available}, since it adds none of its own. Sizes that work: {fitting}. "
                "For more, add a data- or context-parallel plugin."
            )
        factors = []
        for axis in hosts:
            factors.append(axis.factor(math.gcd(left, axis.size))[0])
            left //= factors[-1].size
        return tuple(factors)

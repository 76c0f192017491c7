"""A box: the rectangular part of a tensor that one rank holds."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor. It may be empty."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def whole(shape: tuple[int, ...]) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(o, o + n) for o, n in zip(self.offsets, self.sizes, strict=True))

    def narrow(self, dim: int, keep: range) -> Box:
        """The part `keep` along `dim`, counted from the box's own start."""
        size = self.sizes[dim]
        if keep.step != 1 or min(keep.start, keep.stop) < 0:
            raise ValueError(f"{keep} is no stretch of a box: it must rise by 1, from 0 or more")
        if keep.stop > size:  # plugins for release 0.1 may count on the shortening
            message = f"{keep} passes the end of a dimension of {size}, and is shortened"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        start, stop = min(keep.start, size), min(keep.stop, size)
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim] = offsets[dim] + start
        sizes[dim] = max(0, stop - start)
        return Box(tuple(offsets), tuple(sizes))

    def overlap(self, other: Box) -> Box:
        pairs = list(zip(self.slices, other.slices, strict=True))
        starts = tuple(max(a.start, b.start) for a, b in pairs)
        sizes = (max(0, min(a.stop, b.stop) - max(a.start, b.start)) for a, b in pairs)
        return Box(starts, tuple(sizes))

    def seen_from(self, origin: tuple[int, ...]) -> Box:
        return Box(tuple(a - b for a, b in zip(self.offsets, origin, strict=True)), self.sizes)

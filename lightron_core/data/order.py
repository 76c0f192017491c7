"""The endless order of training rows. Any slot of it is computed directly, without state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

from lightron_core.engine.mesh import stable_seed


def shuffled(index: int, count: int, *keys: object) -> int:
    """Where a permutation of range(count), chosen by `keys`, takes `index`.

    A Feistel network permutes the next power of four; results past `count` go through it again.
    """
    bits = max(1, ((count - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(6):
            left, right = right, left ^ stable_seed(keys, turn, right) % (1 << bits)
        if (index := left << bits | right) < count:
            return index


class Mixture:
    """Whose turn each slot in the order is. A source's turns are evenly spaced.

    The first source takes its share of all slots, the second its share of those that are left,
    and so on. That is worked out for a block of slots at a time, so that the cost of one slot
    does not grow with the number of sources.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        remaining = list(accumulate(reversed(exact)))[::-1]
        self._shares = [(a / b).as_integer_ratio() for a, b in zip(exact, remaining, strict=True)]
        self._block_size = 4 * len(weights)
        self._block = lru_cache(maxsize=8)(self._deal)

    def source_of(self, slot: int) -> tuple[int, int]:
        """The source whose turn `slot` is, and how many turns it has had."""
        number, offset = divmod(slot, self._block_size)
        return self._block(number)[offset]

    def turns_before(self, slot: int) -> list[int]:
        """How many of the slots before `slot` each source has had."""
        turns = []
        for part, whole in self._shares:
            turns.append(_turns_before(slot, part, whole))
            slot -= turns[-1]
        return turns

    def _deal(self, number: int) -> dict[int, tuple[int, int]]:
        first = number * self._block_size
        free = list(range(self._block_size))
        turns = {}
        for source, (part, whole) in enumerate(self._shares):
            before, after = (_turns_before(p, part, whole) for p in (first, first + len(free)))
            for turn in reversed(range(before, after)):
                slot = ((2 * turn + 1) * whole - 1) // (2 * part)
                turns[free.pop(slot - first)] = source, turn
            first -= before
        return turns


def _turns_before(slot: int, part: int, whole: int) -> int:
    """`slot * part / whole`, rounded half up."""
    return (2 * slot * part + whole) // (2 * whole)


@dataclass
class PhaseMixture:
    """The sources that take turns from the run's row `first_row` on."""

    first_row: int
    keys: list[str]
    weights: list[float]
    earlier: Counter[str]
    """The turns that each of the run's sources has had before."""

    def __post_init__(self) -> None:
        self._mixture = Mixture(self.weights)

    def source_of(self, slot: int) -> tuple[str, int]:
        number, turn = self._mixture.source_of(slot - self.first_row)
        return self.keys[number], self.earlier[self.keys[number]] + turn

    def turns_before(self, slot: int) -> Counter[str]:
        own = self._mixture.turns_before(slot - self.first_row)
        return self.earlier + Counter(dict(zip(self.keys, own, strict=True)))

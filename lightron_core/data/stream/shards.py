"""A source's shards: parts that can be read alone, and that are known without reading."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from lightron_core.data.examples import Record
from lightron_core.data.source import Part


class Shards:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._firsts = list(accumulate((part.shards for part in parts), initial=0))
        self.key = [(part.key, part.size, part.shards) for part in parts]
        self.size = sum(part.size for part in parts)

    def __len__(self) -> int:
        return self._firsts[-1]

    def read(self, number: int) -> Iterator[Record]:
        index = bisect_right(self._firsts, number) - 1
        return self._parts[index].read(number - self._firsts[index])

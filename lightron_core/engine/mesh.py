"""One rank's view of the grid: its groups and its random streams."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from lightron_core.engine.group import Group, Handle, Request
from lightron_core.engine.layout import Axis, Layout, Splits
from lightron_core.errors import LightronError

# torch's own timeouts would end a slow download; hangs are the watchdog's job.
NEVER = timedelta(days=7)


def stable_seed(*keys: object) -> int:
    """A 63-bit seed that depends on `keys` alone, in any process and release."""
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:8]) >> 1


class Mesh:
    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        seed: int,
        communicate: Callable[[Request], Handle],
        store: dist.Store | None,
    ) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.layout = layout
        self.axes = layout.axes
        self.folded = layout.folded
        self._device = device
        self._seed = seed
        self._communicate = communicate
        self._store = store
        self._groups: dict[str, Group] = {}
        self.frozen = False

    def splitting(self, *what: Splits) -> list[Axis]:
        return [axis for axis in self.axes.values() if axis.splits in what]

    def ranks(self, axes: Iterable[Axis]) -> list[int]:
        """The ranks that differ from this one along `axes` alone, this one among them, in order."""
        ranks = [self.rank]
        for axis in axes:
            ranks = [peer for rank in ranks for peer in axis.peers(rank)]
        return sorted(ranks)

    def group(self, *axes: Axis, tag: str = "") -> Group:
        """This rank's group along `axes`. Another `tag` gives one whose traffic is ordered apart.

        All ranks must first ask for the same groups in the same order, during set-up.
        """
        axes = tuple(sorted((a for a in axes if a.size > 1), key=lambda axis: axis.stride))
        key = repr((axes, tag))
        if key not in self._groups:
            name = "+".join(dict.fromkeys(axis.name for axis in axes)) or "self"
            self._groups[key] = self._create(key, name, tag, self.ranks(axes))
        return self._groups[key]

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """For a later set-up, to which all ranks come together: they may ask for groups again."""
        self.frozen = False
        try:
            yield
        finally:
            self.frozen = True

    def seed(self, *keys: object, differ: Iterable[Axis] = ()) -> int:
        """The seed of a random stream that differs along `differ` and agrees on the other axes."""
        coordinates = [axis.coordinate(self.rank) for axis in differ]
        return stable_seed(self._seed, keys, coordinates)

    def _create(self, key: str, name: str, tag: str, ranks: list[int]) -> Group:
        if self.frozen:
            raise LightronError(f"the group {name} is asked for too late. Ask in wrap_model.")
        # Members alone make a group, which keeps set-up flat in the number of ranks. torch names
        # it by the count of groups so far, so a rank that is out of step would hang.
        slot = f"group/{len(self._groups)}"
        if self._store and self._store.compare_set(slot, "", key).decode() != key:
            raise LightronError(
                f"rank {self.rank} asks for the group {name} where another rank asks for a "
                "different one. Plugins must ask for the same groups on all ranks."
            )
        process_group = dist.new_group(ranks, timeout=NEVER, use_local_synchronization=True)
        if self._device.type == "cuda" and len(ranks) > 1:
            # NCCL connects at first use, which takes every member; a send involves only two.
            dist.all_reduce(torch.zeros(1, device=self._device), group=process_group)
        index = ranks.index(self.rank)
        return Group(name, tuple(ranks), index, process_group, self._communicate, tag)

"""Fake tensors that are counted."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.parallel import has_values
from lightron_plugins.commands.plan.torch_private import (
    FakeMode,
    is_fake_on_a_device,
    leaves_of,
    real_tensors,
)


class Meter(FakeMode):
    """Fake tensors, with a count of the bytes that are alive."""

    def __init__(self, on_copy: Callable[[int], None] = lambda size: None) -> None:
        """`on_copy` is told the bytes of each copy between the host and the device."""
        super().__init__(allow_non_fake_inputs=True)
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._depth = 0
        self._on_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.host_live = self.host_peak = 0
        """Of pinned tensors, and those that are made from them alone."""
        self._on_copy = on_copy

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_for_the_host(func, args):
            with real_tensors():
                return func(*args, **kwargs or {})
        kwargs = dict(kwargs or {})
        is_on_host = bool(kwargs.get("pin_memory"))
        if is_on_host:
            kwargs["pin_memory"] = False
        elif self._on_host and not self._depth:
            sides = {x.untyped_storage() in self._on_host for x in args if is_fake_on_a_device(x)}
            is_on_host = sides == {True}
            if func is torch.ops.aten.copy_.default and len(sides) == 2:
                self._on_copy(max(x.numel() * x.itemsize for x in args[:2]))
        self._depth += 1  # what a decomposition makes on the way, a real kernel does not
        try:
            result = super().dispatch(func, types, args, kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            for leaf in [result] if isinstance(result, Tensor) else leaves_of(result):
                if is_fake_on_a_device(leaf) and leaf.untyped_storage() not in self._on_host:
                    (self._count_on_host if is_on_host else self.count)(leaf.untyped_storage())
        return result

    def _count_on_host(self, storage: torch.UntypedStorage) -> None:
        def forget(size: int) -> None:
            self.host_live -= size

        self._on_host.add(storage)
        weakref.finalize(storage, forget, storage.nbytes()).atexit = False
        self.host_live += storage.nbytes()
        self.host_peak = max(self.host_peak, self.host_live)

    def count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key).atexit = False
            # FSDP2 frees a weight by resizing its storage, which no operator shows.
            vars(storage)["resize_"] = _Resize(self, weakref.ref(storage))
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


def _is_for_the_host(operator: Any, arguments: Sequence[Any]) -> bool:
    """The host reads the values of messages, which are bytes, and of seeds, which are scalars."""
    if operator.overloadpacket is torch.ops.aten.randint:
        return [] in arguments
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    return bool(tensors) and all(
        has_values(x) and (x.dtype == torch.uint8 or (x.dtype == torch.int64 and not x.ndim))
        for x in tensors
    )


@dataclass
class _Resize:
    meter: Meter
    storage: Any

    def __call__(self, size: int) -> None:
        torch.UntypedStorage.resize_(self.storage(), size)
        self.meter.count(self.storage())

"""Fake tensors that are counted."""

import weakref
from collections.abc import Sequence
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

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._depth = 0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_for_the_host(func, args):
            with real_tensors():
                return func(*args, **kwargs or {})
        self._depth += 1  # what a decomposition makes on the way, a real kernel does not
        try:
            result = super().dispatch(func, types, args, kwargs or {})
        finally:
            self._depth -= 1
        if not self._depth:
            for leaf in [result] if isinstance(result, Tensor) else leaves_of(result):
                if is_fake_on_a_device(leaf):
                    self.count(leaf.untyped_storage())
        return result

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

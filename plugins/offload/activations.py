"""What a layer saves for backward leaves while the next layer runs, and returns one layer early.

After `recompute`, that is only each layer's input.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lightron_plugins.offload.copies import Copier, Copies, host_tensor


class _Memory:
    """A whole storage, since several saved tensors are often views of one. Autograd owns it."""

    def __init__(self, x: Tensor, copier: Copier) -> None:
        flat = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
        self.on_device: Tensor | None = flat
        self.on_host = host_tensor(flat)
        self.copies: Copies = copier.start([(self.on_host, flat)])

    def leave(self) -> None:
        self.copies.wait()
        self.on_device = None

    def start_return(self, copier: Copier) -> Tensor:
        if self.on_device is None:
            shape, dtype = self.on_host.shape, self.on_host.dtype
            self.on_device = torch.empty(shape, dtype=dtype, device=copier.device)
            self.copies = copier.start([(self.on_device, self.on_host)])
        return self.on_device

    def __del__(self) -> None:
        self.copies.wait()  # or the device's memory could be given away under a running copy


class _LayerPass(NamedTuple):
    number: int
    memories: WeakSet[_Memory]
    before: WeakSet[_Memory]
    """Those of the layer before, whose backward pass comes next."""


class _Saved(NamedTuple):
    memory: _Memory
    view: tuple[Any, ...]
    layer: _LayerPass


class SavedActivations:
    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._latest = _LayerPass(-1, WeakSet(), WeakSet())

    @torch.compiler.disable(recursive=False)
    def run_layer(
        self, number: int, block: nn.Module, forward: Callable[..., Any], *given: Any, **named: Any
    ) -> Any:
        if not torch.is_grad_enabled():
            return forward(*given, **named)
        latest = self._latest
        layer = _LayerPass(
            number, WeakSet(), latest.memories if latest.number == number - 1 else WeakSet()
        )
        weights = {p.untyped_storage() for p in block.parameters()}
        known: dict[Any, _Memory] = {}
        with saved_tensors_hooks(partial(self._pack, layer, weights, known), self._unpack):
            result = forward(*given, **named)
        known.clear()  # autograd keeps the hooks
        weights.clear()
        for memory in latest.memories:
            memory.leave()
        self._latest = layer
        return result

    def _pack(
        self, layer: _LayerPass, weights: set[Any], known: dict[Any, _Memory], x: Tensor
    ) -> Any:
        is_large = x.is_floating_point() and x.ndim > 1 and x.numel() > 0
        if not is_large or x.device != self._copier.device or x.untyped_storage() in weights:
            return x.detach()
        if (key := (x.untyped_storage(), x.dtype)) not in known:
            known[key] = _Memory(x, self._copier)
            layer.memories.add(known[key])
        return _Saved(known[key], (x.shape, x.stride(), x.storage_offset()), layer)

    def _unpack(self, saved: Any) -> Any:
        if not isinstance(saved, _Saved):
            return saved
        flat = saved.memory.start_return(self._copier)
        for memory in (*saved.layer.memories, *saved.layer.before):
            memory.start_return(self._copier)
        saved.memory.copies.wait()
        return flat.as_strided(*saved.view)

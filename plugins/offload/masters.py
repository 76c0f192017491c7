"""Master weights on the host. The ledger's `tensor` is one, so the optimizer and its state follow.

The device has a working copy, in the precision that it would round the weight to anyway. Each
layer's copy arrives while earlier layers run, and its gradients leave while backward goes on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightron_core.api.family import Experts, Linear, Model, at_least_fp32
from lightron_core.api.parallel import Context, Entry
from lightron_plugins.offload.copies import Copier, Copies, host_tensor


class Masters:
    def __init__(self, ctx: Context, model: Model, copier: Copier) -> None:
        self._copier = copier
        self.is_last_pass = False
        self._gradients = dict.fromkeys(ctx.ledger.trained(), torch.empty(0))
        for entry in self._gradients:
            entry.view = partial(self._make_master, entry)
            if _is_rounded_before_use(entry):
                entry.assign(nn.Parameter(entry.parameter.to(ctx.dtype)))
        self._by_layer = {
            block: [entry for entry in ctx.ledger.within(block) if entry in self._gradients]
            for block in model.blocks().values()
        }
        inside = {entry for entries in self._by_layer.values() for entry in entries}
        self._outside = [entry for entry in self._gradients if entry not in inside]
        for block in self._by_layer:
            block.register_forward_pre_hook(self._before_layer, prepend=True)
        self._arriving: dict[nn.Module, Copies] = {}
        self._leaving: list[Copies] = []
        self._sent: set[Entry] = set()

    @contextmanager
    def on_the_device(self) -> Iterator[None]:
        """Around a step's passes."""
        self._upload(self._outside).wait()
        self._arriving = {block: self._upload(own) for block, own in self._by_layer.items()}
        try:
            yield
        finally:
            for copies in (*self._arriving.values(), *self._leaving):
                copies.finish()
            self._leaving, self._sent, self.is_last_pass = [], set(), False
            for entry in self._gradients:  # a pass that raised may have left some
                entry.parameter.grad = None

    def take_gradients(self, entries: list[Entry]) -> None:
        """Give them to the masters, where plugins sum them and the optimizer reads them."""
        if not (entries := [entry for entry in entries if entry in self._gradients]):
            return
        self._download(entries)
        while self._leaving:
            self._leaving.pop().finish()
        for entry in (entry for entry in entries if entry in self._sent):
            entry.tensor.grad = self._gradients[entry]

    def _make_master(self, entry: Entry, working: Tensor) -> Tensor:
        working.grad_dtype = exact = at_least_fp32(working.dtype)
        self._gradients[entry] = host_tensor(working, exact)
        return host_tensor(working, exact)

    def _upload(self, entries: list[Entry]) -> Copies:
        return self._copier.start([(entry.parameter.detach(), entry.tensor) for entry in entries])

    def _download(self, entries: list[Entry]) -> None:
        pairs = []
        for entry in entries:
            if (gradient := entry.parameter.grad) is not None:
                pairs.append((self._gradients[entry], gradient))
                entry.parameter.grad = None
                self._sent.add(entry)
        if not pairs:
            return
        if self._leaving:  # the device holds two layers' gradients at most
            self._leaving.pop().wait()
        self._leaving.append(self._copier.start(pairs))

    def _before_layer(self, block: nn.Module, arguments: tuple[Any, ...]) -> None:
        def after_backward(_: Tensor) -> None:
            if self.is_last_pass:
                self._download(self._by_layer[block])

        if copies := self._arriving.get(block):
            copies.wait()
        if arguments and isinstance(arguments[0], Tensor) and arguments[0].grad_fn:
            arguments[0].register_hook(after_backward)


def _is_rounded_before_use(entry: Entry) -> bool:
    """A router may score in fp32, and an adapter may be added to a weight in fp32."""
    is_matrix = len(entry.shape) == (3 if isinstance(entry.owner, Experts) else 2)
    is_projection = is_matrix and isinstance(entry.owner, Linear | nn.Linear | Experts)
    is_projection = is_projection and len(entry.homes) == 1
    return is_projection and "scores" not in entry.dims and not entry.declaration.added

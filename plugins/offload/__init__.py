"""Offloading: what a device does not need just now waits in host memory. Results do not change.

masters.py keeps the fp32 weights and the optimizer's state there, and activations.py what the
layers save for backward. copies.py moves both on a stream of its own, beside the compute.
"""

from collections.abc import Generator
from functools import partial
from types import MappingProxyType
from typing import Any

from lightron_core.api import Options, event
from lightron_core.api.family import Model
from lightron_core.api.parallel import (
    Backward,
    Context,
    Entry,
    Plugin,
    Trait,
    hookimpl,
    seams,
)
from lightron_plugins.offload.activations import SavedActivations
from lightron_plugins.offload.copies import Copier
from lightron_plugins.offload.masters import Masters


class OffloadOptions(Options):
    optimizer: bool = True
    """Keep the fp32 weights and the optimizer's state on the host, and update them there."""
    activations: bool = True
    """Keep on the host what the layers save for backward."""


class Offload(Plugin):
    """Keep optimizer state and saved activations in host memory."""

    options_model = OffloadOptions
    options: OffloadOptions
    follows = (
        *(Trait.CHANGES_MODEL, Trait.CUTS_WEIGHTS, Trait.CUTS_LAYERS),
        *(Trait.SHARDS_STATE, Trait.RECOMPUTES),
    )
    reads_declarations = True
    allows_deferred_loss = True
    handles_shared_prompts = True
    test_options = MappingProxyType({"optimizer": False})  # another's plugin may shard that state

    def __init__(self, name: str, place: str, options: Any) -> None:
        super().__init__(name, place, options)
        self._masters: Masters | None = None
        self._is_sampling = False
        if not (options.optimizer or options.activations):
            raise self.error("with both options off it does nothing. Remove it.")
        vars(self)["does"] = (
            Trait.OFFLOADS_OPTIMIZER if options.optimizer else Trait.ONLY_WATCHES,
        )

    @classmethod
    def memory_advice(cls, ctx: Context) -> tuple[int, str] | None:
        """Where most weights are frozen it moves only activations, and so comes last."""
        trained, held = (
            sum(e.stored_box.numel for e in es) for es in (ctx.ledger.trained(), ctx.ledger.held())
        )
        if ctx.device.type == "cpu":
            return None
        return 5 if 4 * trained > held else 30, "Add `offload` to the end of plugins"

    @hookimpl
    def wrap_model(self, ctx: Context, model: Model) -> None:
        if ctx.is_second_model:  # it has no optimizer, and no backward pass
            return
        copier = Copier(ctx.device)
        if self.options.activations:
            saved = SavedActivations(copier)
            for number, block in model.blocks().items():
                seams.forward.wrap(block, partial(saved.run_layer, number, block), by=self)
        if self.options.optimizer and not ctx.offloads_state:
            for plugin in ctx.stack.plugins:
                if Trait.SHARDS_STATE in plugin.does:
                    raise self.error(
                        f"{plugin.name} shards the optimizer's tensors, and keeps them on the "
                        "device. Set `optimizer: false`, or remove one of the two."
                    )
            self._masters = Masters(ctx, model, copier)

    @hookimpl(wrapper=True)
    def schedule_step(self) -> Generator[None, bool, bool]:
        if not self._masters or self._is_sampling:
            return (yield)
        with self._masters.on_the_device():
            return (yield)

    @event
    def before_backward(self, backward: Backward) -> None:
        if self._masters:
            self._masters.is_last_pass = backward.last and backward.part == "all"

    @event(tryfirst=True)  # before anyone reads them
    def gradients_final(self, entries: list[Entry]) -> None:
        if self._masters:
            self._masters.take_gradients(entries)

    @event
    def before_sampling(self) -> None:
        if self._masters:
            with self._masters.on_the_device():
                self._is_sampling = True

    @event
    def after_sampling(self) -> None:
        self._is_sampling = False

"""Fully sharded data parallelism, on torch's `fully_shard`.

Ranks take other rows, and each keeps 1/size of every weight, gradient and optimizer state. A layer
is all-gathered just before it runs, and its gradients are reduce-scattered just after.

A parameter is sharded over those of this axis, and of the axes that split the sequence, over which
its gradient is still partial. So experts, which `ep` has already dealt out, get a smaller group.
"""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard

from lightron_core import (
    Axis,
    AxisOptions,
    Backward,
    Context,
    Decoder,
    Entry,
    Group,
    Layout,
    Model,
    Plugin,
    Role,
    Step,
    Trait,
    at_least_fp32,
    hookimpl,
)
from lightron_plugins.fsdp2.adapters import AllGather, ReduceScatter, Reductions

# An embedding or head up to this size stays whole through a step, and is reduced once.
_SMALL_END_ELEMENTS = 64 << 20


class Fsdp2Options(AxisOptions):
    reshard_after_forward: bool = True
    """Free a layer's whole weights after its forward pass, and gather them again for backward."""
    reshard_after_backward: bool = True
    """With `false`, weights and gradients stay whole through a step and are reduced once."""
    cpu_offload: bool = False
    """Keep the shards and the optimizer in host memory."""


class FullySharded(Plugin):
    """Split the rows, and shard weights, gradients and optimizer state."""

    options_model = Fsdp2Options
    options: Fsdp2Options
    does = (Trait.SHARDS_STATE,)
    follows = (Trait.CHANGES_MODEL, Trait.CUTS_WEIGHTS, Trait.CUTS_LAYERS)
    excludes = (Trait.SHARDS_STATE,)
    reads_declarations = True

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.add_axis(self, "rows", self.options.size)

    @hookimpl
    def wrap_model(self, ctx: Context, model: Model) -> None:
        self._ctx, self._root = ctx, model
        self._meshes: dict[Group, DeviceMesh] = {}
        if self.options.cpu_offload:
            ctx.offloads_state = True
        parameters = [entry for entry in ctx.ledger if isinstance(entry.parameter, nn.Parameter)]
        self._groups = {entry: self._record_shard(entry) for entry in parameters}
        self._entries = [entry for entry in parameters if entry.held]

        self._units: dict[Any, int | None] = {}  # with the layer that each belongs to
        self._unsharded = set(self._entries)
        self._reduced_once: set[Any] = set()
        self._kept = self._needed_again_at_once(model)
        self._reductions = Reductions(most=3 if ctx.device.type == "cpu" else 0)
        for number, block in model.blocks().items():
            self._shard(block, number)
        if isinstance(model, Decoder) and not model.spec.tied:
            embedding: Any = model.model.embed_tokens
            for module in (embedding, model.lm_head):
                self._shard(module, None)
            if embedding in self._units:
                embedding.set_unshard_in_backward(False)  # its gradient does not depend on it
        self._shard(model, None)
        if isinstance(model, Decoder) and ctx.device.type == "cpu":
            self._fetch_ahead(model)
        if ctx.device.type == "cpu" and (blocks := list(model.blocks().values())):
            # The last micro-batch's buffers are freed before this one's activations peak.
            blocks[-1].register_forward_pre_hook(lambda *_: self._reductions.finish())

    def _needed_again_at_once(self, model: Model) -> dict[str, list[nn.Module]]:
        """The units that would be gathered just after they are freed, by the pass that ends."""
        if not isinstance(model, Decoder):
            return {"forward": [model], "backward": [model]}
        ends = [model, model.lm_head]
        layers = list(model.blocks().values())
        if len(self._ctx.chunks) > 1 or not (
            self._ctx.chunks[0].first and self._ctx.chunks[0].last
        ):
            layers = []  # a pipeline runs other passes between
        return {"forward": [*ends, *layers[-1:]], "backward": [*ends, *layers[:1]]}

    def _fetch_ahead(self, model: Decoder) -> None:
        """Start each unit's gather before the last one runs. A GPU's host runs ahead by itself."""
        for chunk in self._ctx.chunks:
            modules: list[Any] = [model.model.embed_tokens] if chunk.first else []
            modules += [model.blocks()[number] for number in chunk.layers]
            modules += [model.lm_head] if chunk.last else []
            units: list[Any] = [
                each for module in modules for each in module.modules() if each in self._units
            ]
            for unit, following in pairwise(units):
                unit.set_modules_to_forward_prefetch([following])

    def _axes(self, entry: Entry) -> list[Axis]:
        unsummed = entry.axes(Role.PARTIAL)
        return [axis for axis in unsummed if axis.name == self.name or axis.splits == "sequence"]

    def _record_shard(self, entry: Entry) -> Group:
        axes = self._axes(entry)
        group = self._ctx.mesh.group(*axes)
        dim = _shard_dim(entry.box.sizes, group.size)
        chunk = -(-entry.box.sizes[dim] // group.size)  # as torch.chunk: the last may be empty
        keep = range(group.index * chunk, (group.index + 1) * chunk)
        entry.shard(dim, keep, axes, view=_local_shard)
        return group

    def _shard(self, module: nn.Module, layer: int | None) -> None:
        """Make `module` a unit. A part of it that needs another group becomes a unit first."""
        entries = [entry for entry in self._ctx.ledger.within(module) if entry in self._unsharded]
        if not entries and module is not self._root:
            return
        group = self._groups[entries[0] if entries else self._entries[0]]
        for entry in entries:
            if self._groups[entry] is not group and entry in self._unsharded:
                if entry.homes[0][0] is module:
                    raise self.error(f"{entry.name} and its siblings need different groups.")
                self._shard(entry.homes[0][0], layer)
        self._unsharded -= set(entries)
        own = [entry for entry in entries if self._groups[entry] is group]
        if layer is None and sum(entry.parameter.numel() for entry in own) <= _SMALL_END_ELEMENTS:
            self._reduced_once.add(module)
        self._apply_fully_shard(module, group, own)
        self._units[module] = layer

    def _apply_fully_shard(self, module: Any, group: Group, entries: list[Entry]) -> None:
        ctx = self._ctx
        on_gpu = self._ctx.device.type == "cuda"
        if group not in self._meshes:
            self._meshes[group] = DeviceMesh.from_group(group.process_group, ctx.device.type)
        # A weight that blocks share is left for the root.
        others: set[Any] = {entry.parameter for entry in self._unsharded}
        master_dtype = at_least_fp32(ctx.dtype)
        offload = CPUOffloadPolicy(on_gpu) if self.options.cpu_offload else OffloadPolicy()
        stays = module in self._reduced_once or module in self._kept["forward"]
        fully_shard(
            module,
            mesh=self._meshes[group],
            reshard_after_forward=self.options.reshard_after_forward and not stays,
            shard_placement_fn=lambda parameter: Shard(_shard_dim(parameter.shape, group.size)),
            mp_policy=MixedPrecisionPolicy(ctx.dtype, master_dtype, cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params=others & set(module.parameters()),
        )
        module.set_gradient_divide_factor(1)  # sums, never means
        module.set_force_sum_reduction_for_comms(True)
        module.set_custom_all_gather(AllGather(group))
        take = partial(self._take_gradients, entries)
        module.set_custom_reduce_scatter(ReduceScatter(group, self._reductions, take))

    @hookimpl(wrapper=True)
    def schedule_step(self, step: Step) -> Generator[None, bool, bool]:
        self._sharded = {entry: entry.parameter for entry in self._entries}  # none is gathered yet
        self._taken: set[Entry] = set()
        step.before_backward.append(self._choose_reductions)
        step.after_backward.append(self._reduce_postponed)
        step.gradients_final.insert(0, self._hand_over)  # before anyone reads them
        done = yield
        for unit in self._units:
            unit.reshard()  # or the next step would compute with the weights of this one
        return done

    def _hand_over(self, entries: list[Entry]) -> None:
        if any(entry.view for entry in entries):
            self._reductions.finish()
            self._take_gradients(entries)

    def _take_gradients(self, entries: list[Entry]) -> None:
        """Move what FSDP2 has reduced to the tensors that the optimizer updates."""
        for entry in entries:
            if (sharded := self._sharded.get(entry)) is not None and sharded.grad is not None:
                gradient = _local_shard(sharded.grad)
                sharded.grad = None
                earlier = entry.tensor.grad
                is_first = entry not in self._taken
                self._taken.add(entry)
                entry.tensor.grad = (
                    gradient if is_first or earlier is None else earlier.add_(gradient)
                )

    def _choose_reductions(self, event: Backward) -> None:
        for unit, layer in self._units.items():
            in_each_pass = self.options.reshard_after_backward and unit not in self._reduced_once
            is_due = (event.last or in_each_pass) and (layer is None or layer in event.chunk.layers)
            unit.set_requires_gradient_sync(is_due and event.part != "inputs", recurse=False)
            frees = event.last if unit in self._kept["backward"] else is_due
            unit.set_reshard_after_backward(frees, recurse=False)

    def _reduce_postponed(self, event: Backward) -> None:
        """FSDP2 reduces at the end of a pass of autograd. None ran, so an empty one stands in."""
        if event.part != "weights":
            return
        state = fully_shard.state(self._root)  # type: ignore[attr-defined]
        # The first pass only brings all gradients to the dtype of the sum.
        for part in ("inputs", "weights"):
            self._choose_reductions(replace(event, part=part))
            empty = torch.zeros((), requires_grad=True)
            empty.register_hook(lambda _: state._register_root_post_backward_final_callback())
            empty.backward()


def _shard_dim(shape: tuple[int, ...], ranks: int) -> int:
    """The first, but a few stacked experts are better cut along their second."""
    return int(len(shape) == 3 and shape[0] % ranks != 0 and shape[1] % ranks == 0)


def _local_shard(parameter: Any) -> Any:
    return parameter.detach().to_local()
